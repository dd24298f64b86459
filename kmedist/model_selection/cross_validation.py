"""Scoring a model on bags that it did not see, beside baselines."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from kmedist.cluster import progress
from kmedist.data import Collection
from kmedist.errors import KmedistWarning, withholding_warnings
from kmedist.model_selection.splits import assign_folds
from kmedist.model_selection.view_weights import mean_views, views_text
from kmedist.tasks import Task, task_of
from kmedist.tasks.base import Metrics, Scorer, fold_masks
from kmedist.tasks.outputs import Outputs, final_model, label_columns, outputs_of
from kmedist.tasks.targets import Label, drop_zero_weights, with_targets
from kmedist.typing import DataLike

# The number of a split, a model fitted on its training bags, and all the bags as it reads them.
SplitFit = tuple[int, BaseEstimator, DataLike]

_DEFAULT_FOLDS = 5


class CrossFitter(Protocol):
    """Something that fits a model on each of several subsets of the same bags."""

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        """Fit on each array of rows. A later model for a split replaces an earlier one.

        ``advance`` is called as many times as there are splits.
        """


@dataclass(frozen=True, eq=False)
class CVDetails:
    """What plots and reports need to know of a cross-validation, besides its public result."""

    data: Collection
    # This did not see the bags in the last fold of the last repeat.
    model: BaseEstimator
    # The table of predictions of each baseline that looks at the points.
    rivals: dict[str, pd.DataFrame]
    # An automatic SMM's ``views_``, as the mean over the folds.
    views: pd.DataFrame | None = None
    is_tuned: bool = False
    call: str = ""
    warnings: Sequence[KmedistWarning] = ()


@dataclass(frozen=True, eq=False, repr=False)
class CVResult:
    """Held-out predictions and their metrics. A model that was fitted beforehand has one fold."""

    task: str
    n_bags: int
    n_samples: int
    n_folds: int
    n_repeats: int
    classes: list[Label] | None
    positive: Label | None
    metrics: Metrics
    baselines: dict[str, Metrics]
    predictions: pd.DataFrame
    _record: CVDetails

    @property
    def _heading(self) -> str:
        if self.n_folds == 1:
            method = "a fitted model"
        elif self.n_repeats == 1:
            method = f"{self.n_folds}-fold cross-validation"
        else:
            method = f"{self.n_folds}-fold cross-validation, {self.n_repeats} times,"
        return f"{self.task.capitalize()}: {method} on {self.n_bags:,} bags"

    @property
    def _table(self) -> pd.DataFrame:
        return pd.DataFrame({"model": self.metrics, **self.baselines}, dtype=float).T.round(3)

    def __repr__(self) -> str:
        text = f"{self._heading}\n{self._table}"
        if self._record.views is not None:
            text += f"\n{views_text(self._record.views)}"
        return text

    def _repr_html_(self) -> str:
        html = f"<b>{self._heading}</b>{self._table.to_html(na_rep='-')}"
        if self._record.views is not None:
            html += f"<pre>{escape(views_text(self._record.views))}</pre>"
        return html


class CrossPrediction(NamedTuple):
    """The held-out outputs of each repeat, the last split's model, and any mean ``views_``."""

    outputs: list[Outputs]
    last_model: BaseEstimator
    views: pd.DataFrame | None


def cross_predict(
    fitter: CrossFitter, data: Collection, repeats: list[np.ndarray], stage_label: str
) -> CrossPrediction:
    """Each bag's outputs from the model that did not see it.

    ``repeats`` has each bag's fold in each repeat, and the outputs are listed likewise.
    """
    views = []
    tests = [(repeat, test) for repeat, folds in enumerate(repeats) for test in fold_masks(folds)]
    trains = [np.flatnonzero(~test) for _, test in tests]
    held_out: list[Outputs] = [{} for _ in repeats]
    with progress.stage(stage_label, len(tests)) as advance, progress.listening(None):
        for split, model, inputs in fitter._cross_fit(data, trains, advance):
            repeat, test = tests[split]
            if split == len(tests) - 1:
                last_model = model
            if hasattr(model, "views_"):
                views.append(model.views_)
            # Too few bags for intervals are no fault here: their coverage is then not reported.
            with withholding_warnings():
                outputs = outputs_of(model, _safe_indexing(inputs, np.flatnonzero(test)))
            _fill_rows(held_out[repeat], test, outputs)
    return CrossPrediction(held_out, last_model, mean_views(views))


def _fill_rows(all_outputs: Outputs, rows: np.ndarray, outputs: Outputs) -> None:
    """Write the outputs for a mask of the bags into those for all the bags."""
    for name, values in outputs.items():
        if name not in all_outputs:
            # Another fold may predict longer text.
            dtype = object if values.dtype.kind == "U" else values.dtype
            all_outputs[name] = np.empty((len(rows), *values.shape[1:]), dtype)
        all_outputs[name][rows] = values


