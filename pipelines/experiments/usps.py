"""Tell pairs of USPS digits apart, with each image a bag of scaled, translated or rotated copies of
itself.

    python pipelines/experiments/usps.py usps -o out

The folder holds zip.train.gz and zip.test.gz, unpacked or not, from the site of The Elements of
Statistical Learning: https://hastie.su.domains/ElemStatLearn/datasets/zip.train.gz, and zip.test.gz
beside it.
"""

import argparse
import gzip
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import harness
import learners
import numpy as np
import pandas as pd
from learners import AUGMENTED, MEANS, SMM
from matplotlib.figure import Figure
from scipy.ndimage import map_coordinates

import kmedist as km

SIDE = 16
ORIGINALS = "SVM on originals"
COLORS = learners.COLORS | {ORIGINALS: "0.45"}
TRANSFORMS = ("scaling", "translation", "rotation")
# Images and labels; and those with each image's copies.
Digits = tuple[np.ndarray, np.ndarray]
Copied = tuple[np.ndarray, np.ndarray, np.ndarray]


class Plan(NamedTuple):
    """``train`` and ``test`` count the images of each digit."""

    runs: int = 5
    pairs: tuple[tuple[int, int], ...] = ((1, 8), (3, 4), (3, 8), (6, 9))
    copies: tuple[int, ...] = (10, 20, 30)
    train: int = 30
    test: int = 100
    scales: tuple[float, ...] = (0.5, 1, 2, 4)


QUICK = Plan(runs=2, pairs=((3, 8),), copies=(3, 6), train=9, test=15, scales=(1, 2))


def read(folder: Path, name: str, digits: Any, fewest: int) -> Digits:
    """Images with ink from 0 to 1, and their digits."""
    path = next((each for each in (folder / f"{name}.gz", folder / name) if each.is_file()), None)
    if path is None:
        raise km.KmedistError(f"There is no {name}.gz in {folder}. See --help for where to get it.")
    try:
        rows = np.loadtxt(path, np.float32, ndmin=2)
        images = (rows[:, 1:].reshape(len(rows), SIDE, SIDE) + 1) / 2
        labels = rows[:, 0].astype(int)
    except (ValueError, gzip.BadGzipFile, EOFError) as error:
        raise km.KmedistError(
            f"Each line of {path} should be a digit and 256 values ({error})."
        ) from error
    scarce = [digit for digit in np.unique(digits) if (labels == digit).sum() < fewest]
    if scarce:
        raise km.KmedistError(f"{path} has fewer than {fewest} images of the digit {scarce[0]}.")
    return images, labels


def choose(digits: Digits, pair: tuple[int, int], count: int, rng: np.random.Generator) -> Digits:
    images, labels = digits
    rows = np.concatenate(
        [rng.choice(np.flatnonzero(labels == digit), count, replace=False) for digit in pair]
    )
    return images[rows], labels[rows]


def virtual(image: np.ndarray, transform: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, 256) random copies, transformed about the image's centre."""
    centre = (SIDE - 1) / 2
    y, x = np.indices(image.shape).reshape(2, 1, -1) - centre
    a, b = rng.normal(size=(2, count, 1))
    if transform == "scaling":
        y = y * np.exp(0.3 * a)
        x = x * np.exp(0.3 * b)
    elif transform == "translation":
        y = y + 2 * a
        x = x + 2 * b
    else:
        cos = np.cos(np.pi / 4 * a)
        sin = np.sin(np.pi / 4 * a)
        y, x = cos * y - sin * x, sin * y + cos * x
    return map_coordinates(image, [y + centre, x + centre], order=1, mode="grid-constant")


def views(originals: np.ndarray, copies: np.ndarray, labels: np.ndarray) -> dict[str, km.Bags]:
    bags = km.Bags.from_arrays(list(copies), labels=labels)
    rows = {ORIGINALS: originals.reshape(len(labels), -1), MEANS: copies.mean(axis=1)}
    return {name: learners.as_rows(each, labels) for name, each in rows.items()} | {
        AUGMENTED: bags,
        SMM: bags,
    }


