"""``Search``: try every candidate along its path of C, and fit the best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils import Tags

from kmedist.compute import progress
from kmedist.compute.planning import Resources
from kmedist.data.collection import Collection
from kmedist.data.matrices import BagMatrix
from kmedist.errors import OptionError, emit, listing, withholding_warnings
from kmedist.kernels.kernel import Kernel
from kmedist.learn.fit import Represented, TrainedSMM
from kmedist.learn.kernel_machine.c_path import CLike, CPath, PathStep, reported_c, standard_c
from kmedist.learn.kernel_machine.routes import embed_for, training
from kmedist.learn.kernel_machine.training import Training
from kmedist.learn.kernel_smm import KernelSMM
from kmedist.learn.learner import Learner
from kmedist.learn.outcomes.calibration import Calibration
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.search.grids import (
    Candidate,
    GridLike,
    Setting,
    candidates_by_space,
    default_grid,
)
from kmedist.learn.splits.folds import CVLike, Split, is_given, is_splitter, search_splits

# The beginnings of the names of scikit-learn's scores that need probabilities.
_NEED_PROBABILITIES = (
    "neg_log_loss",
    "neg_brier_score",
    "d2_log_loss_score",
    "d2_brier_score",
    "roc_auc_ov",
)
# The held-out loss cannot compare settings that change it.
_CHANGE_THE_LOSS = {"loss", "epsilon", "class_weight"}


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
        """Give the parameters that set the estimator up as it was tried. Scales become kernels."""
        params = self.params
        for name, kernel in (("kernel", self.candidate.model.kernel), ("level2", self.level2)):
            scale = params.pop(f"{name}_scale", None)
            if scale is not None and kernel is not None:
                params = {
                    key: value for key, value in params.items() if not key.startswith(f"{name}__")
                }
                params[name] = kernel
        return params


@dataclass(frozen=True, eq=False)
class TrainedSearch(TrainedSMM):
    """The fit of the ``best`` of some ``trials``, which are in the order of the grid."""

    trials: list[Trial]
    best: Trial


@dataclass(frozen=True, eq=False)
class SearchSpaces:
    """Some bags, and the grid's candidates in a list for each set of embeddings that they need."""

    bags: Collection
    candidates: list[list[Candidate]]
    _kept: dict[int, BagMatrix] = field(default_factory=dict)

    def embedded(self, position: int, is_needed_again: bool) -> Collection:
        """Embed the bags for one list. The result is kept for further fits while memory allows."""
        if position in self._kept:
            return self._kept[position]
        # A rough feature map is not refused here, since it has to win on held-out bags.
        embedded = embed_for(self.bags, self.candidates[position][0].learner.options)
        if is_needed_again and isinstance(embedded, BagMatrix):
            n_bytes = sum(each.values.nbytes for each in (*self._kept.values(), embedded))
            if not self._kept or Resources.current().can_hold(n_bytes):
                self._kept[position] = embedded
        return embedded


