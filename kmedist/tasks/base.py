"""``Task`` and ``Scorer``, which each task's file fills in."""

import copy
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.errors import DataError, OptionError
from kmedist.tasks.estimates import Estimate, mean_over_folds
from kmedist.tasks.outputs import COVERAGE, Outputs, final_model, outputs_of
from kmedist.tasks.targets import Label, known_labels, numeric_labels, quantile_strata, weights_of

Metrics = dict[str, float | None]
Estimates = dict[str, Estimate | None]

# Folds are pooled if those of several labels hold less than this share of the bags.
MIN_MIXED_SHARE = 0.1
MIN_TRAINING_BAGS = 3
# Scores that differ by less than this differ by rounding alone.
ROUNDING = 1e-6


class Scorer:
    """Measures predictions against the labels of some bags, and says how folds may divide them.

    Each fold has its own machine, so scores are ranked within a fold, unless the folds
    ``are_pooled``. This base reads the labels as numbers.
    """

    # The name of the baseline that ``trivial_outputs`` gives.
    trivial_name: ClassVar[str] = "chance"

    classes: list[Label] | None = None
    # Of two classes, the one that high scores point to.
    positive: Label | None = None
    # Codes that the folds share evenly.
    strata: np.ndarray

    def __init__(self, data: Collection, positive: Label | None) -> None:
        self.data = data
        self.weights = weights_of(data)
        self.labels = known_labels(data)
        self._read_labels(positive)

    def _read_labels(self, positive: Label | None) -> None:
        """Check ``labels``, and set ``strata`` and any classes from them."""
        if positive is not None:
            raise OptionError(
                "A positive class applies to classes only, and these labels are numbers. "
                "Leave it out."
            )
        self.labels = numeric_labels(self.labels, self.data.table.lazy_ids)
        self.strata = quantile_strata(self.labels.reshape(len(self.labels), -1)[:, 0])

    @property
    def _unit(self) -> str:
        """The word for what a fold cannot divide."""
        return "bag" if self.data.groups is None else "group"

    def most_folds(self) -> tuple[int, str]:
        """The most folds that these bags allow, and the reason, as a sentence for a warning."""
        groups = self.data.groups
        count = len(self.data) if groups is None else len(np.unique(groups))
        reason = f"There are only {count} {self._unit}s"
        if count < 4:
            raise DataError(f"{reason}, which is too few to learn from some and test on others.")
        return min(count, len(self.data) // 2), reason

    def check_folds(self, folds: np.ndarray) -> None:
        """Refuse an assignment of bags to folds that leaves some fold nothing to learn from."""

    def can_learn_from(self, rows: np.ndarray) -> bool:
        """Whether some rows are enough to train on."""
        return len(rows) >= MIN_TRAINING_BAGS

    def check_training(self, rows: np.ndarray, fold: Label) -> None:
        """Refuse the training rows of a fold that the user chose, if they are too few."""
        if len(rows) < 2:
            raise DataError(f"Fold {fold!r} leaves too few bags to train on. Choose other folds.")

    def of_rows(self, rows: np.ndarray, weights: np.ndarray) -> Self:
        """A scorer of the labels at some rows, with these weights. It can only give estimates."""
        scorer = copy.copy(self)
        scorer.labels = self.labels[rows]
        scorer.strata = self.strata[rows]
        scorer.weights = weights
        return scorer

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        """The task's metrics of each bag's held-out outputs."""
        raise NotImplementedError

    def of_groups(self, groups: np.ndarray, outputs: Outputs) -> tuple[Self, Outputs] | None:
        """A scorer of whole groups, given as codes from 0, and their bags' mean outputs.

        None if a group has no one label. A group weighs as much as its bags do on average.
        """
        _, firsts = np.unique(groups, return_index=True)
        scorer = self.of_rows(firsts, np.bincount(groups, self.weights) / np.bincount(groups))
        if not self._label_groups(scorer, groups):
            return None
        names = [name for name in ("scores", "probabilities") if name in outputs]
        return scorer, {name: self._group_means(outputs[name], groups) for name in names}

    def _label_groups(self, scorer: Self, groups: np.ndarray) -> bool:
        """Settle the labels of a scorer of groups, which has their first bags'. False if unfit."""
        return bool((scorer.labels[groups] == self.labels).all())

    def _group_means(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        sums = [np.bincount(groups, self.weights * column) for column in values.T]
        return (sums / np.bincount(groups, self.weights)).T

    def trivial_outputs(self) -> Outputs:
        """Give every bag the one answer that suits these bags best.

        An answer learned from other bags could lean the wrong way, and so be easy to beat.
        """
        n_bags = len(self.labels)
        return {"prediction": np.ones(n_bags), "scores": np.zeros((n_bags, 1))}

    def columns(self, outputs: Outputs) -> Outputs:
        """Held-out outputs as the columns of a table."""
        raise NotImplementedError

    def _two_class_mean(
        self,
        metric: Callable[[np.ndarray, np.ndarray, np.ndarray], Estimate],
        is_member: np.ndarray,
        scores: np.ndarray,
        folds: np.ndarray,
    ) -> Estimate | None:
        """The mean of a metric of members against the rest, over the folds that have both."""

        def of_fold(rows: np.ndarray) -> Estimate | None:
            if 0 < is_member[rows].sum() < len(rows):
                return metric(is_member[rows], with_ties(scores[rows]), self.weights[rows])
            return None

        return mean_over_folds(of_fold, folds)


def with_ties(scores: np.ndarray) -> np.ndarray:
    """Merge scores that differ by rounding alone, since that can follow the order of rows.

    Scores in a dense stretch, whose steps add up to more than rounding, stay apart.
    """
    order = np.argsort(scores)
    ordered = scores[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] > ordered[:-1] + ROUNDING])
    lengths = np.diff(starts, append=len(scores))
    is_tie = ordered[starts + lengths - 1] <= ordered[starts] + ROUNDING
    merged = np.empty(len(scores))
    merged[order] = np.where(is_tie.repeat(lengths), ordered[starts].repeat(lengths), ordered)
    return merged


