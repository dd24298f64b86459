"""The automatic SMM from a store to its predictions, on two workers of 1 GB, one killed."""

import os
import signal
import tempfile
import threading

import numpy as np

import kmedist as km
from benchmarks.big_store import BAG_SIZE, stored
from benchmarks.measuring import header, small_cluster

N_BAGS = int(os.environ.get("KMEDIST_BAGS", 1_000_000))
# The worker dies after this long for each bag, which is well into the fit.
SECONDS_PER_BAG = 6e-5


def scores_of(bags: km.Bags) -> np.ndarray:
    return km.AutoSMMClassifier().fit(bags).decision_function(bags)


def scores_with_a_kill(bags: km.Bags) -> np.ndarray:
    with km.connect(workers=2, memory="1GB") as client:
        victim, _ = client.run(os.getpid).values()
        killer = threading.Timer(SECONDS_PER_BAG * len(bags), os.kill, (victim, signal.SIGKILL))
        killer.start()
        scores = scores_of(bags)
        killer.cancel()
        if victim in client.run(os.getpid).values():
            raise RuntimeError("The job ended before its worker was killed.")
    return scores


def main() -> None:
    header("job", "time", "peak of a worker", "peak of the client")
    with tempfile.TemporaryDirectory() as folder:
        with km.connect(workers=2):
            bags = stored(f"{folder}/bags", N_BAGS)
        with small_cluster(f"{N_BAGS * BAG_SIZE:,} points × 8 in {N_BAGS:,} bags"):
            scores = scores_of(bags)
        change = np.abs(scores_with_a_kill(bags) - scores).max()
    accuracy = np.mean((scores > 0) == bags.labels)
    print(f"\nThe accuracy is {accuracy:.3f}. A killed worker moved a score by at most {change:g}.")
