"""The views of events: totals, spread, time, changes, categories, and numbers within categories.

Each feature is a total or a weighted mean over a bag's rows. Those are skewed, so most views give
their normal scores among the training bags.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import numpy as np

from kmedist.kernels.event_rows import LAGS
from kmedist.kernels.features.event_scalings import Means, ScaledEvents
from kmedist.kernels.features.scalings import FittedArrays, safe_knots
from kmedist.kernels.features.views import BagView
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS
from kmedist.loops.columns import interpolate_columns

# Each view's class, by its name.
EVENT_VIEWS: dict[str, type["EventView"]] = {}

# Rows weigh less by a factor of e for each of these shares of a series' span.
_PHASE_SCALES = (0.1, 0.33)
_MAX_PAIRED_COLUMNS = 8
_MAX_DIVIDED_COLUMNS = 24
_MAX_MULTIPLIED_COLUMNS = 4
# A feature that varies by less than this share of its size shows only rounding.
_MIN_SPREAD = 1e-6
_SHARE_FLOOR = 1e-6


class EventView(BagView):
    """A view of one table's events. Its fitted ``arrays`` have names that begin with its own."""

    sees: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.name = cls.kind = kind
            EVENT_VIEWS[kind] = cls

    def __init__(self, arrays: FittedArrays) -> None:
        self.arrays = arrays

    @property
    def description(self) -> str:
        return self.sees

    @abstractmethod
    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        """Yield the totals and the means that it is made of."""

    def sums(self, events: ScaledEvents) -> np.ndarray:
        """Lay the statistics out as all the totals, the numerators, and then the denominators."""
        totals, means = self._sorted_statistics(events)
        parts = [
            *totals,
            *(each.numerators for each in means),
            *(each.denominators for each in means),
        ]
        return np.hstack([np.empty((events.n_bags, 0)), *parts])

    def _sorted_statistics(self, events: ScaledEvents) -> tuple[list[np.ndarray], list[Means]]:
        statistics = list(self.statistics(events))
        totals = [each for each in statistics if not isinstance(each, Means)]
        return totals, [each for each in statistics if isinstance(each, Means)]

    def fit_widths(self, events: ScaledEvents) -> FittedArrays:
        """Count its totals and its means, on any block."""
        totals, means = self._sorted_statistics(events)
        widths = [
            sum(each.shape[1] for each in parts)
            for parts in (totals, [m.numerators for m in means])
        ]
        return {f"{self.name}_widths": np.array(widths)}

    def fit(self, sums: np.ndarray) -> FittedArrays | None:
        """Fit the link to some whole bags' sums. Return None if they show the view nothing."""
        return {} if sums.size and np.ptp(sums, axis=0).any() else None

    @property
    def sum_width(self) -> int:
        n_totals, n_means = self.arrays[f"{self.name}_widths"]
        return int(n_totals + 2 * n_means)


class RankedView(EventView):
    """Normal scores of the statistics that vary between bags. A mean of no rows scores 0."""

    def _split(self, sums: np.ndarray) -> list[np.ndarray]:
        return np.split(sums, np.cumsum(self.arrays[f"{self.name}_widths"]), axis=1)

    def _values(self, sums: np.ndarray) -> np.ndarray:
        totals, numerators, denominators = self._split(sums)
        means = numerators / np.where(denominators > 0, denominators, np.nan)
        # Single precision hides how the sums were rounded, which would otherwise break ties.
        with np.errstate(over="ignore"):
            return np.hstack([totals, means], dtype=np.float32)

    def fit(self, sums: np.ndarray) -> FittedArrays | None:
        fitted = {}
        for position, column in enumerate(self._values(sums).T.astype(np.float64)):
            known = column[np.isfinite(column)]
            if len(known) >= MIN_GROUP_ROWS and np.ptp(known) > _MIN_SPREAD * np.abs(known).max():
                # Knots that only rounding sets apart would make the score jump between them.
                step = _MIN_SPREAD * (np.quantile(np.abs(known), 0.9) or np.abs(known).max())
                fitted[position] = safe_knots(np.rint(known / step) * step, np.ones(len(known)))
        if not fitted:
            return None
        knots, scores = zip(*fitted.values(), strict=True)
        return {
            f"{self.name}_kept": np.array(list(fitted)),
            f"{self.name}_knots": np.array([knots, scores]),
        }

    @property
    def _kept(self) -> np.ndarray:
        return self.arrays[f"{self.name}_kept"]

    @property
    def width(self) -> int:
        return len(self._kept)

    @property
    def scale(self) -> float:
        """What ``link`` multiplies the normal scores by."""
        return (2 * self.width) ** -0.5

    def link(self, sums: np.ndarray) -> np.ndarray:
        values = self._values(sums)[:, self._kept]
        is_known = ~np.isnan(values)
        scores = interpolate_columns(
            np.where(is_known, values, 0), *self.arrays[f"{self.name}_knots"]
        )
        return scores * is_known * self.scale

    @cached_property
    def _middles(self) -> np.ndarray:
        """The value of each feature that has a score of zero."""
        knots, scores = self.arrays[f"{self.name}_knots"]
        return np.array([np.interp(0, *pair) for pair in zip(scores, knots, strict=True)])

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Take each score's mean slope from the middle, since its own is zero at the extremes."""
        values = self._values(sums).astype(np.float64)
        offsets = values[:, self._kept] - self._middles
        is_off = np.abs(offsets) > _MIN_SPREAD * np.abs(self._middles)
        slopes = np.divide(self.link(sums), offsets, out=np.zeros(offsets.shape), where=is_off)
        by_value = np.zeros(values.shape)
        by_value[:, self._kept] = gradients * slopes
        totals, _, denominators = self._split(sums)
        by_total, by_mean = np.split(by_value, [totals.shape[1]], axis=1)
        by_numerator = by_mean / np.where(denominators > 0, denominators, np.inf)
        means = np.nan_to_num(values[:, totals.shape[1] :])
        return np.hstack([by_total, by_numerator, -means * by_numerator])


