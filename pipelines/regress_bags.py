"""Predict a number for each bag, with intervals: read, fit and store the automatic SMM, predict.

python pipelines/regress_bags.py households.csv --bag region --label turnout -o out --workers 4
"""

import argparse

import common
import pandas as pd

import kmedist as km


def regress(args: argparse.Namespace) -> None:
    data = km.read_bags(args.data, **common.reading(args))
    if args.predict:
        train = data
        test = km.read_bags(args.predict, like=data)
    else:
        train, test = common.hold_out(data, args.seed, by_class=False)

    model = km.AutoSMMRegressor(random_state=args.seed).fit(train)
    model.save(f"{args.output}/model.zarr", overwrite=args.overwrite)
    common.print_views(model)

    predictions = pd.DataFrame({"id": test.ids})
    shape = (len(test), -1)
    values = model.predict(test).reshape(shape)
    intervals = model.predict_interval(test, args.coverage).reshape(*shape, 2)
    for j, name in enumerate(model.outputs_):
        predictions[f"prediction_{name}"] = values[:, j]
        predictions[[f"lower_{name}", f"upper_{name}"]] = intervals[:, j]
    if test.labels is not None:
        print(f"R² on {len(test):,} held-out bags: {model.score(test):.3f}")
    if args.predict:
        predictions = common.with_absent(predictions, test)
    common.write(predictions, "predictions.parquet", args)


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the stores and the results")
    parser.add_argument(
        "--predict", help="a file of new bags; without it, a quarter of the data is held out"
    )
    parser.add_argument(
        "--coverage", type=float, default=0.9, help="the share that the intervals should cover"
    )
    common.run(regress, parser)
