"""Telling that two bags are copies, whatever their ids and the order of their rows."""

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import BagMatrix, Gram
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.loops.digests import PART_BITS, summed_hashes

# The digest of a bag that another could equal by chance.
NO_DIGEST = 0
# A bag gets a digest only if it holds so many bits that it cannot be met by chance, nor be found
# from its digest by trying values.
MIN_BITS = 64
# Embeddings hide their rows, so there the number of points stands in for the bits.
MIN_EMBEDDED_POINTS = 4
# Content that is held more often than this is a common value, and not one bag's copies. Bags of
# several points may also be held by up to this share of all the bags.
MAX_COPIES = 4
MAX_COPIED_SHARE = 0.1
_VALUES_AT_ONCE = 2**18


def content_digests(data: Collection) -> np.ndarray:
    """Hash each bag's content to 64 bits, in one pass. Bags that could coincide get ``NO_DIGEST``.

    Values are hashed as float32, so a copy is found in a format of either precision.
    """
    if isinstance(data, Distributions):
        reduction = BagReduction(
            partial=_partial_sums, finish=_finish_digests, width=1, partial_width=4, dtype=np.int64
        )
        digests = reduce_bags(data, reduction).compute()[:, 0]
    else:
        digests = np.where(data.sizes < MIN_EMBEDDED_POINTS, NO_DIGEST, _matrix_digests(data))
    _, codes, counts = np.unique(digests, return_inverse=True, return_counts=True)
    limits = np.where(data.sizes > 1, max(MAX_COPIES, MAX_COPIED_SHARE * len(data)), MAX_COPIES)
    return np.where(counts[codes] > limits, NO_DIGEST, digests)


def copy_codes(data: Collection) -> np.ndarray | None:
    """Give each bag a code that only its copies share. Return None if there are no copies."""
    digests = content_digests(data)
    _, firsts, codes = np.unique(digests, return_index=True, return_inverse=True)
    positions = np.arange(len(data))
    originals = np.where(digests == NO_DIGEST, positions, firsts[codes])
    return None if np.array_equal(originals, positions) else originals


def row_digests(rows: np.ndarray) -> np.ndarray:
    """Hash each row of a matrix, as ``content_digests`` does a bag of that one point."""
    return _finish_digests(summed_hashes(*Block.from_points(rows).arrays))[:, 0]


def _matrix_digests(data: Collection) -> np.ndarray:
    if isinstance(data, Gram):
        return _embedding_digests(data.row_side.signatures)
    assert isinstance(data, BagMatrix)
    rows = data.values.rechunk({1: -1}, method="tasks")
    return compute(rows.map_blocks(_embedding_digests, drop_axis=1, meta=np.empty(0, np.int64)))


def _embedding_digests(rows: np.ndarray) -> np.ndarray:
    return _join_parts(summed_hashes(*Block.from_points(rows).arrays))


def _partial_sums(block: Block) -> np.ndarray:
    """Sum the rows' hashes over each bag or part of a bag. A Gaussian's row has its covariance."""
    sums = np.zeros((block.n_bags, 4))
    for bags, strip in block.strips(max(1, _VALUES_AT_ONCE // block.points.shape[1])):
        rows = strip.expand_words().points
        if strip.covariances is not None:
            rows = np.hstack([rows, strip.covariances.reshape(len(rows), -1)])
        sums[bags] += summed_hashes(rows, strip.weights, strip.offsets)
    return sums


def _finish_digests(sums: np.ndarray) -> np.ndarray:
    """Turn (bags, 4) sums into (bags, 1) digests. The last column counts a bag's bits."""
    return np.where(sums[:, 3] < MIN_BITS, NO_DIGEST, _join_parts(sums))[:, None]


def _join_parts(sums: np.ndarray) -> np.ndarray:
    """Pack the first three columns, each a sum of ``PART_BITS`` bits of the hashes, in int64."""
    return (sums[:, :3].astype(np.int64) << PART_BITS * np.arange(3)).sum(axis=1)
