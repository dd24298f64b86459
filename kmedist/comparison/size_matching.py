"""Making the sides of a comparison equally noisy.

Small bags, or few replicates, make a side's shares vary more and its rare regions look empty. A
permutation test would report that as a difference. So the tests see the larger side thinned.

Sizes are matched between *bands*, which are the sides or a few ranges of a numeric label, and
within *strata*, which are the sets of units that exchange labels.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kmedist.comparison.cohort import Cohort, split_by_part
from kmedist.data import Distributions, Gaussians
from kmedist.data.sampling_noise import (
    are_histograms,
    as_draws,
    fitted_sizes,
    holds_counts,
    keep_source_noise,
    levels_differ,
    matched_counts,
    n_weighted_rows,
    noise_levels,
    with_fewer_draws,
)
from kmedist.errors import DataError

_MAX_BANDS = 8
_MIN_IN_A_BAND = 8
# For each level of a design, a code for the set within which each label is permuted.
Strata = list[np.ndarray]


def bands_of(sides: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
    """Give each bag's band: its side or, for a trend, one of a few quantiles of the ``scores``."""
    if scores is None:
        return sides
    ranks = (pd.Series(scores).rank().to_numpy() - 0.5) / len(scores)
    n_bands = np.clip(len(ranks) // _MIN_IN_A_BAND, 2, _MAX_BANDS)
    return (ranks * n_bands).astype(np.int64)


def matched_replicates(
    owners: np.ndarray, bands: np.ndarray, strata: Strata, rng: np.random.Generator
) -> np.ndarray:
    """Mark the bags to keep, so that the owners in all the bands have like numbers of them.

    ``owners`` has each bag's visit or unit, and ``bands`` and ``strata`` have a row for each owner.
    """
    counts = np.bincount(owners)
    if not _are_uneven(1 / counts, bands, strata):
        return np.ones(len(owners), bool)
    kept = _matched_within(counts, bands, strata, rng)
    places = pd.Series(rng.permutation(len(owners))).groupby(owners).rank().to_numpy()
    return places <= kept[owners]


def with_matched_sizes(cohort: Cohort, strata: Strata, seed: int) -> list[Distributions] | None:
    """Thin the parts' bags to like sizes on all sides, or give None if they may stay whole."""
    if cohort.are_rows or cohort.events or any(map(_is_exact, cohort.parts)):
        return None
    bands = bands_of(cohort.sides, cohort.scores)
    _refuse_uneven_sources(cohort, bands, strata)
    noises = np.hstack([_noise_measures(part) for part in cohort.parts])
    if np.array_equal(*noises):
        noises = noises[:1]
    if not any(_are_uneven(noise, bands, strata) for noise in noises):
        return None
    return thinned_to_match(cohort.parts, bands, strata, seed)


def thinned_to_match(
    parts: Sequence[Distributions], bands: np.ndarray, strata: Strata, seed: int
) -> list[Distributions]:
    """Thin the parts' bags until their sizes have one distribution in all the bands.

    ``bands`` and each array of ``strata`` have a code for every bag of all the parts.
    """
    # The parts number their rows alike, so each needs a seed of its own.
    seeds = [2 * seed + i for i in range(len(parts))]
    draws, counts = zip(*map(as_draws, parts, seeds), strict=True)
    rng = np.random.default_rng([seed, 30])
    sizes = _matched_within(np.concatenate(counts), bands, strata, rng)
    return list(map(with_fewer_draws, draws, split_by_part(sizes, parts), seeds))


def _are_uneven(noise: np.ndarray, bands: np.ndarray, strata: Strata) -> bool:
    """Tell whether any band's ``noise`` levels are unlike the rest's, overall or within strata."""
    masks = [bands == band for band in np.unique(bands)]
    if len(masks) < 2:
        return False
    forms = [noise]
    for codes in strata:
        if np.ptp(codes):
            forms.append(noise / pd.Series(noise).groupby(codes).transform("mean").to_numpy())
    return any(levels_differ(form[mask], form[~mask]) for form in forms for mask in masks)


def _matched_within(
    counts: np.ndarray, bands: np.ndarray, strata: Strata, rng: np.random.Generator
) -> np.ndarray:
    """Lower some ``counts`` until they are alike in all the bands of each stratum.

    Matching across strata would itself set the sides apart, wherever a batch decides the size.
    """
    matched = counts.copy()
    for codes in strata:
        for members in pd.Series(codes).groupby(codes).indices.values():
            matched[members] = matched_counts(matched[members], bands[members], rng)
    return matched


def _is_exact(part: Distributions) -> bool:
    """Say whether these are Gaussians that were given, and not fitted to points."""
    return isinstance(part, Gaussians) and fitted_sizes(part) is None


def _noise_measures(part: Distributions) -> np.ndarray:
    """Measure the bags' noise in two ways, as (2, bags): by effective size, and by rows.

    Heavy-tailed weights can hide a difference in either from the other.
    """
    by_weights = noise_levels(part)
    if not part.points.has("weights") or holds_counts(part):
        return np.array([by_weights, by_weights])
    by_rows = 1 / n_weighted_rows(part)
    # A histogram's weights are its distribution, and not its noise.
    return np.array([by_rows if are_histograms(part) else by_weights, by_rows])


def _refuse_uneven_sources(cohort: Cohort, bands: np.ndarray, strata: Strata) -> None:
    """Refuse squashed bags that keep the noise of sources of unlike sizes."""
    if all(part.fidelity is None for part in cohort.parts):
        return
    source_sizes = np.concatenate([part.weight_totals for part in cohort.parts])
    if keep_source_noise(cohort.sizes, source_sizes) and _are_uneven(
        1 / source_sizes, bands, strata
    ):
        raise DataError(
            "These bags were squashed from bags whose sizes differ between the sides, and that "
            "alone could look like a difference. Compare the bags as they were before squashing."
        )
