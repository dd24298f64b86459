"""Jobs on workers that each die after a few blocks, far more often than Dask would bear."""

import queue
import threading
from collections import Counter
from contextlib import contextmanager

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, get_worker

import kmedist as km
from kmedist.compute import bundles, recovery
from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import add_task, add_tree, array_of, sum_parts, unique_name
from kmedist.compute.persist import Persisted
from kmedist.store.writer import StoreWriter

N_BLOCKS = 24
# The cluster is in this process, so its tasks share these with the test.
computed = Counter()
blocks_by_worker = Counter()
dying = queue.SimpleQueue()


def block(i, lifetime):
    """A block of the number i. A worker dies in the block that follows its ``lifetime``."""
    address = get_worker().address
    blocks_by_worker[address] += 1
    if blocks_by_worker[address] > lifetime:
        is_dead = threading.Event()
        dying.put((address, is_dead))
        is_dead.wait(30)
        raise RuntimeError("a dead worker does no more")
    computed[i] += 1
    return np.full(2, float(i))


def numbers(lifetime):
    graph = {}
    name = unique_name("numbers")
    for i in range(N_BLOCKS):
        add_task(graph, (name, i), block, i=i, lifetime=lifetime)
    return array_of(graph, name, [[2] * N_BLOCKS], float)


@pytest.fixture
def mortal_cluster(threaded_cluster, monkeypatch):
    monkeypatch.setattr(recovery, "_SECONDS_BETWEEN_ROLL_CALLS", 0.02)
    computed.clear()
    blocks_by_worker.clear()

    @contextmanager
    def replacing_workers(cluster):
        def replace():
            for address, is_dead in iter(dying.get, None):
                # A worker takes a moment to start and to die, and is seen in between.
                threading.Event().wait(0.1)
                cluster.sync(cluster.scheduler.remove_worker, address, stimulus_id="test")
                is_dead.set()
                threading.Event().wait(0.1)
                cluster.scale(len(cluster.worker_spec) + 1)

        thread = threading.Thread(target=replace)
        thread.start()
        try:
            yield
        finally:
            dying.put(None)
            thread.join()

    with threaded_cluster() as cluster, Client(cluster), replacing_workers(cluster):
        yield


@pytest.mark.parametrize("bundles_per_thread", [1, N_BLOCKS])
def test_stored_blocks_are_not_computed_again(
    mortal_cluster, tmp_path, monkeypatch, bundles_per_thread
):
    monkeypatch.setattr(bundles, "_BUNDLES_PER_THREAD", bundles_per_thread)
    with StoreWriter(tmp_path, "test", "job", overwrite=False, inputs=()) as writer:
        writer.write_header({}, {})
        writer.write_blocks({"values": (numbers(lifetime=4), ["row"])}, None)
        stored = writer.commit().arrays["values"].read()
    assert stored.tolist() == np.repeat(range(N_BLOCKS), 2).tolist()
    assert len(blocks_by_worker) > 5
    assert set(computed.values()) == {1}


def test_a_sum_that_outlasts_every_worker_is_taken_in_terms(mortal_cluster):
    terms = numbers(lifetime=5)
    graph = dict(terms.dask)
    root = add_tree(graph, terms.__dask_keys__(), sum_parts)
    assert run_graph(graph, [root])[0].tolist() == [sum(range(N_BLOCKS))] * 2


def test_what_the_workers_cannot_hold_is_kept_by_the_client(mortal_cluster):
    held = Persisted(numbers(lifetime=8))
    computed.clear()
    assert compute(held.array).tolist() == np.repeat(range(N_BLOCKS), 2).tolist()
    assert not computed


def partition(i):
    return pd.DataFrame({"bag": i, "x": block(i, lifetime=8) + np.array([0.25, 0.5])})


def test_a_frame_is_read_and_saved_though_no_worker_lasts_a_pass(mortal_cluster, tmp_path):
    columns = pd.DataFrame({"bag": [0], "x": [0.0]})[:0]
    km.read_bags(dd.from_map(partition, range(N_BLOCKS), meta=columns), bag="bag").save(tmp_path)
    saved = np.asarray(km.load(tmp_path).samples)
    assert saved.ravel().tolist() == [i + part for i in range(N_BLOCKS) for part in (0.25, 0.5)]
    assert len(blocks_by_worker) > 5


def test_a_task_that_kills_every_worker_ends_the_job(mortal_cluster):
    with pytest.raises(km.KmedistError, match="brought down several workers") as raised:
        compute(da.concatenate([da.ones(4, chunks=1), numbers(lifetime=0)[:1]]))
    assert not raised.value.retryable
