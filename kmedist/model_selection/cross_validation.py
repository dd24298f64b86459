"""Cross-validation by bag, beside baselines."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from kmedist.cluster import progress
from kmedist.data import Collection, Distributions
from kmedist.data.table import Table
from kmedist.errors import (
    DataError,
    KmedistWarning,
    OptionError,
    check_choice,
    check_integer,
    check_seed,
    listing,
    withholding_warnings,
)
from kmedist.model_selection.confounders import warn_of_parted_replicates, warn_of_telling_sizes
from kmedist.model_selection.splits import assign_folds
from kmedist.models.baselines import BASELINES, Augmented, bag_means, point_machine
from kmedist.models.context import DomainContext
from kmedist.models.ranker import as_levels
from kmedist.tasks.metrics import SCORERS, Metrics, Scorer
from kmedist.tasks.predictions import Outputs, final_model, label_columns, outputs_of
from kmedist.tasks.targets import drop_zero_weights, with_targets

_TASKS = {"classifier": "classification", "regressor": "regression", "outlier_detector": "anomaly"}


@dataclass(frozen=True, eq=False)
class CVDetails:
    """What plots and reports need besides. ``model`` did not see the bags in the last fold of the last repeat."""

    data: Any
    model: Any
    rivals: dict[str, pd.DataFrame]
    is_tuned: bool = False
    call: str = ""
    warnings: Sequence[KmedistWarning] = ()


@dataclass(frozen=True, eq=False, repr=False)
class CVResult:
    """A model that was fitted beforehand has one fold."""

    task: str
    n_bags: int
    n_samples: int
    n_folds: int
    n_repeats: int
    classes: list[Any] | None
    positive: Any
    metrics: Metrics
    baselines: dict[str, Metrics]
    predictions: pd.DataFrame
    _record: CVDetails

    @property
    def _heading(self) -> str:
        repeats = f", {self.n_repeats} times," * (self.n_repeats > 1)
        method = (
            f"{self.n_folds}-fold cross-validation{repeats}"
            if self.n_folds > 1
            else "a fitted model"
        )
        return f"{self.task.capitalize()}: {method} on {self.n_bags:,} bags"

    @property
    def _table(self) -> pd.DataFrame:
        return pd.DataFrame({"model": self.metrics, **self.baselines}, dtype=float).T.round(3)

    def __repr__(self) -> str:
        return f"{self._heading}\n{self._table}"

    def _repr_html_(self) -> str:
        return f"<b>{self._heading}</b>{self._table.to_html(na_rep='-')}"


def cross_validate(
    estimator: Any,
    data: Any,
    y: Any,
    groups: Any,
    folds: int,
    repeats: int,
    baselines: Sequence[str] | None,
    positive: Any,
    random_state: Any,
) -> CVResult:
    task, seed, given = _task_of(estimator), check_seed(random_state), data
    context = next(
        (step for _, step in getattr(estimator, "steps", ()) if isinstance(step, DomainContext)),
        None,
    )
    if context is not None and not isinstance(data, Table):
        (data, _), own = context._separated(data)
        groups = own if groups is None else groups
    whole: Any = with_targets(data, as_levels(y) if task == "ranking" else y, None, groups)
    data = drop_zero_weights(whole)
    judge, names = SCORERS[task](data, positive), _baseline_names(baselines, data)
    wanted = check_integer("folds", folds, 2)
    assigned = [
        judge.folds(wanted, seed + repeat) for repeat in range(check_integer("repeats", repeats))
    ]
    warn_of_parted_replicates(data)
    warn_of_telling_sizes(data, judge.labels, judge.classes is not None)
    if hasattr(estimator, "_cross_fit"):
        found, last = _cross_predict(estimator._cross_fit, data, assigned, "Cross-validating")
    else:
        # Any other estimator gets a plain table as it was given.
        is_table = not isinstance(given, Collection) and data.sizes.max() == 1
        inputs = (
            (np.asarray(given) if isinstance(given, Table) and not context else given)
            if is_table
            else whole
        )
        inputs = _safe_indexing(inputs, np.flatnonzero(whole.bag_weights))
        found, last = _cross_predict(
            partial(_fit_each, estimator, inputs, judge), data, assigned, "Cross-validating"
        )
    rivals, machine = {}, point_machine(estimator, task, seed)
    for name in names:
        rival, bags = (
            (machine, bag_means(data))
            if name == "svm_on_means"
            else (Augmented(machine, seed), data)
        )
        rivals[name] = _cross_predict(rival._cross_fit, bags, assigned, "Baseline")[0]
    findings = _findings(task, judge, last, found, rivals, assigned, assigned)
    return replace(
        findings, _record=replace(findings._record, is_tuned=hasattr(estimator, "param_grid"))
    )


def score_fitted(
    model: Any, data: Collection, positive: Any, rivals: dict[str, Outputs]
) -> CVResult:
    """On labelled bags. ``rivals`` are baselines' outputs for the same bags."""
    given, model = model, final_model(model)
    data = drop_zero_weights(with_targets(data, None, None, None))
    if model.task == "regression":
        data = with_targets(data, model._responses(data), None, None)
        data.label_names = model.outputs_.tolist()
    judge = SCORERS[model.task](data, positive)
    if model.task == "classification" and judge.classes != model.classes_.tolist():
        raise DataError(
            f"The model has the classes {listing(model.classes_)}, and these bags have {listing(judge.classes or ())}. "
            "To be scored, they need the same ones."
        )
    with withholding_warnings():
        found, inner = (
            outputs_of(model, data),
            assign_folds(judge.strata, None, min(5, len(data)), 0),
        )
    learned = {name: [outputs] for name, outputs in rivals.items()}
    return _findings(
        model.task, judge, given, [found], learned, [np.zeros(len(data), np.int64)], [inner]
    )


