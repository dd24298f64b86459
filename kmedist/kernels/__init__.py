"""Kernels, as formulas on NumPy blocks."""

from importlib import import_module

from kmedist.kernel_names import KERNEL_MODULES
from kmedist.kernels.blocks import Block
from kmedist.kernels.dot_product import DotProduct, Linear, Polynomial
from kmedist.kernels.kernel import Kernel, as_kernel
from kmedist.kernels.stationary import RBF, Laplacian, LaplacianL1, Matern, Scaled, Stationary

__all__ = [
    "RBF",
    "Block",
    "DotProduct",
    "Kernel",
    "Laplacian",
    "LaplacianL1",
    "Linear",
    "Matern",
    "Polynomial",
    "Scaled",
    "Stationary",
    "as_kernel",
]

# Defining a kernel's class registers its name.
for _module in KERNEL_MODULES.values():
    import_module(f"{__name__}.{_module}")
