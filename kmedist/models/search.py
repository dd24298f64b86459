"""``SMMSearchCV``: tuning that embeds once for each lengthscale."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import has_fit_parameter

from kmedist.compute import progress
from kmedist.data import Collection
from kmedist.data.bag_table import Header
from kmedist.data.sampling import limit_sizes
from kmedist.errors import OptionError, check_seed, emit, listing, withholding_warnings
from kmedist.machines.routes import represent
from kmedist.model_selection.cross_validation import Memo, SplitFit, memoised
from kmedist.model_selection.grids import (
    Candidate,
    GridLike,
    Setting,
    Tunable,
    candidates_by_space,
    default_grid,
)
from kmedist.model_selection.splits import CVLike, Split, search_splits
from kmedist.model_selection.training_digests import TrainingDigests
from kmedist.model_selection.trials import Trial, best_trial, check_scoring, run_trials
from kmedist.models.auto import AutoSMM
from kmedist.models.base import Model
from kmedist.models.parameters import decoded, encoded
from kmedist.models.smm import SupportMeasureMachine
from kmedist.read.open import as_collection, read_beside_labels
from kmedist.store.generation import Generation
from kmedist.tasks import TASKS
from kmedist.tasks.targets import Targets, weights_of
from kmedist.typing import DataLike, Seed

# Gives the training bags and their targets, as a model with some setting reads them.
_Validator = Callable[[Tunable], tuple[Collection, Targets]]

# The held-out loss cannot compare settings that change it.
_CHANGE_THE_LOSS = {"loss", "epsilon", "class_weight"}


def _delegate(name: str) -> Callable[..., Any]:
    """A method that calls the best estimator's, and exists only where that one does."""

    def method(self: "SMMSearchCV", X: DataLike, *args: Any, **options: Any) -> Any:
        self._require_fitted()
        return getattr(self.best_estimator_, name)(X, *args, **options)

    def is_available(search: "SMMSearchCV") -> bool:
        return hasattr(getattr(search, "best_estimator_", search.estimator), name)

    method.__name__ = name
    method.__doc__ = f"``{name}`` of ``best_estimator_``."
    return available_if(is_available)(method)


