"""``FeatureMap``, the base class of explicit features, and the exact map of the linear kernel."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from kmedist.errors import OptionError, check_integer, listing
from kmedist.hashing import fingerprint
from kmedist.kernels.blocks import Block
from kmedist.kernels.kernel import Kernel, Settings
from kmedist.kernels.memory import require_memory

FEATURE_MAP_CLASSES: dict[str, type["FeatureMap"]] = {}
MAX_COMPONENTS = 2**20


class DropsCaches:
    """A base whose copies and pickles leave out the values of its cached properties."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


@dataclass(frozen=True)
class FeatureMap(Settings, DropsCaches):
    """The base of explicit maps φ with ⟨φ(x), φ(z)⟩ ≈ k(x, z).

    A bag's embedding is ``finish`` of the total of its parts' ``sums``.
    ``fit`` returns a copy that holds the kernel, the precision and the fitted arrays.
    """

    name: ClassVar[str]
    # Its features are made of kernel values at up to ``n_components`` landmarks.
    uses_landmarks: ClassVar[bool] = False
    # It suits only a kernel that ``has_spectrum``.
    needs_spectrum: ClassVar[bool] = False
    # A bag's embedding is the mean of its points' features, which approximate the map's kernel.
    is_mean_embedding: ClassVar[bool] = True

    n_components: int = 1024
    kernel: Any = field(default=None, init=False, repr=False, compare=False)
    dtype: str = field(default="float32", init=False, repr=False, compare=False)
    arrays: dict[str, np.ndarray] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    identity: str | None = field(default=None, init=False, repr=False)

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        FEATURE_MAP_CLASSES[name] = cls

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_components", check_integer("n_components", self.n_components))
        if self.n_components > MAX_COMPONENTS:
            raise OptionError(
                f"n_components can be at most {MAX_COMPONENTS:,}, not {self.n_components:,}."
            )

    @property
    def is_fitted(self) -> bool:
        return self.identity is not None

    @property
    def min_sample_size(self) -> int:
        """How many points ``fit`` should be given, where the data has so many."""
        return 0

    @property
    def max_bags_at_once(self) -> int | None:
        """The most bags whose ``sums`` one task should hold, or None for no special limit."""
        return None

    @property
    def lipschitz_constant(self) -> float:
        """The steepest slope of a function of norm 1, in the kernel's ``lipschitz_units``."""
        return 1.0

    def level2_gradient(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """Differentiate ⟨coef_i, φ(μ)⟩ by μ at each row's embedding, as (rows, columns)."""
        raise NotImplementedError

    def fit(
        self, kernel: Kernel, points: np.ndarray, weights: np.ndarray, seed: int, dtype: str
    ) -> Self:
        """Return a copy fitted to (n, d) points with (n,) weights, under a fitted kernel."""
        raise NotImplementedError

    def fit_in_any_basis(
        self,
        kernel: Kernel,
        points: np.ndarray,
        weights: np.ndarray,
        seed: int,
        dtype: str,
        is_summary: np.ndarray | None = None,
    ) -> Self:
        """Do as ``fit`` does, perhaps faster, for features that no user sees.

        Rounding may rotate these features, though it leaves their inner products alone.
        ``is_summary``, of shape (n,), marks the points that stand for many rows each, such as the
        embeddings of large bags. The map may store those as they are.
        """
        return self.fit(kernel, points, weights, seed, dtype)

    def sums(self, block: Block) -> np.ndarray:
        """Compute the additive part of each bag's embedding, as (bags, ``sum_width``)."""
        raise NotImplementedError

    @property
    def sum_width(self) -> int:
        """The number of columns that ``sums`` gives."""
        return self.n_components

    @property
    def n_columns(self) -> int:
        """The number of columns that the fitted map takes."""
        raise NotImplementedError

    def finish(self, sums: np.ndarray) -> np.ndarray:
        """Turn whole bags' ``sums`` into their embeddings."""
        return sums.astype(self.dtype, copy=False)

    def embed(self, block: Block) -> np.ndarray:
        """Compute the embeddings of a block of whole bags, as (bags, ``n_components``)."""
        return self.finish(self.sums(block))

    def _require_memory_for(self, n_bags: int) -> None:
        """Refuse unless the features of so many bags fit in memory, beside a copy in float64."""
        n_bytes = n_bags * self.n_components * (np.dtype(self.dtype).itemsize + 8)
        require_memory(n_bytes, f"{self.n_components:,} features for {n_bags:,} bags at a time")

    def embed_roughly(self, block: Block) -> np.ndarray:
        """Do as ``embed`` does, perhaps faster, with rounding that may vary with the block.

        That suits features that are only trained on.
        """
        return self.embed(block)

    def on_sums(self, vectors: np.ndarray) -> np.ndarray:
        """Turn (k, ``n_components``) coefficients on the features into ones on the ``sums``.

        Scores are then products with the sums, and need no ``finish``.
        """
        return vectors

    def trimmed(self) -> Self:
        """Give the same map without the features that are always zero."""
        return self

    def is_compatible(self, fitted: "FeatureMap") -> bool:
        """Tell whether ``fitted`` is something that fitting this map could give."""
        if self.is_fitted:
            return self == fitted
        if type(self) is not type(fitted):
            return False
        fitted_params = fitted.get_params()
        return all(
            value in ("auto", fitted_params[name]) for name, value in self.get_params().items()
        )

    def with_fitted_state(self, kernel: Kernel, dtype: str, **arrays: np.ndarray) -> Self:
        """Make a fitted copy, which holds this kernel, this precision and these arrays."""
        identity = fingerprint(self.name, self.get_params(), kernel.identity(), arrays)
        fitted = copy.copy(self)
        state = {"kernel": kernel, "dtype": dtype, "arrays": arrays, "identity": identity}
        for name, value in state.items():
            object.__setattr__(fitted, name, value)
        return fitted

    def to_json(self) -> dict[str, Any]:
        """Describe the map. The description names the fitted arrays, but leaves them out."""
        description: dict[str, Any] = {"name": self.name, "params": self.get_params()}
        if self.is_fitted:
            description |= {
                "kernel": self.kernel.to_json(),
                "dtype": self.dtype,
                "arrays": sorted(self.arrays),
            }
        return description

    @staticmethod
    def from_json(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> "FeatureMap":
        """Make the map that ``to_json`` described, given the arrays that it named."""
        features = FEATURE_MAP_CLASSES[description["name"]](**description["params"])
        if "kernel" not in description:
            return features
        return features.with_fitted_state(
            Kernel.from_json(description["kernel"]), description["dtype"], **arrays
        )


@dataclass(frozen=True)
class Identity(FeatureMap, name="identity"):
    """φ(x) = x, which is exact for the linear kernel."""

    def fit(
        self, kernel: Kernel, points: np.ndarray, weights: np.ndarray, seed: int, dtype: str
    ) -> Self:
        return self.with_params(n_components=points.shape[1]).with_fitted_state(kernel, dtype)

    def sums(self, block: Block) -> np.ndarray:
        return block.sums()

    @property
    def n_columns(self) -> int:
        return self.n_components


def is_exact(features: object) -> bool:
    """Tell whether a ``features`` argument asks for the exact kernel: None or "exact"."""
    return features is None or (isinstance(features, str) and features.lower() == "exact")


def as_feature_map(features: object) -> FeatureMap | None:
    """Turn an argument into a feature map, or None for "auto"."""
    names = {"auto": None} | {
        name: FEATURE_MAP_CLASSES[name]() for name in ("random", "nystrom", "views")
    }
    if isinstance(features, FeatureMap):
        return features
    if isinstance(features, str) and features.lower() in names:
        return names[features.lower()]
    raise OptionError(
        f"A feature map is {listing(names)}, RandomFeatures(...) or Nystrom(...), "
        f"not {features!r}. For the exact kernel, pass features='exact' to gram or an estimator."
    )
