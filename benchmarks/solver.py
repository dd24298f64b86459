"""A linear SMM on 100,000 × 512 bag embeddings; one thread a side."""

import warnings
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, row
from kmedist.solvers.matrix import BlockMatrix


def objective(model: Any, values: np.ndarray, signs: np.ndarray, c: float) -> float:
    coef = model.coef_[0]
    return (
        coef @ coef / 2 + c * np.maximum(0, 1 - signs * (values @ coef + model.intercept_[0])).sum()
    )


def labelled_embeddings() -> tuple[km.Embeddings, np.ndarray]:
    bags = gaussian_bags(100_000, 20, 8)
    spreads = bags.samples.reshape(len(bags), 20, 8).std(axis=1).mean(axis=1)
    signs = np.where(
        spreads + np.random.default_rng(1).normal(scale=0.15, size=len(bags)) > 1, 1, -1
    )
    return km.embed(bags, features=km.RandomFeatures(512)), signs


def rounds(fit: Any) -> int:
    """Passes over the matrix."""
    with mock.patch.object(BlockMatrix, "ask", autospec=True, side_effect=BlockMatrix.ask) as ask:
        fit()
    return ask.call_count


def main() -> None:
    embeddings, signs = labelled_embeddings()
    values = embeddings.values.compute()
    header("C", "kmedist", "rounds", "gap", "LinearSVC", "its excess objective", "speed-up")
    for c in (1, 100):
        fit = partial(km.SMMClassifier(calibrate=False, level2=None, C=c).fit, embeddings, signs)
        with one_thread(), warnings.catch_warnings():
            fast, ours = best_time(fit)
            warnings.simplefilter("ignore", ConvergenceWarning)
            slow, theirs = best_time(
                partial(LinearSVC(loss="hinge", C=c, random_state=0).fit, values, signs), 1
            )
        excess = objective(theirs, values, signs, c) / objective(ours, values, signs, c) - 1
        row(
            c,
            f"{fast:.1f} s",
            rounds(fit),
            f"{ours.duality_gap_:.0e}",
            f"{slow:.1f} s",
            f"{excess:+.1e}",
            f"{slow / fast:.1f}×",
        )