def _findings(
    task: str,
    judge: Scorer,
    model: Any,
    found: list[Outputs],
    rivals: dict[str, list[Outputs]],
    assigned: list[np.ndarray],
    trivial_folds: list[np.ndarray],
) -> CVResult:
    baselines = rivals | {judge.trivial_name: [judge.trivial(each) for each in trivial_folds]}
    return CVResult(
        task,
        len(judge.data),
        int(judge.data.sizes.sum()),
        int(assigned[0].max()) + 1,
        len(assigned),
        judge.classes,
        judge.positive,
        _mean_metrics(judge, found, assigned),
        {name: _mean_metrics(judge, outputs, assigned) for name, outputs in baselines.items()},
        _table(judge, found, assigned),
        CVDetails(
            judge.data,
            model,
            {name: _table(judge, outputs, assigned) for name, outputs in rivals.items()},
        ),
    )


def _task_of(estimator: Any) -> str:
    is_estimator = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    last = getattr(estimator, "_final_estimator", estimator)
    if is_estimator and (
        task := getattr(last, "task", None) or _TASKS.get(get_tags(estimator).estimator_type)
    ):
        return task
    raise OptionError(
        f"evaluate takes a classifier such as SMMClassifier(), or another predictor, not {estimator!r}."
    )


def _baseline_names(given: Sequence[str] | None, data: Collection) -> list[str]:
    has_points = isinstance(data, Distributions)
    names = list(
        BASELINES[:has_points] if given is None else [given] if isinstance(given, str) else given
    )
    for name in names:
        check_choice("A baseline", name, BASELINES)
    if names and not has_points:
        raise OptionError(
            "Embeddings and Gram matrices do not hold the points that baselines need. Give the bags."
        )
    return names


def _cross_predict(
    cross_fit: Any, data: Collection, assigned: list[np.ndarray], label: str
) -> tuple[list[Outputs], Any]:
    """For each repeat, each bag's outputs from the model that did not see it; and the last split's model."""
    tests = [
        (repeat, folds == fold)
        for repeat, folds in enumerate(assigned)
        for fold in range(folds.max() + 1)
    ]
    found = [Outputs() for _ in assigned]
    with progress.stage(label, len(tests)) as advance, progress.listening(None):
        for split, model, inputs in cross_fit(
            data, [np.flatnonzero(~test) for _, test in tests], advance
        ):
            repeat, test = tests[split]
            if split == len(tests) - 1:
                last = model
            # Too few bags for intervals are no fault here: their coverage is then not reported.
            with withholding_warnings():
                outputs = outputs_of(model, _safe_indexing(inputs, np.flatnonzero(test)))
            for name, values in outputs.items():
                kind = object if values.dtype.kind == "U" else values.dtype
                found[repeat].setdefault(name, np.empty((len(data), *values.shape[1:]), kind))[
                    test
                ] = values
    return found, last


def _fit_each(
    estimator: Any,
    inputs: Any,
    judge: Scorer,
    data: Any,
    trains: list[np.ndarray],
    advance: Callable[[], None],
) -> Iterator[tuple[int, Any, Any]]:
    """The last step is told the groups and weights. Default folds of its own are made to keep groups."""
    for split, rows in enumerate(trains):
        model, extra = clone(estimator), {}
        prefix, last = (
            (f"{model.steps[-1][0]}__", model[-1]) if hasattr(model, "steps") else ("", model)
        )
        if np.ptp(judge.weights) and has_fit_parameter(last, "sample_weight"):
            extra[f"{prefix}sample_weight"] = judge.weights[rows]
        if data.groups is not None:
            groups, cv = data.groups[rows], getattr(last, "cv", ())
            if has_fit_parameter(last, "groups") or hasattr(cv, "split"):
                extra[f"{prefix}groups"] = groups
            elif cv is None or isinstance(cv, int):
                inner = assign_folds(judge.strata[rows], groups, cv or 5, 0)
                last.set_params(
                    cv=[
                        (np.flatnonzero(inner != each), np.flatnonzero(inner == each))
                        for each in np.unique(inner)
                    ]
                )
        yield split, model.fit(_safe_indexing(inputs, rows), judge.labels[rows], **extra), inputs
        advance()


def _mean_metrics(judge: Scorer, found: list[Outputs], assigned: list[np.ndarray]) -> Metrics:
    means = pd.DataFrame(map(judge.metrics, found, assigned), dtype=float).mean()
    return {str(name): None if np.isnan(value) else float(value) for name, value in means.items()}


def _table(judge: Scorer, found: list[Outputs], assigned: list[np.ndarray]) -> pd.DataFrame:
    tables = []
    for repeat, (outputs, folds) in enumerate(zip(found, assigned, strict=True)):
        numbering = {"repeat": repeat} if len(assigned) > 1 else {}
        columns = {"id": judge.data.ids, **label_columns(judge.data), **numbering, "fold": folds}
        tables.append(pd.DataFrame(columns | judge.columns(outputs)))
    return pd.concat(tables, ignore_index=True)
