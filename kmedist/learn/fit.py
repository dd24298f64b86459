"""``Fit``: all that a fitted SMM knows, as one frozen value, and how it scores new bags."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Self, TypeVar

import numpy as np

from kmedist.compute import progress
from kmedist.compute.progress import Stage
from kmedist.data.bag_table import Header, constant
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.events import Events
from kmedist.data.lacking_columns import filled_positions
from kmedist.data.space import conform
from kmedist.embedding.space_fitting import asks_for_views
from kmedist.errors import StoreError
from kmedist.kernels.gaussians import draw_points
from kmedist.learn.covariate_machine import CovariateMachine
from kmedist.learn.labels import weights_of
from kmedist.learn.learner import Trained
from kmedist.learn.machine import Machine, map_bags
from kmedist.learn.novelty import (
    SAMPLE_BAGS,
    Nonconformity,
    NoveltyModel,
    column_moments,
    sample_rows,
    sketch,
)
from kmedist.learn.outcomes.calibration import Calibration, Outputs, Scored
from kmedist.learn.outcomes.conformal import COVERAGE
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.shift import warn_of_shift
from kmedist.learn.training_digests import TrainingDigests
from kmedist.store.checkpoints import checkpointing_in
from kmedist.store.generation import Generation
from kmedist.store.upgrade import REFIT_FOR_NOVELTY

_PREDICTING = Stage("Predicting", is_long=True)

MachineT = TypeVar("MachineT", bound=Machine)


@dataclass(frozen=True, eq=False)
class Fit(Generic[MachineT]):
    """A machine, and what turns its scores into answers.

    A bag's scores are the ``intercepts``, plus the machine's of its points, plus any of its
    ``covariates``. The fit of a fold has no ``novelty`` and no ``digests`` of its training bags.
    Every method takes bags that conform to the machine's space, or their embeddings.
    """

    machine: MachineT
    intercepts: np.ndarray
    calibration: Calibration
    covariates: CovariateMachine | None = None
    novelty: NoveltyModel | None = None
    digests: TrainingDigests | None = None

    @classmethod
    def from_store(cls, stored: Generation, machine: MachineT, calibration: Calibration) -> Self:
        return cls(
            machine,
            stored.arrays["intercept"].read(),
            calibration,
            CovariateMachine.from_store(stored),
            NoveltyModel.from_store(stored),
            TrainingDigests.from_store(stored),
        )

    def header(self) -> Header:
        """Return the attributes and arrays that store it."""
        attributes, arrays = self.machine.header()
        arrays |= self.calibration.arrays() | {"intercept": (self.intercepts, ("machine",))}
        for part in (self.covariates, self.novelty, self.digests):
            if part is not None:
                part_attributes, part_arrays = part.header()
                attributes |= part_attributes
                arrays |= part_arrays
        return attributes, arrays

    def point_scores(self, bags: Collection, points: Collection | None = None) -> np.ndarray:
        """Compute the machine's (bags, machines) scores. ``points`` are what ``bags`` embeds."""
        return self._score_rows(bags, points, None)[0]

    def scores(self, bags: Collection, points: Collection | None = None) -> np.ndarray:
        """Compute the whole (bags, machines) scores, with no check for a shift."""
        ordered, restore = _in_log_order(bags)
        if restore is not None:
            return self.scores(ordered, ordered)[restore]
        return self._completed(self.point_scores(bags, points), bags)

    def scored(self, bags: Collection) -> Scored:
        """Score new bags, and compare them with the training bags. Warn of a shift."""
        novelty = self.novelty
        if novelty is None:
            return Scored.trusted(self.scores(bags))
        ordered, restore = _in_log_order(bags)
        if restore is not None:
            return self.scored(ordered).take(restore)
        point_scores, found = self._scores_and_nonconformity(bags, novelty)
        pvalues = novelty.pvalues(found)
        trust = constant(1, len(bags))
        if self.calibration.warns_of_shift and not self._averages_points(bags, novelty):
            trust = novelty.trust(found, bags.sizes)
            if self.covariates is not None and novelty.class_shares is not None:
                trust = np.where(self.covariates.are_far(bags), 0, trust)
            warn_of_shift(novelty, bags, found, pvalues, trust)
        return Scored(self._completed(point_scores, bags), trust, pvalues, novelty.class_shares)

    def novelty_pvalues(self, bags: Collection) -> np.ndarray:
        if self.novelty is None:
            raise StoreError(REFIT_FOR_NOVELTY)
        return self.novelty.pvalues(self._scores_and_nonconformity(bags, self.novelty)[1])

    def outputs(self, bags: Collection, coverage: float = COVERAGE) -> Outputs:
        """Give all that the model says of new bags, and embed them only once."""
        scored = self.scored(bags)
        outputs = self.calibration.outputs(scored, coverage)
        return outputs if scored.novelty is None else outputs | {"novelty": scored.novelty}

    def outputs_without_points(self, bags: Collection) -> Outputs | None:
        """Give the outputs of the machine on the covariates alone, if there are covariates."""
        if self.covariates is None:
            return None
        scores = self.covariates.scores_alone(bags)
        return {"prediction": self.calibration.predict(scores), "scores": scores}

    def _score_rows(
        self, bags: Collection, points: Collection | None, novelty: NoveltyModel | None
    ) -> list[np.ndarray]:
        """Compute the machine's scores; and with ``novelty``, the distances to training bags."""
        plan = self.machine.plan_scoring(bags)
        function = partial(_score_block, plan.score, novelty)
        results = map_bags(
            function, plan.rows, _PREDICTING, lambda: (self._identity(bags), novelty is None)
        )
        if self.machine.needs_points:
            results[0] = results[0] + self.machine.score_points(bags if points is None else points)
        return results

    def _scores_and_nonconformity(
        self, bags: Collection, novelty: NoveltyModel
    ) -> tuple[np.ndarray, Nonconformity]:
        scores, distances = self._score_rows(bags, None, novelty)
        moments = column_moments(bags, self.machine.space)
        moments = novelty.with_usual(moments, filled_positions(bags.recipe, bags.columns))
        identify = partial(self._identity, bags)
        return scores, novelty.nonconformity(distances, moments, bags.sizes, identify)

    def _identity(self, bags: Collection) -> object:
        return self.machine.header(), bags.table.fingerprint()

    def _completed(self, point_scores: np.ndarray, bags: Collection) -> np.ndarray:
        scores = self.intercepts + self.calibration.for_sizes(point_scores, bags.sizes)
        return scores if self.covariates is None else scores + self.covariates.scores(bags)

    def _averages_points(self, bags: Collection, novelty: NoveltyModel) -> bool:
        """Say whether a linear model learned from single points and scores bags, or the reverse.

        That is a use of its own, and no shift, since a bag's score is the mean of its points'.
        """
        if not self.machine.is_linear or novelty.scales is None:
            return False
        _, spreads = np.split(novelty.scales.center, 2)
        are_points = isinstance(bags, Bags) and bags.sizes.max() == 1
        return bool(spreads.any() == are_points)


