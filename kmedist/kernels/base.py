"""The base class of kernels, and their names."""

from typing import Any, ClassVar, Self

import numpy as np

from kmedist.errors import OptionError, listing
from kmedist.kernels.blocks import Block
from kmedist.kernels.settings import Settings

_REGISTRY: dict[str, type["Kernel"]] = {}


class Kernel(Settings):
    """A positive-definite kernel between points."""

    name: ClassVar[str | None] = None

    def __init_subclass__(cls, name: str | None = None) -> None:
        cls.name = name
        if name is not None:
            _REGISTRY[name] = cls

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The (n, m) matrix of k(x_i, z_j), for x of shape (n, d) and z of shape (m, d)."""
        raise NotImplementedError

    def fit(self, points: np.ndarray, weights: np.ndarray) -> "Kernel":
        """A copy with automatic parameters settled from a weighted sample of points."""
        return self

    def fit_isotropic(self, points: np.ndarray, weights: np.ndarray) -> "Kernel":
        """``fit`` for columns that share one unit, as those of an embedding do."""
        return self.fit(points, weights)

    def covers(self, fitted: Self) -> bool:
        """Whether ``fitted`` is something that fitting this kernel could give."""
        return self == fitted

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        """k(x_i, x_i), of shape (n,)."""
        parts = [x[start : start + 64] for start in range(0, len(x), 64)]
        return np.concatenate([np.diagonal(self(part, part)) for part in parts])

    def pair_sums(self, left: Block, right: Block, dtype: Any) -> np.ndarray:
        """Σ a_i b_j k(x_i, z_j) for each pair of bags, as (left bags, right bags) in float64."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "params": self.get_params()}

    @staticmethod
    def from_json(description: dict[str, Any]) -> "Kernel":
        return _lookup(description["name"])(**description["params"])


def _lookup(name: str) -> type[Kernel]:
    if name not in _REGISTRY:
        raise OptionError(f"There is no kernel named {name!r}. The kernels are {listing(_REGISTRY)}.")
    return _REGISTRY[name]


def as_kernel(kernel: Any, carried: Kernel | None = None) -> Kernel:
    """Turn an argument into a kernel. ``carried`` is the one that the data has already fixed, if any."""
    if isinstance(kernel, str):
        if kernel == "auto":
            return carried or _lookup("rbf")()
        kernel = _lookup(kernel.lower())()
    if not isinstance(kernel, Kernel):
        raise OptionError(f"A kernel is a name such as 'rbf' or an object such as RBF(), not {kernel!r}.")
    if carried is None:
        return kernel
    if type(kernel) is not type(carried) or not kernel.covers(carried):
        raise OptionError(
            f"The kernel {kernel} conflicts with {carried}, which is already fixed here. "
            "Leave the kernel at 'auto', or start again from the raw data."
        )
    return carried
