"""Classify 10-D Gaussians with each embedding kernel under each level-2 kernel, and map how
parameters matter.

    python pipelines/experiments/gaussian_kernels.py -o out

The classes differ both in where their means lie and in how large their covariances are.
"""

import argparse
from itertools import product
from typing import Any, NamedTuple

import harness
import learners
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import wishart

import kmedist as km

DIMENSIONS = 10
SHIFT = 0.25
SPREADS = np.array([1.0, 1.3])
BAYES = "Bayes rule"
AXES = {
    "kernel_scale": ("embedding lengthscale ÷ median", [0.125, 0.25, 0.5, 1, 2, 4]),
    "level2_scale": ("level-2 lengthscale ÷ median", [0.125, 0.25, 0.5, 1, 2, 4]),
    "C": ("C", [0.1, 1, 10, 100, 1000, 10000]),
}
# Each heatmap's title, level 2, and parameters up and across. All have the RBF embedding.
MAPS = [
    ("linear level 2", None, "kernel_scale", "C"),
    ("RBF level 2, median embedding", "rbf", "level2_scale", "C"),
    ("RBF level 2, C = 10", "rbf", "kernel_scale", "level2_scale"),
]


class Plan(NamedTuple):
    """``train`` and ``test`` count the Gaussians of both classes."""

    runs: int = 20
    train: int = 200
    test: int = 1000
    scales: tuple[float, ...] = (0.25, 0.5, 1, 2, 4)
    map_step: int = 1


QUICK = Plan(runs=2, train=100, test=200, scales=(0.5,), map_step=3)


def sample(count: int, rng: np.random.Generator) -> tuple[km.Gaussians, float]:
    """Gaussians, and the accuracy on them of the rule that knows how they were drawn."""
    labels = np.arange(count) % 2
    means = rng.normal(SHIFT * (2 * labels[:, None] - 1), size=(count, DIMENSIONS))
    standard = wishart(DIMENSIONS, np.eye(DIMENSIONS) / DIMENSIONS).rvs(count, rng)
    covariances = SPREADS[labels, None, None] * standard
    traces = np.trace(covariances, axis1=1, axis2=2)[:, None]
    by_covariance = -DIMENSIONS / 2 * (traces / SPREADS + DIMENSIONS * np.log(SPREADS))
    log_odds = 2 * SHIFT * means.sum(axis=1) + np.diff(by_covariance)[:, 0]
    return km.Gaussians(means, covariances, labels=labels), 100 * np.mean((log_odds > 0) == labels)


def embedding_kernels(median: km.RBF, scales: tuple[float, ...]) -> dict[str, list[km.Kernel]]:
    """Each family's candidates.

    A polynomial's offset is a squared length, so it follows the same scales.
    """
    lengths = [scale * np.asarray(median.lengthscale).item() for scale in scales]
    polynomials: dict[str, list[km.Kernel]] = {
        f"polynomial {degree}": [km.Polynomial(degree, length**2) for length in lengths]
        for degree in (2, 3)
    }
    return {"linear": [km.Linear()], **polynomials, "RBF": [km.RBF(length) for length in lengths]}


def level2_searches(gram: km.Gram, scales: tuple[float, ...]) -> dict[str, km.SMMSearchCV]:
    offset = float(gram.self_kernels.mean())
    grids: dict[str, dict[str, list[Any]]] = {
        "linear": {"level2": [None]},
        "polynomial": {"level2": [km.Polynomial(2, offset * (2 * scale) ** 2) for scale in scales]},
        "RBF": {"level2": ["rbf"], "level2_scale": [2 * scale for scale in scales]},
    }
    return {
        name: km.SMMSearchCV(learners.machine(), grid, cv=learners.FOLDS)
        for name, grid in grids.items()
    }


