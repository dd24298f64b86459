"""Timing, memory and tables."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

import kmedist as km


@contextmanager
def one_thread() -> Iterator[None]:
    with threadpool_limits(1), dask.config.set(scheduler="synchronous", num_workers=1):
        yield


def best_time(job: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """The least of some timings, which leaves out compiling, and the job's result."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - began)
    return min(times), result


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def gaussian_bags(n_bags: int, size: int, d: int, seed: int = 0) -> km.Bags:
    """Each bag is a Gaussian with a mean and a spread of its own, in float32."""
    rng = np.random.default_rng(seed)
    points = rng.standard_normal((n_bags, size, d), np.float32)
    points *= rng.uniform(0.5, 1.5, (n_bags, 1, 1)).astype(np.float32)
    points += 0.7 * rng.standard_normal((n_bags, 1, d), np.float32)
    return km.Bags(points.reshape(-1, d), np.arange(n_bags + 1) * size)


def relative_error(actual: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


@contextmanager
def small_cluster(name: str) -> Iterator[None]:
    """Run a job on two workers of 1 GB, and print its time and peak memory.

    A lost worker is an error.
    """
    with km.connect(workers=2, memory="1GB") as client:
        workers = client.run(os.getpid)
        processes = [psutil.Process(pid) for pid in (os.getpid(), *workers.values())]
        peaks = np.zeros(len(processes))
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                np.maximum(peaks, [process.memory_info().rss for process in processes], out=peaks)

        watcher = threading.Thread(target=watch)
        began = time.perf_counter()
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
        if client.run(os.getpid) != workers:
            raise RuntimeError(f"A worker was restarted during: {name}")
        row(
            name,
            f"{time.perf_counter() - began:.1f} s",
            f"{peaks[1:].max() / 1e6:.0f} MB",
            f"{peaks[0] / 1e6:.0f} MB",
        )
