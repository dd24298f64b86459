"""Seeded faults in the middle of every kind of job. KMEDIST_FAULTS sets how many."""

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
}
# A frozen worker is silent, as one behind a broken link is, and wakes to find that it was given up.
FAULTS = ("worker", "client", "scheduler", "partition", "interrupt")
WHERE = "--scheduler-file s.json --host 127.0.0.1 --dashboard-address 127.0.0.1:0"


def make_data():
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(20_000), 50)
    x = rng.normal(size=(len(owners), 3)) * (1 + 0.2 * (owners % 2))[:, None]
    bags = km.Bags(x, 50 * np.arange(20_001), labels=np.arange(20_000) % 2)
    bags.save("bags")
    bags[:1500].save("few")
    km.embed(bags, features=km.RandomFeatures(256), store="embeddings")
    frame = pd.DataFrame(x, columns=["a", "b", "y"])
    frame.assign(bag=owners, label=owners % 2).sample(600_000, random_state=0).to_csv("rows.csv", index=False)
    frame[:400_000].to_parquet("table.parquet")


def result(job, path):
    if job == "predict":
        return pd.read_parquet(path).score_1.to_numpy()
    found, queries = km.load(path), np.random.default_rng(1).normal(size=(20, 3))
    if job in ("solver", "conditional"):
        return found.decision_function(queries[None]) if job == "solver" else found.predict(queries[:, :2])
    return np.asarray(
        {"ingest": lambda: found.samples, "squash": lambda: found.weights}.get(job, lambda: found.values)()
    )


class Cluster:
    def __init__(self, shell):
        self.shell, self.scheduler, self.workers = shell, None, []

    def mend(self):
        if self.scheduler is None or self.scheduler.poll() is not None:
            for worker in self.workers:
                worker.kill()
                worker.wait()
            Path("s.json").unlink(missing_ok=True)
            self.scheduler = self.shell.start(f"dask scheduler {WHERE} --port 0")
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        self.workers += [
            self.shell.start(f"dask worker {WHERE} --nthreads 1 --no-nanny") for _ in range(2 - len(self.workers))
        ]

    def client(self):
        self.shell.until(lambda: Path("s.json").exists() and Path("s.json").read_text().endswith("}"))
        return Client(json.loads(Path("s.json").read_text())["address"], set_as_default=False)


def tasks_done(client):
    return client.run_on_scheduler(
        lambda dask_scheduler: sum(each.state_counts["memory"] for each in dask_scheduler.task_prefixes.values())
    )


def test_every_job_ends_in_its_undisturbed_result(shell, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL", "6s")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "5s")
    make_data()
    wanted, rng, cluster, lengths, made, turn = (
        int(os.environ.get("KMEDIST_FAULTS", 3)),
        np.random.default_rng(0),
        Cluster(shell),
        {},
        0,
        0,
    )
    while made < wanted:
        job, fault, turn = list(JOBS)[made % len(JOBS)], FAULTS[made % len(FAULTS)], turn + 1
        assert turn <= 2 * wanted + 2, "the jobs end before their faults"
        suffix = ".parquet" * (job == "predict")
        output, expected = f"{job}.{turn}{suffix}", f"{job}.expected{suffix}"
        command = f"kmedist {JOBS[job]} --scheduler s.json --workers 1 -o"
        cluster.mend()
        with cluster.client() as client:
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
        victim = {"scheduler": cluster.scheduler, "client": running, "interrupt": running}.get(
            fault, rng.choice(cluster.workers)
        )
        victim.send_signal({"partition": signal.SIGSTOP, "interrupt": signal.SIGINT}.get(fault, signal.SIGKILL))
        status, made = running.wait(180), made + 1
        victim.send_signal(signal.SIGCONT)
        allowed = {"client": (0, -9), "scheduler": (0, 75), "interrupt": (0, 130)}.get(fault, (0,))
        assert status in allowed, (job, fault, Path("errors").read_text())
        if status:
            cluster.mend()
            shell.run(f"{command} {output} {'--overwrite' * bool(suffix)}")
        np.testing.assert_allclose(
            result(job, output), result(job, expected), rtol=1e-4, atol=5e-3 * (job == "solver") + 1e-5
        )
        print(made, job, fault, status, "traceback" * ("Traceback" in Path("errors").read_text()), flush=True)
        shutil.rmtree(output, ignore_errors=True)


@pytest.mark.parametrize("whom", [os.kill, os.killpg])
def test_ctrl_c_leaves_no_process(shell, whom):
    km.Bags(np.random.default_rng(0).normal(size=(400_000, 2)), 1000 * np.arange(401)).save("bags")
    running = shell.start("kmedist gram bags -o gram --workers 2", stderr=subprocess.PIPE, text=True)
    shell.until(lambda: any(Path().glob("gram/g*/values/c/*")))
    children = psutil.Process(running.pid).children(recursive=True)
    whom(running.pid, signal.SIGINT)
    assert "Traceback" not in running.communicate(timeout=60)[1]
    time.sleep(1)
    assert (running.returncode, [each for each in children if each.is_running() and each.status() != "zombie"]) == (
        130,
        [],
    )
