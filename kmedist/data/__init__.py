"""The nouns: collections of distributions, and what jobs make of them."""

from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.embeddings import Embeddings
from kmedist.data.inputs import as_collection

__all__ = ["Bags", "Collection", "Embeddings", "as_collection"]
