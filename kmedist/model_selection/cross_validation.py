"""Predicting each bag by a model that did not see it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from kmedist.compute import progress
from kmedist.data import Collection, Distributions
from kmedist.data.covariates import Covariates
from kmedist.errors import withholding_warnings
from kmedist.model_selection.finished_splits import FinishedSplits
from kmedist.model_selection.folds import Repeat
from kmedist.model_selection.result_text import COVARIATES_ALONE
from kmedist.model_selection.results import HeldOut
from kmedist.model_selection.splits import assign_folds
from kmedist.model_selection.view_weights import mean_views
from kmedist.tasks import Task
from kmedist.tasks.base import Scorer, fold_masks
from kmedist.tasks.outputs import Outputs, outputs_of
from kmedist.typing import DataLike

T = TypeVar("T")

# The number of a split, a model fitted on its training bags, and all the bags as it reads them.
SplitFit = tuple[int, BaseEstimator, DataLike]
CrossFit: TypeAlias = Callable[
    [Collection, Sequence[np.ndarray], Callable[[], None]], Iterator[SplitFit]
]
# Where an SMM keeps what uses no labels, for fits to the same bags under other labels.
Memo: TypeAlias = dict[Hashable, Any]

_DEFAULT_FOLDS = 5


class CrossFitter(Protocol):
    """Something that fits a model on each of several subsets of the same bags."""

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        """Fit on each array of rows. A later model for a split replaces an earlier one.

        ``advance`` is called as many times as there are splits.
        """


class BaselineSetting(NamedTuple):
    """What a built-in baseline is made from. ``machine`` is an SVM with the model's options."""

    bags: Distributions
    machine: CrossFitter
    covariates: Covariates | None
    seed: int


def memoised(memo: Memo | None, key: Hashable, make: Callable[..., T], *arguments: object) -> T:
    """What ``make`` gives for these arguments, or gave before under this key."""
    if memo is None:
        return make(*arguments)
    if key not in memo:
        memo[key] = make(*arguments)
    return memo[key]


def cross_predict(
    cross_fit: CrossFit,
    data: Collection,
    repeats: list[Repeat],
    stage_label: str,
    name: str | None = None,
    is_search: bool = False,
) -> HeldOut:
    """Each tested bag's outputs from the model that did not see it, and from covariates alone.

    With a ``name``, a job that keeps checkpoints goes on from the splits that it had finished. A
    search finishes none before the end. The last split is always fitted, for its model.
    """
    splits = [(i, fold) for i, repeat in enumerate(repeats) for fold in range(len(repeat.trains))]
    trains = [rows for repeat in repeats for rows in repeat.trains]
    finished = FinishedSplits(name, trains)
    waiting = [split for split in range(len(splits) - 1) if split not in finished.outputs]
    waiting.append(len(splits) - 1)

    def tested_by(split: int) -> np.ndarray:
        number, fold = splits[split]
        return repeats[number].folds[repeats[number].tested] == fold

    with progress.stage(stage_label, len(waiting)) as advance, progress.listening(None):
        for place, model, inputs in cross_fit(data, [trains[split] for split in waiting], advance):
            split = waiting[place]
            if split == waiting[-1]:
                last_model = model
            if hasattr(model, "views_"):
                finished.views[split] = model.views_
            tested = _safe_indexing(inputs, repeats[splits[split][0]].tested[tested_by(split)])
            # Too few bags for intervals are no fault here: their coverage is then not reported.
            with withholding_warnings():
                finished.outputs[split] = outputs_of(model, tested)
                finished.outputs[split].pop("novelty", None)
                if getattr(model, "_covariates", None):
                    finished.without_points[split] = model._outputs_without_points(tested)
            if not is_search:
                finished.note(is_last=False)
    finished.note(is_last=True)

    def by_repeat(by_split: dict[int, Outputs]) -> list[Outputs]:
        joined: list[Outputs] = [{} for _ in repeats]
        for split, outputs in sorted(by_split.items()):
            fill_rows(joined[splits[split][0]], tested_by(split), outputs)
        return joined

    baselines = {}
    if finished.without_points:
        baselines[COVARIATES_ALONE] = by_repeat(finished.without_points)
    views = mean_views([table for _, table in sorted(finished.views.items())])
    return HeldOut(repeats, by_repeat(finished.outputs), baselines, last_model, views)


def trivial_outputs(scorer: Scorer, repeat: Repeat) -> Outputs:
    """The tested bags' outputs from the best guess that is the same for all of them."""
    return scorer.of_rows(repeat.tested, scorer.weights[repeat.tested]).trivial_outputs()


def fill_rows(all_outputs: Outputs, rows: np.ndarray, outputs: Outputs) -> None:
    """Write the outputs for a mask of the bags into those for all the bags."""
    for name, values in outputs.items():
        if name not in all_outputs:
            # Another fold may predict longer text.
            dtype = object if values.dtype.kind == "U" else values.dtype
            all_outputs[name] = np.empty((len(rows), *values.shape[1:]), dtype)
        all_outputs[name][rows] = values


class ForeignFitter:
    """Cross-fits any scikit-learn estimator or pipeline, by fitting a clone on each split.

    ``inputs`` are the bags in the form that the estimator takes.
    """

    def __init__(self, estimator: BaseEstimator, inputs: DataLike, task: Task) -> None:
        self._estimator = estimator
        self._inputs = inputs
        self._task = task

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        scorer = self._task.scorer(data, None)
        for split, rows in enumerate(trains):
            groups = None if data.groups is None else data.groups[rows]
            yield split, self._fit(scorer, rows, groups), self._inputs
            advance()

    def _fit(self, scorer: Scorer, rows: np.ndarray, groups: np.ndarray | None) -> BaseEstimator:
        """A clone, fitted on some rows. Its last step is told their weights and groups."""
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
