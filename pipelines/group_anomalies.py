"""Find bags that are unlike the rest, and the points that make them so.

python pipelines/group_anomalies.py flights.csv --bag plane -o out --workers 4
"""

import argparse

import common
import pandas as pd

import kmedist as km


def screen(args: argparse.Namespace) -> None:
    bags = km.read_bags(args.data, **common.reading(args))
    embeddings = km.embed(
        bags,
        store=f"{args.output}/embeddings.zarr",
        overwrite=args.overwrite,
        random_state=args.seed,
    )
    model = km.OneClassSMM(contamination=args.contamination, random_state=args.seed).fit(embeddings)
    model.save(f"{args.output}/model.zarr", overwrite=args.overwrite)

    scores = -model.decision_function(embeddings)
    table = pd.DataFrame({"id": bags.ids, "n_samples": bags.sizes, "score_anomaly": scores})
    table = table.sort_values("score_anomaly", ascending=False)
    # Ids come from the data, so repr spells out any control characters before a terminal sees them.
    print(table.head(10).to_string(index=False, formatters={"id": lambda name: repr(str(name))}))
    common.write(table, "scores.parquet", args)
    if (scores > 0).any():
        common.write(model.explain(bags[scores > 0], top=args.top).points, "points.parquet", args)


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the stores and the results")
    parser.add_argument(
        "--contamination", type=float, default=0.1, help="the share of bags to call anomalies"
    )
    parser.add_argument(
        "--top", type=int, default=5, help="how many points to list for each anomaly"
    )
    common.run(screen, parser)
