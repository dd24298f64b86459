"""What the pipelines share: flags for reading and for the cluster, and exit statuses.

Copy it along with them.

Each runs on threads by default, on a LocalCluster with --workers, and on your own cluster with
--scheduler, whose workers must all see the output folder.
"""

import argparse
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import dask
import fsspec
import numpy as np
import pandas as pd
from distributed import Security
from fsspec.implementations.local import LocalFileSystem
from sklearn.model_selection import GroupShuffleSplit, StratifiedGroupKFold

import kmedist as km

READING = [
    name for name in inspect.signature(km.read_bags).parameters if name not in ("source", "like")
]
# The reading options that take no value. The second also gives --no-compensate.
ACTIONS: dict[str, Any] = {"row_names": "store_true", "compensate": argparse.BooleanOptionalAction}
USER_ERROR = 2
DRIFT = 3
TRY_AGAIN = 75
WRONG_PATH = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)
TLS = {"tls_ca_file": "tls_ca_file", "tls_cert": "tls_client_cert", "tls_key": "tls_client_key"}


def new_parser(
    description: str | None, output: str | None, reads: bool = True
) -> argparse.ArgumentParser:
    """Make a parser with the shared flags. ``output`` is the help of -o, if there is an output."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if reads:
        parser.add_argument("data", help="a file, a folder or a quoted glob")
        for name in READING:
            parser.add_argument(
                f"--{name.replace('_', '-')}",
                action=ACTIONS.get(name, "store"),
                default=None,
                help="see kmedist.read_bags",
            )
    if output:
        parser.add_argument("-o", "--output", required=True, help=output)
        parser.add_argument(
            "--overwrite", action="store_true", help="replace the results of a different job"
        )
    parser.add_argument(
        "--scheduler", "--scheduler-file", help="a running Dask scheduler's address, or its file"
    )
    for name in TLS:
        parser.add_argument(f"--{name.replace('_', '-')}", help="for a tls:// scheduler")
    parser.add_argument(
        "--workers", type=int, help="start this many local workers (or wait for them)"
    )
    parser.add_argument("--memory", help="each local worker's memory, such as 2GB")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def reading(args: argparse.Namespace) -> dict[str, Any]:
    """Give the flags for reading that were set, as a reader's keyword arguments."""
    return {
        name: value for name, value in vars(args).items() if name in READING and value is not None
    }


def hold_out(data: Any, seed: int, by_class: bool) -> tuple[Any, Any]:
    """Split the bags into three quarters and the rest, with each group on one side.

    Windows of series give up their last quarter, since neighbours in time are alike.
    """
    if data.labels is None:
        raise km.KmedistError("Name the column of labels with --label.")
    if "window" in data.meta and (data.groups is None or len(set(data.groups)) < 4):
        is_late = data.meta["window"].rank(pct=True).to_numpy() > 0.75
        if 0 < is_late.sum() < len(data):
            return data[~is_late], data[is_late]
    groups = np.arange(len(data)) if data.groups is None else data.groups
    by_groups = GroupShuffleSplit(1, test_size=0.25, random_state=seed)
    splitter = StratifiedGroupKFold(4, shuffle=True, random_state=seed) if by_class else by_groups
    try:
        train, test = next(splitter.split(groups, data.labels, groups))
    except ValueError as error:
        raise km.KmedistError(
            f"Cannot hold out a quarter of the bags ({error}). Use --predict."
        ) from error
    return data[train], data[test]


def with_absent(predictions: pd.DataFrame, bags: km.Bags) -> pd.DataFrame:
    """Add a line, with the ``reason``, for each id of the files that gave no bag."""
    reasons = bags.summary["absent"] if bags.summary else {}
    if not reasons:
        return predictions
    absent = pd.DataFrame(reasons.items(), columns=["id", "reason"])
    return pd.concat([predictions.convert_dtypes(), absent], ignore_index=True)


def print_views(model: km.AutoSMMClassifier | km.AutoSMMRegressor) -> None:
    """Say what each view that has any weight sees."""
    print("The views that carried the weight:")
    for view in model.views_.query("weight >= 0.005").itertuples():
        print(f"{view.weight:6.0%}  {view.sees}")


def write(table: pd.DataFrame, name: str, args: argparse.Namespace) -> None:
    """Write a Parquet file in the output folder, unless that is one of the inputs."""
    path = f"{args.output}/{name}"
    flags = vars(args)
    given = [
        flags.get("data"),
        flags.get("predict"),
        flags.get("label_table"),
        *flags.get("more", ()),
    ]
    inputs = {file for pattern in given if pattern for file in _existing_files(pattern)}
    if inputs & _existing_files(path):
        raise km.KmedistError(
            f"The output {path} is an input, which would be lost. Choose another output folder."
        )
    filesystem, target = fsspec.url_to_fs(path)
    filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
    with filesystem.open(target, "wb") as file:
        table.to_parquet(file, index=False)
    print(f"Wrote {path}")


def _existing_files(pattern: str) -> set[object]:
    """Identify the files that a pattern names. A local one goes by its inode, as its links do."""
    filesystem, path = fsspec.url_to_fs(pattern)
    names = [path] if filesystem.exists(path) else filesystem.glob(path)
    if isinstance(filesystem, LocalFileSystem):
        return {(status.st_dev, status.st_ino) for status in map(os.stat, names)}
    return set(map(filesystem.unstrip_protocol, names))


def run(job: Callable[[argparse.Namespace], int | None], parser: argparse.ArgumentParser) -> None:
    """Parse the flags, connect to any cluster, run the job, and exit as the commands do.

    The job may return an exit status.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kmedist").setLevel(logging.INFO)
    files = {theirs: getattr(args, ours) for ours, theirs in TLS.items() if getattr(args, ours)}
    options = {
        "workers": args.workers,
        "memory": args.memory,
        "security": Security(**files) if files else None,
    }
    address = args.scheduler or dask.config.get("scheduler-address", None)
    on_cluster = any(each is not None for each in (address, *options.values()))
    try:
        with km.connect(address, **options) if on_cluster else nullcontext():
            status = job(args)
        sys.stdout.flush()
    except km.KmedistError as error:
        _fail(error, TRY_AGAIN if error.retryable else USER_ERROR)
    except WRONG_PATH as error:
        _fail(error, USER_ERROR)
    except OSError as error:
        # Stdout may be what is full, and Python would try it again at exit.
        with suppress(OSError):
            sys.stdout.close()
        _fail(error, TRY_AGAIN)
    if status:
        sys.exit(status)


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(status)
