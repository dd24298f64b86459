"""Classify photographs of scenes as weighted bags of codewords, beside SVMs on their histograms.

    python pipelines/experiments/scenes.py scenes -o out

The folder holds a folder of images for each class, at any depth. Folders of one name are pooled,
whatever their case, and each run draws its own split. The manual uses bedroom, kitchen, livingroom
and office from the fifteen scene categories of Lazebnik, Schmid and Ponce (2006):
http://www-cvr.ai.uiuc.edu/ponce_grp/data/scene_categories/scene_categories.zip
"""

import argparse
from typing import Any, NamedTuple

import dask
import harness
import learners
import numpy as np
import pandas as pd
import patches
from learners import MEANS
from matplotlib.figure import Figure
from sklearn.cluster import MiniBatchKMeans

import kmedist as km

HISTOGRAMS = "SVM on histograms"
ROOTS = "SVM on √histograms"
LINEAR = "linear SMM"
NONLINEAR = "nonlinear SMM"
COLORS = {
    MEANS: learners.COLORS[MEANS],
    LINEAR: "#56b4e9",
    NONLINEAR: learners.COLORS[learners.SMM],
}
PATCHES_PER_IMAGE = 100


class Plan(NamedTuple):
    """``train`` counts the images of each class; the rest are for testing."""

    runs: int = 10
    train: int = 100
    words: int = 1000
    scales: tuple[float, ...] = learners.SCALES
    level2_scales: tuple[float, ...] = (0.5, 1, 2, 4)


QUICK = Plan(runs=2, train=9, words=32, scales=(0.5, 1), level2_scales=(1,))


def describe(files: list[bytes]) -> list[np.ndarray]:
    return [patches.describe(file) for file in files]


def codebook(images: list[np.ndarray], words: int, rng: np.random.Generator) -> MiniBatchKMeans:
    drawn = np.concatenate([rng.choice(image, PATCHES_PER_IMAGE) for image in images]).astype(
        np.float32
    )
    return MiniBatchKMeans(
        words, init="random", n_init=1, batch_size=4096, random_state=rng.integers(2**31)
    ).fit(drawn)


def one_run(
    run: int, batches: list[list[np.ndarray]], labels: np.ndarray, plan: Plan, seed: int
) -> list[Any]:
    rng = np.random.default_rng([seed, run])
    images = [image for batch in batches for image in batch]
    train = np.concatenate(
        [
            rng.permutation(np.flatnonzero(labels == each))[: plan.train]
            for each in np.unique(labels)
        ]
    )
    test = np.setdiff1d(np.arange(len(labels)), train)
    book = codebook([images[i] for i in train], plan.words, rng)
    counts = np.array(
        [
            np.bincount(book.predict(image.astype(np.float32)), minlength=plan.words)
            for image in images
        ]
    )
    histograms = counts / counts.sum(axis=1, keepdims=True)
    words = book.cluster_centers_

    rows = {MEANS: histograms @ words, HISTOGRAMS: histograms, ROOTS: np.sqrt(histograms)}
    entries = {
        name: (learners.search(each[train], plan.scales), learners.as_rows(each, labels))
        for name, each in rows.items()
    }
    bags = km.Bags.from_counts(counts, words, labels=labels)
    entries[LINEAR] = learners.search(words, plan.scales), bags
    entries[NONLINEAR] = learners.search(words, plan.scales, plan.level2_scales), bags
    entries[learners.AUTOMATIC] = km.AutoSMMClassifier(), bags
    return [
        {"run": run, "learner": name} | learners.judge(model, data[train], data[test])
        for name, (model, data) in entries.items()
    ]


def draw(wide: pd.DataFrame) -> Figure:
    figure = Figure((7.5, 3), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(wide):
        values = wide[name]
        color = COLORS.get(name, "0.35")
        axes.plot(values, np.full(len(values), place + 0.22), "|", color=color, alpha=0.6)
        axes.errorbar(values.mean(), place, xerr=values.sem(), fmt="o", color=color, capsize=3)
        axes.text(
            values.mean(), place - 0.18, f"{values.mean():.1f}", ha="center", fontsize="small"
        )
    axes.set_yticks(range(wide.shape[1]), wide.columns)
    axes.set(
        xlabel="test accuracy (%): mean ± standard error, and each split",
        ylim=(wide.shape[1] - 0.5, -0.6),
    )
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def tabulate(runs: pd.DataFrame) -> pd.DataFrame:
    baseline = runs["run"].map(runs[runs["learner"] == HISTOGRAMS].set_index("run")["accuracy"])
    columns = {
        "accuracy (%)": runs["accuracy"],
        "gain over histograms": runs["accuracy"] - baseline,
        "CPU seconds to search and fit": runs["train_seconds"],
    }
    return harness.summary(pd.DataFrame(columns).set_index([runs["learner"], runs["run"]]))


def experiment(args: argparse.Namespace) -> None:
    plan = QUICK if args.quick else Plan()
    (files, labels) = patches.read(args.data)
    names, sizes = np.unique(labels, return_counts=True)
    if sizes.min() <= plan.train:
        raise km.KmedistError(
            f"Each class needs over {plan.train} images, "
            f"but {names[sizes.argmin()]} has {sizes.min()}."
        )
    # The runs share these tasks, so each image is described once, on a worker.
    batches = [
        dask.delayed(describe)(files[start : start + 50]) for start in range(0, len(files), 50)
    ]
    runs = harness.repeat(
        one_run, [(run, batches, labels, plan, args.seed) for run in range(plan.runs)]
    )
    tables = {f"{len(labels)} images of {', '.join(names)}": tabulate(runs)}
    harness.report(args.output, "scenes", runs, tables, draw(harness.by_run(runs, "accuracy", [])))


if __name__ == "__main__":
    harness.run(
        experiment, harness.new_parser(__doc__, "a folder with a folder of images for each class")
    )
