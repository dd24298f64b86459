"""Distinct populations: sets of microclusters that few points link to the rest.

Two microclusters' *border* is the weight of the points to which they are the nearest two. No label
plays a part in finding populations, so the permutations need not find them again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from kmedist.comparison.microclusters import Microclusters
from kmedist.comparison.regions import RuleFinder

# A set is distinct if under this share of it, and of the rest, lies on their border.
_MAX_BORDER_SHARE = 0.1
# Any cut through a slender cloud is short. Only one through a gap has faint borders too.
_MAX_BORDER_STRENGTH = 0.5
# Fewer may be only a few of a column's values, which have no points between them.
_MIN_MICROCLUSTERS = 8
# Points are blurred by about half a bin, or the lattice of bins would seem full of gaps.
_BLUR = 0.05


@dataclass(frozen=True, eq=False)
class Populations:
    """How k microclusters hang together.

    Attributes
    ----------
    distinct : ndarray of shape (sets, k)
        Masks of the distinct sets, of which one may hold another.
    codes : ndarray of shape (k,)
        Each microcluster's population. No distinct set parts two of the same code.
    borders : ndarray of shape (k, k)
    """

    distinct: np.ndarray
    codes: np.ndarray
    borders: np.ndarray

    @classmethod
    def from_sample(cls, microclusters: Microclusters, sample: RuleFinder) -> Self:
        places = sample.coding.coordinates(sample.codes)
        places += _BLUR * np.random.default_rng(0).standard_normal(places.shape, np.float32)
        borders = microclusters.borders(places, sample.weights)
        sets = np.array(list(_linked_sets(borders)), bool).reshape(-1, len(borders))
        distinct = sets[_are_distinct(sets, microclusters.complements(sets), borders)]
        # NumPy 2.0.0 gives the inverse as a column.
        codes = np.unique(distinct.T, axis=0, return_inverse=True)[1].ravel()
        return cls(distinct, codes, borders)

    def around(self, microclusters: np.ndarray) -> np.ndarray:
        """Widen a mask of microclusters by all those that touch them."""
        return microclusters | self.borders[microclusters].any(axis=0)

    def main_of(self, microclusters: np.ndarray) -> np.ndarray:
        """Mark the whole of the population that has the most of a mask of microclusters."""
        weights = np.bincount(self.codes, microclusters * self.borders.sum(axis=1))
        return self.codes == weights.argmax()

    def adjoin(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Tell whether two masks touch within a population. Distinct ones' strays touch too."""
        is_shared = self.main_of(first) & self.main_of(second)
        return bool((self.around(first) & second & is_shared).any())


def _linked_sets(borders: np.ndarray) -> Iterator[np.ndarray]:
    """Yield masks of the connected branches of a tree that joins by average linkage of borders."""
    if not borders.any():
        return
    weights = borders.sum(axis=1).clip(1e-12)
    links = borders / np.outer(weights, weights)
    tree = hierarchy.average(squareform(links.max() - links, checks=False))
    masks = list(np.eye(len(borders), dtype=bool))
    for left, right in tree[:, :2].astype(np.int64):
        if not borders[np.ix_(masks[left], masks[right])].any():
            return
        masks.append(masks[left] | masks[right])
        yield masks[-1]


def _are_distinct(sets: np.ndarray, others: np.ndarray, borders: np.ndarray) -> np.ndarray:
    """Mark those of some (sets, k) masks that stand apart from their ``others``."""
    # A point counts in the borders of two microclusters.
    weights = borders.sum(axis=1) / 2
    border = ((sets @ borders) * others).sum(axis=1)
    is_short = border < _MAX_BORDER_SHARE * np.minimum(sets @ weights, others @ weights)
    n_pairs = ((sets @ np.sign(borders)) * others).sum(axis=1)
    usual = borders.sum() / max(np.count_nonzero(borders), 1)
    is_faint = border <= _MAX_BORDER_STRENGTH * usual * n_pairs
    is_large = np.minimum(sets.sum(axis=1), others.sum(axis=1)) >= _MIN_MICROCLUSTERS
    return is_short & is_faint & is_large
