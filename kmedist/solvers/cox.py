"""Cox's proportional hazards model: the partial likelihood with Breslow's ties, and its fit."""

import numpy as np
from scipy import optimize

_Z_95 = 1.959964
_MAX_STEPS = 200
_TOLERANCE = 1e-10
# Beyond this, a log hazard ratio would overflow the sums.
_MAX_RISK = 100.0
# Risks that the events do not bear out keep their order, at this slope.
_MIN_SLOPE = 0.05


class RiskSets:
    """Who is still at risk at each distinct time, from (n,) times, events and weights.

    A *risk* is a logarithm of a hazard ratio.
    """

    def __init__(self, times: np.ndarray, events: np.ndarray, weights: np.ndarray) -> None:
        self.times, self._steps = np.unique(times, return_inverse=True)
        self._weights = weights
        self._events = weights * events
        self.n_events = np.bincount(self._steps, self._events)

    def _at_risk(self, ratios: np.ndarray | float) -> np.ndarray:
        totals = np.cumsum(np.bincount(self._steps, self._weights * ratios)[::-1])[::-1]
        return np.maximum(totals, np.finfo(float).tiny)

    def cumulative_hazard(self, risks: np.ndarray | float = 0.0) -> np.ndarray:
        """Give Breslow's estimate at each of ``times``. Without risks, it is Nelson and Aalen's."""
        return np.cumsum(self.n_events / self._at_risk(hazard_ratios(risks)))

    def kaplan_meier(self) -> np.ndarray:
        """Estimate the share that is free of the event just after each of ``times``."""
        return np.cumprod((1 - self.n_events / self._at_risk(1.0)).clip(min=0))

    def kaplan_meier_band(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the ends of its 95% intervals, from Greenwood's variance on the log-log scale."""
        curve = self.kaplan_meier()
        at_risk = self._at_risk(1.0)
        with np.errstate(divide="ignore", invalid="ignore"):
            variances = np.cumsum(self.n_events / (at_risk * (at_risk - self.n_events)))
            powers = np.nan_to_num(np.exp(-_Z_95 * np.sqrt(variances) / np.log(curve)), nan=1.0)
        return curve**powers, curve ** (1 / powers)

    def loss(self, risks: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the negative log partial likelihood, and its gradient by the (n,) risks."""
        ratios = hazard_ratios(risks)
        at_risk = self._at_risk(ratios)
        expected = self._weights * ratios * np.cumsum(self.n_events / at_risk)[self._steps]
        value = self.n_events @ np.log(at_risk) - self._events @ np.log(ratios)
        return float(value), expected - self._events

    def fit(
        self, x: np.ndarray, penalty: float, prior: float = 0.0, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Minimise the loss of x·coef, plus ½ ``penalty`` ‖coef − prior‖², for centred (n, d) x."""
        # On this scale the loss curves about alike along each column.
        units = (self._events @ np.square(x) + penalty + _TOLERANCE) ** -0.5

        def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            coef = units * scaled
            value, gradient = self.loss(x @ coef)
            excess = coef - prior
            value += penalty * (excess @ excess) / 2
            return value, units * (gradient @ x + penalty * excess)

        first = np.zeros(x.shape[1]) if start is None else start / units
        options = {"maxiter": _MAX_STEPS, "ftol": _TOLERANCE}
        found = optimize.minimize(objective, first, jac=True, method="L-BFGS-B", options=options)
        return units * found.x

    def slope(self, risks: np.ndarray) -> float:
        """Fit the factor that some centred risks need, with a prior of mean 1 and deviation 1."""
        return max(float(self.fit(risks[:, None], penalty=1.0, prior=1.0)[0]), _MIN_SLOPE)


def hazard_ratios(risks: np.ndarray | float) -> np.ndarray:
    return np.exp(np.clip(risks, -_MAX_RISK, _MAX_RISK))


def step_values(knots: np.ndarray, values: np.ndarray, first: float, at: np.ndarray) -> np.ndarray:
    """Evaluate the function that is ``first``, and then takes each value from its knot on."""
    return np.r_[first, values][np.searchsorted(knots, at, side="right")]
