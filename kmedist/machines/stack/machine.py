"""A fitted stack: the sum of a kernel machine on each view that carries any weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import dask.array as da
import numpy as np

from kmedist.compute.graphs import map_rows, take_columns
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import Header
from kmedist.data.covariates import Covariates
from kmedist.data.space import Space, conform
from kmedist.embedding.embed import plan_embedding
from kmedist.errors import DataError
from kmedist.kernels import RBF, Block
from kmedist.kernels.features import Views
from kmedist.kernels.features.feature_map import DropsCaches
from kmedist.store.generation import Generation

SHAPE_VIEW = "shape_standard"


@dataclass(frozen=True, eq=False)
class ViewBasis(DropsCaches):
    """The functions that one view's machine is linear in: an RBF kernel at landmark bags."""

    view: str
    kernel: RBF
    landmarks: np.ndarray
    dtype: str

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return self._landmark_sums(Block.from_points(embeddings))

    @cached_property
    def _landmark_sums(self) -> Callable[[Block], np.ndarray]:
        return self.kernel.sums_against(self.landmarks, self.dtype)

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """For each row, the gradient of Σ_j coef_j k(μ, landmark_j) at μ = its embedding."""
        terms = coef * self(embeddings) / self.kernel.lengthscales(1)[0] ** 2
        return terms @ self.landmarks - terms.sum(axis=1, keepdims=True) * embeddings


@dataclass(eq=False)
class StackMachine:
    """``coef`` is (machines, landmarks), with the landmarks of each of the ``bases`` in turn.

    ``covariate_coef`` is (machines, features) on any ``covariates``.
    """

    route: ClassVar[str] = "stack"
    level2: ClassVar[RBF] = RBF()

    space: Space
    bases: list[ViewBasis]
    coef: np.ndarray
    covariates: Covariates | None
    covariate_coef: np.ndarray

    @cached_property
    def views(self) -> Views:
        """The views that it reads, which may be fewer than its space has."""
        return self.space.features.only(basis.view for basis in self.bases)

    def scaled(self, factors: np.ndarray) -> Self:
        """The stack with each machine's scores multiplied by a factor."""
        column = factors[:, None]
        return replace(self, coef=column * self.coef, covariate_coef=column * self.covariate_coef)

    def lazy_scores(self, data: Collection) -> tuple[da.Array, da.Array]:
        """The (bags, machines) scores of the points alone; and the bags' shape view."""
        data = conform(data, self.space)
        values: da.Array
        if isinstance(data, Embeddings):
            self.space.require_same(data.space)
            values = data.values
            columns = data.features.columns
        elif isinstance(data, Distributions):
            values, _ = plan_embedding(data, self.views)
            columns = self.views.columns
        else:
            raise DataError("This model reads views, and not a Gram matrix. Give it the bags.")
        scores = map_rows(values, _block_scores, self._terms(columns), len(self.coef), np.float64)
        return scores, take_columns(values, columns[SHAPE_VIEW])

    def block_scores(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """What ``lazy_scores`` gives, for conformed bags that are in memory."""
        values = self.views.embed(block)
        columns = self.views.columns
        return _block_scores(self._terms(columns), values), values[:, columns[SHAPE_VIEW]]

    def _terms(self, columns: Mapping[str, slice]) -> list[tuple[ViewBasis, slice, np.ndarray]]:
        return [
            (basis, columns[basis.view], coef)
            for basis, coef in zip(self.bases, self._by_basis(self.coef), strict=True)
        ]

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """The gradients at some bags' embeddings in ``views``, each with its row of ``coef``."""
        parts = [
            basis.gradients(basis_coef, embeddings[:, self.views.columns[basis.view]])
            for basis, basis_coef in zip(self.bases, self._by_basis(coef), strict=True)
        ]
        return np.hstack(parts)

    def _by_basis(self, coef: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([len(basis.landmarks) for basis in self.bases])
        return np.split(coef, ends[:-1], axis=1)

    def header(self) -> Header:
        """The attributes and arrays that store this machine."""
        attributes, arrays = self.space.header()
        attributes["route"] = self.route
        attributes["stack"] = [
            {"view": basis.view, "lengthscale": basis.kernel.lengthscale, "dtype": basis.dtype}
            for basis in self.bases
        ]
        for basis in self.bases:
            arrays[f"stack_{basis.view}"] = (basis.landmarks, None)
        arrays["coef"] = (self.coef, ("machine", "feature"))
        if self.covariates is not None:
            covariate_attributes, covariate_arrays = self.covariates.header()
            attributes |= covariate_attributes
            arrays |= covariate_arrays | {"covariate_coef": (self.covariate_coef, None)}
        return attributes, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        bases = [
            ViewBasis(
                member["view"],
                RBF(member["lengthscale"]),
                stored.arrays[f"stack_{member['view']}"].read(),
                member["dtype"],
            )
            for member in stored.attributes["stack"]
        ]
        coef = stored.arrays["coef"].read()
        covariates = Covariates.from_store(stored)
        covariate_coef = stored.arrays["covariate_coef"].read() if covariates else coef[:, :0]
        return cls(Space.from_store(stored), bases, coef, covariates, covariate_coef)


def _block_scores(
    terms: list[tuple[ViewBasis, slice, np.ndarray]], embeddings: np.ndarray
) -> np.ndarray:
    scores = [basis(embeddings[:, columns]) @ coef.T for basis, columns, coef in terms]
    return np.sum(scores, axis=0)
