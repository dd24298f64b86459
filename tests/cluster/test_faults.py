import time

import dask
import pytest

import kmedist as km
from kmedist.cluster.execution import run_in_waves
from kmedist.cluster.graphs import add_task, unique_name
from kmedist.errors import DataError
from kmedist.store.writer import StoreWriter
from tests.reference import random_bags


@pytest.mark.parametrize(
    "place",
    [lambda: dask.config.set(num_workers=2), lambda: km.connect(workers=2)],
    ids=["threads", "cluster"],
)
def test_a_slow_write_cannot_outlast_its_failed_job(tmp_path, place):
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

    with place():
        with pytest.raises(DataError, match="bad input"):
            job()
        assert ended.exists()
        assert not store.exists()
        random_bags(0).save(store)
