"""``Evaluation``: held-out outputs, turned into metrics, intervals and tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from kmedist.compute import progress
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.errors import KmedistWarning, withholding_warnings
from kmedist.learn.evaluation.words import neglected_classes, summarize_evaluation
from kmedist.learn.labels import Label, id_columns, label_columns
from kmedist.learn.model import Model
from kmedist.learn.outcomes.calibration import Outputs
from kmedist.learn.outcomes.metrics import (
    Estimates,
    Metrics,
    fold_masks,
    mean_estimate,
    ranking_sets,
)
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.smm import SupportMeasureMachine
from kmedist.learn.splits.jackknife import Difference, Interval, Jackknife
from kmedist.learn.splits.repeats import Repeat
from kmedist.learn.tasks import final_model
from kmedist.summary import Summary
from kmedist.typing import PathLike


class HeldOutOutputs(NamedTuple):
    """What a ``model`` and its ``baselines`` said of the tested bags of each of the ``repeats``."""

    repeats: list[Repeat]
    model: list[Outputs]
    baselines: dict[str, list[Outputs]]


@dataclass(frozen=True, eq=False)
class EvaluationDetails:
    """What words, plots and reports need to know of an evaluation, besides its public result."""

    bags: Collection
    outcome: Outcome
    repeats: list[Repeat]
    # The model that was given fitted, or else the last split's.
    model: BaseEstimator
    # What the intervals take as independent.
    jackknife: Jackknife
    is_prefit: bool = False
    is_tuned: bool = False
    is_forward: bool = False
    # The mean of the folds' ``views_``, if the model is an automatic SMM.
    views: pd.DataFrame | None = None
    # The table of predictions of each baseline but the trivial one.
    baseline_predictions: dict[str, pd.DataFrame] = field(default_factory=dict)
    # Plain sentences on how the bags were divided, and on any that were left out.
    notes: Sequence[str] = ()
    # The column that gave the folds, if one did.
    fold_column: str | None = None
    n_permutations: int = 0
    call: str = ""
    warnings: Sequence[KmedistWarning] = ()

    @cached_property
    def rows(self) -> np.ndarray:
        """The bag in each row of the predictions."""
        return np.concatenate([repeat.tested for repeat in self.repeats])

    @property
    def n_groups(self) -> int | None:
        """How many groups were tested, if there are groups."""
        groups = self.bags.groups
        return None if groups is None else len(pd.unique(groups[self.rows]))

    def ranked_rows(self) -> list[np.ndarray]:
        """List the rows of each set of predictions whose scores the metrics rank together."""
        sets = []
        start = 0
        for repeat in self.repeats:
            tested = repeat.tested
            rows = start + np.arange(len(tested))
            codes = ranking_sets(self.outcome.labels[tested], repeat.folds[tested])
            sets += [rows[mask] for mask in fold_masks(codes)]
            start += len(tested)
        return sets

    def explainable_fit(self) -> tuple[SupportMeasureMachine[Any], Distributions] | None:
        """Give the last split's model and its test bags, or None if they cannot be explained."""
        model = final_model(self.model)
        is_smm = isinstance(self.model, Model) and isinstance(model, SupportMeasureMachine)
        if not is_smm or not isinstance(self.bags, Distributions):
            return None
        last = self.repeats[-1]
        if not model.fit_.machine.can_score_points and not self.is_prefit:
            # The folds shared one Gram matrix, so this model holds no points.
            model = clone(model).set_params(kernel=model.kernel_, features=model.features_)
            with withholding_warnings(), progress.listening(None):
                model.fit(self.bags[last.trains[-1]])
        return model, self.bags[last.tests[-1]]


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What ``evaluate`` found.

    Attributes
    ----------
    task : {"classification", "regression", "survival", "ranking", "anomaly"}
    metrics : dict
        The task's metrics, each the mean over the repeats.
    intervals : dict
        Each metric's 95% interval, as (low, high), with whole groups as the units.
    baselines : dict
        The same metrics on the same folds, for each baseline.
    differences : dict
        For each baseline and metric, the model's less the baseline's, as (estimate, low, high).
    pvalue : float or None
        Of "the bags' points tell nothing of the labels, beyond the model's covariates", if there
        were permutations.
    group_metrics, group_intervals : dict or None
        With groups, the same for whole groups, each predicted by the mean of its bags. None if a
        group has several classes.
    predictions : DataFrame
        For each tested bag in each repeat: ``id``, ``label``, ``fold``, the columns that
        ``kmedist predict`` gives, and any ``group``.
    n_bags, n_samples, n_folds, n_repeats, classes, positive
    """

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
    details: EvaluationDetails

    @classmethod
    def from_outputs(
        cls, outputs: HeldOutOutputs, details: EvaluationDetails, pvalue: float | None
    ) -> Self:
        """Measure a model's and its baselines' outputs."""
        bags = details.bags
        outcome = details.outcome
        jackknife = details.jackknife
        repeats = outputs.repeats
        estimates = _bag_estimates(outcome, outputs.model, repeats)
        baselines = {}
        differences = {}
        tables = {}
        for name, own_outputs in outputs.baselines.items():
            theirs = _bag_estimates(outcome, own_outputs, repeats)
            baselines[name] = _values(theirs)
            differences[name] = {
                key: jackknife.difference(estimates[key], theirs[key]) for key in theirs
            }
            if name != outcome.trivial_name:
                tables[name] = _prediction_table(details, own_outputs)
        group_metrics = None
        group_intervals = None
        # An entity's bags at several cut-offs are several questions, and have no mean answer.
        if bags.groups is not None and not details.is_forward:
            groups = pd.factorize(bags.groups)[0]
            by_group = _group_estimates(outcome, groups, outputs)
            if by_group is not None:
                firsts = np.unique(groups, return_index=True)[1]
                group_metrics = _values(by_group)
                group_intervals = _intervals(by_group, jackknife.take(firsts))
        return cls(
            task=outcome.task,
            n_bags=len(bags),
            n_samples=int(bags.counts.sum()),
            n_folds=max(len(repeat.names) for repeat in repeats),
            n_repeats=len(repeats),
            classes=outcome.classes,
            positive=outcome.positive,
            metrics=_values(estimates),
            intervals=_intervals(estimates, jackknife),
            baselines=baselines,
            differences=differences,
            group_metrics=group_metrics,
            group_intervals=group_intervals,
            pvalue=pvalue,
            predictions=_prediction_table(details, outputs.model),
            details=replace(details, baseline_predictions=tables),
        )

    def summarize(self) -> Summary:
        """Put the scores, their evidence and their limits into words."""
        return summarize_evaluation(self)

    def __repr__(self) -> str:
        return self.summarize().as_text()

    def _repr_html_(self) -> str:
        return self.summarize().as_html()

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the result, plots, the data and any warnings."""
        # Imported here because matplotlib is slow to import.
        from kmedist.report import save_evaluation_report

        warnings = [*self.details.warnings, *filter(None, [neglected_classes(self)])]
        save_evaluation_report(self, path, overwrite, self.details.call, warnings)


