"""Wide bags whose made-up labels a few points decide."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

N_RAISED_GENES = 30


class Study(NamedTuple):
    """Bags, their labels of 0 and 1, and for each bag a mask of its key points."""

    bags: list[np.ndarray]
    labels: np.ndarray
    keys: list[np.ndarray]


def patches(usps: Path, seed: int, digit: int = 3, width: int = 768, n_bags: int = 120) -> Study:
    """Make slides of 250 to 650 patches, from the USPS digits in a folder.

    A patch is a digit, lifted to ``width`` features. A positive slide has 4 to 11 of ``digit``.
    """
    rng = np.random.default_rng(seed)
    table = np.vstack([np.loadtxt(path) for path in sorted(usps.iterdir())])
    digits = table[:, 0].astype(int)
    pixels = table[:, 1:] - table[:, 1:].mean(axis=0)
    features = np.maximum(pixels @ rng.normal(size=(256, width)) / 16, 0).astype(np.float32)
    # No key patch is in two slides, so none can be remembered from training.
    unused = list(rng.permutation(np.flatnonzero(digits == digit)))
    others = np.flatnonzero(digits != digit)
    study = Study([], np.arange(n_bags) % 2, [])
    for label in study.labels:
        odds = rng.dirichlet(np.full(10, 2.0))[digits[others]]
        rows = rng.choice(others, rng.integers(250, 650), p=odds / odds.sum(), replace=False)
        is_key = rng.permutation(len(rows)) < label * rng.integers(4, 12)
        rows[is_key] = [unused.pop() for _ in range(is_key.sum())]
        stain = rng.normal(0, 0.05, width).astype(np.float32)
        study.bags.append(features[rows] + stain)
        study.keys.append(is_key)
    return study


def genes(seed: int, n_genes: int = 2000, n_bags: int = 40, n_cells: int = 150) -> Study:
    """Simulate donors' log-normalised counts, in six types of cell.

    One state raises 30 genes. It is in 7% of the cells of the ill, and in 0.3% of the others'.
    """
    rng = np.random.default_rng(seed)
    profiles = np.exp(rng.normal(-1.5, 1.2, n_genes) + rng.normal(0, 0.5, (6, n_genes)))
    raised = rng.choice(n_genes, N_RAISED_GENES, replace=False)
    profiles[:, raised] = 1.0
    study = Study([], np.arange(n_bags) % 2, [])
    for label in study.labels:
        types = rng.choice(6, n_cells, p=rng.dirichlet(np.full(6, 10)))
        means = profiles[types] * np.exp(rng.normal(0, 0.15, n_genes))
        is_key = rng.random(n_cells) < (0.07 if label else 0.003)
        means[np.ix_(is_key, raised)] *= 4.3
        depths = np.exp(rng.normal(0, 0.3) + rng.normal(0, 0.35, (n_cells, 1)))
        counts = rng.poisson(means * depths)
        normalised = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
        study.bags.append(normalised.astype(np.float32))
        study.keys.append(is_key)
    return study
