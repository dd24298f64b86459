"""Trying one candidate of a search: its path along C, and its score on each split."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.base import clone
from sklearn.metrics import get_scorer_names

from kmedist.data import Collection
from kmedist.errors import OptionError
from kmedist.kernels import Kernel
from kmedist.machines.routes import training
from kmedist.model_selection.c_path import CLike, CPath, PathStep, reported_c
from kmedist.model_selection.grids import Candidate, Setting
from kmedist.model_selection.splits import Split
from kmedist.tasks import Task
from kmedist.tasks.targets import Targets, weights_of

# The beginnings of the names of scikit-learn's scores that need probabilities.
_NEED_PROBABILITIES = (
    "neg_log_loss",
    "neg_brier_score",
    "d2_log_loss_score",
    "d2_brier_score",
    "roc_auc_ov",
)


@dataclass(frozen=True, eq=False)
class Trial:
    """A candidate at one C, with its score on each split. The higher the score, the better."""

    candidate: Candidate
    # The position of its setting in the grid.
    place: int
    c: CLike
    # With its lengthscale fitted.
    level2: Kernel | None
    scores: np.ndarray

    @property
    def params(self) -> Setting:
        """The setting as the grid spells it."""
        return self.candidate.params | {"C": self.c}

    @property
    def merit(self) -> tuple[float, int]:
        """What trials are compared by: the mean score, and then the earlier place."""
        return float(np.nan_to_num(self.scores.mean(), nan=-np.inf)), -self.place

    def estimator_params(self) -> Setting:
        """The parameters that set the estimator up as it was tried. Scales become kernels."""
        params = self.params
        for name, kernel in (("kernel", self.candidate.model.kernel), ("level2", self.level2)):
            scale = params.pop(f"{name}_scale", None)
            if scale is not None and kernel is not None:
                params = {
                    key: value for key, value in params.items() if not key.startswith(f"{name}__")
                }
                params[name] = kernel
        return params


def best_trial(trials: list[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.merit)


def check_scoring(scoring: str | None, task: Task) -> None:
    """Refuse a ``scoring`` that cannot be computed from the scores of this task's machines."""
    if scoring is None:
        return
    if (
        task.sklearn_type is None
        or scoring not in get_scorer_names()
        or scoring.startswith(_NEED_PROBABILITIES)
    ):
        raise OptionError(
            f"scoring={scoring!r} cannot be used here. Leave it out, for the machine's own loss; "
            "or, for a classifier or regressor, name a scikit-learn score of predictions or "
            "decision values, such as 'roc_auc' or 'r2'."
        )


def run_trials(
    candidate: Candidate,
    data: Collection,
    targets: Targets,
    represented: Collection,
    splits: list[Split],
    scoring: str | None,
) -> Iterator[Trial]:
    """A trial for each of a candidate's values of C. One matrix serves every split and every C."""
    fixed = []
    automatic_places = []
    for c, place in candidate.c_places:
        standard_c = clone(candidate.model).set_params(C=c)._standard_c(targets)
        if standard_c is None:
            automatic_places.append(place)
        else:
            fixed.append((standard_c, c, place))
    # Each C starts from the solutions at the one below it.
    fixed.sort(key=lambda entry: entry[0][0])

    weights = weights_of(data)
    with training(data, weights, candidate.options, represented) as (machine, trainer):
        path = CPath(trainer, targets, weights, splits)

        def trial_at(step: PathStep, c: CLike, place: int) -> Trial:
            scores = _split_scores(step, targets, weights, splits, scoring)
            return Trial(candidate, place, c, machine.level2, scores)

        steps = path.through([standard_c for standard_c, _, _ in fixed])
        for step, (_, c, place) in zip(steps, fixed, strict=True):
            yield trial_at(step, c, place)
        if automatic_places:
            for step in path.climb():
                yield trial_at(step, reported_c(targets, step.c), automatic_places[0])


def _split_scores(
    step: PathStep, targets: Targets, weights: np.ndarray, splits: list[Split], scoring: str | None
) -> np.ndarray:
    """Each split's score on its test bags: the named one, or else minus the mean loss."""
    if scoring is None:
        return -(step.losses / step.test_weights).mean(axis=1)
    split_scores = []
    for split, (_, test) in enumerate(splits):
        scores = targets.units.offset + targets.units.scale * step.scores(split)[test]
        test_weights = weights[test] if np.ptp(weights) else None
        try:
            split_scores.append(targets.sklearn_score(scoring, scores, test, test_weights))
        except ValueError as error:
            raise OptionError(f"scoring={scoring!r} does not suit these labels: {error}") from error
    return np.array(split_scores)
