"""Choosing C by cross-validation along a rising path of values, on the training bags alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kmedist.compute import progress
from kmedist.model_selection.splits import Split, inner_splits
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import NewtonTrainer, Trainer
from kmedist.tasks.targets import Targets

# An estimator's C: "auto", a number, or a number for each output.
CLike = str | float | Sequence[float] | np.ndarray

# Each C on the path is this many times the last.
_RATIO = 10**0.5
# A loss within this factor of the least ties with it.
_NEAR_TIE = 1.002
_SAMPLE_BAGS = 2**18
_SAMPLE_OF_RAREST = 2**12


@dataclass(frozen=True, eq=False)
class PathStep:
    """The machines of every split at one C, in standard units."""

    # One for each machine.
    c: np.ndarray
    # These three are indexed by split and then by machine. The losses are the test bags' totals.
    solutions: list[list[Solution]]
    losses: np.ndarray
    test_weights: np.ndarray
    # No bag is at its full cost, so a larger C would change nothing.
    is_separated: bool

    def scores(self, split: int) -> np.ndarray:
        """Every bag's scores from one split's machines, as (bags, machines)."""
        return np.stack([solution.scores for solution in self.solutions[split]], axis=1)


@dataclass(frozen=True, eq=False)
class ChosenC:
    """Each machine's C in standard units, and what was learned while choosing it."""

    c: np.ndarray
    # The positions of the bags that were held out, and their scores from machines without them.
    held_out: np.ndarray
    scores: np.ndarray
    # Solutions from which the final fit can start.
    starts: list[Solution] | None = None

    @classmethod
    def untested(cls, c: np.ndarray) -> "ChosenC":
        """A C for which no bag was held out."""
        return cls(c, np.empty(0, np.int64), np.empty((0, len(c))))


class CPath:
    """Fits every split's machines at rising values of C, each starting from the last.

    With ``rebalance``, the targets reweigh the training bags of each split.
    """

    def __init__(
        self,
        trainer: Trainer,
        targets: Targets,
        weights: np.ndarray,
        splits: Sequence[Split],
        rebalance: bool = False,
    ) -> None:
        self._trainer = trainer
        self._targets = targets
        self._weights = weights
        self._splits = splits
        self._rebalance = rebalance

    def unit(self) -> np.ndarray:
        """The C at which one bag of average weight can move its own score by about 1."""
        problems = self._targets.problems(self._weights)
        variance = self._trainer.variance(self._weights) or 1.0
        return np.full(len(problems), len(self._weights) / problems[0].costs.sum() / variance)

    def _training_problems(self, train: np.ndarray) -> list[Problem]:
        if self._rebalance:
            return self._targets.problems(self._targets.rebalanced(self._weights, train))
        return self._targets.problems(self._weights * train)

    def through(self, values: Sequence[np.ndarray]) -> Iterator[PathStep]:
        """A step for each of these values, which have a C for each machine."""
        trains = [self._training_problems(train) for train, _ in self._splits]
        tests = [self._targets.problems(self._weights * test) for _, test in self._splits]
        test_weights = np.array([[problem.costs.sum() for problem in test] for test in tests])
        solutions = None
        for c in values:
            problems = [
                problem.times(machine_c)
                for train in trains
                for problem, machine_c in zip(train, c, strict=True)
            ]
            solutions = self._trainer.explore(problems, solutions)
            by_split = [solutions[i : i + len(c)] for i in range(0, len(solutions), len(c))]
            losses = np.array(list(map(_total_losses, tests, by_split)))
            is_separated = all(map(_is_separated, problems, solutions))
            yield PathStep(c, by_split, losses, test_weights, is_separated)

    def climb(self) -> Iterator[PathStep]:
        """Steps upwards from a small C, until the held-out loss stops falling."""
        unit = self.unit()
        lowest_power = min(-2, round(2 * np.log10(30 / len(self._weights))))
        losses = []
        for step in self.through([unit * _RATIO**power for power in range(lowest_power, 9)]):
            yield step
            losses.append(self._pooled_losses(step))
            is_c_small = step.c[0] < 30 * unit[0]
            if step.is_separated or _is_past_best(np.array(losses), is_c_small):
                return

    def _pooled_losses(self, step: PathStep) -> np.ndarray:
        """The held-out loss by which each machine's C is chosen: its own, or else that of all."""
        losses = step.losses.sum(axis=0)
        return np.full(len(losses), losses.sum()) if self._targets.shares_c else losses

    def choose(self, fixed_c: np.ndarray | None) -> ChosenC:
        """The C with the least loss on held-out bags, unless it is fixed; and their scores at it.

        Accuracy would be too coarse to choose by on few bags.
        """
        if not self._splits:
            return ChosenC.untested(10 * self.unit() if fixed_c is None else fixed_c)
        tests = [test for _, test in self._splits]
        values = []
        losses = []
        scores = []
        with progress.stage("Choosing C" if fixed_c is None else "Calibrating") as advance:
            steps = self.climb() if fixed_c is None else self.through([fixed_c])
            for step in steps:
                values.append(step.c)
                losses.append(self._pooled_losses(step))
                scores.append(np.concatenate([step.scores(i)[t] for i, t in enumerate(tests)]))
                advance()
        # Among near ties, the first step has the smoothest machine.
        best = np.argmax(np.array(losses) <= _NEAR_TIE * np.min(losses, axis=0), axis=0)
        machines = np.arange(len(best))
        return ChosenC(
            c=np.array(values)[best, machines],
            held_out=np.concatenate([np.flatnonzero(test) for test in tests]),
            scores=np.array(scores)[best, :, machines].T,
            starts=None if fixed_c is None else step.solutions[0],
        )


