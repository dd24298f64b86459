"""Compare each new period's rows with a stored reference, and say what has moved.

The first call stores the reference, and later ones can name that store:

python pipelines/watch_drift.py january.csv --more february.csv march.csv -o out --workers 4
python pipelines/watch_drift.py out/reference.zarr --more april.csv -o out

Each period gets a page, and tables of its columns and regions. With --bag and --time, a change in
the number of rows is drift too.
"""

import argparse
from pathlib import PurePosixPath

import common

import kmedist as km

LEVEL = 0.05


def stored_reference(args: argparse.Namespace) -> km.Bags:
    if PurePosixPath(args.data).name == "reference.zarr":
        if common.reading(args):
            raise km.KmedistError("The stored reference settles how files are read. Give no flag.")
        return km.load(args.data)
    options = common.reading(args)
    options.setdefault("missing", "impute")
    rows = km.read_bags(args.data, **options)
    path = f"{args.output}/reference.zarr"
    rows.save(path, overwrite=args.overwrite)
    return km.load(path)


def watch(args: argparse.Namespace) -> int:
    names = [PurePosixPath(period).name for period in args.more]
    if len(set(names)) < len(names):
        raise km.KmedistError("Results are named after the periods' files, so those must differ.")
    reference = stored_reference(args)
    unread = []
    has_drifted = False
    for period, name in zip(args.more, names, strict=True):
        try:
            # A path is read as the reference was, but keeps its own gaps and categories.
            result = km.compare(reference, period, random_state=args.seed)
        except km.KmedistError as error:
            if error.retryable:
                raise
            print(f"\n{period}: NOT COMPARED\n{error}")
            unread.append(period)
            continue
        print(f"\n{period}: {'DRIFT' if result.pvalue <= LEVEL else 'no drift'}\n{result}")
        has_drifted |= result.pvalue <= LEVEL
        result.save_report(f"{args.output}/{name}.html", overwrite=args.overwrite)
        common.write(result.columns, f"{name}.columns.parquet", args)
        common.write(result.regions, f"{name}.regions.parquet", args)
    if unread:
        raise km.KmedistError(f"Could not compare {', '.join(unread)}, for the reasons above.")
    return common.DRIFT if args.fail_on_drift and has_drifted else 0


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the reference and the results")
    parser.add_argument("--more", nargs="+", default=[], help="the new periods' files")
    parser.add_argument(
        "--fail-on-drift",
        action="store_true",
        help=f"exit with {common.DRIFT} if any period drifts",
    )
    common.run(watch, parser)
