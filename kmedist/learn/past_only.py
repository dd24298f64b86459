"""``PastOnly``: a learner that represents each training set anew, so the future shapes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kmedist.data.collection import Collection
from kmedist.hashing import fingerprint
from kmedist.learn.learner import Learner, Trained
from kmedist.learn.outcomes.outcome import Outcome


@dataclass(frozen=True, eq=False)
class _Represented:
    """All the bags, and by training set its rows and features, which permutations use again."""

    bags: Collection
    by_training_set: dict[str, tuple[np.ndarray, Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class PastOnly(Learner[_Represented]):
    """Wraps a ``learner`` whose fits can score other bags than those that it represented.

    Random folds share one representation, since that uses no labels. But a scaling or a landmark
    from later rows would tell a forward fold what is to come.
    """

    learner: Learner[Any]

    def represent(self, bags: Collection) -> _Represented:
        return _Represented(bags)

    def can_batch(self, outcome: Outcome) -> bool:
        return self.learner.can_batch(outcome)

    def fit_many(
        self, features: _Represented, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[Trained]:
        for train in trains:
            key = fingerprint(train)
            if key not in features.by_training_set:
                rows = train[features.bags[train].reading_order()]
                bags = features.bags[rows].with_own_columns()
                features.by_training_set[key] = rows, self.learner.represent(bags)
            rows, own = features.by_training_set[key]
            [trained] = self.learner.fit_many(own, outcome.take(rows), [np.arange(len(rows))])
            yield trained.for_bags(features.bags)
