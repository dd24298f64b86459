"""The support measure machine for real responses."""

import numbers
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from kmedist.data import Collection
from kmedist.errors import OptionError, listing, warn
from kmedist.inspection.explanation import ExplainedScore
from kmedist.model_selection.c_path import ChosenC, CLike
from kmedist.model_selection.calibration import half_widths, residual_table
from kmedist.models.smm import SupportMeasureMachine
from kmedist.read.open import as_collection
from kmedist.solvers.losses import Loss, regression_losses
from kmedist.tasks.regression import REGRESSION, Responses, responses_for
from kmedist.tasks.targets import Label, with_targets
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed


class SMMRegressor(RegressorMixin, SupportMeasureMachine[Responses]):
    """A kernel regression whose examples are distributions, for one output or several.

    It minimises ½‖f‖² + C Σ s_i loss(y_i − f(μ_i) − b) for each output.

    Parameters
    ----------
    loss : {"ridge", "epsilon_insensitive"}
        r², which is scikit-learn's ``Ridge`` with alpha = 1 / 2C; or max(0, |r| − ε), which is
        its ``SVR``.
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
    >>> spreads = rng.uniform(1, 3, 80)
    >>> X = [rng.normal(scale=spread, size=(200, 2)) for spread in spreads]
    >>> model = SMMRegressor().fit(X[:60], spreads[:60])
    >>> model.score(X[60:], spreads[60:]) > 0.95, model.predict_interval(X[60:]).shape
    (True, (20, 2))
    """

    task = REGRESSION.name
    _stored_arrays: ClassVar = {
        "outputs_": ("machine",),
        "_means": ("machine",),
        "_epsilons": ("machine",),
        "_residuals": ("width_and_coverage", "machine", "residual"),
        "_y_ndim": ("one",),
    }
    epsilon: str | float

    def __init__(
        self,
        kernel: KernelLike = "auto",
        *,
        level2: "KernelLike | None" = "rbf",
        C: CLike = "auto",
        features: "FeaturesLike | None" = "auto",
        level2_features: FeaturesLike = "auto",
        solver: str = "auto",
        loss: str = "ridge",
        epsilon: str | float = "auto",
        calibrate: bool = True,
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._keep_params(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @classmethod
    def _loss_names(cls) -> list[str]:
        return regression_losses()

    def _c_values(self) -> list[CLike]:
        if isinstance(self.C, str | float) or np.ndim(self.C) != 1:
            return [self.C]
        return list(self.C)

    def _check_epsilon(self, loss: Loss) -> None:
        if isinstance(self.epsilon, str) and self.epsilon == "auto":
            return
        if not isinstance(self.epsilon, numbers.Real) or not 0 <= float(self.epsilon) < np.inf:
            raise OptionError(
                f"epsilon must be 'auto' or a number of at least 0, not {self.epsilon!r}."
            )
        if not loss.uses_epsilon:
            raise OptionError(
                f"The {loss.name} loss has no epsilon. "
                "Pass loss='epsilon_insensitive', or leave it out."
            )

    def _targets(self, data: Collection) -> Responses:
        loss = self._checked_loss()
        self._check_epsilon(loss)
        return Responses(data, loss, self.epsilon)

    def _finish_fit(
        self, targets: Responses, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        scale = targets.units.scale
        self.outputs_ = targets.names
        self._y_ndim = np.array([targets.labels.ndim])
        self._means = targets.units.offset
        self._epsilons = scale * targets.epsilons
        residuals = scale * (targets.values[choice.held_out] - choice.scores)
        self._residuals = residual_table(residuals, weights[choice.held_out])

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if self._y_ndim[0] == 1 else scores

    @available_if(lambda model: model.calibrate)
    def predict_interval(self, X: DataLike, coverage: float = 0.9) -> np.ndarray:
        """Conformal intervals, as (m, 2) or (m, outputs, 2): each prediction ± a quantile of
        held-out errors.

        They cover that share of new bags on average, not for each kind of bag. They widen, and
        at last are infinite, for a bag far from the training bags.
        """
        scores, _, trust = self._scored(X)
        return self._intervals_from(scores, trust, coverage)

    def _intervals_from(self, scores: np.ndarray, trust: np.ndarray, coverage: float) -> np.ndarray:
        """Put intervals around scores, wider as trust falls."""
        widths = half_widths(self._residuals, coverage)
        if np.isinf(widths).any():
            warn(
                "few-bags",
                f"Too few bags were held out to vouch for a coverage of {coverage:g}, so the "
                "intervals are infinite. Ask for less, or fit on more bags.",
            )
        widths = np.divide(
            widths, trust[:, None], out=np.full(scores.shape, np.inf), where=trust[:, None] > 0
        )
        lower = self._predicted_from(scores - widths)
        upper = self._predicted_from(scores + widths)
        return np.stack([lower, upper], axis=-1)

    def score(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """R², averaged over outputs, with each bag counted as its weight says. ``y`` defaults to
        ``X.labels``.
        """
        data = with_targets(as_collection(X, self), y, sample_weight, None)
        self._require_fitted()
        truth = responses_for(self.outputs_, data)
        return float(r2_score(truth, self._all_scores(data), sample_weight=data.bag_weights))

    def _explained_score(
        self, data: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        output = self._output_position(target)
        labels = data.labels
        is_labelled = labels is not None and labels.dtype != object and labels.size == scores.size
        truth = responses_for(self.outputs_, data) if is_labelled else scores
        loss = self._checked_loss()
        loss_terms = None
        # Any other loss is a function of residuals in standard units, and so gives no bound.
        if loss.is_lipschitz and loss.uses_epsilon:
            signs = np.tile([1.0, -1.0], (len(data), 1))
            loss_terms = (loss, signs, signs * truth[:, [output]] - self._epsilons[output])
        machines = np.full(len(data), output)
        return ExplainedScore(
            machines, np.ones(len(data)), self.outputs_[machines], self._means[output], loss_terms
        )

    def _output_position(self, target: Label | None) -> int:
        """The position of the output that ``target`` names or numbers. By default, the first."""
        names = self.outputs_.tolist()
        if target is None:
            return 0
        if target in names:
            return names.index(target)
        if target in range(len(names)):
            return int(target)
        raise OptionError(
            f"target names {target!r}, which is not one of the outputs, {listing(names)}."
        )
