"""Short rules that describe a set of points: a few conditions, all of which must hold."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmedist.comparison.coding import Coding
from kmedist.loops.codes import code_sums

_MOST_CONDITIONS = 4
# A further condition must add this much to the F1 score.
_LEAST_GAIN = 0.02
_SWEEPS = 2


class Condition(NamedTuple):
    """One of the ``conditions`` of one of a coding's columns."""

    column: int
    number: int

    def holds(self, coding: Coding, codes: np.ndarray) -> np.ndarray:
        return coding.columns[self.column].conditions[self.number][codes[:, self.column]]


class Rule(NamedTuple):
    """``precision`` is the share of the points that meet it which are members, and ``recall`` the
    share of the members that meet it.
    """

    conditions: list[Condition]
    precision: float
    recall: float

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)

    def describe(self, coding: Coding) -> str:
        # The conditions on one column stand together, in the order of the first of them.
        columns = [condition.column for condition in self.conditions]
        ordered = sorted(self.conditions, key=lambda c: (columns.index(c.column), c.number))
        return " and ".join(coding.columns[column].describe(number) for column, number in ordered)


@dataclass(frozen=True, eq=False)
class RuleFinder:
    """Finds rules on a weighted sample of coded points."""

    coding: Coding
    codes: np.ndarray
    weights: np.ndarray

    def judged(self, conditions: list[Condition], is_member: np.ndarray) -> Rule:
        meets = self._meeting(conditions)
        both = self.weights[meets & is_member].sum()
        totals = (self.weights[meets].sum(), self.weights[is_member].sum())
        return Rule(conditions, *(both / total if total else np.nan for total in totals))

    def find(self, is_member: np.ndarray) -> Rule:
        """Add the best condition, choose each again in the others' presence, and so on."""
        best = self.judged([self._best_addition([], is_member)], is_member)
        conditions = best.conditions
        while len(conditions) < _MOST_CONDITIONS:
            conditions = [*conditions, self._best_addition(conditions, is_member)]
            for _ in range(_SWEEPS * len(conditions)):
                conditions = [*conditions[1:], self._best_addition(conditions[1:], is_member)]
            rule = self.judged(list(dict.fromkeys(conditions)), is_member)
            if rule.f1 < best.f1 + _LEAST_GAIN:
                break
            best = rule
        return best

    def _meeting(self, conditions: list[Condition]) -> np.ndarray:
        meets = np.ones(len(self.codes), bool)
        for condition in conditions:
            meets &= condition.holds(self.coding, self.codes)
        return meets

    def _best_addition(self, conditions: list[Condition], is_member: np.ndarray) -> Condition:
        """The condition that gives the highest F1 score, together with these."""
        meets = self._meeting(conditions)
        members = np.flatnonzero(meets & is_member)
        rows = np.r_[members, np.flatnonzero(meets & ~is_member)]
        bounds = self.coding.code_bounds
        offsets = np.array([0, len(members), len(rows)])
        masses = code_sums(self.codes[rows], bounds, self.weights[rows], offsets)
        total = self.weights[is_member].sum()
        candidates = []
        for i, column in enumerate(self.coding.columns):
            hits, strays = masses[:, bounds[i] : bounds[i + 1]] @ column.conditions.T
            scores = hits / (total + hits + strays)
            # Of several cuts in a gap between clusters, the middle one is the safest.
            ties = np.flatnonzero(scores >= scores.max() - 1e-12)
            candidates.append((scores.max(), -i, Condition(i, int(ties[(len(ties) - 1) // 2]))))
        return max(candidates)[2]
