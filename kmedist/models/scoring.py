"""A fitted SMM's scores, and their check: are these bags like the training bags?"""

from functools import partial
from typing import ClassVar, NamedTuple

import dask.array as da
import numpy as np

from kmedist import context
from kmedist.compute import progress
from kmedist.compute.execution import one_blas_thread
from kmedist.compute.graphs import side_by_side
from kmedist.compute.progress import Stage
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.bag_table import Header, constant
from kmedist.errors import StoreError
from kmedist.inspection.descriptors import block_descriptors, column_descriptors
from kmedist.inspection.novelty import SAMPLE_BAGS, Oddities, Reference, reference_rows
from kmedist.inspection.risk import is_linear
from kmedist.inspection.shift import warn_of_shift
from kmedist.kernels import Block
from kmedist.kernels.gaussians import draw_points
from kmedist.machines.features import FeatureMachine
from kmedist.machines.routes import Machine
from kmedist.machines.stack.machine import StackMachine
from kmedist.model_selection.training_digests import TrainingDigests
from kmedist.models.base import Model
from kmedist.store.checkpoints import compute_resumably
from kmedist.store.generation import Generation
from kmedist.tasks.targets import weights_of
from kmedist.typing import DataLike

REFIT_FOR_NOVELTY = (
    "This model was stored by version 0.1.0, which kept no description of the training bags. "
    "It must be refitted for novelty: fit it again, and save it under a new name."
)
_PREDICTING = Stage("Predicting", is_long=True)
_FEW_BAGS = 32
_FEW_VALUES = 2**16


class Scored(NamedTuple):
    """New bags' (bags, machines) scores, with each one's ``novelty`` if the model has that.

    ``trust`` is 1 for a bag like the training bags, and falls to 0 for one far from them.
    """

    scores: np.ndarray
    novelty: np.ndarray | None
    trust: np.ndarray


