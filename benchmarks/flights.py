"""Each airport's and day's mean arrival delay, from its departures, beside LightGBM on aggregates.

Each month is a fold. KMEDIST_DATA names a folder with flights.csv.zip.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from benchmarks.measuring import best_time, header, row

FLAGS = (
    "--bag origin,month,day --label arr_delay --label-from mean "
    "--exclude arr_time,air_time,tailnum,dest "
    "--dates time_hour --missing indicate --folds month --auto"
)


def ours(path: Path) -> tuple[float, float]:
    command = [sys.executable, "-m", "kmedist", "evaluate", str(path), *FLAGS.split()]
    printed = subprocess.run(
        [*command, "--baselines", "none", "--json"], check=True, capture_output=True
    )
    metrics = json.loads(printed.stdout)["metrics"]
    return metrics["r2"], metrics["rmse"]


def boosted(path: Path) -> tuple[float, float]:
    """The same columns: summaries of the numbers, and shares of the gaps and of the carriers."""
    flights = pd.read_csv(path, parse_dates=["time_hour"]).drop(columns=["arr_time", "air_time"])
    keys = [flights.pop(name) for name in ("origin", "month", "day")]
    delays = flights.pop("arr_delay").groupby(keys).mean()
    times = flights["time_hour"].dt
    numbers = flights.select_dtypes("number").assign(weekday=times.weekday, date=times.dayofyear)
    tables = [
        numbers.groupby(keys).agg(["mean", "std", "min", "max"]),
        numbers.groupby(keys).quantile([0.1, 0.25, 0.5, 0.75, 0.9]).unstack(),
        numbers.isna().groupby(keys).mean(),
        pd.get_dummies(flights["carrier"]).groupby(keys).mean(),
    ]
    features = pd.concat(tables, axis=1, ignore_index=True)
    months = delays.index.get_level_values("month")
    model = LGBMRegressor(verbose=-1, random_state=0)
    predicted = cross_val_predict(model, features, delays, groups=months, cv=LeaveOneGroupOut())
    return r2_score(delays, predicted), root_mean_squared_error(delays, predicted)


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    header("method", "R²", "RMSE", "time")
    for name, method in (("automatic SMM", ours), ("LightGBM on aggregates", boosted)):
        seconds, (r2, rmse) = best_time(partial(method, Path(folder, "flights.csv.zip")), 1)
        row(name, f"{r2:.3f}", f"{rmse:.2f} min", f"{seconds:.0f} s")
