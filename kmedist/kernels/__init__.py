"""Kernels and feature maps, as formulas on NumPy blocks."""

from kmedist.kernels.base import Kernel, as_kernel
from kmedist.kernels.blocks import Block
from kmedist.kernels.dot_product import Linear
from kmedist.kernels.feature_map import FeatureMap, Identity, as_feature_map
from kmedist.kernels.nystrom import Nystrom
from kmedist.kernels.random_features import RandomFeatures
from kmedist.kernels.stationary import RBF, Stationary

__all__ = [
    "RBF",
    "Block",
    "FeatureMap",
    "Identity",
    "Kernel",
    "Linear",
    "Nystrom",
    "RandomFeatures",
    "Stationary",
    "as_feature_map",
    "as_kernel",
]
