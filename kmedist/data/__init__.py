"""The nouns: collections of distributions, and what jobs make of them."""

from kmedist.data.bags import Bags, Gaussians
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import Embeddings, Gram

__all__ = ["Bags", "Collection", "Distributions", "Embeddings", "Gaussians", "Gram"]
