"""Solving a hinge problem with millions of rows on the few that lie near its margin.

A pilot fit to a sample tells which rows those are. Rows that it puts safely beyond the margin are
left out. Rows well inside the margin are replaced by their mean, since the loss is linear there.
The smaller problem's objective is a lower bound, so one pass over all the rows gives the true
duality gap. Rows that turn out to be misplaced join the working set, which is then solved again.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.queries import ScoresQuery

# Takes a matrix, a problem on it, the gap to reach, and any start.
Solve = Callable[[BlockMatrix, Problem, float, Solution | None], Solution]

_MIN_ROWS = 2**19
_PILOT_GAP = 3e-3
# The working set holds this many times the share of rows by which a pilot's margin is uncertain.
_BAND_FACTOR = 3.0
_MAX_WORKING_SHARE = 1 / 3


def _pilot_size(n_rows: int, n_features: int) -> float:
    """Choose the pilot's number of rows, so that it and the working set cost about the same."""
    return (n_rows**2 * max(n_features, 16)) ** (1 / 3)


def _working_share(n_rows: int, n_features: int) -> float:
    """Estimate the share of the rows that the working set must hold."""
    return _BAND_FACTOR * (max(n_features, 16) / _pilot_size(n_rows, n_features)) ** 0.5


def suits(matrix: BlockMatrix, problem: Problem) -> bool:
    """Say whether a problem has a hinge loss by row, and rows enough to repay a working set."""
    n_rows, n_features = matrix.array.shape
    is_tall = n_rows >= _MIN_ROWS and _working_share(n_rows, n_features) <= _MAX_WORKING_SHARE
    return is_tall and problem.loss.is_hinge and problem.terms.are_by_row


def solve_on_working_set(
    matrix: BlockMatrix, problem: Problem, tol: float, max_iter: int, solve: Solve
) -> Solution:
    """Solve to a relative duality gap of ``tol``, calling ``solve`` on smaller matrices.

    This stops short if ``solve`` does, or after ``max_iter`` iterations in all.
    """
    best = _on_all_rows(matrix, problem, _pilot(matrix, problem, solve))
    share = _working_share(*matrix.array.shape)
    is_free = _near_margin(problem, best.scores, share)
    gaps: tuple[float, ...] = ()
    while True:
        is_inside = (problem.slacks(best.scores) > 0) & ~problem.terms.from_scores(is_free)
        working = _WorkingSet(problem, np.flatnonzero(is_free), is_inside)
        if not working.is_bounded and share < 2:
            share *= 2
            is_free |= _near_margin(problem, best.scores, share)
            continue
        found = working.solve(matrix, best, tol / 2, solve)
        gaps += found.earlier_gaps
        bound = found.objective - found.gap * abs(found.objective)
        whole = _on_all_rows(matrix, problem, found)
        is_misplaced = problem.terms.any_by_row((problem.slacks(whole.scores) > 0) != is_inside)
        is_misplaced &= ~is_free
        best = min(best, whole, key=lambda solution: solution.objective)
        del whole
        gap = problem.gap(best.objective, bound)
        if gap <= tol or len(gaps) >= max_iter or not is_misplaced.any():
            duals = working.all_duals(found.duals)
            return replace(best, duals=duals, gap=gap, n_iter=len(gaps), earlier_gaps=gaps)
        if is_misplaced.sum() > is_free.sum() / 4:
            # So few rows could not hold the solution in place.
            share *= 2
            is_free |= _near_margin(problem, best.scores, share)
        else:
            is_free |= is_misplaced


def _pilot(matrix: BlockMatrix, problem: Problem, solve: Solve) -> Solution:
    """Solve roughly on a sample that has as many rows of each sign, and keeps their costs."""
    n_rows, n_features = matrix.array.shape
    odds = np.zeros(n_rows)
    for sign in (1, -1):
        costs = problem.terms.to_rows(problem.costs * (problem.signs == sign))
        if costs.any():
            costs *= _pilot_size(n_rows, n_features) / 2 / costs.sum()
            odds += costs
    rows = np.flatnonzero(np.random.default_rng(0).random(n_rows, np.float32) < odds)
    odds = np.minimum(odds[rows], 1)
    sample = problem.on_rows(rows)
    sample = replace(sample, costs=sample.costs / sample.terms.from_scores(odds))
    with matrix.part(rows) as part:
        return solve(part, sample, _PILOT_GAP, None)


