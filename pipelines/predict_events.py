"""Predict from events: store new rows, judge and fit a model, and score every entity as of a time.

    python pipelines/predict_events.py 'orders/*.parquet' --bag customer --time ordered \\
        --label-table churn.csv --label churned --cutoff as_of --gap 60D \\
        --predict-at 2025-01-01 -o out --workers 4

Run it again when more files have come: only their rows are added to the store. Once the labels or
the rows before their cut-offs have changed, that takes --overwrite.
"""

import argparse

import common
import fsspec
import pandas as pd

import kmedist as km

# These options cut and label bags. The others say how the files are read.
CUTTING = ("cutoff", "lookback", "label_table", "label", "label_key", "group", "bag_weight")


def predict_events(args: argparse.Namespace) -> None:
    if not (args.time and args.label_table and args.label):
        raise km.KmedistError("Give --time, --label-table and --label.")
    reading = common.reading(args)
    cutting = {name: reading.pop(name) for name in CUTTING if name in reading}
    store = f"{args.output}/events.zarr"
    filesystem, path = fsspec.url_to_fs(store)
    earlier = km.load(store) if filesystem.exists(f"{path}/zarr.json") else None
    km.read_bags(args.data, **reading, like=earlier).save(store, append=True)

    bags = km.read_bags(store, **cutting)
    kind = km.AutoSMMRegressor if args.regression else km.AutoSMMClassifier
    model = kind(random_state=args.seed)
    evaluation = km.evaluate(model, bags, gap=args.gap, random_state=args.seed)
    print(evaluation)
    evaluation.save_report(f"{args.output}/report.html", overwrite=True)
    model.fit(bags).save(f"{args.output}/model.zarr", overwrite=args.overwrite)

    today = km.read_bags(store, cutoff=args.predict_at, like=model)
    predictions = pd.DataFrame({args.bag: today.ids, "prediction": model.predict(today)})
    if isinstance(model, km.AutoSMMClassifier):
        names = [f"probability_{name}" for name in model.classes_]
        predictions[names] = model.predict_proba(today)
    common.write(predictions, "predictions.parquet", args)


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the stores and the results")
    parser.add_argument("--gap", help="how long a label takes to be known, such as 60D")
    parser.add_argument("--predict-at", help="the new cut-off; without it, the end of the data")
    parser.add_argument("--regression", action="store_true", help="the label is a quantity")
    common.run(predict_events, parser)
