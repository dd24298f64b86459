import functools
import os
import signal
import socket

import cloudpickle
import dask
import numpy as np
import psutil
import pytest
from distributed import Client

import kmedist as km
from kmedist.compute import connecting, execution
from kmedist.solvers.matrix import BlockMatrix
from tests.learn.estimators import labels_for
from tests.reference import assert_close, random_bags, spread_bags


@pytest.fixture(scope="module")
def cluster():
    with km.connect(workers=2, memory="1GB") as client:
        yield client


@pytest.fixture(scope="module")
def many_bags():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 40_000)
    return km.Bags(
        rng.normal(size=(80_000, 2)) + np.repeat(y, 2)[:, None], np.arange(0, 80_001, 2), labels=y
    )


def test_results_outlive_their_cluster(threaded_cluster):
    bags = random_bags(0)
    with threaded_cluster() as cluster, km.connect(cluster.scheduler_address):
        embeddings = km.embed(bags)
    assert_close(embeddings.values.compute(), km.embed(bags).values.compute())


@pytest.mark.parametrize("kind", [km.AutoSMMSurvival, km.AutoSMMRanker, km.AutoOneClassSMM])
def test_automatic_models_of_other_outcomes(kind, threaded_cluster, tmp_path):
    rng = np.random.default_rng(0)
    levels = rng.uniform(1, 3, 20)
    points = rng.normal(size=(20, 3, 1)) * levels[:, None, None]
    km.Bags.from_arrays(points, meta={"age": rng.random(20)}).save(tmp_path / "bags")
    bags = km.load(tmp_path / "bags")

    def scores():
        model = kind(covariates="age")
        return model.fit(bags, labels_for(model, levels)).outputs(bags)["scores"]

    with threaded_cluster() as cluster, km.connect(cluster.scheduler_address):
        on_cluster = scores()
    np.testing.assert_allclose(on_cluster, scores(), atol=1e-3)


def test_an_absent_scheduler_is_worth_retrying(cli, monkeypatch):
    monkeypatch.setattr(connecting, "_CONNECT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = cli(f"info x --json --scheduler tcp://127.0.0.1:{unused.getsockname()[1]}", status=75)
    assert run.json["error"]["code"] == "cluster-unavailable"


def test_a_local_cluster_listens_on_loopback_only(cluster):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *cluster.run(os.getpid).values())]
    listening = {
        each.laddr.ip for p in processes for each in p.net_connections() if each.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}


def test_a_path_that_the_workers_cannot_see_is_refused(cluster):
    with pytest.raises(km.KmedistError, match="cannot see"):
        random_bags(0).save("memory://only-here")


def test_errors_in_workers_keep_their_message(cluster):
    bags = random_bags(0, chunked=True)
    with dask.config.set(scheduler="threads"):
        model = km.SMMClassifier(C=1, features=km.RandomFeatures(32), level2=None)
        model.fit(spread_bags(0))
    with pytest.raises(km.KmedistError, match="NaN"):
        model.predict(km.Bags(bags.samples[:, :2] * np.nan, bags.offsets))


@pytest.fixture(scope="module")
def fitted(cluster, many_bags):
    """Gives a model of the many bags, its score, and the size of each answer to the client."""

    @functools.cache
    def fit(level2):
        received = []
        gather = Client.gather

        def measuring(*args, **options):
            result = gather(*args, **options)
            received.append(len(cloudpickle.dumps(result)))
            return result

        second = km.RandomFeatures(128) if level2 else "auto"
        model = km.SMMClassifier(
            features=km.RandomFeatures(128), level2=level2, level2_features=second, C=1
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Client, "gather", measuring)
            return model, model.fit(many_bags).score(many_bags), received

    return fit


@pytest.mark.parametrize("level2", [None, "rbf"])
def test_the_matrix_never_reaches_the_client(fitted, level2):
    _, score, received = fitted(level2)
    assert score > 0.82
    assert len(received) > 10
    assert max(received) < 40_000 * 128 * 4 / 20


def test_a_large_job_goes_in_waves(small_chunks, monkeypatch, tmp_path):
    bags = spread_bags(0)
    sizes = []
    run = execution.run_graph
    monkeypatch.setattr(execution, "_WAVE_KEYS", 5)
    monkeypatch.setattr(
        execution,
        "run_graph",
        lambda graph, keys, *a, **k: sizes.append(len(keys)) or run(graph, keys, *a, **k),
    )
    stored = km.embed(bags, features=km.RandomFeatures(256), store=tmp_path / "out")
    assert sizes.count(5) > 3
    assert_close(
        stored.values.compute(), km.embed(bags, features=km.RandomFeatures(256)).values.compute()
    )


# This comes last, so that no other test waits for the new worker to load its libraries.
def test_a_fit_survives_the_loss_of_a_worker(cluster, fitted, many_bags, monkeypatch):
    model, _, _ = fitted(None)
    expected = model.objective_
    rounds = []
    ask = BlockMatrix.ask

    def killing(matrix, questions):
        rounds.append(None)
        if len(rounds) == 4:
            os.kill(min(cluster.run(os.getpid).values()), signal.SIGKILL)
        return ask(matrix, questions)

    monkeypatch.setattr(BlockMatrix, "ask", killing)
    assert model.fit(many_bags).objective_ == pytest.approx(expected, rel=1e-4)
    assert len(rounds) > 4
