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

Solver = Callable[..., Solving]


def resumable(solver: Solver) -> Solver:
    """The solver, made to read and write a checkpoint if the job keeps any."""

    def solve(
        problem: Problem, center: np.ndarray, tol: float, max_iter: int, start: Solution | None
    ) -> Solving:
        # The costs are rounded, since an automatic C may differ in its last digits between runs.
        total_cost = f"{problem.costs.sum():.3e}"
        is_trained_on = problem.costs > 0
        checkpoint = Checkpoint(
            problem.signs, is_trained_on, total_cost, problem.margins, len(center)
        )
        saved = checkpoint.read()
        if saved is not None:
            coef, intercept, duals = saved
            products = yield ScoresQuery(coef)
            scores = products + intercept
            start = Solution(
                coef, float(intercept), duals, scores, objective=np.inf, gap=np.inf, n_iter=0
            )
        solution = yield from solver(problem, center, tol, max_iter, start, checkpoint.note)
        checkpoint.note(solution.coef, solution.intercept, solution.duals, now=True)
        return solution

    return solve if are_kept() else solver
