"""What the pipelines share: flags for reading and for the cluster, and exit statuses. Copy it along with them.

Each runs on threads by default, on a LocalCluster with --workers, and on your own cluster with --scheduler, whose
workers must all see the output folder.
"""

import argparse
import inspect
import io
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
import pandas as pd
from distributed import Security
from sklearn.model_selection import GroupShuffleSplit, StratifiedGroupKFold

import kmedist as km
from kmedist.cli.console import print_result, run_program
from kmedist.store.location import Location, storage_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

READING = [name for name in inspect.signature(km.read_bags).parameters if name not in ("source", "like")]
TLS = {"tls_ca_file": "tls_ca_file", "tls_cert": "tls_client_cert", "tls_key": "tls_client_key"}


class Parser(argparse.ArgumentParser):
    def print_help(self, file: object = None) -> None:
        # argparse would ignore a failure to write it.
        print_result(self.format_help(), end="")


def new_parser(description: str | None, output: str | None, reads: bool = True) -> argparse.ArgumentParser:
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if reads:
        parser.add_argument("data", help="a file, a folder or a quoted glob")
        for name in READING:
            action = "store_true" if name == "row_names" else "store"
            parser.add_argument(f"--{name.replace('_', '-')}", action=action, help="see kmedist.read_bags")
    if output:
        parser.add_argument("-o", "--output", required=True, help=output)
        parser.add_argument("--overwrite", action="store_true", help="replace the results of a different job")
    parser.add_argument("--scheduler", "--scheduler-file", help="a running Dask scheduler's address, or its file")
    for name in TLS:
        parser.add_argument(f"--{name.replace('_', '-')}", help="for a tls:// scheduler")
    parser.add_argument("--workers", type=int, help="start this many local workers (or wait for them)")
    parser.add_argument("--memory", help="each local worker's memory, such as 2GB")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def reading(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in READING if getattr(args, name) not in (None, False)}


def hold_out(data: Any, seed: int, by_class: bool) -> tuple[Any, Any]:
    """Three quarters of the bags and the rest, with each group on one side."""
    if data.labels is None:
        raise km.KmedistError("Name the column of labels with --label.")
    groups = np.arange(len(data)) if data.groups is None else data.groups
    by_groups = GroupShuffleSplit(1, test_size=0.25, random_state=seed)
    splitter = StratifiedGroupKFold(4, shuffle=True, random_state=seed) if by_class else by_groups
    try:
        train, test = next(splitter.split(groups, data.labels, groups))
    except ValueError as error:
        raise km.KmedistError(f"Cannot hold out a quarter of the bags ({error}). Use --predict.") from error
    return data[train], data[test]


def write(table: pd.DataFrame, path: str) -> None:
    write_bytes(table.to_parquet(index=False), path)
    print(f"Wrote {path}")


def write_figure(figure: "Figure", path: str, dpi: int) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi)
    write_bytes(image.getvalue(), path)


def write_bytes(content: bytes, path: str) -> None:
    location = Location.of(path)
    with storage_errors(location):
        location.write_bytes(content)


def run(job: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    run_program(lambda: _run_where_asked(job, parser.parse_args()))


def _run_where_asked(job: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kmedist").setLevel(logging.INFO)
    files = {theirs: getattr(args, ours) for ours, theirs in TLS.items() if getattr(args, ours)}
    options = {"workers": args.workers, "memory": args.memory, "security": Security(**files) if files else None}
    address = args.scheduler or dask.config.get("scheduler-address", None)
    on_cluster = any(each is not None for each in (address, *options.values()))
    with km.connect(address, **options) if on_cluster else nullcontext():
        job(args)
