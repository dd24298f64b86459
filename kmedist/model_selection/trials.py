"""Trying one candidate of a search: its splits, its path along C, and its scores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import get_scorer, get_scorer_names

from kmedist.data import Collection
from kmedist.errors import DataError, OptionError, check_integer, listing
from kmedist.kernels import Kernel
from kmedist.machines.routes import training
from kmedist.model_selection.c_path import CPath, Split, Step
from kmedist.model_selection.grids import Candidate
from kmedist.model_selection.splits import assign_folds, independent_counts
from kmedist.models.classifier import winning_codes
from kmedist.tasks.classification import Classes
from kmedist.tasks.targets import Targets, weights_of

_NEED_PROBABILITIES = (
    "neg_log_loss",
    "neg_brier_score",
    "d2_log_loss_score",
    "d2_brier_score",
    "roc_auc_ov",
)


@dataclass(frozen=True, eq=False)
class Trial:
    """``level2`` is fitted. ``scores`` has one for each split, and the higher the better."""

    candidate: Candidate
    place: int
    c: Any
    level2: Kernel | None
    scores: np.ndarray

    @property
    def params(self) -> dict[str, Any]:
        return self.candidate.params | {"C": self.c}

    @property
    def merit(self) -> tuple[float, int]:
        return float(np.nan_to_num(self.scores.mean(), nan=-np.inf)), -self.place

    def settings(self) -> dict[str, Any]:
        """What sets the estimator up as it was tried."""
        settings, model = self.params, self.candidate.model
        for name, scale, kernel in (
            ("kernel", "kernel_scale", model.kernel),
            ("level2", "level2_scale", self.level2),
        ):
            if settings.pop(scale, None) is not None and kernel is not None:
                settings = {
                    key: value for key, value in settings.items() if not key.startswith(f"{name}__")
                }
                settings[name] = kernel
        return settings


def check_scoring(scoring: Any, task: str) -> None:
    if scoring is not None and (
        task == "ranking"
        or scoring not in get_scorer_names()
        or scoring.startswith(_NEED_PROBABILITIES)
    ):
        raise OptionError(
            f"scoring={scoring!r} cannot be used here. Leave it out, for the machine's own loss; or, for a classifier "
            "or regressor, name a scikit-learn score of predictions or decision values, such as 'roc_auc' or 'r2'."
        )


def search_splits(
    cv: Any, data: Collection, targets: Targets, seed: int, counted: Any = None
) -> list[Split]:
    """Splits that are spelled out index all the bags, of which ``counted`` are those in ``data``."""
    counted = np.ones(len(data), bool) if counted is None else counted
    if hasattr(cv, "split") and not isinstance(cv, str):
        routing = cv.get_metadata_routing() if hasattr(cv, "get_metadata_routing") else None
        groups = data.groups if routing is None or "groups" in routing.split.requests else None
        try:
            cv, counted = (
                list(cv.split(np.zeros(len(data)), targets.strata, groups)),
                np.ones(len(data), bool),
            )
        except ValueError as error:
            raise OptionError(f"{cv} cannot split these bags: {error}") from error
    if isinstance(cv, str) or not isinstance(cv, Iterable):
        rarest = (
            independent_counts(targets.strata, data.groups).min()
            if isinstance(targets, Classes)
            else len(data)
        )
        folds = assign_folds(
            targets.strata, data.groups, min(check_integer("cv", cv, 2), max(2, rarest)), seed
        )
        splits = [(folds != fold, folds == fold) for fold in range(folds.max() + 1)]
    else:
        splits = [
            (_as_mask(train, len(counted))[counted], _as_mask(test, len(counted))[counted])
            for train, test in cv
        ]
    if any((train & test).any() for train, test in splits):
        raise OptionError("A split in cv tests on bags that it trains on. Keep the two apart.")
    for train, test in splits if data.groups is not None else ():
        if len(apart := np.intersect1d(data.groups[train], data.groups[test])):  # type: ignore[index]
            raise OptionError(
                f"cv puts group {listing(apart, 3)} on both sides of a split, which would flatter the scores. "
                "Give a number of folds, or a splitter such as GroupKFold."
            )
    if not (splits := [split for split in splits if targets.can_split(*split)]):
        raise DataError(
            f"There are too few bags or groups to hold any out (n_samples={len(data)}). Fit without a search."
        )
    return splits


def _as_mask(rows: Any, count: int) -> np.ndarray:
    mask = np.zeros(count, bool)
    try:
        mask[np.asarray(rows)] = True
    except IndexError as error:
        raise OptionError(f"A split in cv does not fit the {count:,} bags: {error}") from error
    return mask


def trials(
    candidate: Candidate,
    data: Any,
    targets: Targets,
    represented: Collection,
    splits: list[Split],
    scoring: Any,
) -> Iterator[Trial]:
    """One matrix serves every split and every C."""
    weights, model = weights_of(data), candidate.model
    given = [
        (clone(model).set_params(C=c)._given_c(targets), c, place) for c, place in candidate.costs
    ]
    fixed = sorted((each for each in given if each[0] is not None), key=lambda each: each[0][0])
    with training(data, weights, candidate.options, represented) as (machine, trainer):
        path = CPath(trainer, targets, weights, splits)

        def tried(step: Step, c: Any, place: int) -> Trial:
            scores = -(step.losses / step.masses).mean(axis=1)
            if scoring is not None:
                scores = np.array(
                    [
                        _scored(scoring, model, data, targets, step, i, splits)
                        for i in range(len(splits))
                    ]
                )
            return Trial(candidate, place, c, machine.level2, scores)

        for step, (_, c, place) in zip(
            path.through([each[0] for each in fixed]), fixed, strict=True
        ):
            yield tried(step, c, place)
        for place in [place for values, _, place in given if values is None][:1]:
            yield from (
                tried(step, model._reported_c(targets, step.c), place) for step in path.climb()
            )


class _Replay(BaseEstimator):
    """Shows scikit-learn's scorers scores that are known already: X is the scores."""

    def __init__(self, model: Any, classes: Any) -> None:
        self.model, self.classes = model, classes

    def __sklearn_tags__(self) -> Any:
        return self.model.__sklearn_tags__()

    @property
    def classes_(self) -> Any:
        return self.classes

    def decision_function(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return scores if self.classes is None else self.classes[winning_codes(scores)]


def _scored(
    scoring: str, model: Any, data: Any, targets: Any, step: Step, split: int, splits: list[Split]
) -> float:
    test, is_classifier = splits[split][1], model.task == "classification"
    scores = targets.units.offset + targets.units.scale * step.scores(split)[test]
    labels = data.labels[test].ravel() if is_classifier else data.labels[test].reshape(scores.shape)
    weights = {"sample_weight": data.bag_weights[test]} if np.ptp(data.bag_weights) else {}
    try:
        return get_scorer(scoring)(
            _Replay(model, targets.names if is_classifier else None), scores, labels, **weights
        )
    except ValueError as error:
        raise OptionError(f"scoring={scoring!r} does not suit these labels: {error}") from error