def _in_log_order(bags: Collection) -> tuple[Collection, np.ndarray | None]:
    """Sort events by entity, since their scores are far quicker to reorder than their views."""
    return bags.in_source_order() if isinstance(bags, Events) else (bags, None)


def _score_block(
    score: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    novelty: NoveltyModel | None,
    rows: np.ndarray,
    first_row: int,
) -> list[np.ndarray]:
    scores, embeddings = score(rows)
    return [scores] if novelty is None else [scores, novelty.distances(sketch(embeddings))]


@dataclass(frozen=True, eq=False)
class Represented:
    """Some bags, and the same bags as a machine reads them: embeddings, or a Gram matrix.

    ``embedded`` is the bags themselves where that would not fit in memory.
    """

    bags: Collection
    embedded: Collection


@dataclass(frozen=True, eq=False)
class TrainedSMM(Trained):
    """A fit, with the bags that its learner represented."""

    fit: Fit
    features: Represented

    def outputs(self, rows: np.ndarray) -> Outputs:
        points = self.features.bags[rows] if self.fit.machine.needs_points else None
        scores = self.fit.scores(self.features.embedded[rows], points)
        return self.fit.calibration.outputs(Scored.trusted(scores))

    def outputs_without_points(self, rows: np.ndarray) -> Outputs | None:
        if self.fit.covariates is None:
            return None
        return self.fit.outputs_without_points(self.features.embedded[rows])

    def for_bags(self, bags: Collection) -> Self:
        conformed = conform(bags, self.fit.machine.space)
        return replace(self, features=Represented(conformed, conformed))

    def remembering(self, outcome: Outcome, whole_bags: Collection) -> Fit:
        """Complete a fit to all the bags with what it must remember of them.

        ``whole_bags`` are the training bags before any thinning.
        """
        with progress.listening(None):
            novelty = self._describe_training(
                outcome.with_objective(self.fit.calibration.objective)
            )
        return replace(self.fit, novelty=novelty, digests=TrainingDigests.from_bags(whole_bags))

    def _describe_training(self, outcome: Outcome) -> NoveltyModel:
        machine = self.fit.machine
        embedded = self.features.embedded
        # Views hold the columns' moments, which spares a pass over the points.
        bags = embedded if asks_for_views(machine.space.features) else self.features.bags
        classes, shares = outcome.novelty_classes()
        rows = sample_rows(classes)
        if isinstance(bags, Distributions) and bags.made_for is not None:
            rows, bags = _rows_behind(bags)
            embedded = bags
        elif len(rows) < len(bags):
            bags = bags[rows]
            embedded = embedded[rows]
        plan = machine.plan_scoring(embedded)
        function = partial(_sketch_block, plan.score)
        with checkpointing_in(None):
            [sketches] = map_bags(function, plan.rows, None, tuple)
        moments = column_moments(bags, machine.space)
        return NoveltyModel.fit(bags, sketches, moments, classes[rows], shares)


def _sketch_block(
    score: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], rows: np.ndarray, first_row: int
) -> list[np.ndarray]:
    return [sketch(score(rows)[1])]


def _rows_behind(squashed: Distributions) -> tuple[np.ndarray, Bags]:
    """Draw points like the rows that squashed Gaussians stand for, and say whose each is."""
    rng = np.random.default_rng(0)
    weights = weights_of(squashed)
    chosen = np.sort(rng.choice(len(squashed), SAMPLE_BAGS, p=weights / weights.sum()))
    points = draw_points(squashed[chosen].as_block(), 1, rng)[:, 0]
    rows = Bags(points, np.arange(len(points) + 1), columns=squashed.columns, groups=chosen)
    rows.recipe = squashed.recipe
    return chosen, rows
