"""Clusters that restart, that start with no worker, or that have another kind of address."""

import asyncio
import sys

import dask.dataframe as dd
import distributed
import pytest
import yaml
from distributed import Client, Security, Worker
from distributed.comm.registry import backends

import kmedist as km
from kmedist.compute import connecting, dask_internals
from tests.reference import ROOT, assert_close, long_table, spread_bags


def test_what_the_cluster_held_is_rebuilt_after_a_restart(threaded_cluster):
    table = long_table(spread_bags(0, 6)).sample(frac=1, random_state=0)
    with threaded_cluster() as cluster, Client(cluster) as client:
        bags = km.read_bags(
            dd.from_pandas(table.reset_index(drop=True), 2), bag="bag", label="label"
        )
        embeddings = km.embed(bags, features=km.RandomFeatures(16))
        gram = km.gram(embeddings)
        reordered = bags.reordered([1, 0])
        squashed = km.squash_bags(bags, 5)

        def values():
            arrays = (bags.samples, embeddings.values, gram.values, squashed.samples)
            return [*(array.compute() for array in arrays), reordered.in_memory().samples]

        before = values()
        # No nanny brings the worker back, so a second one is started.
        client.restart(wait_for_workers=False)
        cluster.scale(len(cluster.worker_spec) + 1)
        client.wait_for_workers(1)
        for rebuilt, original in zip(values(), before, strict=True):
            assert_close(rebuilt, original)


def test_an_adaptive_cluster_is_asked_for_a_worker_and_given_time(threaded_cluster, monkeypatch):
    class SlowWorker(Worker):
        async def start_unsafe(self):
            await asyncio.sleep(1.5)
            return await super().start_unsafe()

    monkeypatch.setattr(connecting, "_CONNECT_SECONDS", 1)
    with threaded_cluster(0, worker_class=SlowWorker) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with km.connect(cluster.scheduler_address) as client:
            assert len(client.nthreads()) == 1
            assert dask_internals.is_adaptive(client)


@pytest.mark.parametrize("scheme", ["tls", "wss", "gateway"])
def test_an_encrypted_address_is_given_the_certificates(monkeypatch, scheme):
    class RecordingClient:
        def __init__(self, address, timeout, security):
            self.security = security

    monkeypatch.setattr(distributed, "Client", RecordingClient)
    monkeypatch.setitem(backends, "gateway", object())
    security = Security()
    assert connecting._join(f"{scheme}://127.0.0.1:1/name", security).security is security
    with pytest.raises(km.KmedistError, match="not encrypted"):
        connecting._join("ws://127.0.0.1:1", security)


def test_a_gateway_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_gateway", None)
    with pytest.raises(km.KmedistError, match="pip install dask-gateway"):
        connecting._register_gateway()


def test_a_failed_kubernetes_job_ends():
    job = yaml.safe_load((ROOT / "deploy/kubernetes/job.yaml").read_text())
    assert job["spec"]["job"]["spec"]["restartPolicy"] == "Never"
