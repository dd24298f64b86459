"""A fitted stack: the weighted sum of the members that carry any weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from kmedist.data.bag_table import Header
from kmedist.data.collection import Collection
from kmedist.data.covariates import Covariates
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import Embeddings
from kmedist.data.space import Space
from kmedist.errors import DataError
from kmedist.kernels.features.views import Views
from kmedist.kernels.kernel import Kernel
from kmedist.kernels.stationary import RBF
from kmedist.learn.explain.tangents import Tangent, TangentSum, view_tangent
from kmedist.learn.machine import Machine, ScoringPlan, embedding_rows
from kmedist.learn.stack.bases import Basis, PointBasis, ViewBasis, split_by_basis
from kmedist.store.generation import Generation
from kmedist.summary import Facts
from kmedist.typing import Array

# Novelty compares bags by this view, so every stack reads it.
SHAPE_VIEW = "shape_standard"
# The name of the member that learns from the covariates alone.
COVARIATES = "covariates"


@dataclass(frozen=True, eq=False)
class StackMachine(Machine):
    """``coef`` is (machines, functions), with the functions of each of the ``bases`` in turn.

    ``members`` has the ``view``, held-out ``loss``, ``weight`` and ``sees`` of every member.
    """

    space: Space
    bases: list[Basis]
    coef: np.ndarray
    members: pd.DataFrame

    route = "stack"

    @property
    def level2(self) -> Kernel:
        return RBF()

    @cached_property
    def views(self) -> Views:
        """The views that it reads, which may be fewer than its space has."""
        bases = [basis for basis in self.bases if isinstance(basis, ViewBasis)]
        names = [name for basis in bases for name in basis.view_names]
        return self.space.features.only(dict.fromkeys(names))

    def _view_terms(self, coef: np.ndarray) -> list[tuple[ViewBasis, np.ndarray]]:
        terms = split_by_basis(self.bases, coef)
        return [(basis, own) for basis, own in terms if isinstance(basis, ViewBasis)]

    def _point_terms(self, coef: np.ndarray) -> list[tuple[PointBasis, np.ndarray]]:
        terms = split_by_basis(self.bases, coef)
        return [(basis, own) for basis, own in terms if isinstance(basis, PointBasis)]

    def embedded(self, bags: Collection) -> tuple[Array, Views]:
        """Give the bags' embeddings, and the views that those hold."""
        if isinstance(bags, Embeddings):
            self.space.require_same(bags.space)
            return bags.values, bags.features
        if isinstance(bags, Distributions):
            return embedding_rows(bags, self.views), self.views
        raise DataError("This model reads views, and not a Gram matrix. Give it the bags.")

    def plan_scoring(self, bags: Collection) -> ScoringPlan:
        rows, views = self.embedded(bags)
        terms = self._view_terms(self.coef)
        read = {basis.view_names for basis, _ in terms} | {(SHAPE_VIEW,)}
        columns = {names: views.columns_of(names) for names in read}
        return ScoringPlan(rows, partial(_score_views, terms, columns))

    @property
    def needs_points(self) -> bool:
        return any(isinstance(basis, PointBasis) for basis in self.bases)

    def score_points(self, bags: Collection) -> np.ndarray:
        if not isinstance(bags, Distributions):
            raise DataError(
                "Some of this model's members read the points, which embeddings do not hold. Give "
                "it the bags; or fit it on the stored views, which leaves those members out."
            )
        terms = self._point_terms(self.coef)
        return np.sum([basis(bags) @ coef.T for basis, coef in terms], axis=0)

    def tangent(self, bags: Distributions, coef: np.ndarray) -> Tangent:
        parts = [basis.tangent(bags, own) for basis, own in self._point_terms(coef)]
        of_views = view_tangent(self.views, bags, partial(self.gradients, coef))
        return TangentSum([of_views, *(part for part in parts if part is not None)])

    def gradients(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """Differentiate each bag's score, under its row of ``coef``, by its ``views``."""
        gradients = np.zeros(embeddings.shape)
        for basis, own in self._view_terms(coef):
            columns = self.views.columns_of(basis.view_names)
            gradients[:, columns] += basis.gradients(own, embeddings[:, columns])
        return gradients

    def facts(self) -> Facts:
        return {}

    def _bases_header(self) -> Header:
        attributes, arrays = self.space.header()
        attributes |= {"route": self.route, "stack": []}
        for position, basis in enumerate(self.bases):
            basis_attributes, basis_arrays = basis.header(f"stack_{position}_")
            attributes["stack"].append(basis_attributes)
            arrays |= basis_arrays
        return attributes, arrays

    def header(self) -> Header:
        attributes, arrays = self._bases_header()
        # The space and the covariates name the ridge members, so only the others are listed, last.
        is_further = ~self.members["view"].isin([*self.space.features.member_names, COVARIATES])
        further = self.members[is_further]
        attributes["further_members"] = further[["view", "sees"]].to_numpy().tolist()
        members = pd.concat([self.members[~is_further], further])
        return attributes, arrays | {
            "coef": (self.coef, ("machine", "feature")),
            "view_losses": (members["loss"].to_numpy(), ("view",)),
            "view_weights": (members["weight"].to_numpy(), ("view",)),
        }

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        space = Space.from_store(stored)
        sees = describe_ridge_members(space, Covariates.from_store(stored))
        sees |= dict(stored.attributes["further_members"])
        losses = stored.arrays["view_losses"].read()
        return cls(
            space,
            [Basis.from_store(stored, attributes) for attributes in stored.attributes["stack"]],
            stored.arrays["coef"].read(),
            member_table(sees, losses, stored.arrays["view_weights"].read()),
        )


def describe_ridge_members(space: Space, covariates: Covariates | None) -> dict[str, str]:
    """Say what each view's member sees, and then the one on any covariates, by their names."""
    sees = {name: space.features.views[name].description for name in space.features.member_names}
    if covariates is not None:
        sees[COVARIATES] = f"the covariates alone: {', '.join(covariates.names)}"
    return sees


def member_table(sees: dict[str, str], losses: np.ndarray, weights: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(
        {"view": list(sees), "loss": losses, "weight": weights, "sees": list(sees.values())}
    )


def heaviest_first(members: pd.DataFrame) -> pd.DataFrame:
    return members.sort_values(["weight", "loss"], ascending=[False, True], ignore_index=True)


def mean_members(tables: Sequence[pd.DataFrame]) -> pd.DataFrame | None:
    """Average several stacks' tables of members. Return None if there are none."""
    if not tables:
        return None
    by_view = pd.concat(tables).groupby("view", as_index=False, sort=False)
    means = by_view.agg({"loss": "mean", "weight": "sum", "sees": "first"})
    # A stack that lacks a member gives it no weight.
    means["weight"] /= len(tables)
    return heaviest_first(means)


def _score_views(
    terms: list[tuple[ViewBasis, np.ndarray]],
    columns: Mapping[tuple[str, ...], slice | np.ndarray],
    embeddings: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    views = {names: embeddings[:, own] for names, own in columns.items()}
    scores = [basis(views[basis.view_names]) @ coef.T for basis, coef in terms]
    return np.sum(scores, axis=0), views[(SHAPE_VIEW,)]
