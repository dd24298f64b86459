import subprocess
import sys
from types import SimpleNamespace

import distributed
import numpy as np
import pytest

import kmedist as km
from kmedist.embedding import space_fitting
from kmedist.kernels import memory

RNG = np.random.default_rng(0)
BAGS = km.Bags(RNG.normal(size=(12_000, 3)), np.arange(0, 12_001, 4))
LABELS = np.arange(3000) % 2
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(memory, "_room_under_limits", lambda: [(10**8, "a test")])


@pytest.mark.parametrize(
    "job",
    [
        lambda: km.embed(BAGS, features=km.Nystrom(5000)),
        lambda: km.embed(BAGS, features=km.Nystrom(100_000)),
        lambda: km.embed(BAGS, kernel="polynomial", features=km.Nystrom(100_000)),
        lambda: km.embed([RNG.normal(size=(5, 200))] * 3, features=km.RandomFeatures(2**20)),
        lambda: km.SMMClassifier(kernel="linear", C=1, level2_features=km.Nystrom(100_000)).fit(
            BAGS, LABELS
        ),
        lambda: km.SMMClassifier(
            kernel="linear", C=1, level2_features=km.RandomFeatures(2**16)
        ).fit(BAGS, LABELS),
    ],
)
def test_features_that_cannot_fit_are_refused(job, little_memory):
    with pytest.raises(km.KmedistError, match=r"a test leaves 0\.1 GB.*n_components"):
        job()


def test_a_large_count_is_fine_where_there_are_few_points(little_memory):
    assert km.embed(BAGS[:10], features=km.Nystrom(20_000)).values.shape == (10, 20_000)


@LINUX
@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:cpu,memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_an_enclosing_control_group_counts(
    membership, limit_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("200000000\n")
    memory.require_memory(190_000_000, "This")
    with pytest.raises(km.KmedistError, match="batch job's limit"):
        memory.require_memory(210_000_000, "This")


@LINUX
def test_the_limit_on_address_space_counts():
    program = (
        "import resource; from kmedist.kernels.memory import require_memory;"
        "resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)); require_memory(2**30, 'This')"
    )
    assert (
        "ulimit -v"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


def test_a_task_keeps_to_its_workers_limit(monkeypatch):
    worker = SimpleNamespace(memory_manager=SimpleNamespace(memory_limit=10**8))
    monkeypatch.setattr(distributed, "get_worker", lambda: worker)
    with pytest.raises(km.KmedistError, match="worker's memory limit"):
        memory.require_memory(10**8 + 1, "This")


def test_a_map_too_large_for_the_workers_is_not_sent(monkeypatch):
    client = SimpleNamespace(
        scheduler_info=lambda n_workers: {
            "workers": {"one": {"nthreads": 1, "memory_limit": 10**4}}
        }
    )
    monkeypatch.setattr(space_fitting, "active_client", lambda: client)
    with pytest.raises(km.KmedistError, match="on each worker"):
        km.embed(BAGS[:10], features="random")