def _values(estimates: Estimates) -> Metrics:
    return {name: None if mean is None else mean.value for name, mean in estimates.items()}


def _intervals(estimates: Estimates, jackknife: Jackknife) -> dict[str, Interval | None]:
    return {name: jackknife.interval(estimate) for name, estimate in estimates.items()}


def _bag_estimates(outcome: Outcome, outputs: list[Outputs], repeats: list[Repeat]) -> Estimates:
    parts = []
    for own_outputs, repeat in zip(outputs, repeats, strict=True):
        rows = repeat.tested
        parts.append((rows, outcome.take(rows).estimates(own_outputs, repeat.folds[rows])))
    return _mean_over_repeats(parts, len(outcome))


def _group_estimates(
    outcome: Outcome, groups: np.ndarray, outputs: HeldOutOutputs
) -> Estimates | None:
    """Measure whole groups, each by its bags' mean. Return None if one has several labels."""
    parts = []
    for own_outputs, repeat in zip(outputs.model, outputs.repeats, strict=True):
        rows = repeat.tested
        tested, firsts, codes = np.unique(groups[rows], return_index=True, return_inverse=True)
        of_bags = outcome.take(rows)
        of_groups = of_bags.of_groups(codes)
        if of_groups is None:
            return None
        names = own_outputs.keys() & {"scores", "probabilities"}
        means = {name: of_bags.group_means(own_outputs[name], codes) for name in names}
        parts.append((tested, of_groups.estimates(means, repeat.folds[rows[firsts]])))
    return _mean_over_repeats(parts, groups.max() + 1)


def _mean_over_repeats(parts: list[tuple[np.ndarray, Estimates]], count: int) -> Estimates:
    """Average each metric over the repeats in which it is defined, given their tested rows."""
    means = {}
    for name in parts[0][1]:
        estimates = [(rows, part[name]) for rows, part in parts]
        means[name] = mean_estimate([each.among(rows, count) for rows, each in estimates if each])
    return means


def _prediction_table(details: EvaluationDetails, outputs: list[Outputs]) -> pd.DataFrame:
    """Make a row for each tested bag in each repeat: its id, label, fold, predictions and group."""
    bags = details.bags
    known = {**id_columns(bags), **label_columns(bags)}
    tables = []
    for number, (own_outputs, repeat) in enumerate(zip(outputs, details.repeats, strict=True)):
        rows = repeat.tested
        columns = {name: values[rows] for name, values in known.items()}
        if len(outputs) > 1:
            columns["repeat"] = np.full(len(rows), number)
        columns["fold"] = repeat.tested_names
        columns |= details.outcome.columns(own_outputs)
        if "novelty" in own_outputs:
            columns["novelty"] = own_outputs["novelty"]
        if bags.groups is not None:
            columns["group"] = bags.groups[rows]
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
