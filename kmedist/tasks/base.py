"""``Task`` and ``Scorer``, which each task's file fills in."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.errors import DataError, OptionError
from kmedist.tasks.outputs import COVERAGE, Outputs, final_model, outputs_of
from kmedist.tasks.targets import Label, known_labels, numeric_labels, quantile_strata, weights_of

Metrics = dict[str, float | None]


class Scorer:
    """Measures predictions against the labels of some bags, and says how folds may divide them.

    Each fold has its own machine, so scores are ranked within a fold and never across folds.
    This base reads the labels as numbers.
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
        self.labels = numeric_labels(self.labels, self.data.ids)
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

    def metrics(self, outputs: Outputs, folds: np.ndarray) -> Metrics:
        """The task's metrics of each bag's held-out outputs."""
        raise NotImplementedError

    def trivial_outputs(self, folds: np.ndarray) -> Outputs:
        """The held-out outputs of a baseline that never looks at the points."""
        return {"prediction": np.ones(len(folds)), "scores": np.zeros((len(folds), 1))}

    def columns(self, outputs: Outputs) -> Outputs:
        """Held-out outputs as the columns of a table."""
        raise NotImplementedError

    def _mean_over_folds(
        self,
        metric: Callable[..., float],
        memberships: np.ndarray,
        scores: np.ndarray,
        folds: np.ndarray,
    ) -> float | None:
        """The mean of a two-class metric, over the folds and classes where it is defined.

        ``memberships`` has a mask of the bags for each column of ``scores``.
        """
        values = []
        for rows in fold_masks(folds):
            for is_member, column in zip(memberships, scores.T, strict=True):
                if 0 < is_member[rows].sum() < rows.sum():
                    values.append(
                        metric(is_member[rows], column[rows], sample_weight=self.weights[rows])
                    )
        return float(np.mean(values)) if values else None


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
        """The scorer of a fitted SMM on new bags, whose labels must be like its training labels."""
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
        return self._columns(model, outputs_of(model, data, coverage), positive)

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
