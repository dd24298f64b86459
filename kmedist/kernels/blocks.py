"""``Block``, the unit that formulas work on: a few bags, or parts of bags, in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from kmedist.loops.linear import weighted_sums
from kmedist.loops.tiles import BlockArrays

_WORDS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class Block:
    """Some bags, or parts of bags, as arrays: bag i is rows ``offsets[i]:offsets[i + 1]``.

    A whole bag's weights sum to 1, and a part's to less.
    With ``covariances``, (n,), (n, d) or (n, d, d), each row is a Gaussian about its point.
    With ``words``, ``points`` is a vocabulary and row r is ``points[words[r]]``.
    The rows of events also have ``events``, which is the matrix of an ``EventRows``.
    """

    points: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    covariances: np.ndarray | None = None
    words: np.ndarray | None = None
    events: np.ndarray | None = None

    @classmethod
    def from_points(cls, points: np.ndarray, covariances: np.ndarray | None = None) -> Self:
        """Make a block in which each of the (n, d) points is a bag."""
        return cls(points, np.ones(len(points)), np.arange(len(points) + 1), covariances)

    def singly(self) -> Self:
        """Make each row a bag of its own."""
        return replace(self, weights=np.ones(len(self)), offsets=np.arange(len(self) + 1))

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def n_bags(self) -> int:
        return len(self.offsets) - 1

    @property
    def arrays(self) -> BlockArrays:
        """The points, weights and offsets, as the compiled loops take them."""
        return self.points, self.weights, self.offsets

    def rows(self, start: int, stop: int) -> tuple[slice, Self]:
        """Cut out a range of rows. Return the slice of their bags, and their block."""
        stop = min(stop, len(self))
        first = np.searchsorted(self.offsets, start, side="right") - 1
        last = np.searchsorted(self.offsets, stop)
        return slice(first, last), type(self)(
            self.points[start:stop] if self.words is None else self.points,
            self.weights[start:stop],
            np.clip(self.offsets[first : last + 1], start, stop) - start,
            None if self.covariances is None else self.covariances[start:stop],
            None if self.words is None else self.words[start:stop],
            None if self.events is None else self.events[start:stop],
        )

    def strips(self, size: int) -> Iterator[tuple[slice, Self]]:
        """Cut the block into consecutive ranges of ``size`` rows, each as ``rows`` gives it."""
        return (self.rows(start, start + size) for start in range(0, len(self), size))

    def expand_words(self) -> Self:
        """Give the same bags with a point for each row, in place of words."""
        if self.words is None:
            return self
        return replace(self, points=self.points[self.words], words=None)

    def reduce(self, values: np.ndarray) -> np.ndarray:
        """Compute Σ w · value over each bag, from (n, k) values, as (bags, k)."""
        return weighted_sums(values, self.weights, self.offsets)

    def through_words(self, linear: Callable[["Block"], np.ndarray]) -> np.ndarray:
        """Apply a function of a block, evaluating it only once for each distinct word.

        ``linear`` gives (bags, k), and must be linear in the weights. A block without words is
        passed to it as it is.
        """
        if self.words is None:
            return linear(self)
        used, columns = np.unique(self.words, return_inverse=True)
        counts = sparse.csr_array(
            (self.weights, columns, self.offsets), (self.n_bags, len(used))
        ).tocsc()

        def contribution(start: int) -> np.ndarray:
            words = slice(start, start + _WORDS_AT_ONCE)
            word_counts = counts[:, words]
            # BLAS beats a sparse product unless nearly every count is zero.
            is_dense = 30 * word_counts.nnz > word_counts.shape[0] * word_counts.shape[1]
            word_counts = word_counts.toarray() if is_dense else word_counts.tocsr()
            return word_counts @ linear(Block.from_points(self.points[used[words]]))

        starts = range(0, len(used), _WORDS_AT_ONCE)
        return sum(map(contribution, starts))  # type: ignore[return-value]

    def sums(self) -> np.ndarray:
        """Compute Σ w x for each bag, as (bags, d). For a whole bag, that is its mean."""
        return self.through_words(lambda block: block.reduce(block.points))


def join_blocks(blocks: Sequence[Block], first_bags: Sequence[int]) -> Block:
    """Join consecutive blocks, given the number of each one's first bag.

    A bag may go on from one block into the next.
    """
    if len(blocks) == 1:
        return blocks[0]

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(block, name) for block in blocks])

    owners = np.concatenate(
        [np.arange(block.n_bags) + first for block, first in zip(blocks, first_bags, strict=True)]
    )
    sizes = np.bincount(
        owners - owners[0], np.concatenate([np.diff(block.offsets) for block in blocks])
    )
    return Block(
        joined("points") if blocks[0].words is None else blocks[0].points,
        joined("weights"),
        np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64),
        None if blocks[0].covariances is None else joined("covariances"),
        None if blocks[0].words is None else joined("words"),
        None if blocks[0].events is None else joined("events"),
    )


def tiled_sums(
    matrix: Callable[[Block, Block], np.ndarray], left: Block, right: Block, size: int = 512
) -> np.ndarray:
    """Compute Σ a_i b_j K_ij for each pair of bags, as (left bags, right bags).

    ``matrix`` gives K between the rows of two blocks. It is called on tiles of ``size`` rows.
    """
    sums = np.zeros((left.n_bags, right.n_bags))
    for columns, right_tile in right.strips(size):
        for rows, left_tile in left.strips(size):
            tile_sums = left_tile.reduce(matrix(left_tile, right_tile)) * right_tile.weights
            if right_tile.n_bags != len(right_tile):
                tile_sums = np.add.reduceat(tile_sums, right_tile.offsets[:-1], axis=1)
            sums[rows, columns] += tile_sums
    return sums
