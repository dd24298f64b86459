"""Classify bags: read, embed their views to Zarr, fit the automatic SMM, and predict other bags.

    python pipelines/classify_bags.py cells.parquet --bag person --label status -o out --workers 4

Run it again to resume.
"""

import argparse

import common
import pandas as pd

import kmedist as km


def classify(args: argparse.Namespace) -> None:
    data = km.read_bags(args.data, **common.reading(args))
    if args.predict:
        train = data
        test = km.read_bags(args.predict, like=data)
    else:
        train, test = common.hold_out(data, args.seed, by_class=True)

    store = f"{args.output}/embeddings.zarr"
    views = km.embed(
        train, features="views", store=store, overwrite=args.overwrite, random_state=args.seed
    )
    model = km.AutoSMMClassifier(random_state=args.seed)
    test_data: km.Bags | km.Embeddings
    try:
        test_data = km.embed(test, like=model.fit(views))
    except km.KmedistError as error:
        if error.retryable:
            raise
        # Where size would pass for a signal, the model must thin the bags, and views are too late.
        model.fit(train)
        test_data = test
    model.save(f"{args.output}/model.zarr", overwrite=args.overwrite)
    common.print_views(model)

    predictions = pd.DataFrame({"id": test.ids, "prediction": model.predict(test_data)})
    scores = model.decision_function(test_data).reshape(len(test), -1)
    predictions[[f"score_{name}" for name in model.classes_[-scores.shape[1] :]]] = scores
    if test.labels is not None:
        predictions.insert(1, "label", test.labels)
        print(f"Accuracy on {len(test):,} held-out bags: {model.score(test_data):.3f}")
    if args.predict:
        predictions = common.with_absent(predictions, test)
    common.write(predictions, "predictions.parquet", args)


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the stores and the results")
    parser.add_argument(
        "--predict", help="a file of new bags; without it, a quarter of the data is held out"
    )
    common.run(classify, parser)
