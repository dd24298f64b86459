"""Every built-in kernel and feature map, from the registries. A new one without a plain version fails its tests."""

import numpy as np

import kmedist as km
from kmedist.features import Identity, random_features
from kmedist.features import base as feature_base
from kmedist.kernels import Scaled, base, stationary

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


def instances(registry):
    kinds = {
        name: kind for name, kind in registry.items() if kind.__module__.startswith("kmedist.")
    }
    return [kind(**params) for name, kind in kinds.items() for params in VARIANTS.get(name, [{}])]


def built_in_kernels(lengthscale):
    return [
        kernel.with_params(lengthscale=lengthscale) if isinstance(kernel, Scaled) else kernel
        for kernel in instances(base._REGISTRY)
    ]


FEATURE_MAPS = instances(feature_base._REGISTRY)
APPROXIMATE_MAPS = [features for features in FEATURE_MAPS if not isinstance(features, Identity)]


def plain_kernel(kernel):
    """The formula of the manual, on differences taken pair by pair."""

    def gaps(x, z):
        return (x[:, None] - z) / np.asarray(kernel.lengthscale)

    def matern(x, z, nu):
        r = np.sqrt(2 * nu) * np.linalg.norm(gaps(x, z), axis=2)
        return MATERN_FACTORS[nu](r) * np.exp(-r)

    return {
        km.RBF: lambda x, z: np.exp(-np.square(gaps(x, z)).sum(axis=2) / 2),
        km.Laplacian: lambda x, z: matern(x, z, 0.5),
        km.Matern: lambda x, z: matern(x, z, kernel.nu),
        km.LaplacianL1: lambda x, z: np.exp(-np.abs(gaps(x, z)).sum(axis=2)),
        km.Linear: lambda x, z: x @ z.T,
        km.Polynomial: lambda x, z: (x @ z.T + kernel.offset) ** kernel.degree,
    }[type(kernel)]
