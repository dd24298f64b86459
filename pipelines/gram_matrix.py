"""Write the exact Gram matrix between the bags of a long table to Zarr, and cross-validate an SMM on it.

    python pipelines/gram_matrix.py cells.parquet --bag person --label status -o gram.zarr --workers 4

It runs on threads by default, on a LocalCluster with --workers, and on your own cluster with
--scheduler, whose workers must all see the output. Run it again to resume.
"""

import argparse
import inspect
import logging
import sys
from contextlib import nullcontext

import kmedist as km

READING = [name for name in inspect.signature(km.read_bags).parameters if name not in ("source", "like")]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, a folder or a quoted glob")
    for name in READING:
        action = "store_true" if name == "row_names" else "store"
        parser.add_argument(f"--{name.replace('_', '-')}", action=action, help="see kmedist.read_bags")
    parser.add_argument("--kernel", default="rbf", help="rbf, laplacian, matern, linear or polynomial")
    parser.add_argument("--features", help="random or nystrom, for an approximate matrix")
    parser.add_argument("-o", "--output", required=True, help="the Zarr store to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the result of a different job")
    parser.add_argument("--scheduler", help="the address of a running Dask scheduler")
    parser.add_argument("--workers", type=int, help="start this many local workers (or wait for them)")
    parser.add_argument("--memory", help="each local worker's memory, such as 2GB")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def write_gram(args: argparse.Namespace) -> None:
    gram = km.gram(
        km.read_bags(args.data, **{name: getattr(args, name) for name in READING}),
        kernel=args.kernel,
        features=args.features,
        store=args.output,
        overwrite=args.overwrite,
        random_state=args.seed,
    )
    print(f"Wrote {gram} to {args.output}")
    if gram.labels is not None:
        print(km.evaluate(km.SMMClassifier(random_state=args.seed), gram, random_state=args.seed))


def main() -> None:
    args = parse()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kmedist").setLevel(logging.INFO)
    on_cluster = (args.scheduler, args.workers, args.memory) != (None, None, None)
    try:
        with km.connect(args.scheduler, workers=args.workers, memory=args.memory) if on_cluster else nullcontext():
            write_gram(args)
    except km.KmedistError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(75 if error.retryable else 2)


if __name__ == "__main__":
    main()
