"""Each side's share in a region, with its interval."""

import numpy as np
import pandas as pd
from scipy import stats

from kmedist.comparison.cohort import Cohort


def side_shares(cohort: Cohort, shares: np.ndarray) -> dict[str, np.ndarray]:
    """Columns of the table of regions, from the bags' (bags, regions) shares.

    A side's share is the mean over its groups, and is not adjusted for covariates.
    """
    columns = {}
    for side, name in enumerate(cohort.side_names):
        is_own = cohort.sides == side
        by_group = pd.DataFrame(shares[is_own]).groupby(cohort.groups[is_own]).mean().to_numpy()
        low, high = _intervals(by_group, cohort.sizes[is_own].sum(), cohort.is_dealt)
        columns[f"share_{name}"] = by_group.mean(axis=0)
        columns[f"ci_low_{name}"] = low
        columns[f"ci_high_{name}"] = high
    return columns


def _intervals(shares: np.ndarray, n_points: int, is_table: bool) -> tuple[np.ndarray, np.ndarray]:
    """Korn and Graubard's 95% interval of the mean of each column of groups' shares.

    It is the exact interval of a proportion among as many independent points as are this noisy.
    """
    means = np.clip(shares.mean(axis=0), 0, 1)
    n_groups = len(shares)
    effective = np.full(len(means), float(n_points))
    if n_groups == 1 and not is_table:
        return np.zeros(len(means)), np.ones(len(means))
    if n_groups > 1:
        widening = (stats.t.ppf(0.975, n_groups - 1) / stats.norm.ppf(0.975)) ** 2
        variances = widening * shares.var(axis=0, ddof=1) / n_groups
        is_noisier = variances * n_points > means * (1 - means) + 1e-12
        np.divide(means * (1 - means), variances, out=effective, where=is_noisier)
    inside = means * effective
    outside = effective - inside
    low = np.where(inside > 0, stats.beta.ppf(0.025, inside.clip(1e-9), outside + 1), 0)
    high = np.where(outside > 0, stats.beta.ppf(0.975, inside + 1, outside.clip(1e-9)), 1)
    return low, high
