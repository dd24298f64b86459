"""Conditional quantiles of a curved, skewed response of 8 columns: beside a quantile forest, and on
small workers.
"""

import tempfile

import dask.array as da
import numpy as np
from dask import delayed

import kmedist as km
from benchmarks.measuring import best_time, header, row, small_cluster

LEVELS = np.arange(1, 20) / 20


def draw(n: int, seed: int) -> np.ndarray:
    """The response is the last column. Its mean is Friedman's first function."""
    rng = np.random.default_rng(seed)
    x = rng.random((n, 8), np.float32)
    mean = (
        10 * np.sin(np.pi * x[:, 0] * x[:, 1])
        + 20 * (x[:, 2] - 0.5) ** 2
        + 10 * x[:, 3]
        + 5 * x[:, 4]
    )
    return np.c_[x, mean + (0.5 + 2 * x[:, 5]) * rng.gamma(2, size=n)].astype(np.float32)


def loss(y: np.ndarray, quantiles: np.ndarray) -> str:
    errors = y[:, None] - quantiles
    return f"{np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean():.3f}"


def ours(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    model = km.ConditionalEmbedding().fit(train[:, :-1], train[:, -1])
    return model.predict_distribution(test[:, :-1]).quantile(LEVELS)


def forest(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    from quantile_forest import RandomForestQuantileRegressor

    model = RandomForestQuantileRegressor(
        100, min_samples_leaf=5, max_samples_leaf=None, max_features=0.5, n_jobs=-1
    )
    return model.fit(train[:, :-1], train[:, -1]).predict(test[:, :-1], LEVELS.tolist())


def on_small_workers() -> None:
    header("job", "time", "peak of a worker", "peak of the client")
    with tempfile.TemporaryDirectory() as folder:
        da.concatenate(
            [
                da.from_delayed(delayed(draw)(250_000, i), (250_000, 9), np.float32)
                for i in range(40)
            ]
        ).to_zarr(f"{folder}/rows")
        with small_cluster("fit 10 million rows from Zarr, then 19 quantiles at 1 million queries"):
            rows = da.from_zarr(f"{folder}/rows")
            test = draw(1_000_000, 100)
            quantiles = ours(rows, test)
    print(f"\nPinball loss {loss(test[:, 8], quantiles)}\n")


def main() -> None:
    on_small_workers()
    train = draw(1_000_000, 0)
    test = draw(100_000, 100)
    header("1 million rows, 100,000 queries, all cores", "time", "pinball loss")
    fast, quantiles = best_time(lambda: ours(train, test), 1)
    row("kmedist", f"{fast:.1f} s", loss(test[:, 8], quantiles))
    slow, quantiles = best_time(lambda: forest(train, test), 1)
    row("quantile forest", f"{slow:.1f} s, {slow / fast:.1f}× as long", loss(test[:, 8], quantiles))
