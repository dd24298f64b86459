"""On a LocalCluster, from Zarr to Zarr, beside bare processes that run only the inner loop on data
in memory.
"""

import multiprocessing
import shutil
import tempfile
import time
from functools import partial

import numpy as np

import kmedist as km
from benchmarks.big_store import BAG_SIZE, stored
from benchmarks.measuring import gaussian_bags, header, one_thread, row

EMBEDDED = 200_000
COMPARED = 1200
COLUMNS = 8
ROUNDS = 5


def bare(job: str) -> float:
    """The seconds that one process would take over the whole job, at the rate that it keeps for a
    few.
    """
    bags = gaussian_bags(2000, BAG_SIZE, COLUMNS)
    kernel = km.RBF(4.0)
    with one_thread():
        if job == "embed":
            features = km.embed(bags[:50], kernel=kernel, features="random").features
            loop = partial(features.sums, bags.as_block())
            share = len(bags) / EMBEDDED
        else:
            few = bags[:100].as_block()
            loop = partial(kernel.pair_sums, few, few, "float32")
            share = 2 * few.n_bags**2 / COMPARED**2
        loop()
        began = time.perf_counter()
        count = 0
        while time.perf_counter() - began < 4:
            loop()
            count += 1
    return (time.perf_counter() - began) / count / share


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        bags = stored(f"{folder}/bags", EMBEDDED)
        times = {}
        jobs = {
            "embed": partial(km.embed, bags, features="random"),
            "gram": partial(km.gram, bags[:COMPARED]),
        }
        for workers in (1, 2):
            with km.connect(workers=workers):
                for name, job in jobs.items():
                    rounds = []
                    for _ in range(ROUNDS):
                        began = time.perf_counter()
                        job(store=f"{folder}/out")
                        ours = time.perf_counter() - began
                        shutil.rmtree(f"{folder}/out")
                        rounds.append(
                            (
                                ours,
                                1 / sum(1 / each for each in pool.map(bare, [name] * workers, 1)),
                            )
                        )
                    times[name, workers] = np.median(rounds, axis=0)
    header(
        "job",
        "workers",
        "time",
        "bare loop",
        "share of its rate",
        "speed-up",
        "share of bare processes' speed-up",
    )
    for (name, workers), (ours, loop) in sorted(times.items()):
        gain, limit = times[name, 1] / times[name, workers]
        gains = [f"{gain:.2f}×", f"{gain / limit:.0%} of {limit:.2f}×"] if workers > 1 else ["", ""]
        row(name, workers, f"{ours:.1f} s", f"{loop:.1f} s", f"{loop / ours:.0%}", *gains)
