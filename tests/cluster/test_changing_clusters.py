"""Clusters that restart, that start with no worker, or that have another kind of address. All are on loopback."""

import logging
import sys

import dask.dataframe as dd
import distributed
import pytest
import yaml
from distributed import Client, LocalCluster, Security
from distributed.comm.registry import backends

import kmedist as km
from kmedist.cluster import connecting
from tests.reference import ROOT, assert_close, long_table, spread_bags

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
    "silence_logs": logging.CRITICAL,
}


def test_what_the_cluster_held_is_rebuilt_after_a_restart():
    table = long_table(spread_bags(0, 6)).sample(frac=1, random_state=0)
    with LocalCluster(n_workers=1, **LOOPBACK) as cluster, Client(cluster) as client:
        bags = km.read_bags(
            dd.from_pandas(table.reset_index(drop=True), 2), bag="bag", label="label"
        )
        embeddings = km.embed(bags, features=km.RandomFeatures(16))
        gram = km.gram(embeddings)
        reordered = bags.with_columns(bags.columns[::-1], 2)
        squashed = km.squash_bags(bags, 5)

        def values():
            arrays = (bags.samples, embeddings.values, gram.values, squashed.samples)
            return [*(array.compute() for array in arrays), reordered.in_memory().samples]

        before = values()
        client.restart()
        for rebuilt, original in zip(values(), before, strict=True):
            assert_close(rebuilt, original)


def test_an_adaptive_cluster_is_asked_for_a_worker_and_given_time(monkeypatch):
    monkeypatch.setattr(connecting, "_CONNECT_SECONDS", 2)
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with km.connect(cluster.scheduler_address) as client:
            assert len(client.nthreads()) == 1
            assert connecting._is_adaptive(client)


@pytest.mark.parametrize("scheme", ["tls", "wss", "gateway"])
def test_an_encrypted_address_is_given_the_certificates(monkeypatch, scheme):
    class RecordingClient:
        def __init__(self, address, timeout, security):
            self.security = security

    monkeypatch.setattr(distributed, "Client", RecordingClient)
    monkeypatch.setitem(backends, "gateway", object())
    security = Security()
    assert connecting._joined(f"{scheme}://127.0.0.1:1/name", security).security is security
    with pytest.raises(km.KmedistError, match="not encrypted"):
        connecting._joined("ws://127.0.0.1:1", security)


def test_a_gateway_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_gateway", None)
    with pytest.raises(km.KmedistError, match="pip install dask-gateway"):
        connecting._register_gateway()


def test_a_failed_kubernetes_job_ends():
    job = yaml.safe_load((ROOT / "deploy/kubernetes/job.yaml").read_text())
    assert job["spec"]["job"]["spec"]["restartPolicy"] == "Never"
