"""``SMMSearchCV``: tuning that embeds once for each lengthscale."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import has_fit_parameter

from kmedist.data.bag_table import Header
from kmedist.errors import OptionError, check_seed, listing
from kmedist.learn.auto_smm import AutoSMM
from kmedist.learn.fit import TrainedSMM
from kmedist.learn.kernel_smm import KernelSMM
from kmedist.learn.labels import weights_of
from kmedist.learn.model import params_from_json, params_to_json
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.search.grids import GridLike, Setting
from kmedist.learn.search.learner import Search, TrainedSearch
from kmedist.learn.smm import Predictor, fit_to_all
from kmedist.learn.splits.folds import CVLike
from kmedist.store.generation import Generation
from kmedist.summary import Facts
from kmedist.typing import DataLike, Seed


def _delegate(name: str) -> Callable[..., Any]:
    """Make a method that calls the best estimator's, and exists only where that one does."""

    def method(self: "SMMSearchCV", X: DataLike, *args: Any, **options: Any) -> Any:
        self._require_fitted()
        return getattr(self.best_estimator_, name)(X, *args, **options)

    def is_available(search: "SMMSearchCV") -> bool:
        # A method that is lacking raises AttributeError, as ``available_if`` expects.
        is_fitted = search.__sklearn_is_fitted__()
        return callable(getattr(search.best_estimator_ if is_fitted else search.estimator, name))

    method.__name__ = name
    method.__doc__ = f"``{name}`` of ``best_estimator_``."
    return available_if(is_available)(method)


class SMMSearchCV(MetaEstimatorMixin, Predictor):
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
        estimator: KernelSMM,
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
    def outcome_type(self) -> type[Outcome]:
        return self._tunable().outcome_type

    def _tunable(self) -> KernelSMM:
        """Return the estimator, and refuse one that cannot be tuned."""
        estimator: object = self.estimator
        if isinstance(estimator, AutoSMM):
            raise OptionError(
                f"{type(estimator).__name__} chooses its own settings, so there is nothing to "
                "search. Fit it directly, without SMMSearchCV."
            )
        if isinstance(estimator, KernelSMM) and estimator.outcome_type.is_supervised:
            return estimator
        raise OptionError(
            "SMMSearchCV tunes an SMMClassifier, SMMRegressor or SMMRanker by its labels, "
            f"not {estimator!r}."
        )

    def learner(self) -> Search:
        seed = check_seed(self.random_state)
        return Search(self._tunable(), self.param_grid, self.cv, self.scoring, seed)

    def fitted_copy(self, trained: TrainedSMM) -> KernelSMM:
        best = cast(TrainedSearch, trained).best
        return self._estimator_with(best.estimator_params()).fitted_copy(trained)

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
        learner = self.learner()
        unknown = [name for name in extra if not has_fit_parameter(self.estimator, name)]
        if unknown:
            raise OptionError(
                f"{type(self.estimator).__name__}.fit takes no {listing(unknown)}. Leave it out."
            )
        bags, outcome = self.estimator.label(X, y, sample_weight, groups, **extra)
        learner = replace(learner, counted=weights_of(bags) > 0)
        trained, fit, self.size_limit_ = fit_to_all(self.estimator, learner, bags, outcome)
        assert isinstance(trained, TrainedSearch)
        params = trained.best.estimator_params()
        self._adopt_results(
            self._estimator_with(params).set_fitted(fit, bags),
            params,
            trained.trials.index(trained.best),
            [trial.params for trial in trained.trials],
            np.array([trial.scores for trial in trained.trials]),
        )
        return self

    def _estimator_with(self, params: Setting) -> KernelSMM:
        return clone(self.estimator).set_params(**params)

    def _adopt_results(
        self,
        model: KernelSMM,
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
        """Make the columns of ``cv_results_``, named as in scikit-learn."""
        table: dict[str, Any] = {"params": settings}
        for name in sorted({name for setting in settings for name in setting}):
            default = self.estimator.get_params().get(name)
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

    def facts(self) -> Facts:
        """Describe the best estimator, and add the search's own figures."""
        settings = self.cv_results_["params"]
        best = settings[self.best_index_]
        scales = {name: value for name, value in best.items() if name.endswith("_scale")}
        search = {"n_trials": len(settings), "best_score": self.best_score_, **scales}
        return self.best_estimator_.facts() | {"search": search}

    def _warn_of_shortfalls(self) -> None:
        self.best_estimator_._warn_of_shortfalls()

    def _fitted_header(self) -> Header:
        attributes, arrays = self.best_estimator_._fitted_header()
        search = {
            "best_params": self.best_params_,
            "best_index": self.best_index_,
            "params": self.cv_results_["params"],
        }
        attributes["search"] = params_to_json(search, "search", arrays)
        arrays["search_scores"] = (self._scores, ("trial", "split"))
        return attributes, arrays

    def _restore(self, stored: Generation) -> None:
        search = params_from_json(stored.attributes["search"], stored)
        model = self._estimator_with(search["best_params"])
        model._restore(stored)
        scores = stored.arrays["search_scores"].read()
        self._adopt_results(
            model, search["best_params"], search["best_index"], search["params"], scores
        )
