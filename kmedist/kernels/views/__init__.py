"""Views: several mean embeddings of a bag, each of which sees another side of it."""

from kmedist.kernels.views.feature_map import Views

__all__ = ["Views"]