@dataclass(frozen=True, eq=False)
class Search(Learner[SearchSpaces]):
    """The learner of ``SMMSearchCV``.

    A list of splits in ``cv`` indexes all the user's bags, and ``counted`` marks those of them that
    have any weight. Without ``counted``, the bags change from fit to fit, and no list can be given.
    """

    estimator: KernelSMM
    grid: GridLike | None
    cv: CVLike
    scoring: str | None
    seed: int
    counted: np.ndarray | None = None

    scores_other_bags = True

    def represent(self, bags: Collection) -> SearchSpaces:
        self._check_options()
        grid = default_grid(self.estimator, bags) if self.grid is None else self.grid
        spaces = candidates_by_space(self.estimator, grid, bags)
        varied = {name for space in spaces for candidate in space for name in candidate.params}
        changing_the_loss = varied & _CHANGE_THE_LOSS
        if self.scoring is None and changing_the_loss:
            raise OptionError(
                f"Losses with different {listing(changing_the_loss)} cannot be compared. "
                "Name a score with scoring=."
            )
        return SearchSpaces(bags, spaces)

    def _check_options(self) -> None:
        if self.counted is None and is_given(self.cv) and not is_splitter(self.cv):
            raise OptionError(
                "Within evaluate, cv must be a number or a splitter, "
                "since the bags change from fold to fold."
            )
        scoring = self.scoring
        if scoring is None:
            return
        is_known = scoring in get_scorer_names() and not scoring.startswith(_NEED_PROBABILITIES)
        if self.estimator.outcome_type.sklearn_type is None or not is_known:
            raise OptionError(
                f"scoring={scoring!r} cannot be used here. Leave it out, for the machine's own "
                "loss; or, for a classifier or regressor, name a scikit-learn score of predictions "
                "or decision values, such as 'roc_auc' or 'r2'."
            )

    def fit_many(
        self, features: SearchSpaces, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[TrainedSearch]:
        for rows in trains:
            yield self._search(features, outcome, rows)

    def _search(self, spaces: SearchSpaces, outcome: Outcome, rows: np.ndarray) -> TrainedSearch:
        is_fold = len(rows) < len(outcome)
        bags = spaces.bags[rows] if is_fold else spaces.bags
        outcome = outcome.within(rows).with_objective(self.estimator.objective())
        splits = search_splits(self.cv, bags, outcome, self.seed, self.counted)

        def training_pair(embedded: Collection) -> tuple[Collection, Collection]:
            """Give the ``source`` and the ``embedded`` of a kernel machine's fit."""
            if not is_fold:
                return bags, embedded
            train = embedded[rows]
            return train, train

        trials: list[Trial] = []
        n_spaces = len(spaces.candidates)
        with progress.stage("Searching", n_spaces) as advance, progress.listening(None):
            for position, candidates in enumerate(spaces.candidates):
                with withholding_warnings() as withheld:
                    embedded = spaces.embedded(position, is_needed_again=is_fold)
                trials += self._try(candidates, *training_pair(embedded), outcome, splits)
                best = max(trials, key=lambda trial: trial.merit)
                if best.candidate in candidates:
                    best_embedded = embedded
                    best_warnings = [] if is_fold else withheld
                advance()
        # A poor setting is no concern unless it wins.
        for warning in best_warnings:
            emit(warning)
        learner = clone(self.estimator).set_params(**best.estimator_params()).learner()
        fit = learner.fit(*training_pair(best_embedded), outcome)
        trials.sort(key=lambda trial: trial.place)
        return TrainedSearch(fit, Represented(spaces.bags, best_embedded), trials, best)

    def _try(
        self,
        candidates: list[Candidate],
        source: Collection,
        embedded: Collection,
        outcome: Outcome,
        splits: list[Split],
    ) -> list[Trial]:
        """Run the trials of candidates that share their embeddings or Gram matrix."""
        trials: list[Trial] = []
        with withholding_warnings():
            for candidate in candidates:
                own_outcome = outcome.with_objective(candidate.learner.objective)
                with training(source, embedded, candidate.learner.options) as matrix:
                    trials += _run_trials(candidate, matrix, own_outcome, splits, self.scoring)
        if all(np.isnan(trial.scores).any() for trial in trials):
            raise OptionError(
                f"scoring={self.scoring!r} is undefined on some split. "
                "Use fewer folds, or another score."
            )
        return trials


def _run_trials(
    candidate: Candidate,
    matrix: Training,
    outcome: Outcome,
    splits: list[Split],
    scoring: str | None,
) -> Iterator[Trial]:
    """Try each of a candidate's values of C. One matrix serves every split and every C."""
    fixed = []
    automatic_places = []
    for c, place in candidate.c_places:
        standard = standard_c(outcome, c)
        if standard is None:
            automatic_places.append(place)
        else:
            fixed.append((standard, c, place))
    # Each C starts from the solutions at the one below it.
    fixed.sort(key=lambda entry: entry[0][0])
    path = CPath(matrix.trainer, outcome, splits)

    def trial_at(step: PathStep, c: CLike, place: int) -> Trial:
        scores = _split_scores(step, outcome, splits, scoring)
        return Trial(candidate, place, c, matrix.level2, scores)

    steps = path.through([standard for standard, _, _ in fixed])
    for step, (_, c, place) in zip(steps, fixed, strict=True):
        yield trial_at(step, c, place)
    if automatic_places:
        for step in path.climb():
            yield trial_at(step, reported_c(outcome, step.c), automatic_places[0])


def _split_scores(
    step: PathStep, outcome: Outcome, splits: list[Split], scoring: str | None
) -> np.ndarray:
    """Score each split on its test bags: by the named score, or else by minus the mean loss."""
    if scoring is None:
        return -(step.losses / step.test_weights).mean(axis=1)
    replay = _Replay(outcome.sklearn_type, outcome.calibrate(None))
    split_scores = []
    for split, (_, test) in enumerate(splits):
        scores = outcome.scaling.apply(step.scores(split)[test])
        # Some scores take no weights at all.
        options = {"sample_weight": outcome.weights[test]} if np.ptp(outcome.weights) else {}
        try:
            split_scores.append(
                get_scorer(scoring)(replay, scores, outcome.labels[test], **options)
            )
        except ValueError as error:
            raise OptionError(f"scoring={scoring!r} does not suit these labels: {error}") from error
    return np.array(split_scores)


class _Replay(BaseEstimator):
    """A stand-in for a fitted estimator in scikit-learn's scorers. Its input is its own scores."""

    def __init__(self, estimator_type: str | None, calibration: Calibration) -> None:
        self.estimator_type = estimator_type
        self.calibration = calibration

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = self.estimator_type
        return tags

    @property
    def classes_(self) -> np.ndarray:
        return self.calibration.names

    def decision_function(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return self.calibration.predict(scores)
