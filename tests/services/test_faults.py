"""Seeded faults in the middle of every kind of job. KMEDIST_FAULTS sets how many."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client

import kmedist as km

JOBS = {
    "embed": "embed bags --features random --n-components 256",
    "solver": "fit embeddings --level2 linear --solver distributed -C 1 --tol 1e-6",
    "ingest": "ingest rows.csv --bag bag --label label",
    "gram": "gram few",
    "predict": "predict solver.expected bags",
    "squash": "squash table.parquet --size 20",
    "conditional": "conditional table.parquet --label y --lengthscale 1 --features nystrom --n-components 64",
    "automatic": "fit some --auto",
    "evaluate": "evaluate some --auto --folds 3",
    "compare": "compare few --details --n-permutations 99",
}
# The jobs that write a table, and a column of it.
TABLES = {"predict": "score_1", "evaluate": "score_1", "compare": "region"}
FAULTS = ("partition", "worker", "scheduler", "client", "interrupt")
WHERE = "--scheduler-file s.json --dashboard-address 127.0.0.1:0 --host 10.213.7."


@pytest.fixture
def on_the_near_host(shell, hosts):
    """The test's own client has to reach the scheduler too."""
    libc = ctypes.CDLL(None)
    with (
        open("/proc/thread-self/ns/net") as home,
        open(f"/run/netns/{hosts.replace('far', 'near')}") as near,
    ):
        assert libc.setns(near.fileno(), 0) == 0
        shell.prefix = ""
        yield
        assert libc.setns(home.fileno(), 0) == 0


def make_data():
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(20_000), 50)
    x = rng.normal(size=(len(owners), 3)) * (1 + 0.2 * (owners % 2))[:, None]
    bags = km.Bags(x, 50 * np.arange(20_001), labels=np.arange(20_000) % 2)
    bags.save("bags")
    bags[:1500].save("few")
    bags[:6000].save("some")
    km.embed(bags, features=km.RandomFeatures(256), store="embeddings")
    frame = pd.DataFrame(x, columns=["a", "b", "y"])
    frame.assign(bag=owners, label=owners % 2).sample(600_000, random_state=0).to_csv(
        "rows.csv", index=False
    )
    frame[:400_000].to_parquet("table.parquet")


def result(job, path):
    if job in TABLES:
        return pd.read_parquet(path)[TABLES[job]].to_numpy()
    found = km.load(path)
    queries = np.random.default_rng(1).normal(size=(20, 3))
    if job in ("solver", "automatic"):
        return found.decision_function(queries[None])
    if job == "conditional":
        return found.predict(queries[:, :2])
    return np.asarray(
        {"ingest": lambda: found.samples, "squash": lambda: found.weights}.get(
            job, lambda: found.values
        )()
    )


class Cluster:
    """One worker is beside the scheduler, and one across a link."""

    def __init__(self, shell, far):
        self.shell = shell
        self.far = far
        self.scheduler = None
        self.workers = [None, None]

    def set_link(self, state):
        self.shell.run(f"ip -n {self.far} link set wire {state}")

    def stop_worker(self, number):
        if worker := self.workers[number]:
            worker.kill()
            worker.wait()

    def mend(self):
        if self.scheduler is None or self.scheduler.poll() is not None:
            for number in (0, 1):
                self.stop_worker(number)
            Path("s.json").unlink(missing_ok=True)
            self.scheduler = self.shell.start(f"dask scheduler {WHERE}1 --port 0")
        for number, place in enumerate(("", f"ip netns exec {self.far} ")):
            if self.workers[number] is None or self.workers[number].poll() is not None:
                self.workers[number] = self.shell.start(
                    f"{place}dask worker {WHERE}{number + 1} --nthreads 1 --no-nanny"
                )

    def client(self):
        self.shell.until(
            lambda: Path("s.json").exists() and Path("s.json").read_text().endswith("}")
        )
        return Client(json.loads(Path("s.json").read_text())["address"], set_as_default=False)


def tasks_done(client):
    return client.run_on_scheduler(
        lambda dask_scheduler: sum(
            each.state_counts["memory"] for each in dask_scheduler.task_prefixes.values()
        )
    )


def test_every_job_ends_in_its_undisturbed_result(shell, hosts, on_the_near_host, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL", "6s")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "5s")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP", "12s")
    make_data()
    wanted = int(os.environ.get("KMEDIST_FAULTS", 5))
    rng = np.random.default_rng(0)
    cluster = Cluster(shell, hosts)
    lengths = {}
    made = 0
    turn = 0
    while made < wanted:
        job = list(JOBS)[made % len(JOBS)]
        # Fifty faults give each job each kind.
        fault = FAULTS[(made + made // len(JOBS)) % len(FAULTS)]
        turn = turn + 1
        assert turn <= 2 * wanted + 2, "the jobs end before their faults"
        suffix = ".parquet" * (job in TABLES)
        output = f"{job}.{turn}{suffix}"
        expected = f"{job}.expected{suffix}"
        command = f"kmedist {JOBS[job]} --scheduler s.json --workers 1 -o"
        cluster.mend()
        with cluster.client() as client:
            client.wait_for_workers(2, timeout=60)
            if job not in lengths:
                before = tasks_done(client)
                shell.run(f"{command} {expected}")
                lengths[job] = tasks_done(client) - before
            moment = tasks_done(client) + rng.integers(1, max(2, 0.7 * lengths[job]))
            with open("errors", "w") as errors:
                running = shell.start(f"{command} {output}", stderr=errors)
            shell.until(lambda: running.poll() is not None or tasks_done(client) >= moment)  # noqa: B023
        if running.poll() is not None:
            continue
        if fault == "partition":
            cluster.set_link("down")
        else:
            victim = {"scheduler": cluster.scheduler, "worker": rng.choice(cluster.workers)}.get(
                fault, running
            )
            victim.send_signal(signal.SIGINT if fault == "interrupt" else signal.SIGKILL)
        status = running.wait(180)
        made = made + 1
        if fault == "partition":
            cluster.set_link("up")
            cluster.stop_worker(1)
        allowed = {"client": (0, -9), "scheduler": (0, 75), "interrupt": (0, 130)}.get(fault, (0,))
        assert status in allowed, (job, fault, Path("errors").read_text())
        if status:
            cluster.mend()
            shell.run(f"{command} {output} {'--overwrite' * bool(suffix)}")
        np.testing.assert_allclose(
            result(job, output),
            result(job, expected),
            rtol=1e-4,
            atol=5e-3 * (job == "solver") + 1e-5,
        )
        assert "Traceback" not in Path("errors").read_text(), (
            job,
            fault,
            Path("errors").read_text(),
        )
        print(made, job, fault, status, flush=True)
        shutil.rmtree(output, ignore_errors=True)


@pytest.mark.parametrize("whom", [os.kill, os.killpg])
def test_ctrl_c_leaves_no_process(shell, whom):
    km.Bags(np.random.default_rng(0).normal(size=(400_000, 2)), 1000 * np.arange(401)).save("bags")
    running = shell.start(
        "kmedist gram bags -o gram --workers 2", stderr=subprocess.PIPE, text=True
    )
    shell.until(lambda: any(Path().glob("gram/g*/values/c/*")))
    children = psutil.Process(running.pid).children(recursive=True)
    whom(running.pid, signal.SIGINT)
    assert "Traceback" not in running.communicate(timeout=60)[1]
    time.sleep(1)
    assert (
        running.returncode,
        [each for each in children if each.is_running() and each.status() != "zombie"],
    ) == (130, [])
