"""The base class of kernels, and their names."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from kmedist.errors import DataError, OptionError, listing
from kmedist.hashing import UnidentifiableError, fingerprint
from kmedist.kernels.blocks import Block, tiled_sums
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.memory import require_memory
from kmedist.kernels.settings import Settings

_REGISTRY: dict[str, type["Kernel"]] = {}
# For each entry: a float64, and the two temporaries that a formula makes.
_MATRIX_BYTES = 24


class Kernel(Settings):
    """A positive-definite kernel between points, and the base for your own.

    Define ``__call__``. To let results and models be stored, give the class a ``name`` and make it a
    frozen dataclass of JSON values. Define ``fit`` if some parameter should come from the data.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from scipy.spatial.distance import cdist
    >>> @dataclass(frozen=True)
    ... class Cauchy(Kernel, name="cauchy"):
    ...     width: float = 1.0
    ...
    ...     def __call__(self, x, z):
    ...         return 1 / (1 + cdist(x, z, "sqeuclidean") / self.width**2)
    """

    name: ClassVar[str | None] = None

    def __init_subclass__(cls, name: str | None = None) -> None:
        cls.name = name
        if name is not None:
            taken = _REGISTRY.get(name, cls)
            if (
                name == "auto"
                or taken.__qualname__ != cls.__qualname__
                or _is_built_in(taken) != _is_built_in(cls)
            ):
                raise OptionError(
                    f"The kernel name {name!r} is taken. Give {cls.__name__} another."
                )
            _REGISTRY[name] = cls

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The (n, m) matrix of k(x_i, z_j), for float64 arrays x of shape (n, d) and z of shape (m, d)."""
        raise OptionError(
            f"{type(self).__name__} must define __call__(x, z), which returns the kernel's matrix."
        )

    def fit(self, points: np.ndarray, weights: np.ndarray) -> "Kernel":
        """A copy with automatic parameters settled from a sample: (n, d) points and their (n,) weights."""
        return self

    def fit_isotropic(self, points: np.ndarray, weights: np.ndarray) -> "Kernel":
        """``fit`` for columns that share one unit, as those of an embedding do."""
        return self.fit(points, weights)

    def covers(self, fitted: Self) -> bool:
        """Whether ``fitted`` is something that fitting this kernel could give."""
        automatic = [name for name, value in self.get_params().items() if _is_automatic(value)]
        automatic += self._fitted_fields()
        return self.identity(automatic) == fitted.identity(automatic)

    def identity(self, ignoring: Sequence[str] = ()) -> str:
        """A fingerprint of the kernel and its parameters, other than those named."""
        params = self.get_params()
        # A name vouches that the parameters say everything, and stores rely on it. Without one, all else counts too.
        if self.name is None:
            params |= {name: getattr(self, name, None) for name in self._fitted_fields()}
            if "__dataclass_fields__" not in vars(type(self)):
                params |= vars(self)
        params = {name: value for name, value in params.items() if name not in ignoring}
        try:
            return fingerprint(self.name or type(self), params)
        except UnidentifiableError as error:
            raise OptionError(
                f"A field of the kernel {type(self).__name__} is unsuitable. {error}"
            ) from error

    def _fitted_fields(self) -> list[str]:
        """The dataclass fields that count in comparisons, though the constructor does not take them."""
        if not dataclasses.is_dataclass(self):
            return []
        return [
            field.name for field in dataclasses.fields(self) if field.compare and not field.init
        ]

    def matrix(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """``__call__``, checked, since it may be a user's."""
        require_memory(
            _MATRIX_BYTES * len(x) * len(z),
            f"The kernel's matrix between {len(x):,} and {len(z):,} points",
            "Use fewer landmarks (n_components, --n-components), or run where there is more memory.",
        )
        values = np.asarray(self(np.asarray(x, np.float64), np.asarray(z, np.float64)), np.float64)
        if values.shape != (len(x), len(z)):
            raise OptionError(
                f"{type(self).__name__} returned shape {values.shape} for {len(x)} and {len(z)} points. "
                "A kernel returns the matrix with a row for each x and a column for each z."
            )
        return self.checked(values)

    def between(self, x: np.ndarray, z: np.ndarray, dtype: str) -> np.ndarray:
        """``matrix``, as fast as this precision allows."""
        return self.matrix(x, z)

    def columns_of(self, x: np.ndarray) -> Callable[[int], np.ndarray]:
        """A function that gives one column of the Gram matrix of x."""
        return lambda j: self.matrix(x, x[j : j + 1])[:, 0]

    def checked(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise DataError(
                f"{self} gave NaN or an infinite value on this data. Rescale the data, or mend the kernel."
            )
        return values

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        """k(x_i, x_i), of shape (n,)."""
        parts = [x[start : start + 64] for start in range(0, len(x), 64)]
        return np.concatenate([np.diagonal(self.matrix(part, part)) for part in parts])

    def pair_sums(self, left: Block, right: Block, dtype: Any) -> np.ndarray:
        """Σ a_i b_j E k(x_i, z_j) for each pair of bags, as (left bags, right bags) in float64."""
        return self.pair_sums_at_scales(left, right, (1.0,), dtype)[0]

    def pair_sums_at_scales(
        self, left: Block, right: Block, stretches: Sequence[float], dtype: Any
    ) -> np.ndarray:
        """``pair_sums`` for several multiples of the lengthscale, stacked along a first axis."""
        if left.words is not None:
            flat = left.through_words(
                lambda words: np.hstack(
                    list(self.pair_sums_at_scales(words, right, stretches, dtype))
                )
            )
            return flat.reshape(left.n_bags, len(stretches), right.n_bags).transpose(1, 0, 2)
        if right.words is not None:
            return self.pair_sums_at_scales(right, left, stretches, dtype).transpose(0, 2, 1)
        if left.covariances is None and right.covariances is None:
            return self._point_sums(left, right, stretches, dtype)
        self.require_gaussian_formula()
        return self.checked(
            np.stack(
                [
                    tiled_sums(self.rescaled(each)._gaussian_matrix, left, right, 256)
                    for each in stretches
                ]
            )
        )

    def column_units(self, x: np.ndarray) -> np.ndarray:
        """For each column, a step that matters about as much as the others' do."""
        return column_spreads(x, np.ones(len(x)))

    def rescaled(self, factor: float) -> Self:
        """With its lengthscale multiplied."""
        if factor != 1:
            raise OptionError(f"{self} has no lengthscale to scale. Use RBF, Laplacian or Matern.")
        return self

    def _point_sums(
        self, left: Block, right: Block, stretches: Sequence[float], dtype: Any
    ) -> np.ndarray:
        return np.stack(
            [tiled_sums(self.rescaled(scale)._point_matrix, left, right) for scale in stretches]
        )

    def _point_matrix(self, left: Block, right: Block) -> np.ndarray:
        return self.matrix(left.points, right.points)

    @property
    def has_gaussian_formula(self) -> bool:
        return False

    def require_gaussian_formula(self) -> None:
        if not self.has_gaussian_formula:
            raise OptionError(
                f"There is no formula for {self} on Gaussians. Use RBF, Linear or a Polynomial of degree up to 3; "
                "Laplacian and Matern work through features='random'; or draw points, and make Bags of them."
            )

    def _gaussian_matrix(self, left: Block, right: Block) -> np.ndarray:
        """E k(x, z) for each pair of rows, of which one side or both are Gaussians."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        problem = None if self.name else "it has no name"
        try:
            description = json.loads(
                json.dumps({"name": self.name, "params": self.get_params()}, default=_as_number)
            )
            problem = problem or (
                None if self.from_json(description).identity() == self.identity() else "it changes"
            )
        except (TypeError, ValueError):
            problem = problem or "its parameters are not JSON values that its constructor takes"
        if problem:
            raise OptionError(
                f"The kernel {type(self).__name__} cannot be stored, because {problem}. Declare it as a frozen "
                f"dataclass, `class {type(self).__name__}(kmedist.Kernel, name=...)`, of numbers, text and lists."
            )
        return description

    @staticmethod
    def from_json(description: dict[str, Any]) -> "Kernel":
        return _lookup(description["name"])(**description["params"])


def _is_automatic(value: object) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _as_number(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise TypeError
    return value.item()


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("kmedist.") and kind.__module__ != __name__


def _lookup(name: str) -> type[Kernel]:
    if name not in _REGISTRY:
        raise OptionError(
            f"There is no kernel named {name!r}. The kernels are {listing(_REGISTRY)}; "
            "for one of your own, import the module that defines it first."
        )
    return _REGISTRY[name]


def as_kernel(kernel: Any, carried: Kernel | None = None) -> Kernel:
    """Turn an argument into a kernel. ``carried`` is the one that the data has already fixed, if any."""
    if isinstance(kernel, str):
        if kernel == "auto":
            return carried or _lookup("rbf")()
        kernel = _lookup(kernel if kernel in _REGISTRY else kernel.lower())()
    if not isinstance(kernel, Kernel):
        raise OptionError(
            f"A kernel is a name such as 'rbf', or an object such as RBF(), not {kernel!r}. "
            "For your own, subclass kmedist.Kernel."
        )
    if carried is not None and not kernel.covers(carried):
        raise OptionError(
            f"The kernel {kernel} conflicts with {carried}, which is already fixed here. "
            "Leave the kernel at 'auto', or start again from the raw data."
        )
    return carried or kernel
