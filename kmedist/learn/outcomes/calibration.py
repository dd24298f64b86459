"""``Calibration``: what turns a fitted machine's scores into predictions and a table's columns.

An outcome fits one on held-out scores, and a model stores it. This base gives one plain score.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from kmedist.data.bag_table import constant
from kmedist.data.collection import Collection
from kmedist.errors import OptionError
from kmedist.learn.labels import Label
from kmedist.learn.outcomes.conformal import COVERAGE
from kmedist.solvers.losses import Loss, loss_named
from kmedist.store.generation import Generation
from kmedist.summary import Facts

# What a model says of some bags: arrays by name, each with a row for each bag. ``scores`` is always
# there, with a column for each machine. So is ``prediction``, if a model gave them.
Outputs = dict[str, np.ndarray]
# None, "balanced", or a weight for any of the classes.
ClassWeight = str | Mapping[Label, float] | None


@dataclass(frozen=True)
class Objective:
    """The parameters of an estimator that say how its errors count. Each task reads its own.

    ``contamination`` is the share of new bags to call anomalies, or None to keep the solver's
    threshold. ``calibrate`` asks for probabilities or intervals.
    """

    loss: Loss = field(default_factory=partial(loss_named, "ridge"))
    class_weight: ClassWeight = None
    epsilon: str | float = "auto"
    nu: float = 0.5
    contamination: float | None = None
    calibrate: bool = True
    seed: int = 0


class Scored(NamedTuple):
    """New bags' (bags, machines) scores, and how far they can be relied on.

    ``trust`` is 1 for a bag like the training bags, and falls to 0 for one far from them, whose
    probabilities then move to the ``class_shares``. ``novelty`` is each bag's p-value.
    """

    scores: np.ndarray
    trust: np.ndarray
    novelty: np.ndarray | None = None
    class_shares: np.ndarray | None = None

    @classmethod
    def trusted(cls, scores: np.ndarray) -> Self:
        return cls(scores, constant(1, len(scores)))

    def take(self, rows: np.ndarray) -> "Scored":
        novelty = None if self.novelty is None else self.novelty[rows]
        return Scored(self.scores[rows], self.trust[rows], novelty, self.class_shares)


class BagLosses(NamedTuple):
    """A loss of Lipschitz constant 1, and the signs and margins of its (bags, terms) terms."""

    loss: Loss
    signs: np.ndarray
    margins: np.ndarray

    def take(self, rows: slice) -> "BagLosses":
        return BagLosses(self.loss, self.signs[rows], self.margins[rows])

    def at(self, bags: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the loss that each score would incur as that of the bag named by ``bags``."""
        slacks = self.margins[bags] - self.signs[bags] * scores[:, None]
        return self.loss.value(slacks).sum(axis=1)


@dataclass(frozen=True, eq=False)
class ExplainedScore:
    """Which of a model's scores ``explain`` splits, for each bag.

    A bag has a machine, a factor of ±1 on that machine's score, and the name of what the score
    points to. ``neutral`` is the score that says nothing. ``losses`` is given if the risk deviation
    bound applies to the model's loss.
    """

    machines: np.ndarray
    factors: np.ndarray
    names: np.ndarray
    neutral: float = 0.0
    losses: BagLosses | None = None


@dataclass(frozen=True, eq=False)
class Calibration:
    """The link from a model's (bags, machines) scores to its outputs.

    ``names`` are the outcome's: its classes, or the names of its label's columns.
    """

    names: np.ndarray
    objective: Objective

    # What a high score points to, if there is one machine.
    score_target: ClassVar[str] = "higher"
    # Tables and plots multiply the score by this, and it then points to ``shown_target``.
    shown_sign: ClassVar[int] = 1
    shown_target: ClassVar[str | None] = None
    # False where unusual bags are what the model is for.
    warns_of_shift: ClassVar[bool] = True

    @classmethod
    def from_store(cls, stored: Generation, objective: Objective) -> Self:
        return cls(np.empty(0, object), objective)

    def arrays(self) -> dict[str, Any]:
        """Return the arrays that store it, each with the names of its dimensions."""
        return {}

    @property
    def has_intervals(self) -> bool:
        return False

    def for_sizes(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Correct scores, before their intercepts are added, for the bags' numbers of points."""
        return scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0]

    def outputs(self, scored: Scored, coverage: float = COVERAGE) -> Outputs:
        """Give all that the model says of some bags. Any intervals have this ``coverage``."""
        return {"prediction": self.predict(scored.scores), "scores": scored.scores}

    def columns(self, outputs: Outputs, positive: Label | None) -> Outputs:
        """Lay outputs out as the columns of a table, in which each score says what it points to."""
        return {self.score_column(self.score_target): self.shown_sign * outputs["scores"][:, 0]}

    @classmethod
    def score_column(cls, label: Label) -> str:
        """Name the column whose high scores point to this value of the label."""
        return f"score_{cls.shown_target or label}"

    def facts(self) -> Facts:
        """Give what a description of the model says of its labels, as JSON values."""
        return {}

    def column_facts(self, positive: Label | None) -> Facts:
        """Give what a reader of the ``columns`` needs to know beside them, as JSON values."""
        return {}

    def default_target(self, positive: Label | None) -> Label | None:
        """Choose the ``target`` whose score a report explains."""
        return None

    def explained_score(
        self, bags: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        """Choose each bag's score to explain, given the class or output ``target``, if any."""
        if target is not None:
            raise OptionError(
                "This model has one score, so there is no target to choose. Leave it out."
            )
        names = np.full(len(bags), self.score_target, object)
        return ExplainedScore(np.zeros(len(bags), np.int64), np.ones(len(bags)), names)