class Totals(RankedView, kind="totals"):
    sees = "counts and sums, over all the time and lately"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        rows = events.rows
        values = np.vstack([events.ones, rows.is_new, events.numbers])
        yield events.totals(values)
        yield events.totals(rows.is_latest[events.text_positions])
        for recency in events.recencies:
            yield events.totals(values, recency)


class Spread(RankedView, kind="spread"):
    sees = "each number's mean, spread and extremes, and those of the pauses between rows"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        rows = events.rows
        values = np.vstack([events.numbers, rows.gap])
        for weights in (events.ones, *events.extreme_weights(values)):
            yield events.means(values, weights)
        yield events.means(np.abs(rows.deviations[events.number_positions]))


class Time(RankedView, kind="time"):
    sees = "how long ago rows began and ended, and each number's first and last values and trend"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        rows = events.rows
        values = np.vstack([rows.age, events.numbers])
        deviations = rows.deviations[events.number_positions]
        yield events.means(values, rows.is_first)
        yield events.means(np.vstack([values, rows.gap]), rows.is_last)
        yield events.means(np.vstack([rows.age, rows.phase, events.recencies]))
        yield events.totals(rows.gap)
        yield events.means(deviations * -rows.phase)
        for scale in _PHASE_SCALES:
            yield events.means(events.numbers, np.exp(rows.phase / -scale))


class Changes(RankedView, kind="changes"):
    sees = "how the numbers change from row to row"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        positions = events.number_positions
        deviations = events.rows.deviations[positions]
        first, second = np.triu_indices(min(len(positions), _MAX_PAIRED_COLUMNS), 1)
        yield events.means(np.sign(deviations))
        yield events.means(np.sign(deviations[first] * deviations[second]))
        for lag in LAGS:
            changes = events.rows.changes(lag)[positions]
            yield events.means(np.abs(changes))
            yield events.means(np.sign(changes))
            if lag > 1:
                yield events.means(np.sign(changes[first] * changes[second]))
                # Its sign says which of two columns leads the other.
                areas = deviations[first] * changes[second] - deviations[second] * changes[first]
                yield events.means(np.sign(areas))


class Pairs(RankedView, kind="pairs"):
    sees = "rates and products of two numbers, such as hits per try, or price times quantity"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        numbers = events.numbers[:_MAX_DIVIDED_COLUMNS]
        sizes = events.totals(np.abs(numbers))
        first, second = np.triu_indices(len(numbers), 1)
        yield Means(sizes[:, first], sizes[:, first] + sizes[:, second])
        first, second = np.triu_indices(min(len(numbers), _MAX_MULTIPLIED_COLUMNS), 1)
        products = numbers[first] * numbers[second]
        for weights in (events.ones, events.recencies[-1]):
            yield events.totals(products, weights)


class CategoryCounts(RankedView, kind="category_counts"):
    sees = "how often and how lately the commonest categories occur"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        for text in events.categories:
            within = (text, events.n_counted(text))
            yield events.totals(np.vstack([events.ones, events.recencies[-1]]), within=within)


class ByCategory(RankedView, kind="by_category"):
    sees = "each number within each of the commonest categories"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        for text in filter(events.n_paired, events.categories):
            within = (text, events.n_paired(text))
            extremes = events.extreme_weights(events.numbers, text)
            for weights in (events.ones, *extremes, events.rows.is_latest[text]):
                yield events.means(events.numbers, weights, within)
            yield events.totals(events.numbers, within=within)


class Categories(EventView, kind="categories"):
    """The root of each category's share of the rows, so that distances are Hellinger's."""

    sees = "the shares of all the categories, rare ones too"

    def statistics(self, events: ScaledEvents) -> Iterator[np.ndarray | Means]:
        for text in events.categories:
            yield events.totals(events.ones, within=(text, events.n_categories(text)))

    @staticmethod
    def _totals(sums: np.ndarray) -> np.ndarray:
        totals = sums.sum(axis=1, keepdims=True)
        return np.where(totals > 0, totals, np.inf)

    def link(self, sums: np.ndarray) -> np.ndarray:
        return np.sqrt(sums / self._totals(sums) + _SHARE_FLOOR)

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        totals = self._totals(sums)
        by_share = gradients / (2 * self.link(sums))
        return (by_share - (by_share * sums / totals).sum(axis=1, keepdims=True)) / totals
