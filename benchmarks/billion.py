"""A billion points from a store to stored predictions, by the commands, on two workers of 1 GB.

A tenth of the size runs first. It needs 45 GB in the temporary folder. KMEDIST_BAGS sets the
larger number of bags.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil

import kmedist as km
from benchmarks.big_store import lazy_points
from benchmarks.measuring import header, row

N_BAGS = int(os.environ.get("KMEDIST_BAGS", 10_000_000))
BAG_SIZE = 100
CLASSES = np.array(["narrow", "wide"])
JOBS = {
    "linear": (
        "embed bags --features random --n-components 256 -o embeddings",
        "fit embeddings --level2 linear -o linear",
        "predict linear bags -o linear.parquet",
    ),
    "automatic": ("fit bags --auto -o automatic", "predict automatic bags -o automatic.parquet"),
}


class Cost(NamedTuple):
    seconds: float
    worker_bytes: int
    client_bytes: int


def store_bags(n_bags: int) -> None:
    """With text for ids and labels, and two columns of meta, as real bags have."""
    numbers = np.arange(n_bags)
    km.Bags(
        lazy_points(n_bags, BAG_SIZE),
        BAG_SIZE * np.arange(n_bags + 1),
        ids=np.char.add("sample-", numbers.astype(str)),
        labels=CLASSES[numbers % 2],
        meta=pd.DataFrame({"age": numbers % 90, "site": pd.Categorical(numbers % 7)}),
    ).save("bags")


def cost_of(command: str) -> Cost:
    """The time of a command, and the peaks of resident memory. A lost worker is an error."""
    arguments = [*command.split(), "--workers", "2", "--memory", "1GB"]
    began = time.perf_counter()
    client = psutil.Popen([sys.executable, "-m", "kmedist", *arguments], stdout=subprocess.DEVNULL)
    client_peak = 0
    worker_peaks: dict[int, int] = {}
    while client.poll() is None:
        with suppress(psutil.NoSuchProcess):
            client_peak = max(client_peak, client.memory_info().rss)
            for child in client.children():
                if "spawn_main" in " ".join(child.cmdline()):
                    held = child.memory_info().rss
                    worker_peaks[child.pid] = max(worker_peaks.get(child.pid, 0), held)
        time.sleep(0.1)
    if client.returncode or len(worker_peaks) != 2:
        raise RuntimeError(f"{command}: status {client.returncode}, {len(worker_peaks)} workers")
    return Cost(time.perf_counter() - began, max(worker_peaks.values()), client_peak)


def accuracy(path: str, n_bags: int) -> float:
    predicted = pd.read_parquet(path, columns=["prediction"])["prediction"]
    return np.mean(predicted.to_numpy() == CLASSES[np.arange(n_bags) % 2])


def main() -> None:
    sizes = (N_BAGS // 10, N_BAGS)
    costs = {}
    header("bags", "command", "time", "peak of a worker", "peak of the client", "accuracy")
    for n_bags in sizes:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            store_bags(n_bags)
            for name, commands in JOBS.items():
                for command in commands:
                    cost = costs[command, n_bags] = cost_of(command)
                    is_last = command == commands[-1]
                    score = f"{accuracy(f'{name}.parquet', n_bags):.4f}" if is_last else ""
                    peaks = (f"{held / 1e6:.0f} MB" for held in cost[1:])
                    row(f"{n_bags:,}", command, f"{cost.seconds:.0f} s", *peaks, score)
    print()
    header("command", "time for ten times the data", "the client's bytes for each further bag")
    for commands in JOBS.values():
        for command in commands:
            small, large = (costs[command, n_bags] for n_bags in sizes)
            growth = (large.client_bytes - small.client_bytes) / (sizes[1] - sizes[0])
            row(command, f"{large.seconds / small.seconds:.1f}×", f"{growth:.0f}")