class ScoringModel(Model):
    """A model with a machine, which remembers what its training bags were like."""

    # False where unusual bags are what the model is for.
    _warns_of_shift: ClassVar[bool] = True

    _machine: Machine
    intercept_: np.ndarray
    # These two are None in the folds of an evaluation, and in models that were stored without them.
    _reference: Reference | None = None
    training_digests_: TrainingDigests | None = None

    def _remember(
        self, data: Collection, represented: Collection, classes: np.ndarray, shares: np.ndarray
    ) -> None:
        """Describe the training bags, given what the machine read of them and their classes."""
        rows = reference_rows(classes)
        if isinstance(data, Distributions) and data.made_for is not None:
            rows, data = _rows_behind(data)
            represented = data
        elif len(rows) < len(data):
            data = data[rows]
            represented = represented[rows]
        with progress.listening(None):
            _, embeddings = self._machine.lazy_scores(represented)
            columns = column_descriptors(data, self.space_)
            self._reference = Reference.fit(data, embeddings, columns, classes[rows], shares)

    def _machine_header(self) -> Header:
        """Give what stores the machine, and what the model remembers of its training bags."""
        attributes, arrays = self._machine.header()
        if self._reference is not None:
            arrays |= self._reference.arrays()
        if self.training_digests_ is not None:
            digest_attributes, digest_arrays = self.training_digests_.header()
            attributes |= digest_attributes
            arrays |= digest_arrays
        return attributes, arrays

    def _restore_memory(self, stored: Generation) -> None:
        """Read back what the model remembers of its training bags."""
        self._reference = Reference.from_store(stored)
        self.training_digests_ = TrainingDigests.from_store(stored)

    def _point_scores(self, data: Collection) -> np.ndarray:
        """The part of the (bags, machines) scores that depends on the points."""
        if small := self._as_small_job(data):
            machine, block = small
            with one_blas_thread():
                return machine.block_scores(block)[0]
        return self._computed(self._machine.lazy_scores(data)[0], data)

    def _computed(self, rows: da.Array, data: Collection) -> np.ndarray:
        """Some lazy figures of each bag. A job that keeps checkpoints goes on from those it had."""
        return compute_resumably(rows, _PREDICTING, partial(self._scoring_job, data))

    def _scoring_job(self, data: Collection) -> object:
        return self._machine.header(), data.table.fingerprint()

    def _as_small_job(self, data: Collection) -> tuple[FeatureMachine | StackMachine, Block] | None:
        """The machine and the bags as a block, if a graph would cost more than scoring them."""
        machine = self._machine
        if not isinstance(data, Bags) or not isinstance(machine, FeatureMachine | StackMachine):
            return None
        if data.points.is_lazy or data.points.has("words") or context.current().dry_run_folder:
            return None
        if len(data) > _FEW_BAGS or data.sizes.sum() * data.n_columns > _FEW_VALUES:
            return None
        return machine, data.as_piece(data.weight_totals).block(dict(data.points.arrays))

    def _completed(self, point_scores: np.ndarray, data: Collection) -> np.ndarray:
        """Add what does not depend on the points to ``_point_scores``."""
        return self.intercept_ + point_scores

    def _scores(self, data: Collection) -> np.ndarray:
        """Each bag's score from each machine, as (bags, machines), with no check for a shift."""
        return self._completed(self._point_scores(data), data)

    def _point_scores_and_oddities(
        self, data: Collection, reference: Reference
    ) -> tuple[np.ndarray, Oddities]:
        if small := self._as_small_job(data):
            machine, block = small
            with one_blas_thread():
                block_scores, rows = machine.block_scores(block)
                descriptors = block_descriptors(block, self.space_)
                return block_scores, reference.block_oddities(rows, descriptors, data.sizes)
        scores, embeddings = self._machine.lazy_scores(data)
        # As one array, the two come from one pass.
        values = self._computed(side_by_side(scores, reference.distances(embeddings)), data)
        columns = column_descriptors(data, self.space_)
        job = partial(self._scoring_job, data)
        return values[:, :-1], reference.oddities(values[:, -1], columns, data.sizes, job)

    def _scored(self, X: DataLike) -> Scored:
        """Score new bags, and compare them with the training bags. Warn of a shift."""
        data = self._conformed(X)
        reference = self._reference
        trust = constant(1, len(data))
        if reference is None:
            return Scored(self._scores(data), None, trust)
        scores, oddities = self._point_scores_and_oddities(data, reference)
        pvalues = reference.pvalues(oddities)
        if self._warns_of_shift and not self._averages_points(data, reference):
            trust = self._trust(data, reference, oddities)
            warn_of_shift(reference, data, oddities, pvalues, trust)
        return Scored(self._completed(scores, data), pvalues, trust)

    def _trust(self, data: Collection, reference: Reference, oddities: Oddities) -> np.ndarray:
        return reference.trust(oddities, data.sizes)

    def _averages_points(self, data: Collection, reference: Reference) -> bool:
        """Whether a linear model learned from single points and now scores bags, or the reverse.

        That is a use of its own, and no shift, since a bag's score is the mean of its points'.
        """
        if not is_linear(self._machine) or reference.scales is None:
            return False
        _, spreads = np.split(reference.scales.center, 2)
        are_points = isinstance(data, Bags) and data.sizes.max() == 1
        return bool(spreads.any() == are_points)

    def _all_scores(self, X: DataLike) -> np.ndarray:
        """Each bag's score from each machine, as (bags, machines). It warns of a shift."""
        if self._warns_of_shift:
            return self._scored(X).scores
        return self._scores(self._conformed(X))

    def novelty(self, X: DataLike) -> np.ndarray:
        """For each bag, a p-value for "it is like the training bags". Labels play no part.

        It is the share of held-out training groups that were as unusual, by their embeddings or by
        any column's mean or spread. So with g groups it is at least 1 / (g + 1).
        """
        data = self._conformed(X)
        if self._reference is None:
            raise StoreError(REFIT_FOR_NOVELTY)
        _, oddities = self._point_scores_and_oddities(data, self._reference)
        return self._reference.pvalues(oddities)


def _rows_behind(squashed: Distributions) -> tuple[np.ndarray, Bags]:
    """Some squashed Gaussians, and a point from each, like the rows that they stand for."""
    rng = np.random.default_rng(0)
    weights = weights_of(squashed)
    chosen = np.sort(rng.choice(len(squashed), SAMPLE_BAGS, p=weights / weights.sum()))
    points = draw_points(squashed[chosen].as_block(), 1, rng)[:, 0]
    rows = Bags(points, np.arange(len(points) + 1), columns=squashed.columns, groups=chosen)
    rows.recipe = squashed.recipe
    return chosen, rows
