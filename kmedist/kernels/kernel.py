"""``Kernel``, the base class: what a kernel computes, what it can do, and how it is stored."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from kmedist.errors import DataError, OptionError, listing
from kmedist.hashing import UnidentifiableError, fingerprint
from kmedist.kernels.blocks import Block, tiled_sums
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.memory import require_memory

# The class of every named kernel, built-in or a user's.
KERNEL_CLASSES: dict[str, type["Kernel"]] = {}

# For each entry: a float64, and the two temporaries that a formula makes.
_MATRIX_BYTES = 24
_DIAGONAL_TILE_ROWS = 64
_GAUSSIAN_TILE_ROWS = 256

# Takes a loss's derivative by each entry of a Gram matrix, and gives its derivative by the
# logarithm of each column's lengthscale.
LengthscaleGradient = Callable[[np.ndarray], np.ndarray]


class Settings:
    """Base for frozen dataclasses that scikit-learn can look into, clone and search over."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Give the constructor's arguments, by name."""
        if not dataclasses.is_dataclass(self):
            return dict(vars(self))
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.init
        }

    def with_params(self, **changes: Any) -> Self:
        """Make a copy with some parameters changed."""
        params = self.get_params()
        unknown = changes.keys() - params.keys()
        if unknown:
            raise OptionError(
                f"{type(self).__name__} has no parameter {listing(sorted(unknown))}. "
                f"It has: {listing(params) or 'none'}."
            )
        return type(self)(**{**params, **changes})

    def __sklearn_clone__(self) -> Self:
        return self


