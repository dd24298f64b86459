"""One member of a stack: a ridge machine on a view and any covariates, or on those alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from kmedist.data.covariates import Covariates
from kmedist.machines.stack.design import Examples
from kmedist.machines.stack.machine import ViewBasis
from kmedist.solvers.ridge import RidgePath, RidgeSums

# Held-out bags choose one of these factors on the covariates' features, so that a penalty that
# suits the view neither stifles the covariates nor lets them fit noise.
_COVARIATE_FACTORS = (0.1, 0.5, 2.5)


@dataclass(frozen=True, eq=False)
class Member:
    """The functions that a member is linear in. ``whitening`` turns those of its view, if it has
    one, to Nyström features.
    """

    basis: ViewBasis | None
    whitening: np.ndarray
    covariates: Covariates | None

    def __call__(self, embeddings: np.ndarray, covariate_values: np.ndarray | None) -> np.ndarray:
        if self.covariates is None or covariate_values is None:
            assert self.basis is not None
            return self.basis(embeddings)
        features = self.covariates.features(covariate_values)
        if self.basis is None:
            return features
        values = self.basis(embeddings)
        return np.hstack([values, features], dtype=values.dtype)

    def transform(self, width: int) -> np.ndarray:
        """The matrix from its ``width`` values to its features."""
        return linalg.block_diag(self.whitening, np.eye(width - len(self.whitening)))

    def candidate_factors(self, n_features: int) -> list[np.ndarray]:
        """Each way in which its features may be scaled before they are penalised."""
        if self.covariates is None:
            return [np.ones(n_features)]
        if self.basis is None:
            return self.covariates.emphases()
        is_of_view = np.arange(n_features) < self.whitening.shape[1]
        return [np.where(is_of_view, 1, factor) for factor in _COVARIATE_FACTORS]


@dataclass(frozen=True, eq=False)
class Validation:
    """The validation sample's examples and cells, and the weights that its bags stand for."""

    examples: Examples
    cells: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class MemberFit:
    """A member's machines at their best penalties.

    Each array has a row for each target. ``residuals`` are the sample's, held out, and ``losses``
    those of the target's set.
    """

    basis: ViewBasis | None
    coef: np.ndarray
    intercepts: np.ndarray
    residuals: np.ndarray
    losses: np.ndarray

    @property
    def view_coef(self) -> np.ndarray:
        return self.coef[:, : self._n_landmarks]

    @property
    def covariate_coef(self) -> np.ndarray:
        return self.coef[:, self._n_landmarks :]

    @property
    def _n_landmarks(self) -> int:
        return 0 if self.basis is None else len(self.basis.landmarks)


def block_sums(
    member: Member, embeddings: np.ndarray, block: tuple[Examples, np.ndarray], columns: slice
) -> dict[int, RidgeSums]:
    """The sums of each cell in a block of bags, given its examples and their cells."""
    examples, cells = block
    sums = {}
    for cell in np.unique(cells[cells >= 0]).tolist():
        rows = np.flatnonzero(cells == cell)
        part = examples.take(rows)
        values = member(embeddings[rows, columns], part.covariates)
        sums[cell] = RidgeSums.of(values, part.targets, part.weights)
    return sums


def add_by_cell(*parts: dict[int, RidgeSums]) -> dict[int, RidgeSums]:
    cells = sorted({cell for part in parts for cell in part})
    return {cell: RidgeSums.total([part[cell] for part in parts if cell in part]) for cell in cells}


def solve_member(
    member: Member,
    cell_sums: dict[int, RidgeSums],
    embeddings: np.ndarray,
    validation: Validation,
    fits: list[list[int]],
    refits: bool,
    penalties: np.ndarray,
) -> list[MemberFit]:
    """A member's machines for each fit, given the cells that it trains on."""
    values = member(embeddings, validation.examples.covariates)
    transform = member.transform(values.shape[1])
    features = values @ transform
    cell_sums = {cell: part.transformed(transform) for cell, part in cell_sums.items()}
    candidates = []
    for factors in member.candidate_factors(features.shape[1]):
        sums = {cell: part.scaled(factors) for cell, part in cell_sums.items()}
        problem = _Problem(
            member, transform * factors, sums, features * factors, validation, penalties
        )
        candidates.append([problem.fit(cells, refits) for cells in fits])
    return [_best_of(member_fits) for member_fits in zip(*candidates, strict=True)]


@dataclass(frozen=True, eq=False)
class _Problem:
    """Each cell's sums, and the validation sample's rows, in the features of one ``transform``."""

    member: Member
    transform: np.ndarray
    sums: dict[int, RidgeSums]
    features: np.ndarray
    validation: Validation
    penalties: np.ndarray

    def _path_on(self, cells: Sequence[int]) -> RidgePath:
        return RidgePath(RidgeSums.total([self.sums[cell] for cell in cells]), self.penalties)

    def fit(self, cells: list[int], refits: bool) -> MemberFit:
        """With ``refits`` each of the cells is held out in turn, and otherwise each group."""
        validation = self.validation
        rows = np.flatnonzero(np.isin(validation.cells, cells))
        examples = validation.examples.take(rows)
        x = self.features[rows]
        y = examples.targets
        path = self._path_on(cells)
        if refits:
            residuals = np.empty((len(self.penalties), *y.shape))
            for cell in cells:
                test = validation.cells[rows] == cell
                others = [other for other in cells if other != cell]
                residuals[:, test] = self._path_on(others).residuals(x[test], y[test])
        else:
            residuals = path.held_out_residuals(x, y, examples.weights, examples.groups)

        losses = validation.weights[rows] @ np.square(residuals)
        set_losses = losses.reshape(len(losses), -1, examples.set_size).sum(axis=2)
        choices = np.repeat(set_losses.argmin(axis=0), examples.set_size)
        coef, intercepts = path.solution(choices)
        return MemberFit(
            self.member.basis,
            coef @ self.transform.T,
            intercepts,
            residuals[choices, :, np.arange(len(choices))],
            np.repeat(set_losses.min(axis=0), examples.set_size),
        )


def _best_of(fits: Sequence[MemberFit]) -> MemberFit:
    """For each target, the machine with the least loss."""
    if len(fits) == 1:
        return fits[0]
    best = np.argmin([fit.losses for fit in fits], axis=0)

    def chosen(name: str) -> np.ndarray:
        return np.array([getattr(fit, name) for fit in fits])[best, np.arange(len(best))]

    return MemberFit(fits[0].basis, *map(chosen, ("coef", "intercepts", "residuals", "losses")))
