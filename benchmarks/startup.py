"""Whole commands, once the loops are compiled. KMEDIST_DATA names a folder with mil/musk1.csv."""

import os
import subprocess
import sys
from functools import partial

from benchmarks.measuring import best_time, header, row


def main() -> None:
    commands = {"--help": ["--help"]}
    if folder := os.environ.get("KMEDIST_DATA"):
        commands["evaluate on MUSK1"] = [
            "evaluate",
            f"{folder}/mil/musk1.csv",
            "--bag",
            "molecule",
            "--label",
            "musk",
        ]
    header("command", "time")
    for name, arguments in commands.items():
        run = partial(
            subprocess.run,
            [sys.executable, "-m", "kmedist", *arguments],
            capture_output=True,
            check=True,
        )
        row(name, f"{best_time(run, 4)[0]:.2f} s")
