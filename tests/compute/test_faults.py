import time

import dask
import pytest
from distributed import Client

from kmedist.compute.execution import run_in_waves
from kmedist.compute.graphs import add_task, unique_name
from kmedist.errors import DataError
from kmedist.store.writer import StoreWriter
from tests.reference import random_bags


@pytest.fixture(params=["threads", "cluster"])
def two_threads(request, threaded_cluster):
    if request.param == "threads":
        with dask.config.set(num_workers=2):
            yield
    else:
        with threaded_cluster(2) as cluster, Client(cluster):
            yield


def test_a_slow_write_cannot_outlast_its_failed_job(tmp_path, two_threads):
    store, started, ended = tmp_path / "store.zarr", tmp_path / "started", tmp_path / "ended"

    def write_slowly(file):
        started.touch()
        time.sleep(1)
        file.write_bytes(b"late")
        ended.touch()

    def fail():
        deadline = time.monotonic() + 30
        while not started.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        raise DataError("bad input")

    def job():
        with StoreWriter(store, "bags", "job", overwrite=False, inputs=()) as writer:
            writer.write_header({}, {})
            graph, name = {}, unique_name("write")
            slow = add_task(graph, (name, 0), write_slowly, file=writer.checkpoints / "chunk")
            run_in_waves(graph, [slow, add_task(graph, (name, 1), fail)], "Writing")

    with pytest.raises(DataError, match="bad input"):
        job()
    assert ended.exists()
    assert not store.exists()
    random_bags(0).save(store)
