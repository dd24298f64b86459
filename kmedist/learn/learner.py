"""``Learner``, which every model and baseline is, and the one loop that cross-validates them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from kmedist.compute import progress
from kmedist.data.collection import Collection
from kmedist.errors import withholding_warnings
from kmedist.learn.outcomes.calibration import Outputs
from kmedist.learn.outcomes.metrics import Estimates
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.splits.repeats import Repeat
from kmedist.store.checkpoints import Checkpoint

log = logging.getLogger("kmedist")

Features = TypeVar("Features")


class Trained(ABC):
    """What a learner learned from some of the bags, ready to score the others."""

    @abstractmethod
    def outputs(self, rows: np.ndarray) -> Outputs:
        """Predict for the bags at these positions among those that the learner represented."""

    def outputs_without_points(self, rows: np.ndarray) -> Outputs | None:
        """Predict from the covariates alone, if the model has any."""
        return None

    def for_bags(self, bags: Collection) -> "Trained":
        """Give the same fit, with ``outputs`` for the rows of other bags."""
        raise NotImplementedError

    def views(self) -> pd.DataFrame | None:
        """Tabulate the members of a stack, as ``views_`` does."""
        return None


class Learner(ABC, Generic[Features]):
    """A way of learning, in two stages: one that uses no labels, and one that does.

    The first stage is done once, and serves every fold and every permutation of the labels.
    """

    # Whether what it trains has ``for_bags``.
    scores_other_bags: ClassVar[bool] = False

    @abstractmethod
    def represent(self, bags: Collection) -> Features:
        """Compute all that needs no labels, such as the bags' embeddings."""

    @abstractmethod
    def fit_many(
        self, features: Features, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[Trained]:
        """Learn the outcome on each sorted array of rows, in order. The fits may share work."""

    def can_batch(self, outcome: Outcome) -> bool:
        """Say whether many orders of this outcome's labels can be one fit, of a ``TargetBatch``."""
        return False


class CrossPrediction(NamedTuple):
    """A learner's outputs for the tested bags of each repeat, from fits that did not see them.

    ``without_points`` has the same from any covariates alone, and ``views`` has the tables of any
    stacks' members. ``last`` was trained on the last split.
    """

    outputs: list[Outputs]
    without_points: list[Outputs]
    views: list[pd.DataFrame]
    last: Trained


def cross_predict(
    learner: Learner[Features],
    features: Features,
    outcome: Outcome,
    repeats: list[Repeat],
    stage: str | None = None,
    name: str | None = None,
) -> CrossPrediction:
    """Train a learner on each split, and predict for the bags that the split tests.

    A job that keeps checkpoints saves the splits that it has finished under ``name``, and goes on
    from them. The last split is always fitted, since a report shows its model.
    """
    trains = [rows for repeat in repeats for rows in repeat.trains]
    tests = [rows for repeat in repeats for rows in repeat.tests]
    checkpoint = Checkpoint("splits", name, trains)
    finished: list[dict[str, Any]] = checkpoint.load().get("splits", [])
    if finished:
        log.info("Resumed %s: %d of %d folds were there.", name, len(finished), len(trains))
    del finished[len(trains) - 1 :]
    waiting = trains[len(finished) :]
    with progress.stage(stage, len(waiting)) as advance, progress.listening(None):
        for trained in learner.fit_many(features, outcome, waiting):
            finished.append(_predict_split(trained, tests[len(finished)]))
            checkpoint.save_if_due(splits=finished)
            advance()
    checkpoint.save_final(splits=finished)
    return CrossPrediction(
        _join_splits([split["outputs"] for split in finished], repeats),
        _join_splits([split["without_points"] for split in finished], repeats),
        [pd.DataFrame(split["views"]) for split in finished if split["views"]],
        trained,
    )


def _predict_split(trained: Trained, rows: np.ndarray) -> dict[str, Any]:
    """Collect all that is kept of one split, in a form that a checkpoint can hold."""
    views = trained.views()
    # Too few bags for intervals are no fault here: their coverage is then not reported.
    with withholding_warnings():
        return {
            "outputs": trained.outputs(rows),
            "without_points": trained.outputs_without_points(rows),
            "views": None if views is None else views.to_dict("list"),
        }


def _join_splits(by_split: list[Outputs | None], repeats: list[Repeat]) -> list[Outputs]:
    """Join the splits of each repeat, in the order of the bags. Splits of None give no list."""
    remaining = (outputs for outputs in by_split if outputs is not None)
    joined = []
    for repeat in repeats if by_split[0] is not None else ():
        parts = list(islice(remaining, len(repeat.trains)))
        order = np.argsort(np.concatenate(repeat.tests))
        joined.append({name: _joined([part[name] for part in parts])[order] for name in parts[0]})
    return joined


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate(arrays)
    return values.astype(object) if values.dtype.kind == "U" else values


@dataclass(frozen=True, eq=False)
class TargetBatch(Outcome):
    """Several permutations' targets side by side, which a stack fits in one pass.

    Each gets its own penalties and members' weights. ``labels`` are (bags, permutations ×
    ``set_size``) values in standard units.
    """

    set_size: int

    @property
    def n_machines(self) -> int:
        return self.labels.shape[1]

    @property
    def n_joint_machines(self) -> int:
        return self.set_size

    @cached_property
    def strata(self) -> np.ndarray:
        # Strata that followed the true labels would favour those.
        return np.zeros(len(self), np.int64)

    def targets(self, train: np.ndarray) -> np.ndarray:
        return self.labels

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        return {}
