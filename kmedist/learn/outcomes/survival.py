"""Survival: the time to an event, of which some bags show only that it had not yet come."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data.collection import Collection
from kmedist.data.survival import is_survival, log_rank_scores, plain_labels, survival_labels
from kmedist.errors import DataError, OptionError, warn
from kmedist.learn.labels import Label, known_labels, weights_of
from kmedist.learn.outcomes.calibration import Calibration, Objective, Outputs, Scored
from kmedist.learn.outcomes.conformal import COVERAGE
from kmedist.learn.outcomes.metrics import (
    Estimate,
    Estimates,
    mean_over_folds,
    ranking_sets,
    with_ties,
)
from kmedist.learn.outcomes.outcome import HeldOut, Outcome, TargetScaling, unit_name
from kmedist.learn.outcomes.survival_metrics import brier_score, concordance
from kmedist.solvers.cox import RiskSets, hazard_ratios, step_values
from kmedist.store.generation import Generation
from kmedist.summary import Facts, Metric, Plot

_MAX_KNOTS = 1024
# By default, survival is reported at about these quantiles of the times of the events.
_HORIZON_LEVELS = (0.25, 0.5, 0.75)
_MIN_EVENTS = 2


@dataclass(frozen=True, eq=False)
class SurvivalCurves(Calibration):
    """Cox's link from a risk to a survival curve. ``names`` are the times that tables report.

    At each of the ``knots``, ``hazards`` has the cumulative hazard of a risk of zero, and
    ``overall`` the Kaplan-Meier estimate of all the bags. The last knot ends the follow-up.
    """

    knots: np.ndarray
    hazards: np.ndarray
    overall: np.ndarray

    score_target = "risk"

    @classmethod
    def from_store(cls, stored: Generation, objective: Objective) -> Self:
        return cls(stored.arrays["horizons"].read(), objective, *stored.arrays["curves"].read())

    def arrays(self) -> dict[str, Any]:
        return {
            "horizons": (self.names, ("horizon",)),
            "curves": (np.array([self.knots, self.hazards, self.overall]), None),
        }

    def at_times(self, times: ArrayLike) -> Self:
        """Check the times that a user asks for, and report survival at those."""
        wanted = np.atleast_1d(times)
        if wanted.dtype.kind not in "iuf" or wanted.ndim != 1 or not (wanted >= 0).all():
            raise OptionError(
                "times takes numbers that are not negative, in the unit of the training times, "
                f"not {times!r:.60}."
            )
        if (wanted > self.knots[-1]).any():
            warn(
                "beyond-follow-up",
                f"No training bag was followed beyond {self.knots[-1]:g}, so the curves stay level "
                f"from there on, and at {wanted.max():g} they are only upper bounds.",
            )
        return replace(self, names=wanted.astype(np.float64))

    def survival(self, scored: Scored) -> np.ndarray:
        """Give the (bags, times) chances of being free of the event. A far bag gets everyone's."""
        hazards = step_values(self.knots, self.hazards, 0.0, self.names)
        own = np.exp(-hazard_ratios(scored.scores) * hazards)
        overall = step_values(self.knots, self.overall, 1.0, self.names)
        trust = scored.trust[:, None]
        return trust * own + (1 - trust) * overall

    def outputs(self, scored: Scored, coverage: float = COVERAGE) -> Outputs:
        return super().outputs(scored) | {"probabilities": self.survival(scored)}

    def columns(self, outputs: Outputs, positive: Label | None) -> Outputs:
        columns = {"risk": outputs["scores"][:, 0]}
        if "probabilities" in outputs:
            for time, chances in zip(self.names, outputs["probabilities"].T, strict=True):
                columns[f"survival_{time:.12g}"] = chances
        return columns

    def facts(self) -> Facts:
        return {"longest_follow_up": float(self.knots[-1])}


