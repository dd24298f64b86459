"""Draw the boundaries of an SVM on means, an augmented SVM and the SMM, on 2-D Gaussians with their
own covariances.

    python pipelines/experiments/boundaries.py -o out

The means lie on two noisy half-moons. In one setting the classes' covariances are alike, and in the
other they differ.
"""

import argparse
from itertools import product
from typing import Any, NamedTuple

import harness
import learners
import numpy as np
from learners import AUGMENTED, MEANS, SMM
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

import kmedist as km
import kmedist.plot

# For each class, the range of the standard deviations along a Gaussian's own axes.
SETTINGS = {"alike": [(0.05, 0.5), (0.05, 0.5)], "differ by class": [(0.05, 0.25), (0.2, 0.5)]}


class Plan(NamedTuple):
    """``train`` and ``test`` count the Gaussians of both classes."""

    runs: int = 30
    train: int = 60
    test: int = 2000
    draws: int = 30
    scales: tuple[float, ...] = learners.SCALES


QUICK = Plan(runs=2, test=300, draws=5, scales=(0.25, 0.5))


def sample(count: int, setting: str, rng: np.random.Generator) -> tuple[km.Gaussians, np.ndarray]:
    """Gaussians, and the square roots of their covariances."""
    means, labels = make_moons(count, noise=0.3, random_state=rng.integers(2**31))
    low, high = np.array(SETTINGS[setting])[labels].T
    angles = rng.uniform(0, np.pi, count)
    turns = np.array(
        [[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]
    ).transpose(2, 0, 1)
    roots = turns * rng.uniform(low, high, (2, count)).T[:, None]
    return km.Gaussians(means, roots @ roots.mT, labels=labels), roots


def contest(
    run: int, setting: str, plan: Plan, seed: int
) -> tuple[km.Gaussians, dict[str, Any], list[Any]]:
    """The training Gaussians, each learner's fitted search, and its results."""
    rng = np.random.default_rng([seed, run])
    (train, roots) = sample(plan.train, setting, rng)
    (test, _) = sample(plan.test, setting, rng)
    means = np.asarray(train.means)
    labels = np.asarray(train.labels)
    draws = means[:, None] + rng.normal(size=(plan.train, plan.draws, 2)) @ roots.mT
    views = {
        MEANS: (
            learners.as_rows(means, labels),
            learners.as_rows(np.asarray(test.means), np.asarray(test.labels)),
        ),
        # Given a Gaussian, it returns the exact mean of its points' scores.
        AUGMENTED: (learners.as_points(draws, labels), test),
        SMM: (train, test),
    }
    # A small round off the record, so that no learner pays for loading the compiled loops.
    for seen, unseen in views.values():
        learners.machine(km.RBF(1.0)).fit(seen[:: len(seen) // plan.train]).predict(unseen[:2])
    models = {name: learners.search(means, plan.scales) for name in views}
    case = {"run": run, "covariances": setting}
    return (
        train,
        models,
        [case | {"learner": name} | learners.judge(models[name], *views[name]) for name in views],
    )


def one_run(run: int, setting: str, plan: Plan, seed: int) -> list[dict[str, Any]]:
    return contest(run, setting, plan, seed)[-1]


def draw(plan: Plan, seed: int) -> Figure:
    """The first run. Its models are fitted again here, so that none has to travel from a worker."""
    figure = Figure((11, 6), layout="constrained")
    for panels, setting in zip(
        figure.subplots(2, 3, sharex="row", sharey="row"), SETTINGS, strict=True
    ):
        train, models, rows = contest(0, setting, plan, seed)
        for axes, row in zip(panels, rows, strict=True):
            kmedist.plot.decision_boundary(models[row["learner"]], train, ax=axes)
            axes.set(title=f"{row['learner']}: {row['accuracy']:.1f}%", xlabel="", ylabel="")
            legend = axes.get_legend()
            if legend:
                legend.remove()
        panels[0].set_ylabel(f"covariances {setting}", fontsize="large")
    return figure


def experiment(args: argparse.Namespace) -> None:
    plan = QUICK if args.quick else Plan()
    runs = harness.repeat(
        one_run, [(*case, plan, args.seed) for case in product(range(plan.runs), SETTINGS)]
    )
    tables = {
        "Accuracy (%)": harness.summary(
            learners.with_gains(harness.by_run(runs, "accuracy", ["covariances"]))
        ),
        "CPU seconds to search and fit": harness.summary(
            harness.by_run(runs, "train_seconds", ["covariances"]), 2
        ),
    }
    harness.report(args.output, "boundaries", runs, tables, draw(plan, args.seed))


if __name__ == "__main__":
    harness.run(experiment, harness.new_parser(__doc__))
