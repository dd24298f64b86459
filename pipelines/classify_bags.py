"""Classify bags from a long table: read, embed to Zarr, fit an SMM, and predict held-out or new bags.

    python pipelines/classify_bags.py cells.parquet --bag person --label status -o out --workers 4

It runs on threads by default, on a LocalCluster with --workers, and on your own cluster with
--scheduler, whose workers must all see the output folder. Run it again to resume.
"""

import argparse
import inspect
import sys
from contextlib import nullcontext

import fsspec
import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

import kmedist as km

READING = [name for name in inspect.signature(km.read_bags).parameters if name not in ("source", "like")]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, a folder or a quoted glob")
    for name in READING:
        action = "store_true" if name == "row_names" else "store"
        parser.add_argument(f"--{name.replace('_', '-')}", action=action, help="see kmedist.read_bags")
    parser.add_argument("--predict", help="a file of new bags; without it, a quarter of the data is held out")
    parser.add_argument("-o", "--output", required=True, help="a folder for the stores and predictions.parquet")
    parser.add_argument("--overwrite", action="store_true", help="replace the results of a different job")
    parser.add_argument("--scheduler", help="the address of a running Dask scheduler")
    parser.add_argument("--workers", type=int, help="start this many local workers (or wait for them)")
    parser.add_argument("--memory", help="each local worker's memory, such as 2GB")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def classify(args: argparse.Namespace) -> None:
    train = km.read_bags(args.data, **{name: getattr(args, name) for name in READING})
    if train.labels is None:
        raise km.KmedistError("Name the column of labels with --label.")
    if args.predict:
        test = km.read_bags(args.predict, like=train)
    else:
        groups = np.arange(len(train)) if train.groups is None else train.groups
        try:
            splitter = StratifiedGroupKFold(4, shuffle=True, random_state=args.seed)
            train, test = (train[rows] for rows in next(splitter.split(groups, train.labels, groups)))
        except ValueError as error:
            raise km.KmedistError(f"Cannot hold out a quarter of the bags ({error}). Use --predict.") from error

    store = f"{args.output}/embeddings.zarr"
    embeddings = km.embed(train, store=store, overwrite=args.overwrite, random_state=args.seed)
    model = km.SMMClassifier(solver="distributed", random_state=args.seed).fit(embeddings)
    model.save(f"{args.output}/model.zarr", overwrite=args.overwrite)
    print(f"{embeddings}\nC = {model.C_:.3g}, duality gap {model.duality_gap_:.1e}")

    test_embeddings = km.embed(test, like=model)
    predictions = pd.DataFrame({"id": test.ids, "prediction": model.predict(test_embeddings)})
    scores = model.decision_function(test_embeddings).reshape(len(test), -1)
    predictions[[f"score_{name}" for name in model.classes_[-scores.shape[1] :]]] = scores
    if test.labels is not None:
        predictions.insert(1, "label", test.labels)
        print(f"Accuracy on {len(test):,} held-out bags: {model.score(test_embeddings):.3f}")
    with fsspec.open(f"{args.output}/predictions.parquet", "wb") as file:
        predictions.to_parquet(file, index=False)
    print(f"Wrote {args.output}/predictions.parquet")


def main() -> None:
    args = parse()
    on_cluster = (args.scheduler, args.workers, args.memory) != (None, None, None)
    try:
        with km.connect(args.scheduler, workers=args.workers, memory=args.memory) if on_cluster else nullcontext():
            classify(args)
    except km.KmedistError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(75 if error.retryable else 2)


if __name__ == "__main__":
    main()
