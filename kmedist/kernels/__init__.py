"""Kernels and feature maps, as formulas on NumPy blocks."""

from kmedist.kernels.base import Kernel, as_kernel
from kmedist.kernels.blocks import Block
from kmedist.kernels.dot_product import DotProduct, Linear, Polynomial
from kmedist.kernels.feature_map import FeatureMap, Identity, as_feature_map
from kmedist.kernels.nystrom import Nystrom
from kmedist.kernels.random_features import RandomFeatures
from kmedist.kernels.scaled import LaplacianL1, Scaled
from kmedist.kernels.stationary import RBF, Laplacian, Matern, Stationary

__all__ = [
    "RBF",
    "Block",
    "DotProduct",
    "FeatureMap",
    "Identity",
    "Kernel",
    "Laplacian",
    "LaplacianL1",
    "Linear",
    "Matern",
    "Nystrom",
    "Polynomial",
    "RandomFeatures",
    "Scaled",
    "Stationary",
    "as_feature_map",
    "as_kernel",
]
