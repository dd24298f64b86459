"""The functions of a bag that a stack is linear in. Each member contributes a *basis* of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np

from kmedist.data.bag_table import Header
from kmedist.data.distributions import Distributions
from kmedist.errors import StoreError
from kmedist.kernels.blocks import Block
from kmedist.kernels.features.feature_map import DropsCaches
from kmedist.kernels.stationary import RBF
from kmedist.learn.explain.tangents import Tangent
from kmedist.store.generation import Generation

# Each kind of basis, by the name that stores give it.
BASES: dict[str, type["Basis"]] = {}


@dataclass(frozen=True, eq=False)
class Basis(DropsCaches, ABC):
    """Some fitted functions of a bag. A kind of basis is a ``ViewBasis`` or a ``PointBasis``.

    It is a frozen dataclass of arrays and JSON values, which is all that storing it takes.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind
            BASES[kind] = cls

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of its functions."""

    def header(self, prefix: str) -> Header:
        """Return the attributes and arrays that store it. The arrays' names get a ``prefix``."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        names = {key: prefix + key for key in values if isinstance(values[key], np.ndarray)}
        arrays = {name: (values.pop(key), None) for key, name in names.items()}
        return {"kind": self.kind, "arrays": names, **values}, arrays

    @staticmethod
    def from_store(stored: Generation, attributes: dict[str, Any]) -> "Basis":
        """Read a basis of any kind, given the attributes from its ``header``."""
        values = dict(attributes)
        kind = values.pop("kind")
        if kind not in BASES:
            raise StoreError(
                f"{stored.store} holds a member of the kind {kind!r}, which this version of "
                "kmedist does not have. Upgrade kmedist."
            )
        arrays = {key: stored.arrays[name].read() for key, name in values.pop("arrays").items()}
        return BASES[kind](**values, **arrays)


@dataclass(frozen=True, eq=False)
class ViewBasis(Basis):
    """Functions of some views of a bag. All such bases share one pass over the points."""

    @property
    @abstractmethod
    def view_names(self) -> tuple[str, ...]:
        """The views whose embeddings it is given, side by side."""

    @abstractmethod
    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        """Turn (bags, the views' width) embeddings into (bags, ``width``) values."""

    @abstractmethod
    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """For each bag, differentiate its row of ``coef`` times the values, by its embedding.

        ``explain`` alone uses this, so a basis that saturates may give an average gradient.
        """


@dataclass(frozen=True, eq=False)
class PointBasis(Basis):
    """Functions of a bag's points, which take a pass of their own."""

    @abstractmethod
    def __call__(self, bags: Distributions) -> np.ndarray:
        """Compute the (bags, ``width``) values."""

    def tangent(self, bags: Distributions, coef: np.ndarray) -> Tangent | None:
        """Linearise for ``explain``. With None, its part of a score is spread over the points."""
        return None


@dataclass(frozen=True, eq=False)
class LandmarkBasis(ViewBasis, kind="landmarks"):
    """An RBF kernel between a bag's view and those of some landmark bags."""

    view: str
    lengthscale: float
    landmarks: np.ndarray
    dtype: str

    @property
    def view_names(self) -> tuple[str, ...]:
        return (self.view,)

    @property
    def width(self) -> int:
        return len(self.landmarks)

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return self._landmark_sums(Block.from_points(embeddings))

    @cached_property
    def _landmark_sums(self) -> Callable[[Block], np.ndarray]:
        return RBF(self.lengthscale).sums_against(self.landmarks, self.dtype)

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        terms = coef * self(embeddings) / self.lengthscale**2
        return terms @ self.landmarks - terms.sum(axis=1, keepdims=True) * embeddings


def split_by_basis(bases: Sequence[Basis], coef: np.ndarray) -> list[tuple[Basis, np.ndarray]]:
    """Pair each basis with its own columns of (rows, the bases' total width) coefficients."""
    bounds = pairwise(accumulate((basis.width for basis in bases), initial=0))
    return [(basis, coef[:, slice(*ends)]) for basis, ends in zip(bases, bounds, strict=True)]