def accuracies(
    train: km.Gaussians, test: km.Gaussians, families: Any, plan: Plan
) -> list[dict[str, Any]]:
    rows = []
    for family, kernels in families.items():
        # One Gram matrix serves every level 2. The searches share their folds, so their scores can
        # be compared.
        grams = [km.gram(train, kernel=kernel) for kernel in kernels]
        tried = [
            {name: each.fit(gram) for name, each in level2_searches(gram, plan.scales).items()}
            for gram in grams
        ]
        for level2 in tried[0]:
            best = int(np.argmax([searches[level2].best_score_ for searches in tried]))
            accuracy = 100 * tried[best][level2].score(km.gram(test, train, kernel=kernels[best]))
            rows.append(
                {
                    "embedding": family,
                    "level2": level2,
                    "accuracy": accuracy,
                    "kernel": str(kernels[best]),
                }
            )
    return rows


def sensitivity(train: km.Gaussians, median: km.RBF, step: int) -> list[dict[str, Any]]:
    rows = []
    for title, level2, *names in MAPS:
        grid = {"C": [10]} | {name: AXES[name][1][::step] for name in names}
        search = km.SMMSearchCV(
            learners.machine(median, level2), grid, cv=learners.FOLDS, scoring="accuracy"
        )
        results = search.fit(train).cv_results_
        for params, score in zip(results["params"], results["mean_test_score"], strict=True):
            rows.append({"map": title, "accuracy": 100 * score, **params})
    return rows


def one_run(run: int, plan: Plan, seed: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng([seed, run])
    (train, _) = sample(plan.train, rng)
    (test, ceiling) = sample(plan.test, rng)
    median = learners.median_rbf(np.asarray(train.means))
    rows = accuracies(train, test, embedding_kernels(median, plan.scales), plan)
    automatic = 100 * km.AutoSMMClassifier().fit(train).score(test)
    rows.append({"embedding": learners.AUTOMATIC, "accuracy": automatic})
    rows += [{"embedding": BAYES, "accuracy": ceiling}, *sensitivity(train, median, plan.map_step)]
    return [{"run": run} | row for row in rows]


def draw(runs: pd.DataFrame) -> Figure:
    figure = Figure((11, 3.7), layout="constrained")
    panels = figure.subplots(1, len(MAPS))
    for axes, (title, _, up, across) in zip(panels, MAPS, strict=True):
        table = runs[runs["map"] == title].pivot_table("accuracy", up, across)
        image = axes.imshow(table, origin="lower", vmin=50, vmax=90, aspect="auto")
        for i, j in product(*map(range, table.shape)):
            value = table.iat[i, j]
            axes.text(
                j, i, f"{value:.0f}", ha="center", va="center", color="k" if value > 72 else "w"
            )
        axes.set_xticks(range(table.shape[1]), [f"{each:g}" for each in table.columns])
        axes.set_yticks(range(table.shape[0]), [f"{each:g}" for each in table.index])
        axes.set(title=title, xlabel=AXES[across][0], ylabel=AXES[up][0])
    figure.colorbar(image, ax=panels, label="cross-validated accuracy (%)", pad=0.015)
    return figure


def experiment(args: argparse.Namespace) -> None:
    plan = QUICK if args.quick else Plan()
    runs = harness.repeat(one_run, [(run, plan, args.seed) for run in range(plan.runs)])
    table = harness.summary(
        harness.by_run(runs[runs["level2"].notna()], "accuracy", ["level2"], "embedding")
    )
    title = "Accuracy (%) for each embedding kernel"
    for name in (learners.AUTOMATIC, BAYES):
        accuracy = runs["accuracy"][runs["embedding"] == name]
        title += f". The {name} has {accuracy.mean():.1f} ± {accuracy.sem():.1f}"
    harness.report(
        args.output, "gaussian_kernels", runs, {title: table.rename_axis("level 2")}, draw(runs)
    )


if __name__ == "__main__":
    harness.run(experiment, harness.new_parser(__doc__))
