"""What the experiments share: their flags, repetitions as Dask tasks, and tables and figures of the
results.
"""

import argparse
import csv
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import dask
import fsspec
import pandas as pd
from distributed import default_client
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

sys.path.append(str(Path(__file__).resolve().parents[1]))

import common

run = common.run


def new_parser(description: str | None, data: str | None = None) -> argparse.ArgumentParser:
    parser = common.new_parser(description, None, reads=False)
    if data:
        parser.add_argument("data", type=Path, help=data)
    parser.add_argument(
        "-o", "--output", required=True, help="a folder for the figure and the tables"
    )
    parser.add_argument(
        "--quick", action="store_true", help="a few seconds' worth, to see that it runs"
    )
    return parser


def compute(tasks: Iterable[Any]) -> tuple[Any, ...]:
    """The results of delayed calls, from the cluster if there is one, and otherwise from Dask's
    threads.
    """
    try:
        client = default_client()
    except ValueError:
        # As on a worker, a task's kmedist jobs stay in its own thread, where they can be timed.
        with dask.config.set(scheduler="synchronous"), threadpool_limits(1):
            return dask.compute(*tasks, scheduler="threads")
    # The workers cannot import this folder's modules, so their code travels with the tasks.
    for module in list(sys.modules.values()):
        path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if path and Path(path).parent == Path(__file__).parent:
            cloudpickle.register_pickle_by_value(module)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}):
        return dask.compute(*tasks, scheduler=client)


def repeat(
    function: Callable[..., list[dict[str, Any]]], cases: Iterable[tuple[Any, ...]]
) -> pd.DataFrame:
    """One task for each case, and a table of all the rows that they return."""
    results = compute(dask.delayed(function)(*case) for case in cases)
    return pd.DataFrame([row for rows in results for row in rows])


def by_run(
    runs: pd.DataFrame, value: str, rows: list[str], columns: str = "learner"
) -> pd.DataFrame:
    """A value for each run, averaged over whatever is not named.

    Learners share a run's data, so they can be paired.
    """
    wide = runs.pivot_table(value, [*rows, "run"], columns, sort=False)
    return wide[runs[columns].unique()]


def summary(wide: pd.DataFrame, digits: int = 1) -> pd.DataFrame:
    """Mean ± standard error over the runs."""
    groups = wide.groupby(wide.index.names[:-1], sort=False)
    mean, error = (
        part.map(lambda value: f"{value:z.{digits}f}") for part in (groups.mean(), groups.sem())
    )
    return (mean + " ± " + error).map(lambda text: text.replace("-", "−"))


def markdown(table: pd.DataFrame) -> str:
    table = table.reset_index()
    head, *body = (
        "| " + " | ".join(map(str, row)) + " |" for row in [table.columns, *table.to_numpy()]
    )
    return "\n".join([head, "|---" * table.shape[1] + "|", *body])


def report(
    folder: str, name: str, runs: pd.DataFrame, tables: dict[str, pd.DataFrame], figure: Figure
) -> None:
    """Print the tables, and write them with the figure and every run's results."""
    text = "\n".join(f"{title}\n\n{markdown(table)}\n" for title, table in tables.items())
    print(text)
    for suffix, content in (
        ("md", text),
        ("csv", runs.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)),
    ):
        with fsspec.open(f"{folder}/{name}.{suffix}", "wb") as file:
            file.write(content.encode())
    with fsspec.open(f"{folder}/{name}.png", "wb") as file:
        figure.savefig(file, format="png", dpi=100)
    print(f"Wrote {name}.png, {name}.md and {name}.csv in {folder}")
