"""The support measure machine for real responses."""

import numbers
from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from kmedist.data import Collection
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.inspection.explanation import ExplainedScore
from kmedist.model_selection.c_path import ChosenC
from kmedist.model_selection.calibration import half_widths, residual_table
from kmedist.models.smm import SupportMeasureMachine
from kmedist.solvers.problem import Problem
from kmedist.solvers.terms import BothSides
from kmedist.tasks.targets import (
    Targets,
    Units,
    label_names,
    numeric_labels,
    quantile_strata,
    weights_of,
    with_targets,
)

_AUTO_EPSILON = 0.1


class Responses(Targets):
    """Each output is standardised, and gets its own C. Without ``epsilon`` the loss is the squared one."""

    shares_c = False

    def __init__(
        self, labels: np.ndarray, weights: np.ndarray, epsilon: Any, names: np.ndarray
    ) -> None:
        self.names, self.shape, values = names, labels.shape[1:], labels.reshape(len(labels), -1)
        means = np.average(values, axis=0, weights=weights)
        spreads = np.sqrt(np.average((values - means) ** 2, axis=0, weights=weights))
        spreads = np.where(np.ptp(values, axis=0) > 0, spreads, 1.0)
        self.values, self.strata = (values - means) / spreads, quantile_strata(values[:, 0])
        self.units = Units(means, spreads, np.ones(len(means)) if epsilon is None else spreads)
        self.epsilons = (
            None
            if epsilon is None
            else (_AUTO_EPSILON * spreads if epsilon == "auto" else epsilon) / spreads
        )

    def problems(self, weights: np.ndarray) -> list[Problem]:
        if self.epsilons is None:
            return [
                Problem(np.ones(len(weights)), weights, np.array(y), "squared")
                for y in self.values.T
            ]
        signs, costs = np.repeat([1.0, -1.0], len(weights)), np.tile(weights, 2)
        return [
            Problem(signs, costs, np.r_[y, -y] - epsilon, terms=BothSides())
            for y, epsilon in zip(self.values.T, self.epsilons, strict=True)
        ]


