"""Keeping a long solve's progress, so that a job that is run again starts from it.

Any vector is a sound start, since its scores are computed afresh. So a stale checkpoint can only
cost time.
"""

from collections.abc import Callable

import numpy as np

from kmedist.solvers.newton_steps import Solving
from kmedist.solvers.passes import ScoresQuery
from kmedist.solvers.problem import Problem, Solution
from kmedist.store.checkpoints import Checkpoint, are_kept


def resumable(solver: Callable[..., Solving]) -> Callable[..., Solving]:
    def solve(
        problem: Problem, center: np.ndarray, tol: float, max_iter: int, start: Solution | None
    ) -> Solving:
        # Costs are rounded, since an automatic C may differ in its last digits from run to run.
        kept = Checkpoint(
            problem.signs,
            problem.costs > 0,
            f"{problem.costs.sum():.3e}",
            problem.margins,
            len(center),
        )
        if (saved := kept.read()) is not None:
            coef, intercept, duals = saved
            start = Solution(
                coef,
                float(intercept),
                duals,
                (yield ScoresQuery(coef)) + intercept,
                np.inf,
                np.inf,
                0,
            )
        found = yield from solver(problem, center, tol, max_iter, start, kept.note)
        kept.note(found.coef, found.intercept, found.duals, now=True)
        return found

    return solve if are_kept() else solver
