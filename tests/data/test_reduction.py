"""``reduce_bags`` gives each bag's plain value, however the rows are chunked."""

import dask.array as da
import numpy as np
import pytest
from scipy.special import logsumexp

import kmedist as km
from kmedist.compute.graphs import graph_of, row_key
from kmedist.data import reduction
from kmedist.data.bag_statistics import bag_moments
from kmedist.data.points import Piece, combine_weight_summaries, offsets_of
from kmedist.data.reduction import BagReduction, reduce_bags


def log_mean_exp_and_mean(block):
    logs = block.points[:, 0] + np.log(block.weights)
    return np.column_stack([np.logaddexp.reduceat(logs, block.offsets[:-1]), block.sums()])


def combine_both(parts):
    return np.r_[logsumexp(parts[:, 0]), parts[:, 1:].sum(axis=0)]


TWO_OUTPUTS = BagReduction(
    partial=log_mean_exp_and_mean, combine=combine_both, finish=np.negative, width=3
)


def random_case(seed):
    """Lazy bags of very uneven sizes in random chunks, and each bag's points and weights."""
    rng = np.random.default_rng(seed)
    offsets = offsets_of(rng.choice([1, 1, 2, 3, 8, 60], rng.integers(2, 12)))
    points = 300 * rng.normal(size=(offsets[-1], 2))
    weights = rng.uniform(0.1, 3, len(points))
    edges = np.unique([0, len(points), *rng.integers(len(points), size=rng.integers(12))])
    chunks = tuple(np.diff(edges).tolist())
    bags = km.Bags(
        da.from_array(points, (chunks, 2)), offsets, weights=da.from_array(weights, (chunks,))
    )
    return bags, np.split(points, offsets[1:-1]), np.split(weights, offsets[1:-1])


@pytest.mark.parametrize("seed", range(20))
def test_any_chunking_order_and_plan_gives_the_plain_values(seed, monkeypatch):
    rng = np.random.default_rng([seed, 1])
    monkeypatch.setattr(reduction, "CHUNK_BYTES", int(rng.choice([1, 100, 10**6])))
    monkeypatch.setattr(km.Bags, "task_rows", int(rng.choice([2, 10, 1000])))
    bags, points, weights = random_case(seed)
    rows = rng.integers(len(bags), size=len(bags)) if seed % 2 else np.arange(len(bags))
    means = [np.average(points[i], 0, weights[i]) for i in rows]
    logs = [logsumexp(points[i][:, 0], b=weights[i] / weights[i].sum()) for i in rows]
    for streamed in (False, True):
        reduced = reduce_bags(bags.take(rows), TWO_OUTPUTS, streamed=streamed)
        np.testing.assert_allclose(reduced.compute(), -np.column_stack([logs, means]), atol=1e-10)
        assert len(set(reduced.values.chunks[0][:-1])) <= 1
    covariances = [np.cov(points[i].T, aweights=weights[i], ddof=0) for i in rows]
    np.testing.assert_allclose(bag_moments(bags.take(rows), True)[1], covariances, atol=1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_of_the_raw_weights_is_reduced(seed):
    bags, _, weights = random_case(seed)
    source = bags.points.chunked("weights")
    pieces = [(piece, row_key(source, piece.chunk)) for piece, _ in bags.cut()[1]]
    summary = BagReduction(partial=Piece.weight_summary, combine=combine_weight_summaries, width=3)
    np.testing.assert_allclose(
        reduce_bags(bags, summary, cut=(graph_of(source), pieces)).compute(),
        [[values.sum(), values.min(), values.max()] for values in weights],
    )


def test_streaming_checkpoints_a_giant_bag_and_no_other(monkeypatch):
    monkeypatch.setattr(km.Bags, "task_rows", 5)
    points = np.random.default_rng(0).normal(size=(103, 2))
    bags = km.Bags(points, [0, 3, 103])
    means = BagReduction(partial=lambda block: block.sums(), width=2)
    checkpoint = reduce_bags(bags, means, streamed=True).checkpoint.compute()
    assert len(checkpoint) == 10
    np.testing.assert_allclose(checkpoint.sum(axis=0), points[3:].mean(axis=0))
    assert reduce_bags(bags[:1], means, streamed=True).checkpoint is None


def test_streaming_joins_the_points_of_bags_smaller_than_their_rows():
    bags = km.Bags(da.ones((6, 1), chunks=3), [0, 2, 4, 6])
    wide = BagReduction(partial=lambda block: np.tile(block.sums(), 8), combine=None, width=8)
    np.testing.assert_array_equal(reduce_bags(bags, wide, streamed=True).compute(), np.ones((3, 8)))