class SMMRegressor(RegressorMixin, SupportMeasureMachine):
    """A kernel regression whose examples are distributions, for one output or several.

    It minimises ½‖f‖² + C Σ s_i loss(y_i − f(μ_i) − b) for each output.

    Parameters
    ----------
    loss : {"ridge", "epsilon_insensitive"}
        r², which is scikit-learn's ``Ridge`` with alpha = 1 / 2C; or max(0, |r| − ε), which is its ``SVR``.
    epsilon : "auto" or float
        ε, in the response's units. "auto" is a tenth of its standard deviation.
    C : "auto", float, or one float for each output
    calibrate : bool
        Fit ``predict_interval`` on held-out training bags.
    kernel, level2, features, level2_features, solver, tol, max_iter, random_state, dtype
        As for ``SMMClassifier``, whose fitted attributes this has too.

    Attributes
    ----------
    outputs_ : array of str
        The label columns' names, or else "y0", "y1" and so on.
    C_ : float, or a list with one for each output

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> spread = rng.uniform(1, 3, 80)
    >>> X = [rng.normal(scale=each, size=(200, 2)) for each in spread]
    >>> model = SMMRegressor().fit(X[:60], spread[:60])
    >>> model.score(X[60:], spread[60:]) > 0.95, model.predict_interval(X[60:]).shape
    (True, (20, 2))
    """

    task = "regression"
    _losses: ClassVar = {"ridge": False, "epsilon_insensitive": True}
    _arrays: ClassVar = {
        "outputs_": ("machine",),
        "_means": ("machine",),
        "_epsilons": ("machine",),
        "_residuals": ("width_and_coverage", "machine", "residual"),
        "_y_ndim": ("one",),
    }
    epsilon: Any

    def __init__(
        self,
        kernel: Any = "auto",
        *,
        level2: Any = "rbf",
        C: Any = "auto",
        features: Any = "auto",
        level2_features: Any = "auto",
        solver: str = "auto",
        loss: str = "ridge",
        epsilon: Any = "auto",
        calibrate: bool = True,
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Any = 0,
        dtype: Any = "float32",
    ) -> None:
        self._keep_params(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _targets(self, data: Any) -> Responses:
        if not (isinstance(self.epsilon, str) and self.epsilon == "auto"):
            if not isinstance(self.epsilon, numbers.Real) or not 0 <= float(self.epsilon) < np.inf:
                raise OptionError(
                    f"epsilon must be 'auto' or a number of at least 0, not {self.epsilon!r}."
                )
            if self.loss == "ridge":
                raise OptionError(
                    "The ridge loss has no epsilon. Pass loss='epsilon_insensitive', or leave it out."
                )
        labels, epsilon = (
            numeric_labels(data.labels, data.ids),
            None if self.loss == "ridge" else self.epsilon,
        )
        return Responses(labels, weights_of(data), epsilon, output_names(data))

    def _complete(
        self, targets: Responses, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        scale, rows = targets.units.scale, choice.held_out
        self.outputs_, self._y_ndim = targets.names, np.array([1 + len(targets.shape)])
        self._means, self._epsilons = (
            targets.units.offset,
            scale * (0 if targets.epsilons is None else targets.epsilons),
        )
        self._residuals = residual_table(
            scale * (targets.values[rows] - choice.scores), weights[rows]
        )

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if self._y_ndim[0] == 1 else scores

    @available_if(lambda model: model.calibrate)
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Conformal intervals, as (m, 2) or (m, outputs, 2): each prediction ± a quantile of held-out errors.

        They cover that share of new bags on average, not for each kind of bag.
        """
        return self._intervals_from(self._all_scores(X), coverage)

    def _intervals_from(self, scores: np.ndarray, coverage: float) -> np.ndarray:
        if np.isinf(widths := half_widths(self._residuals, coverage)).any():
            warn(
                "few-bags",
                f"Too few bags were held out to vouch for a coverage of {coverage:g}, so the intervals are infinite. "
                "Ask for less, or fit on more bags.",
            )
        return np.stack(
            [self._predicted_from(scores - widths), self._predicted_from(scores + widths)], axis=-1
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R², averaged over outputs, with each bag counted as its weight says. ``y`` defaults to ``X.labels``."""
        data: Any = with_targets(X, y, sample_weight, None)
        return float(
            r2_score(self._responses(data), self._all_scores(data), sample_weight=data.bag_weights)
        )

    def _responses(self, data: Any) -> np.ndarray:
        self._require_fitted()
        values = numeric_labels(data.labels, data.ids).reshape(len(data), -1)
        if values.shape[1] != len(self.outputs_):
            raise DataError(
                f"The model has {len(self.outputs_)} outputs, but y has {values.shape[1]}. Give the same."
            )
        names = output_names(data).tolist()
        return (
            values[:, [names.index(name) for name in self.outputs_]]
            if set(names) == set(self.outputs_)
            else values
        )

    def _explained_score(self, data: Collection, scores: np.ndarray, target: Any) -> ExplainedScore:
        names = self.outputs_.tolist()
        if target not in (None, *names, *range(len(names))):
            raise OptionError(
                f"target names {target!r}, which is not one of the outputs, {listing(names)}."
            )
        output = names.index(target) if target in names else target or 0
        is_labelled = (
            data.labels is not None
            and data.labels.dtype != object
            and data.labels.size == scores.size
        )
        truth = (self._responses(data) if is_labelled else scores)[:, [output]]
        signs = np.tile([1.0, -1.0], (len(data), 1))
        loss = (
            None
            if self.loss == "ridge"
            else ("hinge", signs, signs * truth - self._epsilons[output])
        )
        machines = np.full(len(data), output)
        return ExplainedScore(
            machines, np.ones(len(data)), self.outputs_[machines], self._means[output], loss
        )


def output_names(data: Any) -> np.ndarray:
    return np.array(label_names(data, None, data.labels.size // len(data)), dtype=object)
