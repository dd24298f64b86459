"""How a fit went: its search, and its solver."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from kmedist.errors import OptionError, listing
from kmedist.plot.canvas import (
    COLOURS,
    GREY,
    annotated_cells,
    axes,
    legend,
    name_ticks,
    plain,
    position_of,
)
from kmedist.tasks.predictions import final_model


def tuning(
    search: Any, x: str | None = None, y: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """A heatmap of the held-out score over two parameters, each cell at the best of the others. The best is framed.

    Parameters
    ----------
    search : a fitted SMMSearchCV, or one of scikit-learn's searches
    x, y : str, optional
        By default C, and the first other parameter that varies.

    Examples
    --------
    >>> from kmedist import SMMClassifier, SMMSearchCV
    >>> y = np.arange(20) % 2
    >>> X = np.random.default_rng(0).normal(size=(20, 30, 2)) * (1 + y[:, None, None])
    >>> ax = tuning(SMMSearchCV(SMMClassifier(), {"kernel_scale": [0.5, 1], "C": [1, 10]}).fit(X, y))
    """
    if not hasattr(search, "cv_results_"):
        raise OptionError(f"tuning takes a fitted search, such as an SMMSearchCV, not {search!r}.")
    results = search.cv_results_
    scoring = "score" if "mean_test_score" in results else search.refit
    if f"mean_test_{scoring}" not in results:
        raise OptionError(
            "This search has several scores. Name the one that decides, with its refit=."
        )
    settings = {
        name[6:]: list(map(_as_key, each))
        for name, each in results.items()
        if name.startswith("param_")
    }
    if "C" in settings and len(set(settings["C"])) > 20:
        # An automatic path differs from one kernel to the next, so it is put on steps of half a decade.
        settings["C"] = [
            10 ** (round(2 * np.log10(c)) / 2) if isinstance(c, float) else c for c in settings["C"]
        ]
    varied = sorted(settings, key=lambda name: (len(set(settings[name])) < 2, name != "C"))
    x, y = (name and varied[position_of(name, varied, "parameter")] for name in (x, y))
    x = x or next((name for name in varied if name != y), None)
    y = y or next((name for name in varied if name != x), None)
    if x is None or x == y:
        raise OptionError(f"x and y must be two of the parameters, which are {listing(varied)}.")
    keys = [settings[y] if y else [""] * len(settings[x]), settings[x]]
    rows, columns = (
        sorted(set(each), key=lambda value: (isinstance(value, str), value)) for each in keys
    )
    scores = np.full((len(rows), len(columns)), np.nan)
    places = tuple(
        pd.Index(names, object).get_indexer(each)
        for names, each in zip((rows, columns), keys, strict=True)
    )
    np.fmax.at(scores, places, results[f"mean_test_{scoring}"])
    ax = axes(ax)
    image = ax.imshow(scores, cmap="viridis", origin="lower", aspect="auto")
    annotated_cells(ax, image, scores, ".2f" if np.nanmax(np.abs(scores)) < 10 else ".2g")
    i, j = (each[search.best_index_] for each in places)
    ax.fill(
        j + np.array([-0.5, 0.5, 0.5, -0.5]),
        i + np.array([-0.5, -0.5, 0.5, 0.5]),
        fill=False,
        ec=COLOURS[1],
        lw=2,
    )
    for axis, names in ((ax.yaxis, rows), (ax.xaxis, columns)):
        name_ticks(axis, [each if isinstance(each, str) else f"{each:.3g}" for each in names])
    scoring = search.scoring if isinstance(search.scoring, str) else scoring
    ax.figure.colorbar(image, ax=ax, label=f"held-out {scoring} (higher is better)")
    ax.set(xlabel=plain(x), ylabel=plain(y or ""))
    return ax


def _as_key(value: Any) -> Any:
    return (
        float(value)
        if isinstance(value, int | float | np.number) and not isinstance(value, bool)
        else str(value)
    )


def convergence(model: Any, *, ax: Axes | None = None) -> Axes:
    """A fitted SMM's ``duality_gaps_``, beside its tolerance. libsvm gives only the last.

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> x = np.random.default_rng(0).normal(size=(200, 2))
    >>> ax = convergence(SMMClassifier(solver="distributed", level2=None, C=1).fit(x, x[:, 0] > 0))
    """
    if not hasattr(model := final_model(model), "duality_gaps_"):
        raise OptionError(f"convergence takes a fitted support measure machine, not {model!r}.")
    ax, gaps = axes(ax), np.maximum(model.duality_gaps_, 1e-16)
    steps = np.arange(len(gaps)) if len(gaps) > 1 else [model.n_iter_]
    ax.semilogy(steps, gaps, "o-", color=COLOURS[0], markersize=4, label=f"{model.solver_} solver")
    ax.axhline(model.tol, color=GREY, linestyle="--", label="tolerance")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="iteration", ylabel="relative duality gap")
    legend(ax)
    return ax
