"""What the views of events fit to a sample of rows, and the sums that they take of a block."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from kmedist.kernels.blocks import Block
from kmedist.kernels.event_rows import EventRows
from kmedist.kernels.features.scalings import FittedArrays, safe_knots
from kmedist.loops.columns import interpolate_columns
from kmedist.loops.ratios import ratio_sums

# A word is a category only if so many entities have it. Otherwise it would name them.
MIN_ENTITIES_OF_A_CATEGORY = 3
_MAX_CATEGORIES = 2000
_MAX_SHARES = 4000
# So many of a column's commonest categories have statistics of their own.
_MAX_COMMON = 100
_MAX_COUNTED = 300
# A bound on the pairs of a category and a column of numbers.
_MAX_PAIRS = 200
# Recent rows weigh more, by a factor of e for each of these shares of the training rows.
_RECENT_SHARES = (0.04, 0.12, 0.35)
# A soft extreme weighs each value by this power of its distance from the middle.
_EXTREME_POWER = 8
_MAX_DISTANCE = 1e6
_TRIMMED_SHARE = 0.05


class Means(NamedTuple):
    """Each bag's Σ weight × value and Σ weight, as (bags, fields) each."""

    numerators: np.ndarray
    denominators: np.ndarray


def shared_codes(codes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """List the codes that several entities have, from the one with the most rows on."""
    rows = pd.DataFrame({"code": codes, "owner": owners}).groupby("code")["owner"]
    counts = rows.size()[rows.nunique() >= MIN_ENTITIES_OF_A_CATEGORY]
    return counts.sort_values(ascending=False, kind="stable").index.to_numpy()


def fit_event_scalings(
    rows: EventRows,
    owners: np.ndarray,
    numbers: np.ndarray,
    texts: np.ndarray,
    has_categories: np.ndarray,
) -> FittedArrays:
    """Fit to some rows of one table, and the entity that owns each.

    The table has the ``numbers`` and ``texts`` at those positions. A text that lacks
    ``has_categories`` only has its distinct values counted.
    """
    knots, scores = safe_knots(rows.age, np.ones(len(owners)))
    arrays = {
        "layout": np.array([rows.n_numbers, len(numbers), *numbers, *texts]),
        "age_knots": np.array([knots, scores]),
        "scales": _trimmed_scales(
            np.vstack([rows.numbers[numbers], rows.gap]), np.zeros(len(owners), int), 1
        ),
    }
    found = {text: shared_codes(rows.codes[text], owners) for text in texts[has_categories]}
    found = {text: codes for text, codes in found.items() if len(codes)}
    for text, codes in found.items():
        codes = codes[: min(_MAX_CATEGORIES, _MAX_SHARES // len(found))]
        arrays[f"categories_{text}"] = codes
        n_paired = min(len(codes), _MAX_COMMON, _MAX_PAIRS // max(len(found) * len(numbers), 1))
        if len(numbers) and n_paired:
            places = pd.Index(codes[:n_paired]).get_indexer(rows.codes[text])
            arrays[f"scales_{text}"] = _trimmed_scales(rows.numbers[numbers], places, n_paired)
    return arrays


def _trimmed_scales(values: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """Find the middle and spread of (fields, rows) values at each place, as (2, fields, count)."""
    frame = pd.DataFrame(values.T)
    ends = frame.groupby(places).quantile([_TRIMMED_SHARE, 1 - _TRIMMED_SHARE])
    low, high = (ends.xs(level, level=1).loc[places].to_numpy() for level in ends.index.levels[1])
    trimmed = frame.clip(low, high).groupby(places)
    # Trimming leaves nothing of a column that is nearly always the same.
    spreads = trimmed.std().where(lambda own: own > 0, frame.groupby(places).std())
    middles, spreads = (
        each.reindex(range(count)).to_numpy().T for each in (trimmed.mean(), spreads)
    )
    return np.array([np.nan_to_num(middles), np.where(spreads > 0, spreads, 1)])


class ScaledEvents:
    """A block of one table's events, under that table's fitted ``arrays``.

    What several views need of it is computed once.
    """

    def __init__(self, block: Block, arrays: FittedArrays) -> None:
        assert block.events is not None
        n_all_numbers, n_numbers, *positions = arrays["layout"].tolist()
        self.rows = EventRows(block.events, n_all_numbers)
        self.number_positions = positions[:n_numbers]
        self.text_positions = positions[n_numbers:]
        self.n_bags = block.n_bags
        self._block = block
        self._arrays = arrays
        self._bags = np.repeat(np.arange(block.n_bags), np.diff(block.offsets))

    @cached_property
    def numbers(self) -> np.ndarray:
        return self.rows.numbers[self.number_positions]

    @cached_property
    def ones(self) -> np.ndarray:
        return np.ones(len(self._block))

    @cached_property
    def recencies(self) -> np.ndarray:
        """Weights that fall with a row's age, at several rates, as (rates, rows)."""
        knots, scores = self._arrays["age_knots"]
        ages = np.nan_to_num(self.rows.age)[:, None]
        ranks = interpolate_columns(ages, knots[None], special.ndtr(scores)[None])
        return np.exp(ranks.T / -np.array(_RECENT_SHARES)[:, None])

    @cached_property
    def categories(self) -> dict[int, np.ndarray]:
        """By text, each row's position among its categories, or −1."""
        return {
            text: pd.Index(self._arrays[f"categories_{text}"]).get_indexer(self.rows.codes[text])
            for text in self.text_positions
            if f"categories_{text}" in self._arrays
        }

    def n_categories(self, text: int) -> int:
        return len(self._arrays[f"categories_{text}"])

    def n_counted(self, text: int) -> int:
        """Say how many of a text's commonest categories are counted one by one."""
        return min(
            self.n_categories(text), _MAX_COMMON, max(1, _MAX_COUNTED // len(self.categories))
        )

    def n_paired(self, text: int) -> int:
        """Say in how many of a text's commonest categories the numbers are described."""
        scales = self._arrays.get(f"scales_{text}")
        return 0 if scales is None else scales.shape[2]

    def extreme_weights(self, values: np.ndarray, text: int | None = None) -> list[np.ndarray]:
        """Weigh (fields, rows) values so that their mean is near the greatest, or near the least.

        The fields are the table's numbers, and without a ``text`` then the gap.
        """
        if text is None:
            middles, spreads = self._arrays["scales"]
        else:
            middles, spreads = self._arrays[f"scales_{text}"].take(
                self.categories[text], 2, mode="clip"
            )
        standard = ((values - middles) / spreads).clip(-_MAX_DISTANCE, _MAX_DISTANCE)
        # This is exp(arcsinh), which is symmetric about the middle and grows as the distance does.
        upward = standard + np.sqrt(np.square(standard) + 1)
        for _ in range(_EXTREME_POWER.bit_length() - 1):
            upward *= upward
        return [upward, 1 / upward]

    def means(
        self,
        values: np.ndarray,
        weights: np.ndarray | float = 1.0,
        within: tuple[int, int] | None = None,
    ) -> Means:
        """Sum (fields, rows) values for their weighted means in each bag.

        ``within`` is a text and a count, for a mean in each of so many of its categories.
        """
        slots = self._bags
        count = 1
        if within is not None:
            text, count = within
            places = self.categories[text]
            slots = np.where((places >= 0) & (places < count), slots * count + places, -1)
        values = np.atleast_2d(values)
        sums = ratio_sums(values, weights * self._block.weights, slots, self.n_bags * count)
        return Means(*sums.reshape(2, self.n_bags, count * len(values)))

    def totals(
        self,
        values: np.ndarray,
        weights: np.ndarray | float = 1.0,
        within: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """Add up (fields, rows) values in each bag, as (bags, fields). See ``means``."""
        return self.means(values, weights * self.rows.total, within).numerators
