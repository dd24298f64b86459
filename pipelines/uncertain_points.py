"""Learn from values with error bars, and see whether the errors help.

    python pipelines/uncertain_points.py stars.csv --errors u=sig_u,g=sig_g --label kind -o out

Each row is a Gaussian. The automatic SMM is cross-validated beside an SVM that ignores the errors
and one that is trained on points drawn from them. It is then fitted to all the rows.
"""

import argparse

import common

import kmedist as km


def learn(args: argparse.Namespace) -> None:
    errors = dict(pair.partition("=")[::2] for pair in args.errors.split(","))
    gaussians = km.read_gaussians(args.data, errors=errors, **common.reading(args))
    kind = km.AutoSMMRegressor if args.task == "regression" else km.AutoSMMClassifier
    model = kind(random_state=args.seed)

    evaluation = km.evaluate(
        model, gaussians, baselines=["svm_on_means", "augmented_svm"], random_state=args.seed
    )
    print(evaluation)
    model.fit(gaussians).save(f"{args.output}/model.zarr", overwrite=args.overwrite)
    common.write(evaluation.predictions, "predictions.parquet", args)


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the stores and the results")
    parser.add_argument(
        "--errors",
        required=True,
        help="VALUE=ERROR,...: each value's column of standard deviations",
    )
    parser.add_argument(
        "--task", choices=["classification", "regression"], default="classification"
    )
    common.run(learn, parser)
