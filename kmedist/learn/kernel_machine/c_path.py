"""Choosing C by cross-validation along a rising path of values, on the training bags alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kmedist.compute import progress
from kmedist.errors import OptionError
from kmedist.learn.outcomes.outcome import HeldOut, Outcome
from kmedist.learn.splits.folds import Split, inner_splits
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import NewtonTrainer, Trainer

# An estimator's C: "auto", a number, or a number for each output.
CLike = str | float | Sequence[float] | np.ndarray

# Each C on the path is this many times the last.
_RATIO = 10**0.5
# A loss within this factor of the least ties with it.
_NEAR_TIE = 1.002
_SAMPLE_BAGS = 2**15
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
        """Return every bag's scores from one split's machines, as (bags, machines)."""
        return np.stack([solution.scores for solution in self.solutions[split]], axis=1)


@dataclass(frozen=True, eq=False)
class ChosenC:
    """Each machine's C in standard units, and what was learned while choosing it."""

    c: np.ndarray
    # In the labels' own units.
    held_out: HeldOut
    # Solutions from which the final fit can start.
    starts: list[Solution] | None = None

    @classmethod
    def untested(cls, c: np.ndarray) -> "ChosenC":
        """Make the choice of a C for which no bag was held out."""
        return cls(c, HeldOut.nothing(len(c)))


class CPath:
    """Fits every split's machines at rising values of C, each starting from the last.

    With ``rebalance``, each split's training bags get the outcome's ``fold_weights``.
    """

    def __init__(
        self, trainer: Trainer, outcome: Outcome, splits: Sequence[Split], rebalance: bool = False
    ) -> None:
        self._trainer = trainer
        self._outcome = outcome
        self._weights = outcome.weights
        self._splits = splits
        self._rebalance = rebalance

    def unit(self) -> np.ndarray:
        """Find the C at which one bag of average weight can move its own score by about 1."""
        problems = self._outcome.problems(self._weights)
        variance = self._trainer.variance(self._weights) or 1.0
        return np.full(len(problems), len(self._weights) / problems[0].costs.sum() / variance)

    def _training_problems(self, train: np.ndarray) -> list[Problem]:
        if self._rebalance:
            return self._outcome.problems(self._outcome.fold_weights(train))
        return self._outcome.problems(self._weights * train)

    def through(self, values: Sequence[np.ndarray]) -> Iterator[PathStep]:
        """Yield a step for each of these values, which have a C for each machine."""
        trains = [self._training_problems(train) for train, _ in self._splits]
        tests = [self._outcome.problems(self._weights * test) for _, test in self._splits]
        test_weights = np.array([[problem.costs.sum() for problem in test] for test in tests])
        solutions = None
        for c in values:
            problems = [
                problem.with_c(machine_c)
                for train in trains
                for problem, machine_c in zip(train, c, strict=True)
            ]
            solutions = self._trainer.explore(problems, solutions)
            by_split = [solutions[i : i + len(c)] for i in range(0, len(solutions), len(c))]
            losses = np.array(list(map(_total_losses, tests, by_split)))
            is_separated = all(map(_is_separated, problems, solutions))
            yield PathStep(c, by_split, losses, test_weights, is_separated)

    def climb(self) -> Iterator[PathStep]:
        """Step upwards from a small C, until the held-out loss stops falling."""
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
        """Sum the held-out loss by which each machine's C is chosen: its own, or all of them."""
        losses = step.losses.sum(axis=0)
        return np.full(len(losses), losses.sum()) if _shares_c(self._outcome) else losses

    def choose(self, fixed_c: np.ndarray | None) -> ChosenC:
        """Choose the C with the least loss on held-out bags, unless it is fixed.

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
        rows = np.concatenate([np.flatnonzero(test) for test in tests])
        best_scores = self._outcome.scaling.apply(np.array(scores)[best, :, machines].T)
        return ChosenC(
            c=np.array(values)[best, machines],
            held_out=HeldOut(rows, self._outcome.training_weights[rows], best_scores),
            starts=None if fixed_c is None else step.solutions[0],
        )


def choose_c(
    trainer: Trainer, outcome: Outcome, groups: np.ndarray | None, fixed_c: np.ndarray | None
) -> ChosenC:
    """Choose C, unless it is fixed, and score held-out bags: all, or a sample of millions.

    C weighs each bag against the penalty, so the best one changes little as bags are added.
    """
    seed = outcome.objective.seed
    rows = None if outcome.is_pairwise else _sample_rows(outcome.strata, seed)
    if rows is None or not isinstance(trainer, NewtonTrainer):
        splits = inner_splits(outcome, groups, seed)
        return CPath(trainer, outcome, splits, rebalance=True).choose(fixed_c)
    sample = outcome.take(rows)
    splits = inner_splits(sample, None if groups is None else groups[rows], seed)
    with trainer.on_rows(rows) as on_sample:
        choice = CPath(on_sample, sample, splits, rebalance=True).choose(fixed_c)
    return ChosenC(choice.c, choice.held_out._replace(rows=rows[choice.held_out.rows]))


def _sample_rows(strata: np.ndarray, seed: int) -> np.ndarray | None:
    """Draw a sample with enough of the rarest stratum. Return None if that takes most bags."""
    if len(strata) < 2 * _SAMPLE_BAGS:
        return None
    counts = np.bincount(strata)
    share = max(_SAMPLE_BAGS / len(strata), _SAMPLE_OF_RAREST / counts[counts > 0].min())
    if share > 0.5:
        return None
    is_drawn = np.random.default_rng([seed, 24]).random(len(strata), np.float32) < share
    return np.flatnonzero(is_drawn)


def standard_c(outcome: Outcome, c: CLike) -> np.ndarray | None:
    """Convert an estimator's ``C`` to each machine's in standard units. "auto" gives None."""
    if isinstance(c, str):
        return None
    values = np.asarray(c, np.float64)
    if values.ndim and len(values) != outcome.n_machines:
        raise OptionError(
            f"C has {len(values)} values for {outcome.n_machines} outputs. Give one, or one each."
        )
    return values / outcome.scaling.cost


def reported_c(outcome: Outcome, c: np.ndarray) -> float | list[float]:
    """Convert the machines' C from standard units to the form in which a user would pass it."""
    values = (c * outcome.scaling.cost).tolist()
    return values[0] if _shares_c(outcome) else values


def _shares_c(outcome: Outcome) -> bool:
    return outcome.n_joint_machines == outcome.n_machines


def _total_losses(problems: list[Problem], solutions: list[Solution]) -> list[float]:
    return [
        problem.total_loss(solution.scores)
        for problem, solution in zip(problems, solutions, strict=True)
    ]


def _is_separated(problem: Problem, solution: Solution) -> bool:
    """Say whether every dual of a hinge problem is well below its bound, which is its cost."""
    return problem.loss.is_hinge and bool((solution.duals <= 0.9 * problem.costs).all())


def _is_past_best(losses: np.ndarray, is_c_small: bool) -> bool:
    """Say whether the last two steps improved on the earlier ones for no machine.

    While C is small the loss must clearly rise, as a faint signal may not have taken hold yet.
    """
    if len(losses) <= 2:
        return False
    factor = 1.05 if is_c_small else 0.998
    return bool((losses[-2:].min(axis=0) > losses[:-2].min(axis=0) * factor).all())
