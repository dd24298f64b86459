"""Making the sides equally noisy.

Small bags, or few replicates, make a side's shares vary more and its rare regions look empty. A
permutation test would report that as a difference. So the tests see the larger side thinned.
"""

import numpy as np
import pandas as pd

from kmedist.data import Distributions, Gaussians
from kmedist.differences.cohort import Cohort
from kmedist.embedding.equal_noise import as_draws, matched_counts, with_fewer_draws
from kmedist.embedding.sampling_noise import (
    are_histograms,
    fitted_sizes,
    holds_counts,
    levels_differ,
    n_weighted_rows,
    noise_levels,
)
from kmedist.errors import DataError

_MOST_BANDS = 8
_FEWEST_IN_A_BAND = 8
# A bag that was squashed so many times smaller has little of its source's noise beside its own.
_MIN_COMPRESSION = 4


def bands_of(sides: np.ndarray, ranks: np.ndarray | None) -> np.ndarray:
    """The sets whose sizes are matched: the sides, or a few bands of a numeric label."""
    if ranks is None:
        return sides
    n_bands = np.clip(len(ranks) // _FEWEST_IN_A_BAND, 2, _MOST_BANDS)
    return (ranks * n_bands).astype(np.int64)


def are_uneven(noise: np.ndarray, bands: np.ndarray, strata: np.ndarray) -> bool:
    """Say whether any band's levels of noise are unlike the others', overall or within strata."""
    masks = [bands == band for band in np.unique(bands)]
    if len(masks) < 2:
        return False
    relative = noise / pd.Series(noise).groupby(strata).transform("mean").to_numpy()
    return any(
        levels_differ(levels[mask], levels[~mask]) for levels in (noise, relative) for mask in masks
    )


def matched_within(
    counts: np.ndarray, bands: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Give counts that are no larger, and alike in all the bands of each stratum.

    Matching across strata would itself set the sides apart, wherever a batch decides the size.
    """
    matched = counts.copy()
    for members in pd.Series(strata).groupby(strata).indices.values():
        matched[members] = matched_counts(counts[members], bands[members], rng)
    return matched


def with_matched_sizes(cohort: Cohort, strata: np.ndarray, seed: int) -> list[Distributions] | None:
    """Thin the parts' bags to like sizes on all sides, or give None if they may stay whole.

    ``strata`` has, for each bag, the set within which its label is permuted.
    """
    if cohort.are_rows or any(map(_is_exact, cohort.parts)):
        return None
    bands = bands_of(cohort.sides, cohort.ranks)
    _refuse_uneven_sources(cohort, bands, strata)
    noises = np.hstack([_noise_measures(part) for part in cohort.parts])
    if not any(are_uneven(noise, bands, strata) for noise in np.unique(noises, axis=0)):
        return None
    # The parts number their rows alike, so each needs a seed of its own.
    seeds = [2 * seed + i for i in range(len(cohort.parts))]
    draws, counts = zip(*map(as_draws, cohort.parts, seeds), strict=True)
    sizes = matched_within(np.concatenate(counts), bands, strata, np.random.default_rng([seed, 30]))
    return list(map(with_fewer_draws, draws, cohort.by_part(sizes), seeds))


def _is_exact(part: Distributions) -> bool:
    """Say whether these are Gaussians that were given, and not fitted to points."""
    return isinstance(part, Gaussians) and fitted_sizes(part) is None


def _noise_measures(part: Distributions) -> np.ndarray:
    """Give two rows of levels of noise: by the bags' effective sizes, and by their rows.

    Heavy-tailed weights can hide a difference in either from the other.
    """
    by_weights = noise_levels(part)
    if not part.points.has("weights") or holds_counts(part):
        return np.array([by_weights, by_weights])
    by_rows = 1 / n_weighted_rows(part)
    # A histogram's weights are its distribution, and not its noise.
    return np.array([by_rows if are_histograms(part) else by_weights, by_rows])


def _refuse_uneven_sources(cohort: Cohort, bands: np.ndarray, strata: np.ndarray) -> None:
    """Refuse squashed bags that keep the noise of sources of unlike sizes."""
    if all(part.fidelity is None for part in cohort.parts):
        return
    source_sizes = np.concatenate([part.weight_totals for part in cohort.parts])
    is_noisy = np.median(cohort.sizes) * _MIN_COMPRESSION > np.quantile(source_sizes, 0.25)
    if is_noisy and are_uneven(1 / source_sizes, bands, strata):
        raise DataError(
            "These bags were squashed from bags whose sizes differ between the sides, and that "
            "alone could look like a difference. Compare the bags as they were before squashing."
        )
