"""From held-out outputs to an evaluation's metrics, intervals and tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.errors import KmedistWarning, printable
from kmedist.model_selection.folds import Repeat
from kmedist.model_selection.intervals import Difference, Interval, Jackknife
from kmedist.model_selection.result_text import evidence_text
from kmedist.model_selection.view_weights import views_text
from kmedist.tasks import Task
from kmedist.tasks.base import Estimates, Metrics, Scorer
from kmedist.tasks.estimates import mean_estimate
from kmedist.tasks.outputs import Outputs, label_columns
from kmedist.tasks.targets import Label


class HeldOut(NamedTuple):
    """What a model and its baselines said of bags that they did not see.

    Each list has the outputs for the tested bags of each of the ``repeats``. ``model`` is the last
    split's, and ``views`` the mean of any automatic SMMs' ``views_``.
    """

    repeats: list[Repeat]
    outputs: list[Outputs]
    baselines: dict[str, list[Outputs]]
    model: BaseEstimator
    views: pd.DataFrame | None


@dataclass(frozen=True, eq=False)
class CVDetails:
    """What plots and reports need to know of a cross-validation, besides its public result."""

    data: Collection
    # The last split's model, and its rows.
    model: BaseEstimator
    last_train: np.ndarray
    last_test: np.ndarray
    # The bag in each row of the predictions.
    rows: np.ndarray
    # For each repeat, the split that tested each of its rows.
    folds: list[np.ndarray]
    # The table of predictions of each baseline but the trivial one.
    rivals: dict[str, pd.DataFrame]
    views: pd.DataFrame | None
    is_prefit: bool
    # What the intervals take as independent, as a code for each bag; or None if the bags are.
    units: np.ndarray | None = None
    # Plain sentences on how the bags were divided, and on any that were left out.
    notes: list[str] = field(default_factory=list)
    # The column that gave the folds, if one did.
    fold_column: str | None = None
    n_permutations: int = 0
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
    intervals: dict[str, Interval | None]
    baselines: dict[str, Metrics]
    differences: dict[str, dict[str, Difference | None]]
    group_metrics: Metrics | None
    group_intervals: dict[str, Interval | None] | None
    pvalue: float | None
    predictions: pd.DataFrame
    _record: CVDetails

    @property
    def _heading(self) -> str:
        if self._record.is_prefit:
            method = "a fitted model"
        elif self._record.fold_column is not None:
            method = f"each of {self.n_folds:,} values of {self._record.fold_column} left out,"
        elif len(self._record.rows) < self.n_bags * self.n_repeats:
            method = "the given splits,"
        else:
            method = f"{self.n_folds}-fold cross-validation"
            if self.n_repeats > 1:
                method += f", {self.n_repeats} times,"
        n_tested = np.count_nonzero(np.bincount(self._record.rows))
        count = (
            f"{self.n_bags:,}" if n_tested == self.n_bags else f"{n_tested:,} of {self.n_bags:,}"
        )
        return f"{self.task.capitalize()}: {method} on {count} bags"

    @property
    def _n_groups(self) -> int | None:
        """How many groups were tested, if there are groups."""
        groups = self._record.data.groups
        return None if groups is None else len(pd.unique(groups[self._record.rows]))

    @property
    def _table(self) -> pd.DataFrame:
        tables = [pd.DataFrame([self.metrics], ["model"]), pd.DataFrame(self.baselines).T]
        return pd.concat([table.astype(float) for table in tables if len(table)]).round(3)

    @property
    def _paragraphs(self) -> list[str]:
        """What follows the table."""
        views = self._record.views
        return [evidence_text(self), *([] if views is None else [views_text(views)])]

    def __repr__(self) -> str:
        return printable("\n\n".join([f"{self._heading}\n{self._table}", *self._paragraphs]))

    def _repr_html_(self) -> str:
        texts = "".join(f"<pre>{escape(text)}</pre>" for text in self._paragraphs)
        return f"<b>{escape(self._heading)}</b>{self._table.to_html(na_rep='-')}{texts}"


def summarise(
    task: Task,
    scorer: Scorer,
    held_out: HeldOut,
    is_prefit: bool,
    jackknife: Jackknife | None = None,
) -> CVResult:
    """The metrics, intervals and tables of a model's and its baselines' outputs.

    Without a ``jackknife``, the units of the intervals are the bags' groups.
    """
    data = scorer.data
    repeats = held_out.repeats
    groups = None if data.groups is None else pd.factorize(data.groups)[0]
    jackknife = jackknife or Jackknife(groups, not is_prefit)
    estimates = _bag_estimates(scorer, held_out.outputs, repeats)
    baselines = {}
    differences = {}
    for name, outputs in held_out.baselines.items():
        theirs = _bag_estimates(scorer, outputs, repeats)
        baselines[name] = _values(theirs)
        differences[name] = {
            key: jackknife.difference(estimates[key], theirs[key]) for key in theirs
        }
    by_group = None
    group_jackknife = jackknife
    if groups is not None:
        by_group = _group_estimates(scorer, groups, held_out)
        group_jackknife = jackknife.take(np.unique(groups, return_index=True)[1])

    last = repeats[-1]
    rivals = {
        name: _prediction_table(scorer, outputs, repeats)
        for name, outputs in held_out.baselines.items()
        if name != scorer.trivial_name
    }
    details = CVDetails(
        data=data,
        model=held_out.model,
        last_train=last.trains[-1],
        last_test=np.flatnonzero(last.folds == len(last.trains) - 1),
        rows=np.concatenate([repeat.tested for repeat in repeats]),
        folds=[repeat.folds[repeat.tested] for repeat in repeats],
        rivals=rivals,
        views=held_out.views,
        is_prefit=is_prefit,
        units=jackknife.groups,
    )
    return CVResult(
        task=task.name,
        n_bags=len(data),
        n_samples=int(data.sizes.sum()),
        n_folds=max(len(repeat.names) for repeat in repeats),
        n_repeats=len(repeats),
        classes=scorer.classes,
        positive=scorer.positive,
        metrics=_values(estimates),
        intervals=_intervals(estimates, jackknife),
        baselines=baselines,
        differences=differences,
        group_metrics=_values(by_group) if by_group else None,
        group_intervals=_intervals(by_group, group_jackknife) if by_group else None,
        pvalue=None,
        predictions=_prediction_table(scorer, held_out.outputs, repeats),
        _record=details,
    )


def _values(estimates: Estimates) -> Metrics:
    return {name: None if mean is None else mean.value for name, mean in estimates.items()}


def _intervals(estimates: Estimates, jackknife: Jackknife) -> dict[str, Interval | None]:
    return {name: jackknife.interval(estimate) for name, estimate in estimates.items()}


def _bag_estimates(scorer: Scorer, outputs: list[Outputs], repeats: list[Repeat]) -> Estimates:
    parts = []
    for repeat_outputs, repeat in zip(outputs, repeats, strict=True):
        rows = repeat.tested
        tested = scorer.of_rows(rows, scorer.weights[rows])
        parts.append((rows, tested.estimates(repeat_outputs, repeat.folds[rows])))
    return _mean_over_repeats(parts, len(scorer.data))


def _group_estimates(scorer: Scorer, groups: np.ndarray, held_out: HeldOut) -> Estimates | None:
    """The metrics of whole groups, each by its bags' mean. None if a group has no one label."""
    parts = []
    for outputs, repeat in zip(held_out.outputs, held_out.repeats, strict=True):
        rows = repeat.tested
        tested, firsts, codes = np.unique(groups[rows], return_index=True, return_inverse=True)
        pooled = scorer.of_rows(rows, scorer.weights[rows]).of_groups(codes, outputs)
        if pooled is None:
            return None
        group_scorer, group_outputs = pooled
        parts.append((tested, group_scorer.estimates(group_outputs, repeat.folds[rows[firsts]])))
    return _mean_over_repeats(parts, groups.max() + 1)


def _mean_over_repeats(parts: list[tuple[np.ndarray, Estimates]], count: int) -> Estimates:
    """Each metric's mean over the repeats in which it is defined, given each one's tested rows."""
    return {
        name: mean_estimate(
            [estimate.among(rows, count) for rows, part in parts if (estimate := part[name])]
        )
        for name in parts[0][1]
    }


def _prediction_table(
    scorer: Scorer, outputs: list[Outputs], repeats: list[Repeat]
) -> pd.DataFrame:
    """A row for each tested bag in each repeat: its id, label, fold, predictions and group."""
    data = scorer.data
    tables = []
    for number, (repeat_outputs, repeat) in enumerate(zip(outputs, repeats, strict=True)):
        rows = repeat.tested
        known = {"id": data.ids, **label_columns(data)}
        columns = {name: values[rows] for name, values in known.items()}
        if len(repeats) > 1:
            columns["repeat"] = np.full(len(rows), number)
        columns["fold"] = repeat.tested_names
        columns |= scorer.columns(repeat_outputs)
        if "novelty" in repeat_outputs:
            columns["novelty"] = repeat_outputs["novelty"]
        if data.groups is not None:
            columns["group"] = data.groups[rows]
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
