"""The nouns: collections of distributions, and what jobs make of them."""

from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.embeddings import Embeddings
from kmedist.data.gaussians import Gaussians
from kmedist.data.gram import Gram

__all__ = ["Bags", "Collection", "Distributions", "Embeddings", "Gaussians", "Gram"]