def _on_all_rows(matrix: BlockMatrix, problem: Problem, solution: Solution) -> Solution:
    """Score every row with a smaller problem's solution, and compute the whole objective."""
    coef = solution.coef
    assert coef is not None
    [scores] = matrix.ask([ScoresQuery(coef)])
    scores += solution.intercept
    objective = problem.objective(float(coef @ coef), scores, solution.intercept)
    return Solution(coef, solution.intercept, np.empty(0), scores, objective, np.inf, 0)


def _near_margin(problem: Problem, scores: np.ndarray, share: float) -> np.ndarray:
    """Mark the rows whose terms are among the given share that lie nearest their margins."""
    distances = np.abs(problem.slacks(scores)).astype(np.float32)
    distances[problem.costs == 0] = np.inf
    last = min(int(share * len(scores)), len(distances) - 1)
    return problem.terms.any_by_row(distances <= np.partition(distances, last)[last])


class _WorkingSet:
    """The smaller problem: the free ``rows``, and a mean row for each group of inside terms.

    ``is_inside`` is a (terms,) mask of the other rows' terms that are taken to violate their
    margins. They are grouped by sign, and by side: which of its row's one or two terms each one is.
    """

    def __init__(self, problem: Problem, rows: np.ndarray, is_inside: np.ndarray) -> None:
        self._problem = problem
        self._rows = rows
        is_counted = (is_inside & (problem.costs > 0)).reshape(-1, problem.n_rows)
        signs = problem.signs.reshape(is_counted.shape)
        groups = [
            (side, sign, is_counted[side] & (signs[side] == sign))
            for side in range(len(signs))
            for sign in (1, -1)
        ]
        self._groups = [(side, sign, members) for side, sign, members in groups if members.any()]

    @property
    def is_bounded(self) -> bool:
        """Whether the terms cost enough to hold back a bias that has a cost of its own."""
        if not self._problem.bias_cost:
            return True
        costs = self._by_side(self._problem.costs)
        inside = sum(costs[side].sum(where=members) for side, _, members in self._groups)
        return bool(inside + costs[:, self._rows].sum() > self._problem.bias_cost)

    def _by_side(self, values: float | np.ndarray) -> np.ndarray:
        """Reshape one number, or one for each term, to (sides, rows)."""
        return np.broadcast_to(values, len(self._problem.signs)).reshape(-1, self._problem.n_rows)

    def solve(self, matrix: BlockMatrix, start: Solution, tol: float, solve: Solve) -> Solution:
        """Build the smaller problem and its matrix, and solve it from ``start``."""
        whole = self._problem
        costs, signs, margins = (
            np.pad(self._by_side(values)[:, self._rows], [(0, 0), (0, len(self._groups))], "edge")
            for values in (whole.costs, whole.signs, whole.margins)
        )
        costs[:, len(self._rows) :] = 0
        means = np.empty((len(self._groups), matrix.array.shape[1]))
        for number, (side, sign, members) in enumerate(self._groups):
            place = side, len(self._rows) + number
            shares = self._by_side(whole.costs)[side] * members
            costs[place] = shares.sum()
            shares /= costs[place]
            signs[place] = sign
            margins[place] = np.einsum("i,i", shares, self._by_side(whole.margins)[side])
            [means[number]] = matrix.transposed_times(shares[None])
        problem = replace(whole, signs=signs.ravel(), costs=costs.ravel(), margins=margins.ravel())
        self._costs = costs

        means = means.astype(matrix.array.dtype)
        scores = np.r_[start.scores[self._rows], means @ start.coef + start.intercept]
        duals = problem.costs * (problem.slacks(scores) > 0)
        with matrix.part(self._rows, means) as part:
            return solve(part, problem, tol, replace(start, scores=scores, duals=duals))

    def all_duals(self, duals: np.ndarray) -> np.ndarray:
        """Spread the dual variables that ``solve`` found over the whole problem's terms."""
        duals = duals.reshape(self._costs.shape)
        all_duals = np.zeros((len(duals), self._problem.n_rows))
        all_duals[:, self._rows] = duals[:, : len(self._rows)]
        for number, (side, _, members) in enumerate(self._groups):
            place = side, len(self._rows) + number
            share = duals[place] / self._costs[place]
            costs = self._by_side(self._problem.costs)[side]
            np.multiply(costs, share, out=all_duals[side], where=members)
        return all_duals.ravel()