class SMMSearchCV(MetaEstimatorMixin, Model):
    """Chooses the lengthscale, level 2 and C by cross-validation, and refits with the best.

    The bags are embedded once for each kernel. All folds then share one matrix, and each C starts
    from the last. Groups stay together. The fitted search predicts, scores, explains and saves as
    its best estimator does.

    Parameters
    ----------
    estimator : SMMClassifier, SMMRegressor or SMMRanker
    param_grid : dict or list of dicts, optional
        As for scikit-learn's ``GridSearchCV``, with two more names: ``kernel_scale`` and
        ``level2_scale`` multiply the estimator's own lengthscales, automatic ones too. The default
        tries ¼, ½, 1 and 2 for the first, with ½, 1 and 2 for the second and with a linear level 2.
        A C of "auto" tries the whole of its path.
    cv : int, splitter or list of splits
    scoring : str, optional
        The name of a scikit-learn score. By default, minus the machine's own mean loss, which is
        less noisy.
    random_state : int
        Seeds the folds.

    Attributes
    ----------
    best_estimator_, best_score_, best_index_, n_splits_
    best_params_ : dict
        For the estimator's ``set_params``, so scales have become kernels.
    cv_results_ : dict
        ``params``, ``param_<name>``, ``split<i>_test_score``, and ``mean_``, ``std_`` and
        ``rank_test_score``.

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(40) % 2
    >>> X = [rng.normal(scale=1 + label, size=(50, 2)) for label in y]
    >>> grid = {"kernel_scale": [0.5, 1], "C": [1, 10]}
    >>> search = SMMSearchCV(SMMClassifier(), grid).fit(X[:30], y[:30])
    >>> len(search.cv_results_["params"]), search.score(X[30:], y[30:])
    (4, 1.0)
    """

    def __init__(
        self,
        estimator: SupportMeasureMachine,
        param_grid: GridLike | None = None,
        *,
        cv: CVLike = 5,
        scoring: str | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.cv = cv
        self.scoring = scoring
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        return self.estimator.__sklearn_tags__()

    @property
    def task(self) -> str:
        """The name of the estimator's task. An estimator that cannot be tuned is refused."""
        estimator = self.estimator
        if isinstance(estimator, AutoSMM):
            raise OptionError(
                f"{type(estimator).__name__} chooses its own settings, so there is nothing to "
                "search. Fit it directly, without SMMSearchCV."
            )
        if isinstance(estimator, SupportMeasureMachine) and TASKS[estimator.task].is_supervised:
            return estimator.task
        raise OptionError(
            "SMMSearchCV tunes an SMMClassifier, SMMRegressor or SMMRanker by its labels, "
            f"not {estimator!r}."
        )

    def fit(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        **extra: ArrayLike,
    ) -> Self:
        """Search and refit. The arguments are those of the estimator's ``fit``."""
        task = TASKS[self.task]
        check_scoring(self.scoring, task)
        unknown = [name for name in extra if not has_fit_parameter(self.estimator, name)]
        if unknown:
            raise OptionError(
                f"{type(self.estimator).__name__}.fit takes no {listing(unknown)}. Leave it out."
            )

        examples = as_collection(read_beside_labels(X, y) if groups is None else X)

        def validate(model: Tunable) -> tuple[Collection, Targets]:
            return model._validate_data(examples, y, sample_weight, groups, **extra)

        data, targets = validate(self.estimator)
        counted = weights_of(examples, sample_weight) > 0
        self.size_limit_ = self.estimator._find_size_limit(data, targets)
        whole_bags = data
        examples = limit_sizes(examples, self.size_limit_)
        data, targets = validate(self.estimator)
        splits = search_splits(self.cv, data, targets, check_seed(self.random_state), counted)

        spaces = self._spaces(data)
        trials: list[Trial] = []
        with progress.stage("Searching", len(spaces)) as advance, progress.listening(None):
            for candidates in spaces:
                with withholding_warnings() as withheld:
                    represented = represent(data, candidates[0].options)
                trials += self._try(candidates, validate, represented, splits)
                best = best_trial(trials)
                if best.candidate in candidates:
                    best_represented = represented
                    best_warnings = withheld
                advance()
        # A poor setting is no concern unless it wins.
        for warning in best_warnings:
            emit(warning)

        model = self._estimator_with(best.estimator_params())
        model._fit_validated(*validate(model), best_represented)
        model.training_digests_ = TrainingDigests.from_bags(whole_bags)
        trials.sort(key=lambda trial: trial.place)
        self._adopt_results(
            model,
            best.estimator_params(),
            trials.index(best),
            [trial.params for trial in trials],
            np.array([trial.scores for trial in trials]),
        )
        return self

    def _estimator_with(self, params: Setting) -> SupportMeasureMachine:
        return clone(self.estimator).set_params(**params)

    def _spaces(self, data: Collection) -> list[list[Candidate]]:
        """The grid's candidates, in a list for each set of embeddings that they need."""
        grid = default_grid(self.estimator, data) if self.param_grid is None else self.param_grid
        spaces = candidates_by_space(self.estimator, grid, data)
        varied = {name for space in spaces for candidate in space for name in candidate.params}
        changing_the_loss = varied & _CHANGE_THE_LOSS
        if self.scoring is None and changing_the_loss:
            raise OptionError(
                f"Losses with different {listing(changing_the_loss)} cannot be compared. "
                "Name a score with scoring=."
            )
        return spaces

    def _try(
        self,
        candidates: list[Candidate],
        validate: _Validator,
        represented: Collection,
        splits: list[Split],
    ) -> list[Trial]:
        """The trials of candidates that share ``represented``, their embeddings or Gram matrix."""
        trials: list[Trial] = []
        with withholding_warnings():
            for candidate in candidates:
                data, targets = validate(candidate.model)
                trials += run_trials(candidate, data, targets, represented, splits, self.scoring)
        if all(np.isnan(trial.scores).any() for trial in trials):
            raise OptionError(
                f"scoring={self.scoring!r} is undefined on some split. "
                "Use fewer folds, or another score."
            )
        return trials

    def _cross_fit(
        self,
        data: Collection,
        trains: Sequence[np.ndarray],
        advance: Callable[[], None],
        memo: Memo | None = None,
    ) -> Iterator[SplitFit]:
        """Search within each array of rows, with the bags embedded once for each kernel.

        A split gets a new model whenever a kernel beats the earlier ones there.
        """
        check_scoring(self.scoring, TASKS[self.task])
        if not isinstance(self.cv, int) and not hasattr(self.cv, "split"):
            raise OptionError(
                "Within evaluate, cv must be a number or a splitter, "
                "since the bags change from fold to fold."
            )
        spaces = memoised(memo, "spaces", self._spaces, data)
        seed = check_seed(self.random_state)
        inner_splits = [
            search_splits(self.cv, *self.estimator._validate_data(data[rows]), seed)
            for rows in trains
        ]
        best_merits = [(-np.inf, -np.inf)] * len(trains)
        n_searched = 0
        for position, candidates in enumerate(spaces):
            with withholding_warnings():
                represented = memoised(memo, position, represent, data, candidates[0].options)
            represented = represented.with_table(data.table)
            for split, rows in enumerate(trains):
                train = represented[rows]
                validate = partial(_validate_labelled, train)
                best = best_trial(self._try(candidates, validate, train, inner_splits[split]))
                if best.merit > best_merits[split]:
                    best_merits[split] = best.merit
                    model = self._estimator_with(best.estimator_params())
                    yield split, model._fit_machine(*validate(model), train), represented
                # The caller counts splits, and each is searched once in each space.
                n_searched += 1
                if n_searched % len(spaces) == 0:
                    advance()

    def _adopt_results(
        self,
        model: SupportMeasureMachine,
        best_params: Setting,
        best_index: int,
        settings: list[Setting],
        scores: np.ndarray,
    ) -> None:
        """Set the fitted attributes. ``scores`` has a row of splits for each setting."""
        model.size_limit_ = self.size_limit_
        self.best_estimator_ = model
        self.best_params_ = best_params
        self.best_index_ = best_index
        self.cv_results_ = self._results_table(settings, scores)
        self.best_score_ = float(self.cv_results_["mean_test_score"][best_index])
        self.n_splits_ = scores.shape[1]
        self._scores = scores
        self.recipe_ = model.recipe_
        self._training_paths = model._training_paths
        self._adopt_space(model.space_)

    def _results_table(self, settings: list[Setting], scores: np.ndarray) -> dict[str, Any]:
        """The columns of ``cv_results_``, named as in scikit-learn."""
        table: dict[str, Any] = {"params": settings}
        for name in sorted({name for setting in settings for name in setting}):
            default = getattr(self.estimator, name, None)
            table[f"param_{name}"] = [setting.get(name, default) for setting in settings]
        for split, column in enumerate(scores.T):
            table[f"split{split}_test_score"] = column
        means = scores.mean(axis=1)
        ranks = rankdata(-np.nan_to_num(means, nan=-np.inf), method="min")
        table["mean_test_score"] = means
        table["std_test_score"] = scores.std(axis=1)
        table["rank_test_score"] = ranks.astype(np.int32)
        return table

    predict = _delegate("predict")
    predict_proba = _delegate("predict_proba")
    predict_interval = _delegate("predict_interval")
    decision_function = _delegate("decision_function")
    explain = _delegate("explain")
    novelty = _delegate("novelty")

    def score(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **extra: ArrayLike,
    ) -> float:
        """``score`` of ``best_estimator_``, whatever ``scoring`` is."""
        self._require_fitted()
        return self.best_estimator_.score(X, y, sample_weight, **extra)

    @property
    def classes_(self) -> np.ndarray:
        return self.best_estimator_.classes_

    def _warn_of_shortfalls(self) -> None:
        self.best_estimator_._warn_of_shortfalls()

    def _fitted_header(self) -> Header:
        attributes, arrays = self.best_estimator_._fitted_header()
        search = {
            "best_params": self.best_params_,
            "best_index": self.best_index_,
            "params": self.cv_results_["params"],
        }
        attributes["search"] = encoded(search, "search", arrays)
        arrays["search_scores"] = (self._scores, ("trial", "split"))
        return attributes, arrays

    def _restore(self, stored: Generation) -> None:
        search = decoded(stored.attributes["search"], stored)
        model = self._estimator_with(search["best_params"])
        model._restore(stored)
        scores = stored.arrays["search_scores"].read()
        self._adopt_results(
            model, search["best_params"], search["best_index"], search["params"], scores
        )


def _validate_labelled(data: Collection, model: Tunable) -> tuple[Collection, Targets]:
    """A validator for bags that carry their own labels, weights and groups."""
    return model._validate_data(data)
