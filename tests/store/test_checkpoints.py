"""Sums that can be resumed."""

from dataclasses import dataclass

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
        return checkpoints.sum_blocks(graph, keys, None, lambda: identity), sorted(computed)


@pytest.mark.parametrize(("before", "after", "first"), [(1, 1, 14), (1, 7, 14), (3, 1, 12)])
def test_a_stopped_sum_goes_on_to_the_same_bits(before, after, first, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoints, "_BLOCKS_PER_THREAD", 1)
    expected, _ = summed(1)
    np.testing.assert_allclose(expected[0], TERMS.sum(axis=0))
    with checkpoints.checkpointing_in(Location.from_path(tmp_path)):
        with pytest.raises(KeyboardInterrupt):
            summed(before, stop_at=14)
        np.testing.assert_equal(summed(after), (expected, list(range(first, 23))))
        np.testing.assert_equal(summed(after), (expected, []))
        assert len(summed(after, identity="another job")[1]) == 23


@dataclass(frozen=True)
class Tally:
    count: int
    values: np.ndarray

    def __add__(self, other):
        return Tally(self.count + other.count, self.values + other.values)


def test_a_checkpoint_gives_back_nested_values(tmp_path):
    state = {
        "by_split": {3: {"score": np.arange(3.0), "label": np.array(["a", "b"], object)}},
        "others": [np.float32(0.1), np.inf, None, "text", {(0, 1): True}],
    }
    with checkpoints.checkpointing_in(Location.from_path(tmp_path)):
        checkpoints.Checkpoint("job").save(**state)
        np.testing.assert_equal(checkpoints.Checkpoint("job").load(), state)
        assert checkpoints.Checkpoint("another job").load() == {}
        with pytest.raises(TypeError, match="among its classes"):
            checkpoints.Checkpoint("job").save(tally=Tally(1, TERMS))
        [file] = tmp_path.iterdir()
        file.write_bytes(file.read_bytes()[:-30])
        assert checkpoints.Checkpoint("job").load() == {}


def test_a_checkpoint_does_nothing_unless_the_job_keeps_them(monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    checkpoint = checkpoints.Checkpoint(object())
    checkpoint.save(values=TERMS)
    assert not checkpoint.is_due
    assert checkpoint.load() == {}


def test_a_sum_of_records_by_key_resumes(tmp_path):
    def summed_by_parity(term):
        graph = {}
        keys = [add_task(graph, ("term", row), term, row=row) for row in range(len(TERMS))]
        return checkpoints.sum_blocks(graph, keys, None, lambda: "job", classes=[Tally])

    with checkpoints.checkpointing_in(Location.from_path(tmp_path)):
        first = summed_by_parity(lambda row: {row % 2: Tally(1, TERMS[row])})
        again = summed_by_parity(lambda row: pytest.fail("computed again"))
    assert [again[0].count, again[1].count] == [12, 11]
    np.testing.assert_array_equal(again[1].values, first[1].values)
    np.testing.assert_allclose(again[1].values, TERMS[1::2].sum(axis=0))
