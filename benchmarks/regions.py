"""How well the first region of ``compare`` matches the planted points of the arena's planted sets.

KMEDIST_DATA names a folder with arena/.
"""

import os
from pathlib import Path

import numpy as np
from scipy import spatial

import kmedist as km
from benchmarks.arena import read_set
from benchmarks.measuring import header, row
from benchmarks.planted import FIRST_SURELY_ORDINARY


def planted_points(bags: km.Bags) -> np.ndarray:
    """Which rows are planted is not recorded, but they come first in a bag, and lie close together.

    A planted bag's first row surely is. So are the next, for as long as they lie within twice the
    radius of those first rows.
    """
    points = bags.samples / bags.samples.std(axis=0)
    starts = bags.offsets[:-1][bags.labels == 1]
    seeds = points[starts]
    reach = 2 * spatial.distance.cdist(seeds, [seeds.mean(axis=0)]).max()
    is_planted = np.zeros(len(points), bool)
    for start in starts:
        rows = slice(start, start + FIRST_SURELY_ORDINARY)
        is_near = np.linalg.norm(points[rows] - seeds.mean(axis=0), axis=1) <= reach
        is_planted[rows] = np.logical_and.accumulate(is_near)
    return is_planted


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    header("set", "planted", "regions", "p", "of the planted in it", "of it planted")
    for path in sorted(Path(folder, "arena").glob("planted_*")):
        bags, _ = read_set(path)
        result = km.compare(bags)
        is_planted = planted_points(bags)
        is_inside = result.assign(bags)["region"].to_numpy() == 1
        row(
            path.name,
            f"{is_planted.sum() / bags.sizes[bags.labels == 1].sum():.2%}",
            len(result.regions),
            result.regions["pvalue"][0],
            f"{is_inside[is_planted].mean():.1%}",
            f"{is_planted[is_inside].mean():.1%}",
        )
