"""From a store to embeddings, an SMM and predictions, on two workers of 1 GB; and the gain from a second worker."""

import multiprocessing
import tempfile
import time
from functools import partial

import dask.array as da
import numpy as np
from dask import delayed

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, row, small_cluster
from kmedist.cli.running import planned

BAG_SIZE, BLOCK_BAGS = 200, 2500


def block(seed: int) -> np.ndarray:
    points = np.random.default_rng(seed).standard_normal((BLOCK_BAGS, BAG_SIZE, 8), np.float32)
    points[1::2] *= 1.05
    return points.reshape(-1, 8)


def stored(path: str, n_bags: int) -> km.Bags:
    shape = (BLOCK_BAGS * BAG_SIZE, 8)
    points = da.concatenate(
        [da.from_delayed(delayed(block)(i), shape, np.float32) for i in range(n_bags // BLOCK_BAGS)]
    )
    km.Bags(points, BAG_SIZE * np.arange(n_bags + 1), labels=np.arange(n_bags) % 2).save(path)
    return km.load(path)


def end_to_end() -> None:
    header("job", "time", "peak of a worker", "peak of the client")
    for n_bags in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            with km.connect(workers=2):
                bags = stored(f"{folder}/bags", n_bags)
            job = partial(km.embed, bags, features=km.RandomFeatures(512), store=f"{folder}/embeddings")
            plan = planned(job).fields["plan"]
            with small_cluster(f"{n_bags * BAG_SIZE:,} points × 8 in {n_bags:,} bags, 512 features, C = 1"):
                began = np.array([time.perf_counter(), time.process_time()])
                embeddings = job()
                wall, here = [time.perf_counter(), time.process_time()] - began
                accuracy = km.SMMClassifier(level2=None, C=1, calibrate=False).fit(embeddings).score(embeddings)
        row(
            f"accuracy {accuracy:.3f}",
            f"embedding took {wall:.0f} s, with {here:.1f} s on the client and scheduler",
            plan,
            "",
        )


def bare(_: int) -> float:
    bags = gaussian_bags(200, 200, 8)
    with one_thread():
        return best_time(partial(km.gram, bags, bags[::-1]))[0]


def second_worker() -> None:
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        rounds = [(pool.map(bare, [0])[0], np.mean(pool.map(bare, [0, 1], 1))) for _ in range(3)]
    alone, together = np.min(rounds, axis=0)
    limit = 2 * alone / together
    header("job", "one worker", "two", "speed-up", f"share of two bare processes' {limit:.2f}×")
    with tempfile.TemporaryDirectory() as folder:
        bags, times = stored(f"{folder}/bags", 100_000), {}
        jobs = {"embed": partial(km.embed, bags, features="random"), "gram": partial(km.gram, bags[:1000])}
        for workers in (1, 2):
            with km.connect(workers=workers):
                for name, job in jobs.items():
                    attempts = (partial(job, store=f"{folder}/{name}{workers}-{i}") for i in range(3))
                    times[name, workers] = min(best_time(each, 1)[0] for each in attempts)
    for name in jobs:
        gain = times[name, 1] / times[name, 2]
        row(name, f"{times[name, 1]:.1f} s", f"{times[name, 2]:.1f} s", f"{gain:.2f}×", f"{gain / limit:.0%}")


def main() -> None:
    end_to_end()
    print()
    second_worker()
