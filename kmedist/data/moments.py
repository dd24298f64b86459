"""Each bag's mean and covariance, in one pass over its pieces."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kmedist.cluster.execution import compute
from kmedist.cluster.graphs import add_task, array_of, even_chunks, unique_name
from kmedist.cluster.planning import CHUNK_BYTES
from kmedist.data.distributions import Distributions
from kmedist.data.pieces import Piece, offsets_of
from kmedist.kernels import Block

Moments = tuple[np.ndarray, np.ndarray, np.ndarray]


def bag_moments(bags: Distributions, full: bool) -> tuple[Any, Any]:
    """Means (m, d), and covariances (m, d, d) or variances (m, d). They are lazy if the bags are."""
    (bags, restore), d = bags.in_source_order(), bags.n_columns
    width = d + (d * d if full else d)
    per_chunk = max(1, min(len(bags), CHUNK_BYTES // (8 * width)))
    graph, pieces = bags.cut(np.arange(0, len(bags), per_chunk))
    chunks, name, partial = (
        even_chunks(len(bags), per_chunk),
        unique_name("moments"),
        unique_name("scatter"),
    )
    parts: list[list[tuple[int, Any]]] = [[] for _ in chunks]
    for i, (piece, source) in enumerate(pieces):
        key = add_task(graph, (partial, i), _of_piece, source, piece=piece, full=full)
        parts[piece.first_bag // per_chunk].append((piece.first_bag, key))
    for chunk, own in enumerate(parts):
        first_bags, keys = zip(*own, strict=True)
        add_task(graph, (name, chunk, 0), _merge, *keys, first_bags=first_bags, full=full)
    both = array_of(graph, name, (chunks, (width,)), np.float64)
    both = both if restore is None else both[restore]
    both = both if bags.points.is_lazy else compute(both, "Fitting Gaussians")
    return both[:, :d], both[:, d:].reshape(-1, d, d) if full else both[:, d:]


def _of_piece(chunk: dict[str, np.ndarray], piece: Piece, full: bool) -> Moments:
    return _moments(piece.block(chunk).expand_words(), full)


def _moments(block: Block, full: bool) -> Moments:
    """Each bag's weight, its mean, and Σ w (x − mean)(x − mean)ᵀ flattened. Raw moments would cancel."""
    sizes, masses = np.diff(block.offsets), np.add.reduceat(block.weights, block.offsets[:-1])
    # Measured from a point of the bag's own, a constant column has a variance of exactly zero.
    anchors = block.points[block.offsets[:-1]].astype(np.float64)
    deviations = block.points - np.repeat(anchors, sizes, axis=0)
    shifts = block.reduce(deviations) / np.where(masses > 0, masses, 1)[:, None]
    deviations -= np.repeat(shifts, sizes, axis=0)
    products = (
        (deviations * column[:, None] for column in deviations.T) if full else [deviations**2]
    )
    return masses, anchors + shifts, np.hstack([block.reduce(each) for each in products])


def _merge(*parts: Moments, first_bags: Sequence[int], full: bool) -> np.ndarray:
    """A bag's scatter is its parts' own, plus that of their means."""
    owners = np.concatenate(
        [first + np.arange(len(part[0])) for first, part in zip(first_bags, parts, strict=True)]
    )
    masses, means, scatters = map(np.concatenate, zip(*parts, strict=True))
    offsets = offsets_of(np.bincount(owners - owners[0]))
    _, means, between = _moments(Block(means, masses, offsets), full)
    return np.hstack([means, between + np.add.reduceat(scatters, offsets[:-1])])
