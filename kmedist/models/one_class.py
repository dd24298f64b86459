"""The support measure machine for group anomalies."""

import numbers
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin

from kmedist.data import Collection
from kmedist.errors import OptionError, check_dtype, warn
from kmedist.inspection.explanation import ExplainedScore
from kmedist.kernels.level2 import as_level2
from kmedist.model_selection.c_path import ChosenC, inner_splits
from kmedist.model_selection.calibration import lower_threshold
from kmedist.model_selection.confounders import warn_of_small_anomalies
from kmedist.models.smm import SupportMeasureMachine
from kmedist.solvers.problem import Problem
from kmedist.solvers.trainers import Trainer
from kmedist.tasks.targets import Targets, Units, drop_zero_weights, weights_of, with_targets

_AUTO_NU, _AUTO_CONTAMINATION = 0.5, 0.1
# Folds are added until this many held-out bags lie below the threshold.
_ENOUGH_FLAGGED = 100


class Ordinary(Targets):
    """The duals sum to 1 in standard units, so that scores are on the scale of the kernel.

    ``share`` is that of new bags to call anomalies.
    """

    def __init__(
        self, weights: np.ndarray, nu: float, sizes: np.ndarray, share: float | None
    ) -> None:
        self.sizes = sizes
        self.share = share
        self.strata = np.zeros(len(weights), np.int64)
        self.units = Units(np.zeros(1), np.array([nu * weights.sum()]), np.ones(1))
        self._nu = nu

    def problems(self, weights: np.ndarray) -> list[Problem]:
        return [
            Problem(np.ones(len(weights)), weights / (self._nu * weights.sum()), 0.0, bias_cost=1.0)
        ]

    def is_enough(self, held_out: np.ndarray) -> bool:
        return (
            super().is_enough(held_out) and held_out.sum() * (self.share or 1.0) >= _ENOUGH_FLAGGED
        )


class OneClassSMM(OutlierMixin, SupportMeasureMachine):
    """Finds bags that are unlike the rest, even if each of their points is ordinary.

    It minimises ½‖f‖² − ρ ν Σ s_i + Σ s_i max(0, ρ − f(μ_i)), as scikit-learn's ``OneClassSVM`` does.
    ρ is then set from the scores of held-out training bags, keeping groups together, which takes up to five fits
    more. ``predict`` gives −1 for an anomaly and 1 otherwise.

    Parameters
    ----------
    nu : "auto" or float between 0 and 1
        The least share of the training bags that shape f. "auto" is 0.5: with a small ν, a cluster of anomalies
        among the training bags passes for ordinary.
    contamination : float between 0 and 1, optional
        The share of new bags, drawn as the training bags were, to call anomalies. By default it is ν, or 0.1 if ``nu``
        is "auto". One-point bags with ``level2=None`` and only ``nu`` given keep ``OneClassSVM``'s own ρ.
    kernel, level2, features, level2_features, solver, tol, max_iter, random_state, dtype
        As for ``SMMClassifier``, whose fitted attributes this has too. With ``level2=None`` only bags whose points
        lie where few others do are found, and not an unusual mix.

    Attributes
    ----------
    offset_ : float
        ρ, so that ``decision_function`` is ``score_samples`` − ρ.

    Examples
    --------
    Each bag mixes two clusters evenly, except the last:

    >>> rng = np.random.default_rng(0)
    >>> X = [rng.normal(size=(200, 2)) + 4 * (rng.random((200, 1)) < share) for share in [0.5] * 50 + [0.9]]
    >>> int(OneClassSMM().fit(X[:50]).decision_function(X).argmin())
    50
    """

    task = "anomaly"
    _losses: ClassVar = {"hinge": True}
    C, loss, calibrate = 1.0, "hinge", False
    nu: Any
    contamination: float | None

    def __init__(
        self,
        kernel: Any = "auto",
        *,
        level2: Any = "rbf",
        nu: Any = "auto",
        contamination: float | None = None,
        features: Any = "auto",
        level2_features: Any = "auto",
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int = 300,
        random_state: Any = 0,
        dtype: Any = "float32",
    ) -> None:
        self._keep_params(locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit to m bags, of which most are ordinary. Labels are not used."""
        return super().fit(X, None, sample_weight)

    def _validate_data(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> tuple[Collection, Targets]:
        nu = _AUTO_NU if self.nu == "auto" else self.nu
        for name, share in {
            "nu": nu,
            "contamination": nu if self.contamination is None else self.contamination,
        }.items():
            if not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
                raise OptionError(f"{name} must lie between 0 and 1, not {share!r}.")
        data = drop_zero_weights(with_targets(X, None, sample_weight, None, needs_labels=False))
        return data, Ordinary(
            weights_of(data), float(nu), data.sizes, self._flagged_share(data.sizes)
        )

    def _flagged_share(self, sizes: np.ndarray) -> float | None:
        """The share of new bags to call anomalies, or None where ρ stays as in ``OneClassSVM``."""
        if self.contamination is not None:
            return float(self.contamination)
        if self.nu == "auto":
            return _AUTO_CONTAMINATION
        is_svm = sizes.max() == 1 and as_level2(self.level2) is None
        return None if is_svm else float(self.nu)

    def _choose(self, trainer: Trainer, data: Collection, targets: Any, seed: int) -> ChosenC:
        """There is no C to choose. The held-out scores are f(μ), without their folds' own ρ."""
        c = np.ones(1)
        splits = [] if targets.share is None else inner_splits(targets, data.groups, seed)
        if not splits:
            return ChosenC(c, np.empty(0, np.int64), np.empty((0, 1)))
        problems = [targets.problems(weights_of(data) * train)[0] for train, _ in splits]
        # Rough solutions would not do: the scores may differ by less than their errors.
        solutions = trainer.solve(problems, self.tol)
        held_out = np.concatenate([np.flatnonzero(test) for _, test in splits])
        scores = [
            fold.scores[test] - fold.intercept
            for fold, (_, test) in zip(solutions, splits, strict=True)
        ]
        return ChosenC(c, held_out, np.concatenate(scores)[:, None])

    def _complete(
        self, targets: Any, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        self.C_ = None
        warn_of_small_anomalies(targets.sizes, scores[:, 0])
        if targets.share is None:
            return
        if len(choice.held_out):
            threshold = lower_threshold(
                choice.scores[:, 0], weights[choice.held_out], targets.share
            )
        else:
            warn(
                "few-bags",
                "No bag could be held out, so the threshold comes from the training bags, and too many new bags will "
                "be called anomalies. Fit on several bags, from several groups.",
            )
            fitted = scores[:, 0] - self.intercept_[0] / targets.units.scale[0]
            threshold = lower_threshold(fitted, weights, targets.share)
        # Bags that tie with the threshold are ordinary, whichever way their scores are rounded.
        threshold -= 4 * np.finfo(check_dtype(self.dtype)).eps.item() * abs(threshold)
        self.intercept_ = -targets.units.scale * threshold

    @property
    def offset_(self) -> float:
        return -float(self.intercept_[0])

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores of shape (m,), negative for anomalies."""
        return self._all_scores(X)[:, 0]

    def score_samples(self, X: Any) -> np.ndarray:
        """f(μ) of shape (m,): the lower, the more unusual."""
        return self.decision_function(X) + self.offset_

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        return np.where(scores[:, 0] < 0, -1, 1)

    def _explained_score(self, data: Collection, scores: np.ndarray, target: Any) -> ExplainedScore:
        ones = np.ones((len(data), 1))
        return ExplainedScore.only(len(data), "ordinary", target, ("hinge", ones, 0 * ones))