class Kernel(Settings):
    """A positive-definite kernel between points, and the base for your own.

    Define ``__call__``. To let results and models be stored, give the class a ``name`` and make it
    a frozen dataclass of JSON values. Define ``fit`` if some parameter should come from the data.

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
            register(name, cls)

    # What the kernel can do. The rest of the package asks here, and never tests a kernel's class.
    # These names are long so that they cannot clash with the parameters of a user's subclass.

    # It is 1 on the diagonal, and falls off over a ``lengthscale`` that ``rescaled`` multiplies.
    has_lengthscale: ClassVar[bool] = False
    # It is the linear kernel: a bag's embedding is exactly its mean.
    embeds_as_mean: ClassVar[bool] = False
    # It sees the data uncentred, where float32 could lose the signal.
    needs_float64: ClassVar[bool] = False
    # Its values follow from inner products alone, so it can be the level 2 of a Gram matrix.
    works_from_gram: ClassVar[bool] = False
    # It is the product of exp(−|x_j − z_j| / ℓ_j) over the columns.
    is_l1_product: ClassVar[bool] = False

    @property
    def has_automatic_lengthscale(self) -> bool:
        """Whether it has a lengthscale that is still to be fitted."""
        return False

    @property
    def has_gaussian_formula(self) -> bool:
        """Whether its expectation between two Gaussians has a closed form."""
        return False

    @property
    def has_spectrum(self) -> bool:
        """Whether random Fourier features can be drawn for it."""
        return False

    @property
    def default_feature_maps(self) -> tuple[str, ...]:
        """The names of the feature maps among which "auto" chooses."""
        if self.embeds_as_mean:
            return ("identity",)
        if self.has_spectrum:
            return ("nystrom", "random")
        return ("nystrom",)

    def nanoseconds_per_pair(self, n_columns: int) -> float:
        """Estimate one core's time in ``pair_sums`` for a pair of points.

        The estimate is a fixed formula, so plans that rest on it are the same on every machine.
        """
        return 10 + n_columns

    def lipschitz_units(self, n_columns: int) -> np.ndarray | None:
        """Give each column a unit in which no function of RKHS norm 1 has a slope above 1.

        The result is (n_columns,), or None if no such bound is known.
        """
        return None

    def frequency_radii(self, quantiles: np.ndarray, d: int) -> np.ndarray:
        """Compute quantiles of ‖ω‖ under the kernel's d-dimensional spectrum, at lengthscale 1."""
        raise NotImplementedError

    def gram_with_gradient(self, x: np.ndarray) -> tuple[np.ndarray, LengthscaleGradient]:
        """Compute the Gram matrix of (n, d) points, and the chain rule from it to the lengthscales.

        For a kernel that ``has_lengthscale``, set to 1: x is already measured in lengthscales.
        """
        raise NotImplementedError

    def level2_gradient(
        self,
        coef: np.ndarray,
        products: np.ndarray,
        row_selves: np.ndarray,
        column_selves: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Differentiate Σ_j coef_ij k(μ_i, ν_j) by each embedding μ_i.

        ``coef`` and ``products``, ⟨μ_i, ν_j⟩, are (n, m). ``row_selves`` is ‖μ_i‖² and
        ``column_selves`` is ‖ν_j‖². Return a of shape (n,) and b of shape (n, m), such that the
        gradient is a_i μ_i + Σ_j b_ij ν_j.
        """
        raise OptionError(
            f"explain needs the slope of level 2, which {self} does not give. "
            "Use a built-in kernel."
        )

    def require_gaussian_formula(self) -> None:
        """Raise unless the kernel ``has_gaussian_formula``."""
        if not self.has_gaussian_formula:
            raise OptionError(
                f"There is no formula for {self} on Gaussians. "
                "Use RBF, Linear or a Polynomial of degree up to 3; "
                "Laplacian and Matern work through features='random'; "
                "or draw points, and make Bags of them."
            )

    def require_spectrum(self) -> None:
        """Raise unless the kernel ``has_spectrum``."""
        if not self.has_spectrum:
            raise OptionError(
                "Random features need a stationary, Euclidean kernel such as RBF, "
                f"and {self} is not one. Use features='auto' or Nystrom()."
            )

    # Fitting.

    def fit(self, points: np.ndarray, weights: np.ndarray) -> "Kernel":
        """Return a copy with automatic parameters settled from (n, d) points and (n,) weights."""
        return self

    def fit_isotropic(self, points: np.ndarray, weights: np.ndarray) -> "Kernel":
        """Do as ``fit`` does, for columns that share one unit, as those of an embedding do."""
        return self.fit(points, weights)

    def column_units(self, x: np.ndarray) -> np.ndarray:
        """Give each column of (n, d) points a step that matters about as much as the others' do."""
        return column_spreads(x, np.ones(len(x)))

    def rescaled(self, factor: float) -> Self:
        """Make a copy with the lengthscale multiplied by ``factor``."""
        if factor != 1:
            raise OptionError(f"{self} has no lengthscale to scale. Use RBF, Laplacian or Matern.")
        return self

    # Values between points.

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Compute the (n, m) matrix of k(x_i, z_j), for float64 arrays of (n, d) and (m, d)."""
        raise OptionError(
            f"{type(self).__name__} must define __call__(x, z), which returns the kernel's matrix."
        )

    def matrix(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Call the kernel in float64, and check the result, since the kernel may be a user's."""
        require_memory(
            _MATRIX_BYTES * len(x) * len(z),
            f"The kernel's matrix between {len(x):,} and {len(z):,} points",
            "Use fewer landmarks (n_components, --n-components), "
            "or run where there is more memory.",
        )
        values = np.asarray(self(np.asarray(x, np.float64), np.asarray(z, np.float64)), np.float64)
        if values.shape != (len(x), len(z)):
            raise OptionError(
                f"{type(self).__name__} returned shape {values.shape} for {len(x)} and {len(z)} "
                "points. A kernel returns the matrix with a row for each x and a column for each z."
            )
        return self.checked(values)

    def between(self, x: np.ndarray, z: np.ndarray, dtype: str) -> np.ndarray:
        """Compute the kernel's (n, m) matrix as fast as the precision ``dtype`` allows."""
        return self.matrix(x, z)

    def columns_of(self, x: np.ndarray) -> Callable[[int], np.ndarray]:
        """Make a function that computes column j of the Gram matrix of x, as (n,)."""
        return lambda j: self.matrix(x, x[j : j + 1])[:, 0]

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        """Compute k(x_i, x_i) for (n, d) points, as (n,)."""
        starts = range(0, len(x), _DIAGONAL_TILE_ROWS)
        tiles = [x[start : start + _DIAGONAL_TILE_ROWS] for start in starts]
        return np.concatenate([np.diagonal(self.matrix(tile, tile)) for tile in tiles])

    def checked(self, values: np.ndarray) -> np.ndarray:
        """Return the kernel's values, or raise if one is not finite."""
        if not np.isfinite(values).all():
            raise DataError(
                f"{self} gave NaN or an infinite value on this data. "
                "Rescale the data, or mend the kernel."
            )
        return values

    # Sums between bags.

    def pair_sums(self, left: Block, right: Block, dtype: DTypeLike) -> np.ndarray:
        """Compute the kernel between bags, Σ a_i b_j E k(x_i, z_j), with a and b the weights.

        The result is (left bags, right bags) in float64. ``dtype`` is the precision of single
        values.
        """
        return self.pair_sums_at_scales(left, right, (1.0,), dtype)[0]

    def sums_against(
        self, points: np.ndarray, dtype: DTypeLike, *, round_alike: bool = False
    ) -> Callable[[Block], np.ndarray]:
        """Make a function that gives any block's ``pair_sums`` with these (m, d) single points.

        A kernel with a compiled loop lays the points out only once. With ``round_alike``, even
        small blocks take that loop, for a caller that would magnify a change of rounding.
        """
        return partial(self.pair_sums, right=Block.from_points(points), dtype=dtype)

    def pair_sums_at_scales(
        self, left: Block, right: Block, scales: Sequence[float], dtype: DTypeLike
    ) -> np.ndarray:
        """Compute ``pair_sums`` at multiples of the lengthscale, as (scales, left, right bags)."""
        if left.words is not None:

            def side_by_side(words: Block) -> np.ndarray:
                return np.hstack(list(self.pair_sums_at_scales(words, right, scales, dtype)))

            sums = left.through_words(side_by_side)
            return sums.reshape(left.n_bags, len(scales), right.n_bags).transpose(1, 0, 2)
        if right.words is not None:
            return self.pair_sums_at_scales(right, left, scales, dtype).transpose(0, 2, 1)
        if left.covariances is None and right.covariances is None:
            return self._point_sums(left, right, scales, dtype)
        self.require_gaussian_formula()
        by_scale = [
            tiled_sums(self.rescaled(scale)._gaussian_matrix, left, right, _GAUSSIAN_TILE_ROWS)
            for scale in scales
        ]
        return self.checked(np.stack(by_scale))

    def _point_sums(
        self, left: Block, right: Block, scales: Sequence[float], dtype: DTypeLike
    ) -> np.ndarray:
        """Compute ``pair_sums_at_scales`` for plain points. A compiled kernel overrides this."""
        return np.stack(
            [tiled_sums(self.rescaled(scale)._point_matrix, left, right) for scale in scales]
        )

    def _point_matrix(self, left: Block, right: Block) -> np.ndarray:
        return self.matrix(left.points, right.points)

    def _gaussian_matrix(self, left: Block, right: Block) -> np.ndarray:
        """Compute E k(x, z) for each pair of rows, of which one side or both are Gaussians."""
        raise NotImplementedError

    # Identity and storage.

    def is_compatible(self, fitted: Self) -> bool:
        """Tell whether ``fitted`` is something that fitting this kernel could give."""
        automatic = [name for name, value in self.get_params().items() if _is_automatic(value)]
        automatic += self._fitted_fields()
        return self.identity(automatic) == fitted.identity(automatic)

    def identity(self, ignoring: Sequence[str] = ()) -> str:
        """Fingerprint the kernel and its parameters, other than those named in ``ignoring``."""
        params = self.get_params()
        # A name vouches that the parameters say everything, and stores rely on it.
        # Without one, all else counts too.
        if self.name is None:
            # A field that ``fit`` sets has no value until then.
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
        """List the dataclass fields that count in comparisons, but are not in the constructor."""
        if not dataclasses.is_dataclass(self):
            return []
        return [
            field.name for field in dataclasses.fields(self) if field.compare and not field.init
        ]

    def to_json(self) -> dict[str, Any]:
        """Give the kernel's name and parameters. Raise unless they make the same kernel again."""
        if not self.name:
            raise _storage_error(self, "it has no name")
        try:
            text = json.dumps({"name": self.name, "params": self.get_params()}, default=_as_number)
            description = json.loads(text)
            comes_back = self.from_json(description).identity() == self.identity()
        except (TypeError, ValueError):
            reason = "its parameters are not JSON values that its constructor takes"
            raise _storage_error(self, reason) from None
        if not comes_back:
            raise _storage_error(self, "it changes")
        return description

    @staticmethod
    def from_json(description: dict[str, Any]) -> "Kernel":
        """Make the kernel that ``to_json`` described."""
        return kernel_class_named(description["name"])(**description["params"])


def _storage_error(kernel: Kernel, reason: str) -> OptionError:
    class_name = type(kernel).__name__
    return OptionError(
        f"The kernel {class_name} cannot be stored, because {reason}. Declare it as a frozen "
        f"dataclass, `class {class_name}(kmedist.Kernel, name=...)`, of numbers, text and lists."
    )


def _is_automatic(value: object) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _as_number(value: object) -> object:
    """Convert a NumPy scalar to the Python one, for ``json.dumps``."""
    if not isinstance(value, np.generic):
        raise TypeError
    return value.item()


def register(name: str, kernel_class: type[Kernel]) -> None:
    """Record a kernel's class. Only the same class, defined again, may take over a name."""
    holder = KERNEL_CLASSES.get(name, kernel_class)
    has_same_name = holder.__qualname__ == kernel_class.__qualname__
    has_same_origin = is_built_in(holder) == is_built_in(kernel_class)
    if name == "auto" or not (has_same_name and has_same_origin):
        raise OptionError(
            f"The kernel name {name!r} is taken. Give {kernel_class.__name__} another."
        )
    KERNEL_CLASSES[name] = kernel_class


def is_built_in(kernel_class: type[Kernel]) -> bool:
    """Tell whether kmedist defines a kernel. The example in ``Kernel``'s docstring is not one."""
    module = kernel_class.__module__
    return module.startswith("kmedist.") and module != __name__


def kernel_class_named(name: str) -> type[Kernel]:
    """Look up the class that is registered under exactly this name."""
    if name not in KERNEL_CLASSES:
        raise OptionError(
            f"There is no kernel named {name!r}. The kernels are {listing(KERNEL_CLASSES)}; "
            "for one of your own, import the module that defines it first."
        )
    return KERNEL_CLASSES[name]


def as_kernel(kernel: object, fixed: Kernel | None = None) -> Kernel:
    """Turn a name or a ``Kernel`` into a kernel.

    ``fixed`` is any fitted kernel that the data has already, as embeddings do. It is then the
    result, and an argument that conflicts with it is refused.
    """
    if isinstance(kernel, str):
        if kernel == "auto":
            return fixed or kernel_class_named("rbf")()
        name = kernel if kernel in KERNEL_CLASSES else kernel.lower()
        kernel = kernel_class_named(name)()
    if not isinstance(kernel, Kernel):
        raise OptionError(
            f"A kernel is a name such as 'rbf', or an object such as RBF(), not {kernel!r}. "
            "For your own, subclass kmedist.Kernel."
        )
    if fixed is not None and not kernel.is_compatible(fixed):
        raise OptionError(
            f"The kernel {kernel} conflicts with {fixed}, which is already fixed here. "
            "Leave the kernel at 'auto', or start again from the raw data."
        )
    return fixed or kernel