def compare(
    train: Copied, test: Copied, count: int, scales: tuple[float, ...]
) -> list[dict[str, Any]]:
    seen, unseen = (
        views(images, copies[:, :count], labels) for images, labels, copies in (train, test)
    )
    # The augmented SVM trains on the copies one by one, and scores a test bag by the mean over its
    # copies.
    seen[AUGMENTED] = learners.as_points(train[2][:, :count], train[1])
    return [
        {"copies": count, "learner": name}
        | learners.judge(learners.search(np.asarray(bags.samples), scales), bags, unseen[name])
        for name, bags in seen.items()
    ]


def one_run(
    train: Digits, test: Digits, case: dict[str, Any], plan: Plan, seed: list[int]
) -> list[dict[str, Any]]:
    rng = np.random.default_rng(seed)
    seen, unseen = (
        (
            images,
            labels,
            np.array(
                [virtual(image, case["transform"], max(plan.copies), rng) for image in images]
            ),
        )
        for images, labels in (train, test)
    )
    # A small round off the record, so that no learner pays for loading the compiled loops.
    compare(seen, seen, 2, (1,))
    return [
        case | row for count in plan.copies for row in compare(seen, unseen, count, plan.scales)
    ]


def draw(runs: pd.DataFrame) -> Figure:
    def lines(axes: Any, part: pd.DataFrame, value: str) -> None:
        groups = harness.by_run(part, value, ["copies"]).groupby("copies")
        mean = groups.mean()
        error = groups.sem()
        for place, name in enumerate(mean):
            style = {
                "color": COLORS[name],
                "linestyle": "--" if name == ORIGINALS else "-",
                "markersize": 4,
            }
            x = mean.index + 0.02 * np.ptp(mean.index) * (place - 1.5)
            axes.errorbar(
                x, mean[name], error[name], marker="o", elinewidth=0.8, label=name, **style
            )
        axes.set_xticks(mean.index)
        axes.spines[["top", "right"]].set_visible(False)

    pairs = runs["pair"].unique()
    figure = Figure((3.6 + 1.9 * len(pairs), 6.4), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(1 + 1.9 * len(pairs), 2.6))[
        0
    ]
    grid = left.subplots(len(TRANSFORMS), len(pairs), sharex=True, sharey="row", squeeze=False)
    for (i, transform), (j, pair) in product(enumerate(TRANSFORMS), enumerate(pairs)):
        lines(
            grid[i, j], runs[(runs["transform"] == transform) & (runs["pair"] == pair)], "accuracy"
        )
        grid[0, j].set_title(pair)
        grid[i, 0].set_ylabel(f"{transform}\naccuracy (%)")
    for axes, (value, title) in zip(
        right.subplots(2, sharex=True),
        {"train_seconds": "search and fit", "test_seconds": "test"}.items(),
        strict=True,
    ):
        lines(axes, runs, value)
        axes.set(title=title, ylabel="CPU seconds", ylim=0)
    for part in (left, right):
        part.supxlabel("virtual examples per image", fontsize="medium")
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def tabulate(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    def accuracy(*rows: str) -> pd.DataFrame:
        return harness.summary(learners.with_gains(harness.by_run(runs, "accuracy", list(rows))))

    return {
        "Accuracy (%), over all pairs": accuracy("transform", "copies"),
        "Accuracy (%), over all numbers of copies": accuracy("transform", "pair"),
        "CPU seconds to search and fit": harness.summary(
            harness.by_run(runs, "train_seconds", ["copies"]), 3
        ),
        "CPU seconds to test": harness.summary(harness.by_run(runs, "test_seconds", ["copies"]), 3),
    }


def experiment(args: argparse.Namespace) -> None:
    plan = QUICK if args.quick else Plan()
    cases = []
    train = read(args.data, "zip.train", plan.pairs, plan.train)
    test = read(args.data, "zip.test", plan.pairs, plan.test)
    for run, pair in product(range(plan.runs), plan.pairs):
        rng = np.random.default_rng([args.seed, run, *pair])
        chosen = choose(train, pair, plan.train, rng), choose(test, pair, plan.test, rng)
        for number, transform in enumerate(TRANSFORMS, 1):
            case = {"run": run, "pair": f"{pair[0]}–{pair[1]}", "transform": transform}
            cases.append((*chosen, case, plan, [args.seed, run, *pair, number]))
    runs = harness.repeat(one_run, cases)
    harness.report(args.output, "usps", runs, tabulate(runs), draw(runs))


if __name__ == "__main__":
    harness.run(
        experiment, harness.new_parser(__doc__, "a folder with zip.train.gz and zip.test.gz")
    )
