"""``SMMSearchCV``: tuning that embeds once for each lengthscale."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import has_fit_parameter

from kmedist.cluster import progress
from kmedist.data import Collection, as_collection
from kmedist.data.bag_table import Header
from kmedist.errors import OptionError, check_seed, emit, listing, withholding_warnings
from kmedist.machines.routes import represent
from kmedist.model_selection.confounders import warn_of_parted_replicates, warn_of_telling_sizes
from kmedist.model_selection.grids import Candidate, candidates_by_space, default_grid
from kmedist.model_selection.trials import Trial, check_scoring, search_splits, trials
from kmedist.models.base import Model
from kmedist.models.parameters import REVISED, decoded, encoded
from kmedist.models.smm import SupportMeasureMachine
from kmedist.store.generation import Generation
from kmedist.tasks.targets import weights_of

# The held-out loss cannot compare settings that change it.
_CHANGE_THE_LOSS = {"loss", "epsilon", "class_weight"}


def _delegate(name: str) -> Any:
    def method(self: "SMMSearchCV", X: Any, *args: Any, **options: Any) -> Any:
        self._require_fitted()
        return getattr(self.best_estimator_, name)(X, *args, **options)

    method.__name__, method.__doc__ = name, f"``{name}`` of ``best_estimator_``."
    return available_if(
        lambda self: hasattr(getattr(self, "best_estimator_", self.estimator), name)
    )(method)


class SMMSearchCV(MetaEstimatorMixin, Model):
    """Chooses the lengthscale, level 2 and C by cross-validation, and refits with the best.

    The bags are embedded once for each kernel. All folds then share one matrix, and each C starts from the last.
    Groups stay together. The fitted search predicts, scores, explains and saves as its best estimator does.

    Parameters
    ----------
    estimator : SMMClassifier, SMMRegressor or SMMRanker
    param_grid : dict or list of dicts, optional
        As for scikit-learn's ``GridSearchCV``, with two more names: ``kernel_scale`` and ``level2_scale`` multiply the
        estimator's own lengthscales, automatic ones too. The default tries ¼, ½, 1 and 2 for the first, with ½, 1 and
        2 for the second and with a linear level 2. A C of "auto" tries the whole of its path.
    cv : int, splitter or list of splits
    scoring : str, optional
        The name of a scikit-learn score. By default, minus the machine's own mean loss, which is less noisy.
    random_state : int
        Seeds the folds.

    Attributes
    ----------
    best_estimator_, best_score_, best_index_, n_splits_
    best_params_ : dict
        For the estimator's ``set_params``, so scales have become kernels.
    cv_results_ : dict
        ``params``, ``param_<name>``, ``split<i>_test_score``, and ``mean_``, ``std_`` and ``rank_test_score``.

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(40) % 2
    >>> X = [rng.normal(scale=1 + label, size=(50, 2)) for label in y]
    >>> search = SMMSearchCV(SMMClassifier(), {"kernel_scale": [0.5, 1], "C": [1, 10]}).fit(X[:30], y[:30])
    >>> len(search.cv_results_["params"]), search.score(X[30:], y[30:])
    (4, 1.0)
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any = None,
        *,
        cv: Any = 5,
        scoring: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator, self.param_grid, self.cv, self.scoring = estimator, param_grid, cv, scoring
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        return self.estimator.__sklearn_tags__()

    @property
    def task(self) -> str:
        if (
            not isinstance(self.estimator, SupportMeasureMachine)
            or self.estimator.task == "anomaly"
        ):
            raise OptionError(
                f"SMMSearchCV tunes an SMMClassifier, SMMRegressor or SMMRanker by its labels, not {self.estimator!r}."
            )
        return self.estimator.task

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None, **extra: Any
    ) -> Self:
        """Search and refit. The arguments are those of the estimator's ``fit``."""
        check_scoring(self.scoring, self.task)
        if unknown := [name for name in extra if not has_fit_parameter(self.estimator, name)]:
            raise OptionError(
                f"{type(self.estimator).__name__}.fit takes no {listing(unknown)}. Leave it out."
            )

        def posed(model: Any) -> Any:
            return model._validate_data(X, y, sample_weight, groups, **extra)

        data, targets = posed(self.estimator)
        warn_of_parted_replicates(data)
        if data.labels is not None:
            warn_of_telling_sizes(data, data.labels, self.task == "classification")
        counted = weights_of(as_collection(X), sample_weight) > 0
        splits, tried = (
            search_splits(self.cv, data, targets, check_seed(self.random_state), counted),
            list[Trial](),
        )
        spaces = self._spaces(data)
        with progress.stage("Searching", len(spaces)) as advance, progress.listening(None):
            for candidates in spaces:
                with withholding_warnings() as concerns:
                    represented = represent(data, candidates[0].options)
                tried += self._tried(candidates, posed, represented, splits)
                if (best := max(tried, key=lambda trial: trial.merit)).candidate in candidates:
                    kept = represented, concerns
                advance()
        # A poor setting is no concern unless it wins.
        for concern in kept[1]:
            emit(concern)
        model = clone(self.estimator).set_params(**best.settings())
        tried.sort(key=lambda trial: trial.place)
        results = [trial.params for trial in tried], np.array([trial.scores for trial in tried])
        self._adopt(
            model._fit_validated(*posed(model), kept[0]),
            best.settings(),
            tried.index(best),
            *results,
        )
        return self

    def _spaces(self, data: Collection) -> list[list[Candidate]]:
        grid = default_grid(self.estimator, data) if self.param_grid is None else self.param_grid
        spaces = candidates_by_space(self.estimator, grid, data)
        varied = {name for candidates in spaces for each in candidates for name in each.params}
        if self.scoring is None and (names := varied & _CHANGE_THE_LOSS):
            raise OptionError(
                f"Losses with different {listing(names)} cannot be compared. Name a score with scoring=."
            )
        return spaces

    def _tried(
        self, candidates: list[Candidate], posed: Any, represented: Collection, splits: Any
    ) -> list[Trial]:
        found = list[Trial]()
        with withholding_warnings():
            for candidate in candidates:
                data, targets = posed(candidate.model)
                found += trials(candidate, data, targets, represented, splits, self.scoring)
        if all(np.isnan(trial.scores).any() for trial in found):
            raise OptionError(
                f"scoring={self.scoring!r} is undefined on some split. Use fewer folds, or another score."
            )
        return found

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[tuple[int, SupportMeasureMachine, Collection]]:
        """A search within each set of rows. A later model for a split replaces an earlier one."""
        check_scoring(self.scoring, self.task)
        if not isinstance(self.cv, int) and not hasattr(self.cv, "split"):
            raise OptionError(
                "Within evaluate, cv must be a number or a splitter, since the bags change from fold to fold."
            )
        merits, spaces = [(-np.inf, -np.inf)] * len(trains), self._spaces(data)
        seed = check_seed(self.random_state)
        posed = (self.estimator._validate_data(data[rows]) for rows in trains)
        inner = [search_splits(self.cv, train, targets, seed) for train, targets in posed]
        for done, candidates in enumerate(spaces):
            with withholding_warnings():
                represented = represent(data, candidates[0].options)
            for split, rows in enumerate(trains):
                train = represented[rows]
                tried = self._tried(candidates, partial(_validate_data, train), train, inner[split])
                if (best := max(tried, key=lambda trial: trial.merit)).merit > merits[split]:
                    merits[split], model = (
                        best.merit,
                        clone(self.estimator).set_params(**best.settings()),
                    )
                    yield (
                        split,
                        model._fit_validated(*_validate_data(train, model), train),
                        represented,
                    )
                if (done * len(trains) + split + 1) % len(spaces) == 0:
                    advance()

    def _adopt(
        self,
        model: Any,
        settings: dict[str, Any],
        index: int,
        params: list[Any],
        scores: np.ndarray,
    ) -> None:
        self.best_estimator_, self.best_params_, self.best_index_ = model, settings, index
        self._scores, self.n_splits_, means = scores, scores.shape[1], scores.mean(axis=1)
        self.best_score_, self.recipe_ = float(means[index]), model.recipe_
        self._training_paths = model._training_paths
        names = sorted({name for each in params for name in each})
        self.cv_results_ = {
            "params": params,
            **{
                f"param_{name}": [
                    each.get(name, getattr(self.estimator, name, None)) for each in params
                ]
                for name in names
            },
            **{f"split{i}_test_score": column for i, column in enumerate(scores.T)},
            "mean_test_score": means,
            "std_test_score": scores.std(axis=1),
            "rank_test_score": rankdata(-np.nan_to_num(means, nan=-np.inf), method="min").astype(
                np.int32
            ),
        }
        self._adopt_space(model.space_)

    predict, predict_proba = _delegate("predict"), _delegate("predict_proba")
    decision_function, predict_interval = (
        _delegate("decision_function"),
        _delegate("predict_interval"),
    )
    explain = _delegate("explain")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **extra: Any) -> float:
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
        if "estimator" in attributes:
            attributes["estimator"] = type(self).__name__ + REVISED
        search = {
            "best_params": self.best_params_,
            "best_index": self.best_index_,
            "params": self.cv_results_["params"],
        }
        described = encoded(search, "search", arrays)
        return attributes | {"search": described}, arrays | {
            "search_scores": (self._scores, ("trial", "split"))
        }

    def _restore(self, stored: Generation) -> None:
        search = decoded(stored.attributes["search"], stored)
        model = clone(self.estimator).set_params(**search["best_params"])
        model._restore(stored)
        scores = stored.arrays["search_scores"].read()
        self._adopt(model, search["best_params"], search["best_index"], search["params"], scores)


def _validate_data(data: Collection, model: Any) -> Any:
    return model._validate_data(data)
