"""A released import path of ``RandomFeatures``, which ``kmedist.features`` defines."""

from kmedist.features.random_features import RandomFeatures

__all__ = ["RandomFeatures"]
