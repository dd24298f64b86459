"""The kernels that tests loop over: all the built-in ones, and a user's own."""

from dataclasses import dataclass

from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.kernels.base import _REGISTRY, _is_built_in


@dataclass(frozen=True)
class Stretchable(km.Kernel, name="test-stretchable"):
    """A user's kernel whose diagonal, too, depends on its lengthscale."""

    lengthscale: float = 1.3

    def __call__(self, x, z):
        return 1 / (self.lengthscale**2 + cdist(x, z, "sqeuclidean"))

    def rescaled(self, factor):
        return self.with_params(lengthscale=self.lengthscale * factor)


BUILT_IN = [kind() for kind in _REGISTRY.values() if _is_built_in(kind)]
KERNELS = [
    kernel.with_params(lengthscale=1.3) if hasattr(kernel, "lengthscale") else kernel
    for kernel in [*BUILT_IN, Stretchable()]
]


def name_of(kernel):
    return kernel.name
