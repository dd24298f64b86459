"""From a store to embeddings, an SMM and predictions, on two workers of 1 GB."""

import tempfile
import time
import tracemalloc
from functools import partial
from typing import Any

import numpy as np

import kmedist as km
from benchmarks.big_store import BAG_SIZE, stored
from benchmarks.measuring import header, small_cluster
from kmedist.cli.running import planned


def traced_peak(job: Any) -> int:
    """The most that a worker of one thread allocates at once during a job."""
    with km.connect(workers=2, memory="1GB") as client:
        # Imports and compiling are no part of a task's memory.
        job(store=None, data=job.keywords["data"][:2000])
        client.run(tracemalloc.start)
        job()
        return max(peak for _, peak in client.run(tracemalloc.get_traced_memory).values())


def main() -> None:
    header("job", "time", "peak of a worker", "peak of the client")
    notes = []
    for n_bags in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            with km.connect(workers=2):
                bags = stored(f"{folder}/bags", n_bags)
            job = partial(
                km.embed, data=bags, features=km.RandomFeatures(512), store=f"{folder}/embeddings"
            )
            plan = planned(job).fields["plan"]
            with small_cluster(
                f"{n_bags * BAG_SIZE:,} points × 8 in {n_bags:,} bags, 512 features, C = 1"
            ):
                began = np.array([time.perf_counter(), time.process_time()])
                embeddings = job()
                wall, here = [time.perf_counter(), time.process_time()] - began
                accuracy = (
                    km.SMMClassifier(level2=None, C=1, calibrate=False)
                    .fit(embeddings)
                    .score(embeddings)
                )
            peak = traced_peak(partial(job, store=f"{folder}/traced"))
        notes.append(
            f"{n_bags:,} bags: accuracy {accuracy:.3f}. "
            f"Embedding took {wall:.1f} s (planned: {plan['seconds']:.1f} s) "
            f"for {plan['n_tasks']:,} tasks, with {here:.1f} s on the client and scheduler. "
            "A task took "
            f"{peak / 1e6:.0f} MB (planned: {plan['task_bytes'] / 1e6:.0f} MB)."
        )
    print("", *notes, sep="\n")
