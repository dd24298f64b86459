"""``Outcome``: the labels of some bags, and all that learning does differently from task to task.

A task is one subclass, in a file of its own. This base reads the labels as numbers, so a new one
need only name itself and define ``targets`` and ``estimates``.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data.collection import Collection
from kmedist.errors import DataError, OptionError
from kmedist.learn.labels import Label, known_labels, numeric_labels, output_names, weights_of
from kmedist.learn.outcomes.calibration import Calibration, Objective, Outputs
from kmedist.learn.outcomes.metrics import Estimates
from kmedist.solvers.problem import Problem
from kmedist.summary import Metric, Plot

MIN_TRAINING_BAGS = 3
# Inner folds are added until this many bags have been held out.
_ENOUGH_HELD_OUT = 1000
_MAX_STRATA = 10
_BAGS_PER_STRATUM = 10

# Each task's outcome, by the task's name.
OUTCOMES: dict[str, type["Outcome"]] = {}


@dataclass(frozen=True, eq=False)
class TargetScaling:
    """The conversion, for each machine, from the standard units in which it is trained.

    A score is ``offset + scale ×`` the standard one, and C is ``cost ×`` the standard one.
    """

    offset: np.ndarray
    scale: np.ndarray
    cost: np.ndarray

    @classmethod
    def identity(cls, n_machines: int) -> Self:
        return cls(np.zeros(n_machines), np.ones(n_machines), np.ones(n_machines))

    def apply(self, scores: np.ndarray) -> np.ndarray:
        """Convert (bags, machines) scores, or (machines,) intercepts, from standard units."""
        return self.offset + self.scale * scores


class HeldOut(NamedTuple):
    """Some training bags' (bags, machines) scores, each from a fit that did not see the bag.

    ``rows`` are the bags' positions, and ``weights`` their training weights.
    """

    rows: np.ndarray
    weights: np.ndarray
    scores: np.ndarray

    @classmethod
    def nothing(cls, n_machines: int) -> Self:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty((0, n_machines)))


@dataclass(frozen=True, eq=False)
class Outcome(ABC):
    """The checked labels and weights of some bags.

    An outcome gives learners their targets, says how folds may divide the bags, calibrates a
    fitted machine's scores, and measures predictions. A *machine* is one scoring function: two
    classes need one, and several classes or responses one each.

    Attributes
    ----------
    labels : array of shape (bags,) or (bags, columns)
    weights : array of shape (bags,)
    names : array
        The classes, or the names of the label's columns.
    objective : Objective
        How an estimator counts errors. Each learner sets its own, by ``with_objective``.
    """

    labels: np.ndarray
    weights: np.ndarray
    names: np.ndarray
    objective: Objective = field(default_factory=Objective, kw_only=True)

    # As ``--task``, JSON and the public ``task`` attributes spell it.
    task: ClassVar[str]
    # As the heading of a report spells it.
    title: ClassVar[str]
    # How a report presents each of ``estimates``. The first that is defined leads the page.
    metrics: ClassVar[dict[str, Metric]]
    # The metric that sums a result up, and that a permutation test goes by. Higher is better.
    tested_metric: ClassVar[str]
    # The plots of held-out predictions that a report draws, in order.
    plots: ClassVar[tuple[Plot, ...]] = (
        Plot("residuals", "Labels and scores", "Higher labels should get higher scores."),
    )
    # The name of the baseline that ``trivial_outputs`` gives.
    trivial_name: ClassVar[str] = "chance"
    calibration_type: ClassVar[type[Calibration]] = Calibration
    # The ``estimator_type`` of the scikit-learn estimators that learn it, if there are any.
    sklearn_type: ClassVar[str | None] = None
    # Whether predictions are values of the label, which are classes.
    predicts_classes: ClassVar[bool] = False
    # False if the labels only judge a model, which is trained without them.
    is_supervised: ClassVar[bool] = True
    # Whether the metrics compare scores with one another, so that they need mixed folds.
    ranks_scores: ClassVar[bool] = True
    # Whether the loss is of pairs of bags, and so says nothing of the scores' mean.
    is_pairwise: ClassVar[bool] = False
    # Whether ``targets`` differ from one training set to another.
    targets_follow_training: ClassVar[bool] = False
    # The fields that hold a part of each bag's label.
    label_fields: ClassVar[tuple[str, ...]] = ("labels",)

    def __init_subclass__(cls, task: str | None = None) -> None:
        if task is not None:
            cls.task = task
            OUTCOMES[task] = cls

    def __len__(self) -> int:
        return len(self.weights)

    # Reading labels

    @classmethod
    def as_labels(cls, y: ArrayLike | None) -> ArrayLike | None:
        """Convert the labels that a user passed to the form that ``from_bags`` reads."""
        return y

    @classmethod
    def from_bags(cls, bags: Collection, positive: Label | None = None) -> Self:
        """Check the bags' labels. ``positive`` names the class that high scores point to."""
        if positive is not None:
            raise OptionError(
                "A positive class applies to classes only, and these labels are numbers. "
                "Leave it out."
            )
        labels = numeric_labels(known_labels(bags), bags.table.lazy_ids)
        return cls(labels, weights_of(bags), output_names(bags))

    @classmethod
    def from_cohort(
        cls, bags: Collection, names: np.ndarray | None, positive: Label | None = None
    ) -> Self:
        """Check the labels of new bags against the ``names`` that a fitted model learned."""
        return cls.from_bags(bags, positive)

    def relabel(self, bags: Collection) -> Collection:
        """Give a cohort's bags their labels as ``from_cohort`` spelled or ordered them."""
        return bags

    def with_objective(self, objective: Objective) -> Self:
        return replace(self, objective=objective)

    def permuted(self, order: np.ndarray) -> Self:
        """Give each bag the label of the bag that ``order`` names. The weights stay in place."""
        return replace(self, **{name: getattr(self, name)[order] for name in self.label_fields})

    def take(self, rows: np.ndarray) -> Self:
        """Narrow the outcome to some bags. Whatever is derived from it is derived afresh."""
        return replace(self.permuted(rows), weights=self.weights[rows])

    def within(self, train: np.ndarray) -> Self:
        """Narrow the outcome to a sorted training set, which may be all the bags."""
        return self if len(train) == len(self) else self.take(train)

    @property
    def classes(self) -> list[Label] | None:
        """The label's values, if they are classes."""
        return None

    @property
    def positive(self) -> Label | None:
        """Of two classes, the one that high scores point to."""
        return None

    @property
    def label_matrix(self) -> np.ndarray:
        """The labels as (bags, columns)."""
        return self.labels.reshape(len(self), -1)

    # What learners fit

    @property
    def n_machines(self) -> int:
        return 1

    @property
    def n_joint_machines(self) -> int:
        """How many consecutive machines form one model, and so share a C or a stack's weights.

        The machines of several classes are one model. Each of several responses stands alone.
        """
        return self.n_machines

    @property
    def training_weights(self) -> np.ndarray:
        """The bags' weights, times any that the objective gives their labels."""
        return self.weights

    @cached_property
    def scaling(self) -> TargetScaling:
        return TargetScaling.identity(self.n_machines)

    def targets(self, train: np.ndarray) -> np.ndarray:
        """Return the (bags, machines) values that least squares should fit, in standard units.

        Every bag gets a row, but only the labels at the rows ``train`` may shape the values.
        """
        raise NotImplementedError

    def problems(self, weights: np.ndarray) -> list[Problem]:
        """Pose each machine's problem at a C of 1. A bag whose weight is 0 is held out."""
        signs = np.ones(len(self))
        targets = self.targets(np.flatnonzero(weights))
        return [Problem(signs, weights, np.array(each), self.objective.loss) for each in targets.T]

    @property
    def needs_held_out_scores(self) -> bool:
        """Whether ``calibrate`` has any use for them."""
        return False

    def least_squares_scaling(self, held_out: HeldOut) -> TargetScaling:
        """Find the conversion from least-squares scores, like those ``held_out``, to a model's."""
        return self.scaling

    def calibrate(self, held_out: HeldOut | None) -> Calibration:
        """Fit what turns a model's scores into its outputs."""
        return self.calibration_type(self.names, self.objective)

    def novelty_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each bag's class as a code, and each class's share. Most tasks have one class."""
        return np.zeros(len(self), np.int16), np.ones(1)

    # The inner folds, on which a fit chooses C and calibrates. Splits are masks of the bags.

    @cached_property
    def strata(self) -> np.ndarray:
        """A code from 0 for each bag. Folds share the bags of each code evenly."""
        return _quantile_strata(self.label_matrix[:, 0])

    @property
    def sampling_strata(self) -> np.ndarray:
        """Codes by which a stack samples and splits bags. No bag's depends on another's label."""
        return np.zeros(len(self), np.int8) if self.classes is None else self.strata

    def max_search_folds(self, groups: np.ndarray | None) -> int:
        return len(self)

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        """Say whether the bags of one mask can be learned from, and those of the other tested."""
        return bool(train.any() and test.any())

    def fold_weights(self, train: np.ndarray) -> np.ndarray:
        """Weigh a fold's training bags so that its machines stand for those of all the bags."""
        return self.weights * train

    def indispensable(self, test: np.ndarray) -> np.ndarray:
        """Mark the test bags that training cannot do without."""
        return np.zeros(len(test), bool)

    def is_enough(self, held_out: np.ndarray) -> bool:
        """Say whether so many bags have been held out that no more folds are needed."""
        return bool(held_out.sum() >= _ENOUGH_HELD_OUT)

    # The folds of an evaluation. Training sets are arrays of rows.

    def max_folds(self, groups: np.ndarray | None) -> tuple[int, str]:
        """Return the most folds that these bags allow, and the reason as a sentence."""
        count = len(self) if groups is None else len(np.unique(groups))
        reason = f"There are only {count} {unit_name(groups)}s"
        if count < 4:
            raise DataError(f"{reason}, which is too few to learn from some and test on others.")
        return min(count, len(self) // 2), reason

    def check_folds(self, folds: np.ndarray) -> None:  # noqa: B027
        """Refuse an assignment of bags to folds that leaves some fold nothing to learn from."""

    def can_learn_from(self, rows: np.ndarray) -> bool:
        return len(rows) >= MIN_TRAINING_BAGS

    def check_training(self, rows: np.ndarray, fold: Label) -> None:
        """Refuse the training rows of a fold that the user chose, if they are too few."""
        if len(rows) < 2:
            raise DataError(f"Fold {fold!r} leaves too few bags to train on. Choose other folds.")

    def rebalanced(
        self, trains: list[np.ndarray], groups: np.ndarray | None, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Thin training sets whose labels lean away from those of the bags that are held out."""
        return trains

    # Judging predictions

    @abstractmethod
    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        """Measure each bag's held-out outputs against its label.

        Each fold has its own model, so scores are ranked within the ``ranking_sets`` of the folds.
        """

    def tested_value(self, outputs: Outputs, folds: np.ndarray) -> float | None:
        """Measure only the ``tested_metric``, as each permutation does. None if it is undefined."""
        estimate = self.estimates(outputs, folds)[self.tested_metric]
        return None if estimate is None else estimate.value

    def naming(self, columns: np.ndarray) -> str:
        """Give the words that follow ``title`` in a heading, from the label's column names."""
        return f" of {', '.join(columns)}"

    def remarks(self) -> list[str]:
        """Say in plain sentences whatever else is needed to read the metrics."""
        return []

    def trivial_outputs(self) -> Outputs:
        """Give every bag the one answer that suits these bags best.

        An answer learned from other bags could lean the wrong way, and so be easy to beat.
        """
        return {"prediction": np.ones(len(self)), "scores": np.zeros((len(self), 1))}

    def expected_scores(self) -> np.ndarray:
        """Return a (bags, machines) array that is high where a machine's score should be."""
        return pd.DataFrame(self.label_matrix).rank(pct=True).to_numpy()

    def columns(self, outputs: Outputs) -> Outputs:
        """Lay held-out outputs out as the columns of a table, as ``kmedist predict`` does."""
        return self.calibrate(None).columns(outputs, self.positive)

    def of_groups(self, groups: np.ndarray) -> Self | None:
        """Make the outcome of whole groups, which are codes from 0.

        A group weighs as much as its bags do on average. Return None if some group has more than
        one label.
        """
        pooled = self._of_first_bags(groups)
        return pooled if (pooled.labels[groups] == self.labels).all() else None

    def _of_first_bags(self, groups: np.ndarray) -> Self:
        _, firsts = np.unique(groups, return_index=True)
        weights = np.bincount(groups, self.weights) / np.bincount(groups)
        return replace(self.permuted(firsts), weights=weights)

    def group_means(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Average a (bags, k) array within each group, by the bags' weights."""
        sums = [np.bincount(groups, self.weights * column) for column in values.T]
        return (sums / np.bincount(groups, self.weights)).T


def unit_name(groups: np.ndarray | None) -> str:
    """Return the word for what a fold cannot divide."""
    return "bag" if groups is None else "group"


def _quantile_strata(values: np.ndarray) -> np.ndarray:
    """Cut numbers into bands of equal counts, and return each one's band."""
    count = np.clip(len(values) // _BAGS_PER_STRATUM, 1, _MAX_STRATA)
    return np.searchsorted(np.quantile(values, np.arange(1, count) / count), values)
