"""What kmedist needs of Dask's internals. A failure here means that an upgrade has changed them."""

import os
import time

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, get_worker, wait
from distributed.comm import CommClosedError

from kmedist.compute import dask_internals
from kmedist.compute.graphs import add_task, array_of


def test_this_machines_limits():
    assert 1 <= dask_internals.cpu_count() <= os.cpu_count()
    assert 2**20 < dask_internals.memory_limit() <= psutil.virtual_memory().total


def test_an_arrays_keys_and_functions():
    graph = {}
    for i, j in np.ndindex(2, 2):
        add_task(graph, ("a", i, j), np.ones, shape=(1, 1))
    array = array_of(graph, "a", ((1, 1), (1, 1)), float)
    assert dask_internals.block_keys(array) == list(graph)
    derived = array + da.zeros((2, 2), chunks=1)
    assert [function.func for function in dask_internals.task_functions(derived)] == [np.ones] * 4


def test_a_local_scheduler_reports_each_task():
    assert dask_internals.local_scheduler() is dask.threaded.get
    graph = {}
    last = add_task(graph, "second", abs, add_task(graph, "first", int))
    finished = []
    with dask.config.set(scheduler="synchronous"):
        get = dask_internals.local_scheduler()
    assert get is dask.get
    get(graph, last, callbacks=dask_internals.after_each_task(finished.append))
    assert finished == ["first", "second"]


def test_every_setting_is_one_that_dask_knows():
    for name in dask_internals.local_worker_settings({"MALLOC_TRIM_THRESHOLD_": 1}, "1MiB"):
        dask.config.get(name)
    before = dask.config.get("distributed.admin.large-graph-warning-threshold")
    with dask_internals.allowing_large_graphs():
        assert dask.config.get("distributed.admin.large-graph-warning-threshold") != before


def test_schemes_and_closed_connections():
    assert dask_internals.knows_scheme("tls")
    assert not dask_internals.knows_scheme("nonsense")
    assert dask_internals.is_closed_connection(CommClosedError())
    assert not dask_internals.is_closed_connection(OSError())


def test_a_client_that_fails_to_start_is_not_left_as_the_default():
    with pytest.raises(ValueError, match="scheme"):
        dask_internals.open_client("nonsense://127.0.0.1:1", 1, None)
    assert dask_internals.default_client() is None


def test_what_a_cluster_tells_of_itself(threaded_cluster):
    # The limit is roomy, since the worker counts the memory of this whole process.
    limit = dask_internals.memory_limit()
    with threaded_cluster(memory_limit=limit) as cluster, Client(cluster) as client:
        assert dask_internals.default_client() is client
        assert dask_internals.scheduler_address(client) == cluster.scheduler_address
        assert dask_internals.ping_scheduler(client, 30)
        assert dask_internals.workers_of(client) == [(1, limit)]
        assert dask_internals.worker_statuses(client) == ["running"]
        assert not dask_internals.is_adaptive(client)

        future = client.submit(lambda: dask_internals.worker_info(get_worker()))
        assert future.result() == (1, limit)
        assert dask_internals.worker_memory_in_use(cluster.workers[0]) > 2**20
        wait(future)
        holders = dask_internals.holders_of(client, [future.key])
        assert list(holders[future.key]) == [cluster.workers[0].address]
        assert dask_internals.knows_any_task(client, [future.key], 30)
        assert not dask_internals.knows_any_task(client, ["another"], 30)

        cancelled = client.submit(time.sleep, 0, resources={"absent": 1})
        cancelled.cancel()
        with pytest.raises(Exception, match="cancelled") as raised:
            cancelled.result()
        assert dask_internals.is_cancellation(raised.value)

        session = dask_internals.session_id(client)
        client.restart(wait_for_workers=False)
        assert dask_internals.session_id(client) != session
