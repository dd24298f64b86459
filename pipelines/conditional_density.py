"""Learn how a response is distributed at each row, and plot its density along one column.

    python pipelines/conditional_density.py geyser.csv --columns waiting --label duration -o out

With several columns, the others stay at their medians.
"""

import argparse
from typing import Any

import common
import fsspec
import numpy as np
from matplotlib.figure import Figure

import kmedist as km

MAX_SHOWN = 2000


def learn(args: argparse.Namespace) -> None:
    table: Any = km.read_table(args.data, **common.reading(args))
    if table.labels is None or table.labels.ndim > 1:
        raise km.KmedistError("Name one response with --label.")
    along = args.along or table.columns[0]
    if along not in table.columns:
        raise km.KmedistError(f"--along must be one of {', '.join(table.columns)}.")
    model = km.ConditionalEmbedding(random_state=args.seed).fit(table)
    model.save(f"{args.output}/model.zarr", overwrite=args.overwrite)
    print(f"{model.kernel_}, ε = {model.regularization_:.2g}, detrend = {model.detrend_}")

    step = len(table) // MAX_SHOWN + 1
    column = table.columns.index(along)
    x = np.asarray(table.values[::step])
    y = np.asarray(table.labels[::step])
    queries = np.tile(np.median(x, axis=0), (200, 1))
    queries[:, column] = xs = np.linspace(x[:, column].min(), x[:, column].max(), 200)
    ys = np.linspace(y.min() - 0.1 * np.ptp(y), y.max() + 0.1 * np.ptp(y), 200)
    distributions = model.predict_distribution(queries)
    density = distributions.pdf(ys)

    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    left.pcolormesh(
        xs, ys, (density / density.max(axis=1, keepdims=True)).T, cmap="Blues", vmax=1.3
    )
    left.plot(x[:, column], y, "k.", markersize=3)
    left.plot(xs, distributions.quantile([0.05, 0.95]), color="0.3", linewidth=1, linestyle="--")
    left.set(
        xlabel=along,
        ylabel=args.label,
        title="Density, scaled at each x, with the 5% and 95% quantiles",
    )
    for i, color in zip((20, 100, 150), ("C1", "C2", "C3"), strict=True):
        left.axvline(xs[i], color=color, linewidth=1)
        right.plot(density[i], ys, color=color, label=f"{along} = {xs[i]:.3g}")
    right.set(xlabel="density")
    right.legend()
    with fsspec.open(f"{args.output}/density.png", "wb") as file:
        figure.savefig(file, format="png", dpi=120)
    print(f"Wrote {args.output}/density.png")


if __name__ == "__main__":
    parser = common.new_parser(__doc__, "a folder for the model and the plot")
    parser.add_argument("--along", help="the column to plot along; by default the first")
    common.run(learn, parser)
