"""The witness: a member that learns which few points of a wide bag give its label away.

On a point's whitened principal components z, a bag's score is b + log mean exp(w·z). That is its
mean embedding under an exponential kernel, at the one learned point w. With w near 0 it is linear
in the bag's mean, and as w grows it becomes a soft maximum, which a few points can decide.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_task, add_value, unique_name
from kmedist.compute.persist import persist_keys
from kmedist.compute.progress import Stage
from kmedist.data.distributions import Distributions
from kmedist.data.points import Chunk, Piece
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.sampling import choose_bags
from kmedist.kernels.blocks import Block, join_blocks
from kmedist.kernels.features.projection import Projection
from kmedist.kernels.gaussians import POINTS_PER_GAUSSIAN, as_points
from kmedist.learn.explain.tangents import BagLookup, Tangent
from kmedist.learn.machine import block_if_few
from kmedist.learn.stack.bases import PointBasis
from kmedist.learn.stack.members import Member, MemberFit, StackInputs, StackJob
from kmedist.learn.stack.witness_solving import combine_witnesses, fit_witnesses, marked_chances
from kmedist.store.checkpoints import Checkpoint, compute_resumably

# The witnesses are trained on at most about so many points, which one task holds.
_MAX_SAMPLE_POINTS = 2**19
# A rare point must have a chance of being drawn, so many large bags are sampled before they are
# thinned to less than this.
_MIN_POINTS_PER_BAG = 1024
_MAX_SAMPLE_BAGS = 8192
_STRIP_VALUES = 2**18
_N_PATH_NODES = 12
# At this multiple of w, a score is that multiple of the mean over the bag.
_NEAR_ZERO = 1e-4
_FITTING = Stage("Fitting witnesses", is_long=True)


@dataclass(frozen=True, eq=False)
class Witnesses(PointBasis, kind="witnesses"):
    """log mean exp over a bag's points of each of some linear functions of their clipped columns.

    The fields are those of the ``Projection`` whose components are these functions.
    """

    columns: np.ndarray
    center: np.ndarray
    spreads: np.ndarray
    axes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_directions(cls, projection: Projection, directions: np.ndarray) -> Self:
        """Make a witness of each row of ``directions``, which has w and then b."""
        axes = projection.axes @ directions[:, :-1].T
        offsets = projection.offsets @ directions[:, :-1].T - directions[:, -1]
        return cls(projection.columns, projection.center, projection.spreads, axes, offsets)

    @property
    def width(self) -> int:
        return self.axes.shape[1]

    @property
    def _projection(self) -> Projection:
        return Projection(self.columns, self.center, self.spreads, self.axes, self.offsets)

    def __call__(self, bags: Distributions) -> np.ndarray:
        reduction = BagReduction(
            partial=partial(_log_sums, self._projection),
            combine=partial(np.logaddexp.reduce, axis=0),
            width=self.width,
        )
        block = block_if_few(bags)
        if block is not None:
            return reduction.apply(block)
        values = reduce_bags(bags, reduction, streamed=True).values
        return compute_resumably(
            values, Stage("Scoring points", is_long=True), partial(_identify, self, bags)
        )

    def tangent(self, bags: Distributions, coef: np.ndarray) -> Tangent:
        """Share each witness's score among the points, by integrating along the path from w = 0.

        The gradient at w alone would give nearly all of it to the one highest point.
        """
        nodes, weights = np.polynomial.legendre.leggauss(_N_PATH_NODES)
        scales = np.r_[(nodes + 1) / 2, _NEAR_ZERO]
        along = replace(
            self, axes=np.kron(scales, self.axes), offsets=np.kron(scales, self.offsets)
        )
        log_sums = along(bags).reshape(len(bags), len(scales), -1)
        means = log_sums[:, -1] / _NEAR_ZERO
        return _PathShares(
            self._projection, scales[:-1], weights / 2, log_sums[:, :-1], means, coef
        )


def _identify(witnesses: Witnesses, bags: Distributions) -> object:
    return witnesses.axes, bags.table.fingerprint()


def _log_sums(projection: Projection, block: Block) -> np.ndarray:
    """Compute log Σ weight × exp(function) over each bag or part of a bag, as (bags, functions)."""
    sums = np.full((block.n_bags, projection.n_components), -np.inf)
    width = max(block.points.shape[1], projection.n_components)
    if block.covariances is not None:
        width *= POINTS_PER_GAUSSIAN
    for bags, strip in block.strips(max(16, _STRIP_VALUES // width)):
        strip = as_points(strip.expand_words())
        with np.errstate(divide="ignore"):
            logs = projection(strip.points) + np.log(strip.weights)[:, None]
        sums[bags] = np.logaddexp(sums[bags], _log_sum_by_bag(logs, strip.offsets))
    return sums


def _log_sum_by_bag(logs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    # A part of a bag may have no weight at all.
    peaks = np.maximum.reduceat(logs, offsets[:-1]).clip(min=np.finfo(np.float32).min)
    terms = np.exp(logs - np.repeat(peaks, np.diff(offsets), axis=0))
    with np.errstate(divide="ignore"):
        return peaks + np.log(np.add.reduceat(terms, offsets[:-1]))


@dataclass(frozen=True, eq=False)
class _PathShares:
    """Scores a point by its excess s over its bag's mean, times its mean softmax weight under t·s.

    That mean is over t from 0 to 1, by quadrature at ``scales``. Over a bag's points, these scores
    average to log mean exp(s). ``log_sums`` is (bags, scales, witnesses).
    """

    projection: Projection
    scales: np.ndarray
    scale_weights: np.ndarray
    log_sums: np.ndarray
    means: np.ndarray
    coef: np.ndarray

    needs_whole_bags = False

    def __call__(self, points: Block, owners: np.ndarray, whole_bag: BagLookup) -> np.ndarray:
        scores = _log_sums(self.projection, points)
        logs = self.scales[:, None] * scores[:, None] - self.log_sums[owners]
        # Only a point with next to no weight can lie so far above its bag.
        softmax_weights = self.scale_weights @ np.exp(logs.clip(max=40))
        return np.sum(self.coef[owners] * (scores - self.means[owners]) * softmax_weights, axis=1)


class Witness(Member, name="witness"):
    """A witness for each class, or for high and for low responses, since either may be marked.

    All the witnesses of a job, for every inner fold and every permutation, are fitted together.
    """

    sees = "a few telling points, of a kind that is learned from the labels"
    needs_points = True

    @classmethod
    def suits(cls, inputs: StackInputs) -> bool:
        is_projected = inputs.space.features.projection is not None
        return is_projected and inputs.bags.sizes.max() > 1

    def __init__(self, inputs: StackInputs) -> None:
        super().__init__(inputs)
        bags = inputs.bags
        assert isinstance(bags, Distributions)
        self._bags = bags
        self._projection: Projection = inputs.space.features.projection
        points_per_bag = min(bags.sizes.mean(), _MIN_POINTS_PER_BAG)
        count = min(_MAX_SAMPLE_BAGS, _MAX_SAMPLE_POINTS // points_per_bag)
        rows = choose_bags(None, len(bags), int(count), np.random.default_rng([inputs.seed, 32]))
        self._sampled, restore = bags[rows].in_source_order()
        self._rows = rows if restore is None else rows[np.unique(restore, return_index=True)[1]]

    @cached_property
    def _sample(self) -> Graph:
        """A graph whose one key holds the sampled bags' components as a block, on a worker."""
        graph, pieces = self._sampled.cut()
        projection = add_value(graph, unique_name("projection"), self._projection)
        sizes = self._sampled.sizes
        limit = _size_limit(sizes)
        name = unique_name("components")
        keys = []
        for i, (piece, chunk) in enumerate(pieces):
            rates = limit / sizes[piece.first_bag : piece.last_bag + 1]
            options = {"piece": piece, "rates": rates, "seed": [self.inputs.seed, 33, i]}
            keys.append(
                add_task(graph, (name, i), _thinned_components, projection, chunk, **options)
            )
        first_bags = [piece.first_bag for piece, _ in pieces]
        joined = add_task(graph, unique_name("sample"), _join, *keys, first_bags=first_bags)
        return persist_keys(graph, [joined], Stage("Projecting", is_long=True))

    def fit_many(self, job: StackJob) -> Iterator[list[MemberFit]]:
        examples = job.examples
        own = examples.take(self._rows)
        for train in job.trains:
            used = np.intersect1d(train, np.r_[job.sample, self._rows])
            folds = np.full(len(examples.weights), -1, np.int8)
            folds[used] = job.inner_folds(used)
            chances = marked_chances(own.targets, examples.targets[used], examples.set_size)
            directions = self._directions(chances, own.weights, folds[self._rows], folds.max() + 1)

            is_sampled = job.is_sampled_from(train)
            rows = job.sample[is_sampled]
            held_out = np.empty((len(rows), chances.shape[1]))
            for fold in np.unique(folds[rows]):
                basis = Witnesses.from_directions(self._projection, directions[fold])
                is_tested = folds[rows] == fold
                held_out[is_tested] = basis(self._bags[rows[is_tested]])
            sampled = job.sampled_examples().take(is_sampled)
            basis = Witnesses.from_directions(self._projection, directions[-1])
            yield [MemberFit([basis], *combine_witnesses(held_out, sampled, folds[rows]))]

    def _directions(
        self, chances: np.ndarray, weights: np.ndarray, folds: np.ndarray, n_folds: int
    ) -> np.ndarray:
        """Fit each column of ``chances`` without each inner fold in turn, and last on all.

        The result is (folds + 1, witnesses, components + 1), with the bias b last.
        """
        checkpoint = Checkpoint("witnesses", self._projection.axes, chances, weights, folds)
        saved = checkpoint.load()
        if saved:
            return saved["directions"]
        is_trained = (folds >= 0)[:, None] & (folds[:, None] != np.arange(n_folds + 1))
        graph = dict(self._sample)
        options = {"chances": chances, "weights": weights[:, None] * is_trained}
        key = add_task(graph, unique_name("witnesses"), fit_witnesses, *self._sample, **options)
        [directions] = run_graph(graph, [key], _FITTING)
        checkpoint.save(directions=directions)
        return directions