def are_pooled(labels: np.ndarray, folds: np.ndarray) -> bool:
    """Whether scores must be ranked across folds, since hardly any fold has two labels.

    So it is when one bag or one person is left out at a time. Otherwise bags are compared only
    within their fold, where a difference between batches cannot pass for one between labels.
    """
    codes, _ = pd.factorize(labels.reshape(len(folds), -1)[:, 0])
    some_code = np.zeros(folds.max() + 1, np.int64)
    some_code[folds] = codes
    is_mixed = (np.bincount(folds, codes != some_code[folds]) > 0)[folds]
    counts = np.bincount(codes)
    if len(counts) > 2:
        return bool(is_mixed.mean() < MIN_MIXED_SHARE)
    # A rare label is mixed in with the other wherever it falls, though few folds have it.
    return bool((np.bincount(codes, is_mixed) < MIN_MIXED_SHARE * counts).all())


def ranking_sets(labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Give each bag the set within which its score is ranked: its fold, or all the bags."""
    return np.zeros_like(folds) if are_pooled(labels, folds) else folds


def fold_masks(folds: np.ndarray) -> list[np.ndarray]:
    """A mask of the bags in each fold, given each bag's fold."""
    return [folds == fold for fold in range(folds.max() + 1)]


class Task:
    """A question that labels ask. It holds all that commands, plots and reports do differently."""

    # As ``--task``, JSON and the public ``task`` attributes spell it.
    name: ClassVar[str]
    # As the heading of a report spells it.
    title: ClassVar[str]
    # The name of the SMM that learns it.
    estimator_name: ClassVar[str]
    # The ``estimator_type`` of the scikit-learn estimators that learn it, if there are any.
    sklearn_type: ClassVar[str | None] = None
    scorer: ClassVar[type[Scorer]]
    # The first of the scorer's metrics, which is also the SMM's ``score`` if it has one.
    main_metric: ClassVar[str]
    # The metric that a permutation test goes by. A higher value is better.
    tested_metric: ClassVar[str]
    # The plots of held-out predictions that suit it, in a report's order.
    plots: ClassVar[tuple[str, ...]]

    # Whether predictions are values of the label, which are classes.
    predicts_classes: ClassVar[bool] = False
    # Whether the SMM learns from labels, so that a search can tune it by them.
    is_supervised: ClassVar[bool] = True
    # The factor from a machine's score to the score that tables and plots show.
    score_sign: ClassVar[int] = 1
    # What a high shown score points to, where that is not what the machine's own points to.
    score_target: ClassVar[str | None] = None

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def as_labels(self, y: ArrayLike | None) -> ArrayLike | None:
        """The labels that a user passed, in the form that the task reads."""
        return y

    def scorer_for(self, model: BaseEstimator, data: Collection, positive: Label | None) -> Scorer:
        """The scorer of a fitted model on new bags, whose labels must be like those it learned."""
        return self.scorer(data, positive)

    def prediction_columns(
        self,
        model: BaseEstimator,
        data: Collection,
        positive: Label | None = None,
        coverage: float | None = None,
    ) -> Outputs:
        """A fitted SMM's predictions as columns, in which every score says what it points to."""
        model = final_model(model)
        if positive is not None and not self.predicts_classes:
            raise OptionError(
                f"A positive class applies to classification, and this model is for {self.name}."
            )
        if coverage is None:
            coverage = COVERAGE
        elif not hasattr(model, "predict_interval"):
            raise OptionError("Only a calibrated regression has intervals. Leave out the coverage.")
        outputs = outputs_of(model, data, coverage)
        columns = self._columns(model, outputs, positive)
        if "novelty" in outputs:
            columns["novelty"] = outputs["novelty"]
        return columns

    def _columns(self, model: BaseEstimator, outputs: Outputs, positive: Label | None) -> Outputs:
        """A fitted SMM's outputs as the columns of a table."""
        raise NotImplementedError

    def prediction_facts(
        self, model: BaseEstimator, positive: Label | None
    ) -> dict[str, list[Label] | Label | None]:
        """What a reader needs to know beside ``prediction_columns``, as JSON values."""
        return {}

    def score_column(self, label: Label) -> str:
        """The name of the column whose high scores point to this value of the label."""
        return f"score_{label}"

    def default_target(self, model: BaseEstimator, positive: Label | None) -> Label | None:
        """The ``target`` whose score a report explains."""
        return None
