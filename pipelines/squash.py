"""Squash a table that comes in shards, such as a file for each day, and merge the coresets.

    python pipelines/squash.py monday.csv --more tuesday.csv --size 1000 -o out --workers 4

Run it again with a further shard, and only that one is squashed.
"""

import argparse
import json

import common

import kmedist as km


def squash(args: argparse.Namespace) -> None:
    coresets = list[km.Coreset]()
    for number, shard in enumerate([args.data, *args.more]):
        first = coresets[0] if coresets else None
        store = f"{args.output}/shard-{number}.zarr"
        table = km.read_table(shard, like=first, **common.reading(args))
        coresets.append(
            km.squash_rows(
                table,
                args.size,
                like=first,
                store=store,
                overwrite=args.overwrite,
                random_state=args.seed,
            )
        )
    merged = (
        km.merge_coresets(coresets, args.size, random_state=args.seed) if args.more else coresets[0]
    )
    print(merged, json.dumps(merged.fidelity, indent=2), sep="\n")
    common.write(merged.to_frame(), "coreset.parquet", args)


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the stores and the results")
    parser.add_argument("--more", nargs="*", default=[], help="further shards")
    parser.add_argument("--size", type=int, required=True, help="the rows to keep")
    common.run(squash, parser)
