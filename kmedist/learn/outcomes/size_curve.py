"""How a one-class score depends on a bag's size, so that a small sample is not an anomaly."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from kmedist.compute import progress
from kmedist.data import Bags, Collection
from kmedist.data.sampling import limit_sizes
from kmedist.errors import DataError
from kmedist.learn.outcomes.conformal import lower_threshold
from kmedist.store.checkpoints import checkpointing_in

# The largest third of the bags are thinned, within these counts.
_PANEL_SHARE = 1 / 3
_MIN_PANEL_BAGS = 30
_MAX_PANEL_BAGS = 256
_SIZE_STEP = 2**0.5
_MIN_BAND_BAGS = 15
_MAX_BANDS = 8
_TREND_LEVEL = 0.05
# Far from every training bag all scores are 0, and what spread is left is rounding.
_MIN_SPREAD_RATIO = 1e-12


def panel_size(sizes: np.ndarray) -> int:
    """Give the size that the larger bags all reach, to which the others' scores are adjusted."""
    count = int(np.clip(_PANEL_SHARE * len(sizes), _MIN_PANEL_BAGS, len(sizes)))
    return int(np.sort(sizes)[-count])


class SizeCurve(NamedTuple):
    """Ordinary bags' median score at rising ``sizes``, and how far below it the threshold is."""

    sizes: np.ndarray
    medians: np.ndarray
    spreads: np.ndarray

    @classmethod
    def fit(
        cls,
        bags: Collection,
        scores: np.ndarray,
        score: Callable[[Bags, np.ndarray], np.ndarray],
        share: float,
    ) -> Self | None:
        """Find the curve of held-out bags with these scores. Single points have none."""
        if bags.sizes.max() == 1:
            return None
        if not isinstance(bags, Bags):
            return cls.from_bands(bags.sizes, scores, share)
        with progress.listening(None), checkpointing_in(None):
            return cls.from_thinning(bags, score, share)

    @classmethod
    def from_thinning(
        cls, bags: Bags, score: Callable[[Bags, np.ndarray], np.ndarray], share: float
    ) -> Self:
        """Score the larger of some held-out bags at every size from their own down to one point.

        ``score`` takes thinned bags and their positions. ``share`` of them lie below the threshold.
        """
        largest = panel_size(bags.sizes)
        rows = np.flatnonzero(bags.sizes >= largest)
        rows = rows[:: -(-len(rows) // _MAX_PANEL_BAGS)]
        panel = bags[rows]
        n_steps = int(np.log(largest) / np.log(_SIZE_STEP)) + 2
        sizes = np.unique(np.geomspace(1, largest, n_steps).round())
        scores = [score(limit_sizes(panel, int(size)), rows) for size in sizes]
        return cls._from_scores(sizes, scores, share)

    @classmethod
    def from_bands(cls, sizes: np.ndarray, scores: np.ndarray, share: float) -> Self:
        """Take the curve from held-out bags of like size, where there are no points to thin."""
        n_bands = 1
        if (
            np.ptp(sizes)
            and np.ptp(scores)
            and stats.spearmanr(sizes, scores).pvalue < _TREND_LEVEL
        ):
            n_bands = int(np.clip(len(sizes) // _MIN_BAND_BAGS, 2, _MAX_BANDS))
        bands = np.array_split(np.argsort(sizes, kind="stable"), n_bands)
        middles = [np.median(sizes[band]) for band in bands]
        # The first band also stands for the smallest bags, and so marks where the curve ends.
        return cls._from_scores(
            np.r_[sizes.min(), middles], [scores[band] for band in (bands[0], *bands)], share
        )

    @classmethod
    def _from_scores(cls, sizes: np.ndarray, scores: list[np.ndarray], share: float) -> Self:
        # Close to a half, the threshold would be too near the median to give a scale.
        share = min(share, 0.25)
        medians = np.array([np.median(each) for each in scores])
        thresholds = [lower_threshold(each, np.ones(len(each)), share) for each in scores]
        return cls(sizes, medians, medians - thresholds)

    def scaled(self, factor: float) -> Self:
        return type(self)(self.sizes, factor * self.medians, factor * self.spreads)

    def adjust(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Map the (bags,) scores to those that as unusual bags of the largest size would get."""
        if sizes.min() < self.sizes[0] / 2:
            raise DataError(
                f"A bag's size is {sizes.min():,}, and the smallest training bag's was "
                f"{self.sizes[0]:,.0f}. Its sampling noise would pass for an anomaly. Fit the "
                "model to the bags themselves, not to embeddings or a Gram matrix, so that it can "
                "allow for size."
            )
        if not self.spreads[-1] > 0:
            return scores
        places = np.log(sizes)
        knots = np.log(self.sizes)
        medians = np.interp(places, knots, self.medians)
        ratios = np.interp(places, knots, self.spreads) / self.spreads[-1]
        adjusted = self.medians[-1] + (scores - medians) / np.maximum(ratios, _MIN_SPREAD_RATIO)
        return np.where(sizes < self.sizes[-1], adjusted, scores)
