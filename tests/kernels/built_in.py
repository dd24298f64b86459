"""Every built-in kernel and feature map, from the registries, and a user's kernel."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.kernels import stationary
from kmedist.kernels.features import Identity, feature_map, random_features
from kmedist.kernels.kernel import KERNEL_CLASSES, is_built_in

VARIANTS = {
    "matern": [{"nu": nu} for nu in stationary._MATERN],
    "polynomial": [
        {"degree": 1, "offset": 0.5},
        {"degree": 2, "offset": 0.5},
        {"degree": 3, "offset": 2.0},
    ],
    "random": [{"method": method} for method in random_features._METHODS],
}
MATERN_FACTORS = {0.5: lambda r: 1, 1.5: lambda r: 1 + r, 2.5: lambda r: 1 + r + r**2 / 3}


@dataclass(frozen=True)
class Stretchable(km.Kernel, name="test-stretchable"):
    """A user's kernel whose diagonal, too, depends on its lengthscale."""

    lengthscale: float = 1.3

    def __call__(self, x, z):
        return 1 / (self.lengthscale**2 + cdist(x, z, "sqeuclidean"))

    def rescaled(self, factor):
        return self.with_params(lengthscale=self.lengthscale * factor)


def name_of(kernel):
    return kernel.name


def variants(classes):
    return [kind(**params) for kind in classes for params in VARIANTS.get(kind.name, [{}])]


def with_lengthscale(kernel, lengthscale):
    return kernel.with_params(lengthscale=lengthscale) if kernel.has_lengthscale else kernel


def built_in_kernels(lengthscale):
    """Every variant of every built-in kernel."""
    return [with_lengthscale(kernel, lengthscale) for kernel in variants(map(type, BUILT_IN))]


# One of each kind, with its defaults; and the same ready for use, with a user's own.
BUILT_IN = [kind() for kind in KERNEL_CLASSES.values() if is_built_in(kind)]
KERNELS = [*(with_lengthscale(kernel, 1.3) for kernel in BUILT_IN), Stretchable()]
FEATURE_MAPS = variants(feature_map.FEATURE_MAP_CLASSES.values())
APPROXIMATE_MAPS = [
    features
    for features in FEATURE_MAPS
    if features.is_mean_embedding and not isinstance(features, Identity)
]


def plain_kernel(kernel):
    """The formula of the manual, on differences taken pair by pair.

    A stationary kernel that is not written out here is judged by its own profile on those.
    """

    def gaps(x, z):
        """The differences in lengthscales, as (columns, n, m)."""
        lengthscales = np.broadcast_to(kernel.lengthscale, x.shape[1])
        return np.array([(x[:, [k]] - z[:, k]) / length for k, length in enumerate(lengthscales)])

    def matern(x, z, nu):
        r = np.sqrt(2 * nu) * np.linalg.norm(gaps(x, z), axis=0)
        return MATERN_FACTORS[nu](r) * np.exp(-r)

    def profile(x, z):
        return kernel.of_squared_distance(np.square(gaps(x, z)).sum(axis=0))

    return {
        km.RBF: lambda x, z: np.exp(-np.square(gaps(x, z)).sum(axis=0) / 2),
        km.Laplacian: lambda x, z: matern(x, z, 0.5),
        km.Matern: lambda x, z: matern(x, z, kernel.nu),
        km.LaplacianL1: lambda x, z: np.exp(-np.abs(gaps(x, z)).sum(axis=0)),
        km.Linear: lambda x, z: x @ z.T,
        km.Polynomial: lambda x, z: (x @ z.T + kernel.offset) ** kernel.degree,
    }.get(type(kernel), profile)
