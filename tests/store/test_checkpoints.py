"""Sums that can be resumed."""

import dask
import numpy as np
import pytest

from kmedist.compute.graphs import add_task
from kmedist.store import checkpoints
from kmedist.store.location import Location

TERMS = np.random.default_rng(0).normal(size=(23, 50))


def summed(threads, identity="job", stop_at=None):
    """The sum of the terms and their count, and which terms were computed."""
    computed = []

    def term(row):
        if row == stop_at:
            raise KeyboardInterrupt
        computed.append(row)
        return [TERMS[row], np.array(1)]

    graph = {}
    keys = [add_task(graph, ("term", row), term, row=row) for row in range(len(TERMS))]
    with dask.config.set(scheduler="synchronous", num_workers=threads):
        return checkpoints.resumable_sum(graph, keys, None, identity), sorted(computed)


@pytest.mark.parametrize(("before", "after", "first"), [(1, 1, 14), (1, 7, 14), (3, 1, 12)])
def test_a_stopped_sum_goes_on_to_the_same_bits(before, after, first, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoints, "_BLOCKS_PER_THREAD", 1)
    expected, _ = summed(1)
    np.testing.assert_allclose(expected[0], TERMS.sum(axis=0))
    with checkpoints.kept_in(Location.of(tmp_path)):
        with pytest.raises(KeyboardInterrupt):
            summed(before, stop_at=14)
        np.testing.assert_equal(summed(after), (expected, list(range(first, 23))))
        np.testing.assert_equal(summed(after), (expected, []))
        assert len(summed(after, identity="another job")[1]) == 23
