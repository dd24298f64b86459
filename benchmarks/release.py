"""Our side of `embed`, `gram`, `solver`, `workers` and `ingest`, beside the first release's.

It needs the git history.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import kmedist as km
from benchmarks import embed, gram, ingest, solver, workers
from benchmarks.big_store import stored
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, row

FIRST_RELEASE = "8a18cc34285b411dd483b3a53547104d587bc3fe"
ROOT = Path(__file__).parents[1]
ROUNDS = 3


def on_one_thread() -> Iterator[tuple[str, float]]:
    for d in (2, 16, 128):
        bags = gaussian_bags(5000, embed.SIZE, d)
        yield f"embed, d = {d}", best_time(partial(embed.ours, bags, embed.gamma_for(bags)), 7)[0]
    for d in (2, 16, 128):
        a, b = (gaussian_bags(gram.BAGS, gram.SIZE, d, seed) for seed in (0, 1))
        yield f"gram, d = {d}", best_time(partial(gram.ours, a, b, 1 / (6 * d)))[0]
    embeddings, signs = solver.labelled_embeddings()
    for c in (1, 100):
        model = km.SMMClassifier(calibrate=False, level2=None, C=c)
        yield f"solver, C = {c}", best_time(partial(model.fit, embeddings, signs))[0]


def on_all_threads() -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        for order in ("sorted", "shuffled"):
            path = f"{folder}/{order}.csv"
            ingest.write_table(path, 2_000_000, 8, order == "shuffled")
            yield f"ingest, {order}", best_time(partial(km.read_bags, path, bag="bag"), 5)[0]
        pd.read_csv(path).to_parquet(f"{folder}/a.parquet")
        yield (
            "ingest, Parquet",
            best_time(partial(km.read_bags, f"{folder}/a.parquet", bag="bag"), 5)[0],
        )
        ingest.write_folder(f"{folder}/files", 500)
        yield "ingest, 500 files", best_time(partial(km.read_bags, f"{folder}/files"))[0]


def on_two_workers() -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        bags = stored(f"{folder}/bags", workers.EMBEDDED)
        jobs = {
            "embed": partial(km.embed, bags, features="random"),
            "gram": partial(km.gram, bags[: workers.COMPARED]),
        }
        with km.connect(workers=2):
            for name, job in jobs.items():
                times = [
                    best_time(partial(job, store=f"{folder}/{name}{i}"), 1)[0] for i in range(3)
                ]
                yield f"workers, {name}", min(times)


def timings_of(checkout: Path, folder: str, module: str) -> dict[str, Any]:
    """Run a benchmark's module in a process that imports kmedist from the checkout."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(ROOT)])}
    command = [sys.executable, "-m", f"benchmarks.{module}"]
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
    package, timings = json.loads(done.stdout)
    if not Path(package).is_relative_to(checkout):
        raise RuntimeError(f"kmedist was imported from {package}, not from {checkout}.")
    return timings


def side_by_side(module: str, n_rounds: int) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """What a module measures with the first release and with this checkout, in each round."""
    with tempfile.TemporaryDirectory() as folder:
        release = Path(folder, "release")
        archive = subprocess.check_output(
            ["git", "archive", "--prefix=release/", FIRST_RELEASE, "kmedist"], cwd=ROOT
        )
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        return [
            (timings_of(release, folder, module), timings_of(ROOT, folder, module))
            for _ in range(n_rounds)
        ]


def main() -> None:
    rounds = side_by_side("release", ROUNDS)
    header("case", "first release", "this checkout", "ratio")
    for case in rounds[0][0]:
        released = min(timings[case] for timings, _ in rounds)
        current = min(timings[case] for _, timings in rounds)
        row(case, f"{released:.3f} s", f"{current:.3f} s", f"{current / released:.2f}")


if __name__ == "__main__":
    with one_thread():
        measured = dict(on_one_thread())
    measured |= dict(on_all_threads())
    print(json.dumps([km.__file__, measured | dict(on_two_workers())]))