@dataclass(frozen=True, eq=False)
class Survival(Outcome, task="survival"):
    """Times to an event. ``labels`` has the columns time and event, which is 0 if censored.

    ``names`` are the *horizons*: the times at which survival is reported and judged. A model's
    score is a *risk*, the logarithm of a hazard ratio against a typical training bag.
    """

    title = "Survival"
    metrics: ClassVar = {
        "concordance": Metric(
            "concordance", 1, "the share of pairs in which the earlier event had the higher risk"
        ),
        "brier": Metric("Brier score", -1, "the squared error of the chances of survival"),
    }
    tested_metric = "concordance"
    plots = (
        Plot(
            "kaplan_meier",
            "Survival by predicted risk",
            "Kaplan-Meier curves of held-out bags, grouped by the risk that the model gave them. "
            "Bands are 95% intervals, and the dots show what the model predicted for each group.",
        ),
    )
    trivial_name = "same_curve_for_all"
    calibration_type = SurvivalCurves
    targets_follow_training = True

    @classmethod
    def as_labels(cls, y: ArrayLike | None) -> ArrayLike | None:
        """Take a frame of an event and a time as records. Its index may hold the bags' ids."""
        if not isinstance(y, pd.DataFrame):
            return y
        return pd.Series(list(y.to_records(index=False)), y.index, object)

    @classmethod
    def from_bags(cls, bags: Collection, positive: Label | None = None) -> Self:
        outcome = cls.from_cohort(bags, None, positive)
        count = int(outcome.events.sum())
        if count < _MIN_EVENTS:
            raise DataError(
                f"The bags have {count} event{'s' * (count != 1)}, and learning a risk takes at "
                f"least {_MIN_EVENTS}. Check that 1 or True marks the events, or give more bags."
            )
        return outcome

    @classmethod
    def from_cohort(
        cls, bags: Collection, names: np.ndarray | None, positive: Label | None = None
    ) -> Self:
        if positive is not None:
            raise OptionError("A positive class does not apply to survival. Leave it out.")
        labels = known_labels(bags)
        if not is_survival(labels):
            raise DataError(
                "Survival needs each bag's time, and whether its event came then. Read the bags "
                "with label= and event= (--label MONTHS --event DIED), or pass y as a record "
                "array: np.rec.fromarrays([events, times], names='event,time')."
            )
        horizons = _horizons(labels["time"][labels["event"]]) if names is None else names
        return cls(plain_labels(labels), weights_of(bags), horizons)

    @property
    def times(self) -> np.ndarray:
        return self.labels[:, 0]

    @cached_property
    def events(self) -> np.ndarray:
        return self.labels[:, 1] == 1

    @cached_property
    def risk_sets(self) -> RiskSets:
        return RiskSets(self.times, self.events, self.weights)

    def targets(self, train: np.ndarray) -> np.ndarray:
        """Give Peto's scores: the share of bags that outlast each bag, less the share it outlasts.

        They are bounded, so a few long survivors do not sway least squares as they would through
        martingale residuals.
        """
        known = self.within(train).risk_sets
        curve = (known.times, known.kaplan_meier(), 1.0)
        after = step_values(*curve, self.times)
        before = step_values(*curve, np.nextafter(self.times, -np.inf))
        return (after - 1 + self.events * before)[:, None]

    def expected_scores(self) -> np.ndarray:
        return log_rank_scores(survival_labels(self.events, self.times), self.weights)[:, None]

    @cached_property
    def _risk_per_target(self) -> float:
        """The risk that moves the mean of ``targets`` by 1, to first order."""
        surviving = (1 + self.targets(np.arange(len(self)))[:, 0]) / 2
        return 1 / max(np.average(self.events * surviving, weights=self.weights), 1 / len(self))

    def as_risks(self, scores: np.ndarray) -> np.ndarray:
        """Convert (bags, k) estimates of ``targets`` to centred risks, to first order."""
        return self._risk_per_target * (scores - np.average(scores, axis=0, weights=self.weights))

    def least_squares_scaling(self, held_out: HeldOut) -> TargetScaling:
        """Make the scores risks, by the slope that has the best partial likelihood."""
        tested = self._of_held_out(held_out)
        mean = np.average(held_out.scores, axis=0, weights=held_out.weights)
        risks = tested.as_risks(held_out.scores)[:, 0]
        slope = tested._risk_per_target * tested.risk_sets.slope(risks)
        return TargetScaling(-slope * mean, np.array([slope]), np.ones(1))

    def _of_held_out(self, held_out: HeldOut) -> Self:
        return replace(self.take(held_out.rows), weights=held_out.weights / held_out.weights.mean())

    def calibrate(self, held_out: HeldOut | None) -> SurvivalCurves:
        """Fit Breslow's baseline hazard to held-out risks, or else to no risks at all."""
        if held_out is None:
            sets, risks = self.risk_sets, np.zeros(len(self))
        else:
            sets, risks = self._of_held_out(held_out).risk_sets, held_out.scores[:, 0]
        steps = np.flatnonzero(sets.n_events)
        if len(steps) > _MAX_KNOTS:
            steps = steps[np.linspace(0, len(steps) - 1, _MAX_KNOTS).round().astype(np.int64)]
        steps = np.union1d(steps, [len(sets.times) - 1])
        curves = (sets.times, sets.cumulative_hazard(risks), sets.kaplan_meier())
        return SurvivalCurves(self.names, self.objective, *(each[steps] for each in curves))

    @cached_property
    def strata(self) -> np.ndarray:
        """Bands of time, first of the censored bags and then of the others."""
        bands = super().strata
        return np.unique(self.events * (bands.max() + 1) + bands, return_inverse=True)[1]

    @property
    def sampling_strata(self) -> np.ndarray:
        return self.events.astype(np.int8)

    def max_folds(self, groups: np.ndarray | None) -> tuple[int, str]:
        count = len(np.flatnonzero(self.events) if groups is None else set(groups[self.events]))
        reason = f"Only {count} {unit_name(groups)}s have an event"
        if count <= _MIN_EVENTS:
            raise DataError(f"{reason}, which is too few to learn from some and test on others.")
        return min(super().max_folds(groups), (count, reason))

    def can_learn_from(self, rows: np.ndarray) -> bool:
        return super().can_learn_from(rows) and self.events[rows].any()

    def check_training(self, rows: np.ndarray, fold: Label) -> None:
        super().check_training(rows, fold)
        if not self.events[rows].any():
            raise DataError(f"Fold {fold!r} leaves no event to train on. Choose other folds.")

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        """Measure the concordance within each fold, and the Brier score of any curves."""

        def within_fold(rows: np.ndarray) -> Estimate | None:
            risks = with_ties(outputs["scores"][rows, 0])
            return concordance(self.times[rows], self.events[rows], risks, self.weights[rows])

        brier = None
        if "probabilities" in outputs:
            curves = outputs["probabilities"]
            brier = brier_score(self.times, self.events, curves, self.names, self.weights)
        ranked = mean_over_folds(within_fold, ranking_sets(self.labels, folds))
        return {"concordance": ranked, "brier": brier}

    def naming(self, columns: np.ndarray) -> str:
        return f" in {columns[0]} until {columns[1]}"

    def remarks(self) -> list[str]:
        horizons = ", ".join(f"{time:g}" for time in self.names if time < self.times.max())
        counts = (
            f"{self.events.sum():,} bags had the event, and {(~self.events).sum():,} were censored."
        )
        if not horizons:
            return [counts]
        return [
            counts,
            f"The Brier score is a mean over the times {horizons}, and allows for censoring.",
        ]

    def trivial_outputs(self) -> Outputs:
        # With no trust in its risk, each bag gets the Kaplan-Meier curve of all.
        return self.calibrate(None).outputs(Scored(np.zeros((len(self), 1)), np.zeros(len(self))))


def _horizons(event_times: np.ndarray) -> np.ndarray:
    """Choose a few round times that the events lie around."""
    if not len(event_times):
        return np.empty(0)
    return np.unique([float(f"{time:.2g}") for time in np.quantile(event_times, _HORIZON_LEVELS)])
