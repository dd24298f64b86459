"""Whole commands, beside a script of pandas and a forest. KMEDIST_DATA holds mil/musk1.csv.

A first run has an empty cache of compiled loops. Each time is the best of some alternating runs.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.measuring import header, row

ROUNDS = 3
RIVAL = """
import sys
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score

table = pd.read_csv(sys.argv[1])
labels = table.groupby("molecule")["musk"].first()
bags = table.drop(columns="musk").groupby("molecule")
summaries = [bags.agg(["mean", "std", "min", "max"]), bags.quantile([0.25, 0.5, 0.75]).unstack()]
features = pd.concat(summaries, axis=1).fillna(0).to_numpy()
folds = StratifiedKFold(5, shuffle=True, random_state=0)
forest = RandomForestClassifier(random_state=0)
print(cross_val_score(forest, features, labels, cv=folds, scoring="roc_auc").mean())
"""


def run_python(arguments: list[str], cache: str) -> tuple[float, float]:
    """The wall time and the CPU time of a process of its own."""
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    before = os.times()
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    wall = time.perf_counter() - began
    after = os.times()
    user = after.children_user - before.children_user
    return wall, user + after.children_system - before.children_system


def main() -> None:
    commands = {"--help": ["-m", "kmedist", "--help"]}
    if folder := os.environ.get("KMEDIST_DATA"):
        path = f"{folder}/mil/musk1.csv"
        evaluate = ["-m", "kmedist", "evaluate", path, "--bag", "molecule", "--label", "musk"]
        commands["pandas and a forest on MUSK1"] = ["-c", RIVAL, path]
        commands["the first evaluate"] = evaluate
        commands["a later evaluate"] = evaluate
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([run_python(arguments, cache) for arguments in commands.values()])
    best = dict(zip(commands, np.min(rounds, axis=0), strict=True))
    rival = best.get("pandas and a forest on MUSK1")
    header("command", "time", "CPU time", "÷ the script's time", "÷ its CPU time")
    for name, times in best.items():
        ratios = ["", ""] if name == "--help" else [f"{ratio:.2f}" for ratio in times / rival]
        row(name, *(f"{seconds:.2f} s" for seconds in times), *ratios)
