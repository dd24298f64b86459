"""Making the sides equally noisy.

Small bags, or few replicates, make a side's shares vary more and its rare regions look empty. A
permutation test would report that as a difference. So the tests see the larger side thinned.
"""

import numpy as np
import pandas as pd

from kmedist.data import Distributions
from kmedist.data.thinning import thin
from kmedist.differences.cohort import Cohort
from kmedist.embedding.sampling_noise import levels_differ, noise_levels
from kmedist.errors import warn

_MOST_BANDS = 8
_FEWEST_IN_A_BAND = 8


def bands_of(sides: np.ndarray, ranks: np.ndarray | None) -> np.ndarray:
    """The sets whose sizes are matched: the sides, or a few bands of a numeric label."""
    if ranks is None:
        return sides
    n_bands = np.clip(len(ranks) // _FEWEST_IN_A_BAND, 2, _MOST_BANDS)
    return (ranks * n_bands).astype(np.int64)


def are_uneven(noise: np.ndarray, bands: np.ndarray) -> bool:
    """Whether any band's levels of noise are unlike the others'."""
    masks = [bands == band for band in np.unique(bands)]
    return len(masks) > 1 and any(levels_differ(noise[mask], noise[~mask]) for mask in masks)


def matched_counts(counts: np.ndarray, bands: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Counts that are no larger, and have one distribution in every band.

    Each becomes the least that any band has at its own quantile.
    """
    order = rng.permutation(len(counts))
    by_band = pd.Series(counts[order]).groupby(bands[order])
    levels = np.empty(len(counts))
    levels[order] = (by_band.rank(method="first") - 0.5) / by_band.transform("size")
    matched = counts
    for _, members in by_band:
        quantiles = np.sort(members)[(levels * len(members)).astype(np.int64)]
        matched = np.minimum(matched, quantiles)
    return matched


def with_matched_sizes(cohort: Cohort, seed: int) -> list[Distributions] | None:
    """The parts with their bags thinned to like sizes on all sides, or None if they stay whole."""
    if cohort.are_rows:
        return None
    bands = bands_of(cohort.sides, cohort.ranks)
    if not are_uneven(np.concatenate([noise_levels(part) for part in cohort.parts]), bands):
        return None
    if any(part.points.has("weights") for part in cohort.parts):
        warn(
            "unequal-sizes",
            "The bags' effective sizes differ between the sides, and weighted points cannot be "
            "thinned to match. A finding may then be due to size alone. Give the raw points, or "
            "check that it stands with covariates='size'.",
        )
        return None
    sizes = matched_counts(cohort.sizes, bands, np.random.default_rng([seed, 30]))
    parts = zip(cohort.parts, cohort.by_part(sizes), strict=True)
    return [part if (kept == part.sizes).all() else thin(part, kept, seed) for part, kept in parts]