def _size_limit(sizes: np.ndarray) -> float:
    """Find the size to thin the larger bags to, so that all of them fit in the sample."""
    ordered = np.sort(sizes)
    smaller = np.cumsum(ordered) - ordered
    limits = (_MAX_SAMPLE_POINTS - smaller) / np.arange(len(ordered), 0, -1)
    return float(limits[limits < ordered][0]) if (limits < ordered).any() else np.inf


def _thinned_components(
    projection: Projection, chunk: Chunk, piece: Piece, rates: np.ndarray, seed: list[int]
) -> Block:
    """Project a piece's points, and keep about ``rates`` of each bag's, by importance sampling.

    A point far from the center can carry most of a witness's sum, so it is likelier to be kept.
    A Gaussian is trained on as its mean.
    """
    block = piece.block(chunk)
    strips = block.strips(max(16, _STRIP_VALUES // block.points.shape[1]))
    points = np.concatenate([projection(strip.expand_words().points) for _, strip in strips])
    if rates.min() >= 1:
        return Block(points, block.weights, block.offsets)
    importance = block.weights * np.square(points).sum(axis=1)
    sizes = np.diff(block.offsets)
    means = np.add.reduceat(importance, block.offsets[:-1]) / sizes
    chances = np.minimum(1, importance * np.repeat(rates / np.maximum(means, 1e-300), sizes))
    chances[np.repeat(rates >= 1, sizes)] = 1
    # No part of a bag may be left empty.
    chances[block.offsets[:-1]] = 1
    is_kept = np.random.default_rng(seed).random(len(points)) < chances
    offsets = np.r_[0, np.cumsum(is_kept)][block.offsets]
    return Block(points[is_kept], block.weights[is_kept] / chances[is_kept], offsets)


def _join(*blocks: Block, first_bags: list[int]) -> Block:
    return join_blocks(blocks, first_bags)
