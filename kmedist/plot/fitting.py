"""Pictures of a fitted model: its search, its solver, and the columns that matter to it."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.base import BaseEstimator

from kmedist.errors import OptionError, listing
from kmedist.learn.auto_smm import AutoSMM
from kmedist.learn.kernel_smm import KernelSMM
from kmedist.learn.tasks import final_model
from kmedist.plot.canvas import (
    add_legend,
    annotate_heatmap,
    as_label,
    name_ticks,
    position_of,
    prepare_axes,
)
from kmedist.plot.colours import COLOURS, GREY

# A parameter's value as an axis shows it: a number, or else text.
Tick = float | str
MAX_VALUES_OF_C = 20
MAX_BARS = 12


@runtime_checkable
class FittedSearch(Protocol):
    """A fitted ``SMMSearchCV``, or one of scikit-learn's searches."""

    cv_results_: Mapping[str, Any]


def tuning(
    search: BaseEstimator, x: str | None = None, y: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a heatmap of the held-out score over two parameters, and frame the best setting.

    Each square shows the best score over all the other parameters.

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
    >>> search = SMMSearchCV(SMMClassifier(), {"kernel_scale": [0.5, 1], "C": [1, 10]})
    >>> ax = tuning(search.fit(X, y))
    """
    results = _results_of(search)
    score_name = "score" if "mean_test_score" in results else search.refit
    if f"mean_test_{score_name}" not in results:
        raise OptionError(
            "This search has several scores. Name the one that decides, with its refit=."
        )
    settings = _settings_tried(results)
    x, y = _choose_parameters(settings, x, y)
    x_ticks, columns = _place_on_axis(settings[x])
    y_ticks, rows = _place_on_axis(settings[y] if y else [""] * len(columns))
    scores = np.full((len(y_ticks), len(x_ticks)), np.nan)
    np.fmax.at(scores, (rows, columns), results[f"mean_test_{score_name}"])

    ax = prepare_axes(ax)
    image = ax.imshow(scores, cmap="viridis", origin="lower", aspect="auto")
    annotate_heatmap(ax, image, scores, ".2f" if np.nanmax(np.abs(scores)) < 10 else ".2g")
    _frame_square(ax, rows[search.best_index_], columns[search.best_index_])
    name_ticks(ax.yaxis, y_ticks)
    name_ticks(ax.xaxis, x_ticks)
    if isinstance(search.scoring, str):
        score_name = search.scoring
    ax.figure.colorbar(image, ax=ax, label=f"held-out {score_name} (higher is better)")
    ax.set(xlabel=as_label(x), ylabel=as_label(y or ""))
    return ax


def _results_of(search: object) -> Mapping[str, Any]:
    """Give a search's ``cv_results_``, and refuse anything that is not a fitted search."""
    if not isinstance(search, FittedSearch):
        raise OptionError(f"tuning takes a fitted search, such as an SMMSearchCV, not {search!r}.")
    return search.cv_results_


def _settings_tried(results: Mapping[str, Any]) -> dict[str, list[Tick]]:
    """List each parameter's value in each candidate, from a search's ``cv_results_``."""
    settings = {
        name.removeprefix("param_"): [_as_tick(value) for value in values]
        for name, values in results.items()
        if name.startswith("param_")
    }
    if len(set(settings.get("C", ()))) > MAX_VALUES_OF_C:
        # An automatic path differs from one kernel to the next, so it is put on common steps.
        settings["C"] = [_to_half_decade(value) for value in settings["C"]]
    return settings


def _as_tick(value: object) -> Tick:
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        return float(value)
    return str(value)


def _to_half_decade(value: Tick) -> Tick:
    """Round a number to the nearest power of √10."""
    if isinstance(value, float):
        return 10 ** (round(2 * np.log10(value)) / 2)
    return value


def _choose_parameters(
    settings: dict[str, list[Tick]], x: str | None, y: str | None
) -> tuple[str, str | None]:
    """Choose the parameters of the two axes. Those that vary are preferred, and among them C."""
    names = sorted(settings, key=lambda name: (len(set(settings[name])) < 2, name != "C"))
    if x:
        x = names[position_of(x, names, "parameter")]
    if y:
        y = names[position_of(y, names, "parameter")]
    if not x:
        x = next((name for name in names if name != y), None)
    if not y:
        y = next((name for name in names if name != x), None)
    if x is None or x == y:
        raise OptionError(f"x and y must be two of the parameters, which are {listing(names)}.")
    return x, y


def _place_on_axis(values: list[Tick]) -> tuple[list[str], np.ndarray]:
    """Label the distinct values, numbers first, and find each value's position among them."""
    ticks = sorted(set(values), key=lambda tick: (isinstance(tick, str), tick))
    labels = [tick if isinstance(tick, str) else f"{tick:.3g}" for tick in ticks]
    return labels, np.array([ticks.index(value) for value in values])


def _frame_square(ax: Axes, row: int, column: int) -> None:
    x = column + np.array([-0.5, 0.5, 0.5, -0.5])
    y = row + np.array([-0.5, -0.5, 0.5, 0.5])
    ax.fill(x, y, fill=False, ec=COLOURS[1], lw=2)


def convergence(model: BaseEstimator, *, ax: Axes | None = None) -> Axes:
    """Draw a fitted SMM's ``duality_gaps_`` beside its tolerance. libsvm gives only the last.

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> x = np.random.default_rng(0).normal(size=(200, 2))
    >>> model = SMMClassifier(solver="distributed", level2=None, C=1).fit(x, x[:, 0] > 0)
    >>> ax = convergence(model)
    """
    model = final_model(model)
    if isinstance(model, AutoSMM):
        raise OptionError(
            "An automatic SMM is solved exactly, so it has no convergence to draw. "
            "Its views_ says what it learned from."
        )
    if not isinstance(model, KernelSMM) or not model.__sklearn_is_fitted__():
        raise OptionError(f"convergence takes a fitted support measure machine, not {model!r}.")
    ax = prepare_axes(ax)
    # A logarithmic axis has no place for a gap of zero.
    gaps = np.maximum(model.duality_gaps_, 1e-16)
    steps = np.arange(len(gaps)) if len(gaps) > 1 else [model.n_iter_]
    ax.semilogy(steps, gaps, "o-", color=COLOURS[0], markersize=4, label=f"{model.solver_} solver")
    ax.axhline(model.tol, color=GREY, linestyle="--", label="tolerance")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="iteration", ylabel="relative duality gap")
    add_legend(ax)
    return ax


def column_importances(names: list[str], importances: np.ndarray, *, ax: Axes) -> None:
    """Draw a bar for the importance of each of the first columns, from the top down."""
    n_shown = min(len(names), MAX_BARS)
    places = -np.arange(n_shown)
    prepare_axes(ax).barh(places, importances[:n_shown], color=COLOURS[0])
    ax.set_yticks(places, [as_label(name) for name in names[:n_shown]])
    ax.set(xlabel="change in the score")
