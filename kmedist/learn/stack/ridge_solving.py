"""What a worker does for one ridge member: its features, their sums, and its best penalty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from kmedist.compute.graphs import sum_parts
from kmedist.data.covariates import Covariates
from kmedist.embedding.small_bags import distinct_bags
from kmedist.kernels.features.nystrom import Nystrom
from kmedist.kernels.stationary import RBF
from kmedist.learn.stack.bases import Basis, LandmarkBasis
from kmedist.learn.stack.members import Examples, MemberFit
from kmedist.solvers.ridge import RidgePath, RidgeSums

# Held-out bags choose one of these factors on the covariates' features, so that a penalty that
# suits the view neither stifles the covariates nor lets them fit noise.
_COVARIATE_FACTORS = (0.1, 0.5, 2.5)


class RidgeRows(NamedTuple):
    """Some bags' examples, their ``Covariates.values`` if there are any, and their parts."""

    examples: Examples
    covariates: np.ndarray | None
    parts: np.ndarray

    def take(self, rows: slice) -> "RidgeRows":
        covariates = None if self.covariates is None else self.covariates[rows]
        return RidgeRows(self.examples.take(rows), covariates, self.parts[rows])


@dataclass(frozen=True, eq=False)
class RidgeFeatures:
    """The functions that a ridge member is linear in: a view's ``basis``, covariates, or both.

    ``whitening`` turns the basis's values into Nyström features.
    """

    basis: LandmarkBasis | None
    whitening: np.ndarray
    covariates: Covariates | None

    @classmethod
    def fit(
        cls,
        embeddings: np.ndarray,
        view: str,
        weights: np.ndarray,
        is_summary: np.ndarray,
        n_landmarks: int,
        covariates: Covariates | None,
        seed: int,
        dtype: str,
    ) -> Self:
        """Choose the lengthscale and the landmark bags from one view of a sample of bags."""
        points, weights, is_summary = distinct_bags(embeddings, weights, is_summary)
        kernel = RBF().fit_isotropic(points, weights)
        nystrom = Nystrom(n_landmarks)
        arrays = nystrom.fit_in_any_basis(
            kernel, points, weights, seed, "float32", is_summary
        ).arrays
        landmarks = arrays["landmarks"].astype(embeddings.dtype)
        basis = LandmarkBasis(view, float(kernel.lengthscales(1)[0]), landmarks, dtype)
        return cls(basis, arrays["whitening"], covariates)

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
        """Make the matrix that turns its ``width`` values into the features to penalise."""
        return linalg.block_diag(self.whitening, np.eye(width - len(self.whitening)))

    def candidate_factors(self, n_features: int) -> list[np.ndarray]:
        """List each way in which its features may be scaled before they are penalised."""
        if self.covariates is None:
            return [np.ones(n_features)]
        if self.basis is None:
            return self.covariates.emphases()
        is_of_view = np.arange(n_features) < self.whitening.shape[1]
        return [np.where(is_of_view, 1, factor) for factor in _COVARIATE_FACTORS]


def block_sums(
    embeddings: np.ndarray, block: RidgeRows, *members: RidgeFeatures, columns: list[slice]
) -> list[dict[int, RidgeSums]]:
    """Sum each part of a block of bags, for each member, which reads its own ``columns``."""
    sums: list[dict[int, RidgeSums]] = [{} for _ in members]
    for part in np.unique(block.parts[block.parts >= 0]).tolist():
        rows = np.flatnonzero(block.parts == part)
        examples = block.examples.take(rows)
        covariates = None if block.covariates is None else block.covariates[rows]
        for own_sums, features, own_columns in zip(sums, members, columns, strict=True):
            values = features(embeddings[rows, own_columns], covariates)
            own_sums[part] = RidgeSums.from_rows(values, examples.targets, examples.weights)
    return sums


class _Solution(NamedTuple):
    """A ridge fit at its best penalties. Each array has a row for each target."""

    coef: np.ndarray
    intercepts: np.ndarray
    residuals: np.ndarray
    losses: np.ndarray


def solve_member(
    member: RidgeFeatures,
    sums: dict[int, RidgeSums],
    embeddings: np.ndarray,
    sample: RidgeRows,
    sample_weights: np.ndarray,
    fits: list[list[int]],
    refits: bool,
    penalties: np.ndarray,
) -> list[MemberFit]:
    """Fit a member on each list of parts in ``fits``, at the penalty that suits held-out bags.

    ``embeddings`` are the validation ``sample``'s. With ``refits`` each part is held out in turn,
    and otherwise each group.
    """
    values = member(embeddings, sample.covariates)
    transform = member.transform(values.shape[1])
    features = values @ transform
    sums = {part: each.transformed(transform) for part, each in sums.items()}
    candidates = []
    for factors in member.candidate_factors(features.shape[1]):
        scaled_sums = {part: each.scaled(factors) for part, each in sums.items()}
        problem = _RidgeProblem(scaled_sums, features * factors, sample, sample_weights, penalties)
        solutions = [problem.solve(parts, refits) for parts in fits]
        to_values = (transform * factors).T
        candidates.append([each._replace(coef=each.coef @ to_values) for each in solutions])
    return [_best_fit(member, solutions) for solutions in zip(*candidates, strict=True)]


@dataclass(frozen=True, eq=False)
class _RidgeProblem:
    """Each part's sums, and the validation sample's ``features``, in one scaling."""

    sums: dict[int, RidgeSums]
    features: np.ndarray
    sample: RidgeRows
    sample_weights: np.ndarray
    penalties: np.ndarray

    def _path_on(self, parts: Sequence[int]) -> RidgePath:
        return RidgePath(sum_parts(*(self.sums[part] for part in parts)), self.penalties)

    def solve(self, parts: list[int], refits: bool) -> _Solution:
        rows = np.flatnonzero(np.isin(self.sample.parts, parts))
        examples = self.sample.examples.take(rows)
        x = self.features[rows]
        y = examples.targets
        path = self._path_on(parts)
        if refits:
            residuals = np.empty((len(self.penalties), *y.shape))
            for part in parts:
                test = self.sample.parts[rows] == part
                others = [other for other in parts if other != part]
                residuals[:, test] = self._path_on(others).residuals(x[test], y[test])
        else:
            residuals = path.held_out_residuals(x, y, examples.weights, examples.groups)
        losses = np.einsum("n,pnk,pnk->pk", self.sample_weights[rows], residuals, residuals)
        set_losses = losses.reshape(len(losses), -1, examples.set_size).sum(axis=2)
        choices = np.repeat(set_losses.argmin(axis=0), examples.set_size)
        coef, intercepts = path.solution(choices)
        return _Solution(
            coef,
            intercepts,
            residuals[choices, :, np.arange(len(choices))],
            np.repeat(set_losses.min(axis=0), examples.set_size),
        )


def _best_fit(member: RidgeFeatures, candidates: Sequence[_Solution]) -> MemberFit:
    """Take each target's solution from the candidate with the least loss."""
    best = np.argmin([each.losses for each in candidates], axis=0)
    targets = np.arange(len(best))
    coef, intercepts, residuals, _ = (
        np.array(field)[best, targets] for field in zip(*candidates, strict=True)
    )
    bases: list[Basis] = [] if member.basis is None else [member.basis]
    width = sum(basis.width for basis in bases)
    covariate_coef = None if member.covariates is None else coef[:, width:]
    return MemberFit(bases, coef[:, :width], intercepts, residuals, covariate_coef)
