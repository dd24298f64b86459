"""Cross-validation along a rising path of C, on the training bags alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kmedist.cluster import progress
from kmedist.model_selection.splits import assign_folds
from kmedist.solvers.problem import Solution
from kmedist.solvers.trainers import Trainer
from kmedist.tasks.targets import Targets

_FOLDS = 5
_STEP = 10**0.5

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Step:
    """One place on the path, in standard units: ``c`` for each machine, and the rest for each split and machine."""

    c: np.ndarray
    solutions: list[list[Solution]]
    losses: np.ndarray
    masses: np.ndarray
    # No bag is at its full cost, so a larger C would change nothing.
    is_separated: bool

    def scores(self, split: int) -> np.ndarray:
        return np.stack([solution.scores for solution in self.solutions[split]], axis=1)


@dataclass(frozen=True, eq=False)
class ChosenC:
    """``scores`` are those of the bags in ``held_out``, from machines that did not see them."""

    c: np.ndarray
    held_out: np.ndarray
    scores: np.ndarray
    starts: list[Solution] | None = None


class CPath:
    """``splits`` are masks of the bags to train and to test on. With ``rebalance``, the targets reweigh each fold."""

    def __init__(
        self,
        trainer: Trainer,
        targets: Targets,
        weights: np.ndarray,
        splits: Sequence[Split],
        rebalance: bool = False,
    ) -> None:
        self._rebalance = rebalance
        self._trainer, self._targets, self._weights, self._splits = (
            trainer,
            targets,
            weights,
            splits,
        )

    def unit(self) -> np.ndarray:
        """At this C, one bag of average weight can move its own score by about 1."""
        problems, variance = (
            self._targets.problems(self._weights),
            self._trainer.variance(self._weights),
        )
        return np.full(
            len(problems), len(self._weights) / problems[0].costs.sum() / (variance or 1.0)
        )

    def through(self, values: Sequence[np.ndarray]) -> Iterator[Step]:
        weigh = self._targets.rebalanced if self._rebalance else np.multiply
        trains = [self._targets.problems(weigh(self._weights, train)) for train, _ in self._splits]
        tests = [self._targets.problems(self._weights * test) for _, test in self._splits]
        masses, starts = np.array([[test.costs.sum() for test in own] for own in tests]), None
        for c in values:
            problems = [
                problem.times(each) for own in trains for problem, each in zip(own, c, strict=True)
            ]
            starts = self._trainer.explore(problems, starts)
            solutions = [starts[top : top + len(c)] for top in range(0, len(starts), len(c))]
            losses = [
                [test.total_loss(solution.scores) for test, solution in zip(*pair, strict=True)]
                for pair in zip(tests, solutions, strict=True)
            ]
            is_separated = all(
                problem.loss.is_hinge and (solution.duals <= 0.9 * problem.costs).all()
                for solution, problem in zip(starts, problems, strict=True)
            )
            yield Step(c, solutions, np.array(losses), masses, is_separated)

    def climb(self) -> Iterator[Step]:
        """Upwards from a small C, until the held-out loss stops falling."""
        unit, losses = self.unit(), []
        lowest = min(-2, round(2 * np.log10(30 / len(self._weights))))
        for step in self.through([unit * _STEP**power for power in range(lowest, 9)]):
            yield step
            losses.append(self._pooled(step))
            if step.is_separated or _is_past_best(
                np.array(losses), patient=step.c[0] < 30 * unit[0]
            ):
                return

    def _pooled(self, step: Step) -> np.ndarray:
        losses = step.losses.sum(axis=0)
        return np.full(len(losses), losses.sum()) if self._targets.shares_c else losses

    def choose(self, given: np.ndarray | None) -> ChosenC:
        """The C with the least loss on held-out bags. Accuracy is too coarse to choose by on few bags."""
        if not self._splits:
            c = 10 * self.unit() if given is None else given
            return ChosenC(c, np.empty(0, np.int64), np.empty((0, len(c))))
        held_out, tried = np.concatenate([np.flatnonzero(test) for _, test in self._splits]), []
        with progress.stage("Choosing C" if given is None else "Calibrating") as advance:
            for step in self.climb() if given is None else self.through([given]):
                scores = np.concatenate(
                    [step.scores(i)[test] for i, (_, test) in enumerate(self._splits)]
                )
                tried.append((self._pooled(step), step.c, scores))
                advance()
        losses, values, scores = map(np.array, zip(*tried, strict=True))
        # Among near ties, the smoother machine.
        best, machines = (
            np.argmax(losses <= 1.002 * losses.min(axis=0), axis=0),
            np.arange(losses.shape[1]),
        )
        starts = None if given is None else step.solutions[0]
        return ChosenC(values[best, machines], held_out, scores[best, :, machines].T, starts)


def _is_past_best(losses: np.ndarray, patient: bool) -> bool:
    """While C is small a flat loss proves nothing: a faint signal may not have taken hold yet."""
    if len(losses) <= 2:
        return False
    return bool(
        (losses[-2:].min(axis=0) > losses[:-2].min(axis=0) * (1.05 if patient else 0.998)).all()
    )


def inner_splits(targets: Targets, groups: np.ndarray | None, seed: int) -> list[Split]:
    folds, splits = assign_folds(targets.strata, groups, _FOLDS, seed), list[Split]()
    for fold in range(_FOLDS):
        # A class with one bag or group stays in training, so that the other classes can still be tested.
        kept = targets.indispensable(folds == fold)
        if groups is not None:
            kept = np.isin(groups, groups[kept])
        test = (folds == fold) & ~kept
        if targets.can_split(~test, test):
            splits.append((~test, test))
            if targets.is_enough(np.any([tested for _, tested in splits], axis=0)):
                break
    return splits
