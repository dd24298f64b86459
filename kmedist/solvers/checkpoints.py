"""Keeping a long solve's progress, so that a job that is run again starts from it.

Any vector is a sound start, since its scores are computed afresh. So a stale checkpoint can only cost time.
"""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from zipfile import BadZipFile

import numpy as np

from kmedist.hashing import fingerprint
from kmedist.solvers.passes import Scores
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.steps import Solving
from kmedist.store.location import Location, storage_errors

_SECONDS_BETWEEN = 30.0
_folder: ContextVar[Location | None] = ContextVar("kmedist_checkpoints", default=None)


@contextmanager
def kept_in(folder: Location) -> Iterator[None]:
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def resumable(solver: Callable[..., Solving]) -> Callable[..., Solving]:
    folder = _folder.get()
    if folder is None:
        return solver

    def solve(problem: Problem, center: np.ndarray, tol: float, max_iter: int, start: Solution | None) -> Solving:
        # Costs are rounded, since an automatic C may differ in its last digits from run to run.
        name = fingerprint(problem.signs, problem.costs > 0, f"{problem.costs.sum():.3e}", problem.margins, len(center))
        file, last = folder / f"{name}.npz", time.monotonic()
        if (saved := _read(file)) is not None:
            coef, intercept, duals = saved
            start = Solution(coef, float(intercept), duals, (yield Scores(coef)) + intercept, np.inf, np.inf, 0)

        def note(*state: Any, now: bool = False) -> None:
            nonlocal last
            if now or time.monotonic() - last >= _SECONDS_BETWEEN:
                np.savez(content := io.BytesIO(), *state)
                with storage_errors(folder):
                    file.write_bytes(content.getvalue())
                last = time.monotonic()

        found = yield from solver(problem, center, tol, max_iter, start, note)
        note(found.coef, found.intercept, found.duals, now=True)
        return found

    return solve


def _read(file: Location) -> list[np.ndarray] | None:
    try:
        with np.load(io.BytesIO(file.read_bytes()), allow_pickle=False) as arrays:
            return [arrays[f"arr_{i}"] for i in range(3)]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
