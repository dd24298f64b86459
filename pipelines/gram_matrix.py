"""Write the exact Gram matrix between bags to Zarr, and cross-validate an SMM on it.

    python pipelines/gram_matrix.py cells.csv --bag person --label status -o gram.zarr --workers 4

Run it again to resume.
"""

import argparse

import common

import kmedist as km


def write_gram(args: argparse.Namespace) -> None:
    gram = km.gram(
        km.read_bags(args.data, **common.reading(args)),
        kernel=args.kernel,
        features=args.features,
        store=args.output,
        overwrite=args.overwrite,
        random_state=args.seed,
    )
    print(f"Wrote {gram} to {args.output}")
    if gram.labels is not None:
        print(km.evaluate(km.SMMClassifier(random_state=args.seed), gram, random_state=args.seed))


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "the Zarr store to write")
    parser.add_argument(
        "--kernel", default="rbf", help="rbf, laplacian, matern, linear or polynomial"
    )
    parser.add_argument("--features", help="random or nystrom, for an approximate matrix")
    common.run(write_gram, parser)
