"""Joining a running scheduler, on loopback."""

import json
import subprocess
import sys
import threading
import time

import dask
import numpy as np
import pytest
from distributed import Client, Security

import kmedist as km
from kmedist.compute import connecting, preflight
from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import add_task
from tests.reference import random_bags


def write_scheduler_file(path, cluster):
    path.write_text(json.dumps({"address": cluster.scheduler_address}))


def sleep_on_the_cluster(seconds):
    graph = {}
    return run_graph(graph, [add_task(graph, "sleep", lambda: time.sleep(seconds))])


@pytest.fixture
def empty_cluster(threaded_cluster, tmp_path):
    with threaded_cluster(0) as cluster:
        write_scheduler_file(tmp_path / "s.json", cluster)
        yield cluster


@pytest.fixture
def tls_cluster(threaded_cluster, tmp_path):
    ours = Security.temporary()
    for name, security in {"ours": ours, "other": Security.temporary()}.items():
        (tmp_path / f"{name}.pem").write_text(security.tls_client_cert)
        (tmp_path / f"{name}.key").write_text(security.tls_client_key)
    with threaded_cluster(protocol="tls", security=ours) as cluster:
        write_scheduler_file(tmp_path / "s.json", cluster)
        yield


def test_tls_admits_only_a_client_with_a_certificate(tls_cluster, cli, monkeypatch):
    flags = "--tls-ca-file ours.pem --tls-cert ours.pem --tls-key ours.key"
    assert (
        cli(f"doctor . --scheduler-file s.json --workers 1 {flags} --json").json["n_workers"] == 1
    )
    monkeypatch.setattr(connecting, "_CONNECT_SECONDS", 1)
    assert "certificate" in cli("doctor --scheduler s.json", status=2).err
    stranger = Security(
        tls_ca_file="ours.pem", tls_client_cert="other.pem", tls_client_key="other.key"
    )
    with (
        pytest.raises(km.KmedistError, match="certificate"),
        km.connect("s.json", security=stranger),
    ):
        pass
    assert len(km.embed(random_bags(0))) > 0


def test_what_would_hang_is_named(empty_cluster, cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(connecting, "_CONNECT_SECONDS", 1)
        assert "worker(s) joined" in cli("doctor --scheduler s.json", status=75).err
    empty_cluster.scale(1)
    with km.connect(tmp_path / "s.json", workers=1) as client:
        address = client.scheduler.address
    with dask.config.set({"scheduler-address": address}):
        assert cli("doctor --json").json["n_workers"] == 1
    with Client(address) as client:
        found = preflight.versions_on(client)
        with monkeypatch.context() as patch:
            patch.setattr(
                preflight,
                "versions_on",
                lambda _: found | {"a worker": found["here"] | {"zarr": "2.1.0"}},
            )
            with pytest.raises(km.KmedistError, match="zarr is version 2.1.0 on a worker"):
                km.embed(random_bags(0))
        assert np.isfinite(km.embed(random_bags(0)).error)
        empty_cluster.scale(0)
        while client.nthreads():
            time.sleep(0.01)
        with (
            dask.config.set({"kmedist.patience": "1s"}),
            pytest.raises(km.KmedistError, match="no worker") as raised,
        ):
            sleep_on_the_cluster(0)
        assert raised.value.retryable


SCHEDULER_WITH_A_WORKER = """
import asyncio, sys
from distributed import Scheduler, Worker

async def serve():
    where = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(scheduler_file=sys.argv[1], **where) as scheduler:
        async with Worker(scheduler.address, nthreads=1, **where):
            await scheduler.finished()

asyncio.run(serve())
"""


@pytest.fixture
def scheduler_process(tmp_path):
    command = [sys.executable, "-c", SCHEDULER_WITH_A_WORKER, tmp_path / "s.json"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "s.json").exists() and process.poll() is None:
            time.sleep(0.1)
        yield process
        process.kill()


def test_a_lost_scheduler_is_worth_retrying(scheduler_process, tmp_path, monkeypatch):
    monkeypatch.setattr(connecting, "_CONNECT_SECONDS", 2)

    def job():
        with km.connect(tmp_path / "s.json", workers=1):
            threading.Timer(0.5, scheduler_process.kill).start()
            sleep_on_the_cluster(60)

    with pytest.raises(km.KmedistError, match="was lost") as raised:
        job()
    assert raised.value.retryable


def test_a_password_stays_out_of_graphs_and_messages():
    with pytest.raises(km.KmedistError, match="environment") as raised:
        km.load("memory://user:secret@bucket/store")
    assert "secret" not in str(raised.value)
