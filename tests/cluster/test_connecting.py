"""Schedulers and workers in processes of their own, on loopback."""

import os
import signal
import subprocess
import sys
import threading
import time

import dask
import numpy as np
import pytest
from distributed import Client, Security

import kmedist as km
from kmedist.cluster import connecting, preflight
from kmedist.cluster.execution import run
from kmedist.cluster.graphs import add_task
from tests.reference import random_bags


@pytest.fixture
def start(tmp_path):
    processes = []

    def started(role, *flags):
        where = [
            "--host",
            "127.0.0.1",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            tmp_path / "s.json",
        ]
        own = ["--port", "0"] if role == "scheduler" else ["--nthreads", "1", "--no-nanny"]
        command = [sys.executable, "-m", "dask", role, *where, *own, *flags]
        processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        while (
            role == "scheduler"
            and not (tmp_path / "s.json").exists()
            and processes[-1].poll() is None
        ):
            time.sleep(0.1)
        return processes[-1]

    yield started
    for process in processes:
        process.kill()
        process.wait()


def sleep_on_the_cluster():
    graph = {}
    return run(graph, [add_task(graph, "sleep", lambda: time.sleep(60))])


def test_tls_admits_only_a_client_with_a_certificate(start, cli, tmp_path, monkeypatch):
    for name, security in {"ours": Security.temporary(), "other": Security.temporary()}.items():
        (tmp_path / f"{name}.pem").write_text(security.tls_client_cert)
        (tmp_path / f"{name}.key").write_text(security.tls_client_key)
    flags = "--tls-ca-file ours.pem --tls-cert ours.pem --tls-key ours.key"
    for role in ("scheduler", "worker"):
        start(role, "--protocol", "tls", *flags.split())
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


def test_what_would_hang_is_named(start, cli, tmp_path, monkeypatch):
    start("scheduler")
    with monkeypatch.context() as patch:
        patch.setattr(connecting, "_CONNECT_SECONDS", 1)
        assert "worker(s) joined" in cli("doctor --scheduler s.json", status=75).err
    worker = start("worker")
    with km.connect(tmp_path / "s.json", workers=1) as client:
        address = client.scheduler.address
        with pytest.raises(km.KmedistError, match="cannot see"):
            random_bags(0).save("memory://only-here")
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
        threading.Timer(0.5, worker.kill).start()
        with (
            dask.config.set({"kmedist.patience": "1s"}),
            pytest.raises(km.KmedistError, match="no worker") as raised,
        ):
            sleep_on_the_cluster()
        assert raised.value.retryable


def test_a_lost_scheduler_is_worth_retrying(start, tmp_path, monkeypatch):
    scheduler, _ = start("scheduler"), start("worker")
    monkeypatch.setattr(connecting, "_CONNECT_SECONDS", 2)

    def job():
        with km.connect(tmp_path / "s.json", workers=1):
            threading.Timer(0.5, os.kill, (scheduler.pid, signal.SIGKILL)).start()
            sleep_on_the_cluster()

    with pytest.raises(km.KmedistError, match="was lost") as raised:
        job()
    assert raised.value.retryable


def test_a_password_stays_out_of_graphs_and_messages():
    with pytest.raises(km.KmedistError, match="environment") as raised:
        km.load("memory://user:secret@bucket/store")
    assert "secret" not in str(raised.value)
