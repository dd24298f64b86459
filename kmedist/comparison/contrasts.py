"""Following up the findings among several sides: their trend, and each pair of sides.

Only findings are followed up, so the chance of any false one stays as it was. Each contrast is held
against the whole search's null maxima, as Tukey's pairs are held against the studentised range.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.multiple_testing import FeatureTest, evidence_of

TREND = "trend"
_TABLE = dict.fromkeys(("finding", "measure", "side", "against", "direction"), object) | {
    "pvalue": float
}


class Probe(NamedTuple):
    """The (units,) ``values`` of a finding's ``measure``, and the ``test`` that found it."""

    finding: str
    measure: str
    test: FeatureTest
    values: np.ndarray

    @classmethod
    def from_feature(cls, finding: str, measure: str, test: FeatureTest, feature: int) -> Self:
        return cls(finding, measure, test, test.features[:, feature])


def contrast_table(
    probes: Sequence[Probe], design: PermutationDesign, side_names: list[str]
) -> pd.DataFrame:
    """Test each finding for any trend, and between each two of more than two sides."""
    if len(side_names) == 2 or not probes:
        return pd.DataFrame(columns=list(_TABLE)).astype(_TABLE)
    # Each contrast's names, its labels, the units that it uses, and its allowance.
    contrasts = []
    if design.has_trend:
        contrasts.append((TREND, "", design.sides, np.ones(len(design), bool), 0.0))
    # A search without pairs had a contrast for each of k sides, and there are k (k − 1) / 2 pairs.
    allowance = 0.0 if design.are_pairwise.any() else 2 * np.log((len(side_names) - 1) / 2)
    for low, high in combinations(range(len(side_names)), 2):
        is_used = np.isin(design.sides, (low, high))
        names = (side_names[high], side_names[low])
        contrasts.append((*names, design.sides == high, is_used, allowance))

    tables = []
    for side, against, labels, is_used, allowance in contrasts:
        pvalues, correlations = _tested(probes, design.along(labels), is_used, allowance)
        columns = {
            "finding": [probe.finding for probe in probes],
            "measure": [probe.measure for probe in probes],
            "side": side,
            "against": against,
            "direction": np.where(correlations > 0, "higher", "lower"),
            "pvalue": pvalues,
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).sort_index(kind="stable").astype(_TABLE).reset_index(drop=True)


def _tested(
    probes: Sequence[Probe], design: PermutationDesign, is_used: np.ndarray, allowance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Give each probe's p-value and correlation for one contrast, among the units that it uses.

    Leaving the other sides out keeps their means and spreads from masking or feigning a difference.
    """
    by_precisions = defaultdict(list)
    for i, probe in enumerate(probes):
        by_precisions[id(probe.test.precisions)].append(i)
    pvalues = np.empty(len(probes))
    correlations = np.empty(len(probes))
    for members in by_precisions.values():
        own = [probes[i] for i in members]
        precisions = own[0].test.precisions
        precisions = is_used * (1.0 if precisions is None else precisions)
        features = np.column_stack([probe.values for probe in own])
        evidence = evidence_of(design, features, precisions)
        correlations[members] = evidence.correlations
        deviances = evidence.deviances - allowance
        found = [p.test.pvalues(deviance) for p, deviance in zip(own, deviances, strict=True)]
        # A few units cannot give a small p-value, however far apart they lie.
        pvalues[members] = np.maximum(found, design.least_pvalue_among(precisions > 0))
    return pvalues, correlations
