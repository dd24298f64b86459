"""Pairing each bag's points with those of a reference bag, so that the two can exchange columns.

A bag's points are laid along a line of weight from 0 to 1, in the order of their scores. Points at
the same place on two bags' lines are a pair. A large bag is read at a few places only, which crowd
towards the ends of the line, so that the rare points that decide its score are not lost.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data import Bags, Distributions
from kmedist.data.bag_table import BagTable
from kmedist.data.points import Points, offsets_of
from kmedist.kernels import Block
from kmedist.kernels.gaussians import full_covariances, variances_of

# A line of weight has so many steps. In whole numbers, two bags' cuts can coincide exactly.
_LINE = 2**32
WHOLE_LINE = np.array([_LINE])


@dataclass(frozen=True, eq=False)
class Pairing:
    """Some bags' lines, cut into stretches. Each array has an entry for each stretch.

    A stretch has its bag, its end on that bag's line, and its weight. ``places`` is the row of its
    point among these bags' rows, and ``scores`` that point's score. ``partners`` is the position
    of the reference bag's stretch that covers it.
    """

    owners: np.ndarray
    ends: np.ndarray
    weights: np.ndarray
    places: np.ndarray
    scores: np.ndarray
    partners: np.ndarray

    @classmethod
    def from_points(cls, points: pd.DataFrame, limit: int, reference_ends: np.ndarray) -> Self:
        """Cut the lines of the bags whose ``points`` were scored by ``attribute``.

        A bag of up to ``limit`` points is cut after each, and a larger one in ``limit`` places.
        All are cut at the ``reference_ends`` too.
        """
        points = points.iloc[np.lexsort((points["score"], points["bag"]))]
        bags = points["bag"].to_numpy()
        weights = points.groupby("bag")["weight"]
        cumulative = (weights.cumsum() / weights.transform("sum")).to_numpy()
        # The bags' lines lie end to end.
        point_ends = _LINE * bags + _in_steps(cumulative)
        is_large = np.bincount(bags) > limit
        starts = _LINE * np.arange(len(is_large))[:, None]
        strata = _in_steps((1 - np.cos(np.linspace(0, np.pi, limit + 1))) / 2)
        cuts = [point_ends[~is_large[bags]], starts[is_large] + strata, starts + reference_ends]
        edges = np.unique(np.concatenate([[0], *(each.ravel() for each in cuts)]))

        middles = (edges[:-1] + edges[1:]) // 2
        owners, positions = np.divmod(middles, _LINE)
        chosen = points.iloc[np.searchsorted(point_ends, middles, side="right")]
        return cls(
            owners=owners,
            ends=edges[1:] - _LINE * owners,
            weights=np.diff(edges) / _LINE,
            places=chosen["place"].to_numpy(),
            scores=chosen["score"].to_numpy(),
            partners=np.searchsorted(reference_ends, np.asarray(positions), side="right"),
        )

    def read(self, bags: Distributions) -> Block:
        """Fetch each stretch's point from the bags that were cut."""
        places, copies = np.unique(self.places, return_inverse=True)

        def rows(name: str) -> np.ndarray:
            return compute(bags.gather(name)[places])[copies]

        vocabulary = bags.points.vocabulary
        return Block(
            rows("samples") if vocabulary is None else vocabulary[rows("words")],
            self.weights,
            offsets_of(np.bincount(self.owners)),
            rows("covariances") if bags.points.has("covariances") else None,
        )

    def partner_rows(self, reference: Block) -> Block:
        """Arrange the reference bag's rows as ``read`` arranges the bags' own."""
        covariances = reference.covariances
        return Block(
            reference.points[self.partners],
            self.weights,
            offsets_of(np.bincount(self.owners)),
            None if covariances is None else covariances[self.partners],
        )


def _in_steps(shares: np.ndarray) -> np.ndarray:
    return np.rint(_LINE * shares).astype(np.int64)


def mixed_bags(
    like: Distributions, own: Block, partners: Block, is_own: np.ndarray
) -> Distributions:
    """Make bags with their own values in the columns that ``is_own`` marks, and else partners'.

    A Gaussian's column takes its variance along, and its correlations with columns of its side.
    """
    arrays = {"samples": np.where(is_own, own.points, partners.points)}
    if isinstance(like, Bags):
        arrays["weights"] = own.weights
    if own.covariances is not None and own.covariances.ndim == 3:
        arrays["covariances"] = np.outer(is_own, is_own) * full_covariances(own)
        arrays["covariances"] += np.outer(~is_own, ~is_own) * full_covariances(partners)
    elif own.covariances is not None:
        arrays["covariances"] = np.where(is_own, variances_of(own), variances_of(partners))
    table = BagTable.from_ids(np.arange(own.n_bags))
    totals = np.ones(own.n_bags)
    return type(like).from_parts(Points(arrays), own.offsets, table, like.columns, totals)