def choose_c(
    trainer: Trainer,
    targets: Targets,
    weights: np.ndarray,
    groups: np.ndarray | None,
    fixed_c: np.ndarray | None,
    seed: int,
) -> ChosenC:
    """C and held-out scores, from inner folds of all the bags, or of a sample if they are millions.

    C weighs each bag against the penalty, so the best one changes little as bags are added.
    """
    rows = _sample_rows(targets.strata, seed)
    sample = None if rows is None else targets.take(rows)
    if rows is None or sample is None or not isinstance(trainer, NewtonTrainer):
        splits = inner_splits(targets, groups, seed)
        return CPath(trainer, targets, weights, splits, rebalance=True).choose(fixed_c)
    splits = inner_splits(sample, None if groups is None else groups[rows], seed)
    with trainer.on_rows(rows) as on_sample:
        choice = CPath(on_sample, sample, weights[rows], splits, rebalance=True).choose(fixed_c)
    return ChosenC(choice.c, rows[choice.held_out], choice.scores)


def _sample_rows(strata: np.ndarray, seed: int) -> np.ndarray | None:
    """A plain random sample that has enough of the rarest stratum; or None, if that takes most."""
    if len(strata) < 2 * _SAMPLE_BAGS:
        return None
    counts = np.bincount(strata)
    share = max(_SAMPLE_BAGS / len(strata), _SAMPLE_OF_RAREST / counts[counts > 0].min())
    if share > 0.5:
        return None
    is_drawn = np.random.default_rng([seed, 24]).random(len(strata), np.float32) < share
    return np.flatnonzero(is_drawn)


def reported_c(targets: Targets, c: np.ndarray) -> float | list[float]:
    """The machines' C, from standard units, as a user would pass it."""
    values = (c * targets.units.cost).tolist()
    return values[0] if targets.shares_c or len(values) == 1 else values


def _total_losses(problems: list[Problem], solutions: list[Solution]) -> list[float]:
    return [
        problem.total_loss(solution.scores)
        for problem, solution in zip(problems, solutions, strict=True)
    ]


def _is_separated(problem: Problem, solution: Solution) -> bool:
    """Whether every dual of a hinge problem is well below its bound, which is its cost."""
    return problem.loss.is_hinge and bool((solution.duals <= 0.9 * problem.costs).all())


def _is_past_best(losses: np.ndarray, is_c_small: bool) -> bool:
    """Whether the last two steps improved on the earlier ones for no machine.

    While C is small the loss must clearly rise, as a faint signal may not have taken hold yet.
    """
    if len(losses) <= 2:
        return False
    factor = 1.05 if is_c_small else 0.998
    return bool((losses[-2:].min(axis=0) > losses[:-2].min(axis=0) * factor).all())