class ForeignFitter:
    """Cross-fits any scikit-learn estimator or pipeline, by fitting a clone on each split.

    ``inputs`` are the scorer's bags in the form that the estimator takes.
    """

    def __init__(self, estimator: BaseEstimator, inputs: DataLike, scorer: Scorer) -> None:
        self._estimator = estimator
        self._inputs = inputs
        self._scorer = scorer

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        for split, rows in enumerate(trains):
            groups = None if data.groups is None else data.groups[rows]
            yield split, self._fit(rows, groups), self._inputs
            advance()

    def _fit(self, rows: np.ndarray, groups: np.ndarray | None) -> BaseEstimator:
        """A clone, fitted on some rows. Its last step is told their weights and groups."""
        scorer = self._scorer
        model = clone(self._estimator)
        last_step = model
        prefix = ""
        if hasattr(model, "steps"):
            last_step = model[-1]
            prefix = f"{model.steps[-1][0]}__"
        arguments = {}
        if np.ptp(scorer.weights) and has_fit_parameter(last_step, "sample_weight"):
            arguments[f"{prefix}sample_weight"] = scorer.weights[rows]
        if groups is not None:
            cv = getattr(last_step, "cv", ())
            if has_fit_parameter(last_step, "groups") or hasattr(cv, "split"):
                arguments[f"{prefix}groups"] = groups
            elif cv is None or isinstance(cv, int):
                # The folds that it would draw for itself would divide the groups.
                folds = assign_folds(scorer.strata[rows], groups, cv or _DEFAULT_FOLDS, 0)
                tests = [test for test in fold_masks(folds) if test.any()]
                last_step.set_params(
                    cv=[(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]
                )
        return model.fit(_safe_indexing(self._inputs, rows), scorer.labels[rows], **arguments)


def score_fitted(
    model: BaseEstimator, data: Collection, positive: Label | None, rivals: dict[str, Outputs]
) -> CVResult:
    """Score a fitted SMM on labelled bags. ``rivals`` are baselines' outputs for the same bags."""
    machine = final_model(model)
    task = task_of(machine)
    data = drop_zero_weights(with_targets(data, None, None, None))
    scorer = task.scorer_for(machine, data, positive)
    with withholding_warnings():
        outputs = outputs_of(machine, scorer.data)
    # The trivial baseline has no training bags, so it learns from folds of these.
    trivial_folds = assign_folds(scorer.strata, None, min(_DEFAULT_FOLDS, len(data)), 0)
    return summarise(
        task,
        scorer,
        model,
        outputs=[outputs],
        rivals={name: [rival_outputs] for name, rival_outputs in rivals.items()},
        repeats=[np.zeros(len(data), np.int64)],
        trivial_repeats=[trivial_folds],
        views=getattr(machine, "views_", None),
    )


def summarise(
    task: Task,
    scorer: Scorer,
    model: BaseEstimator,
    *,
    outputs: list[Outputs],
    rivals: dict[str, list[Outputs]],
    repeats: list[np.ndarray],
    trivial_repeats: list[np.ndarray],
    views: pd.DataFrame | None,
) -> CVResult:
    """The metrics and tables of a model's and its rivals' outputs, with the trivial baseline's.

    Each list has an entry for each repeat. Those of ``repeats`` and ``trivial_repeats`` give each
    bag's fold.
    """
    trivial_outputs = [scorer.trivial_outputs(folds) for folds in trivial_repeats]
    baselines = rivals | {scorer.trivial_name: trivial_outputs}
    return CVResult(
        task=task.name,
        n_bags=len(scorer.data),
        n_samples=int(scorer.data.sizes.sum()),
        n_folds=int(repeats[0].max()) + 1,
        n_repeats=len(repeats),
        classes=scorer.classes,
        positive=scorer.positive,
        metrics=_mean_metrics(scorer, outputs, repeats),
        baselines={name: _mean_metrics(scorer, baselines[name], repeats) for name in baselines},
        predictions=_prediction_table(scorer, outputs, repeats),
        _record=CVDetails(
            scorer.data,
            model,
            {name: _prediction_table(scorer, rivals[name], repeats) for name in rivals},
            views,
        ),
    )


def _mean_metrics(scorer: Scorer, outputs: list[Outputs], repeats: list[np.ndarray]) -> Metrics:
    """Each metric's mean over the repeats in which it is defined."""
    means = pd.DataFrame(map(scorer.metrics, outputs, repeats), dtype=float).mean()
    return {str(name): None if np.isnan(mean) else float(mean) for name, mean in means.items()}


def _prediction_table(
    scorer: Scorer, outputs: list[Outputs], repeats: list[np.ndarray]
) -> pd.DataFrame:
    """A row for each bag in each repeat, with its id, label, fold and held-out predictions."""
    tables = []
    for repeat, folds in enumerate(repeats):
        columns = {"id": scorer.data.ids, **label_columns(scorer.data)}
        if len(repeats) > 1:
            columns["repeat"] = np.full(len(folds), repeat)
        columns["fold"] = folds
        tables.append(pd.DataFrame(columns | scorer.columns(outputs[repeat])))
    return pd.concat(tables, ignore_index=True)
