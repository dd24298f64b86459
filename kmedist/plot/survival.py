"""The picture of a survival model's held-out risks: a Kaplan-Meier curve for each risk group."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from kmedist.learn.evaluation.result import Evaluation
from kmedist.learn.labels import output_names
from kmedist.plot.canvas import add_legend, as_label, prepare_axes
from kmedist.plot.colours import COLOURS
from kmedist.plot.held_out import check_evaluation, prediction_weights
from kmedist.solvers.cox import RiskSets, step_values

_MIN_BAGS_FOR_THIRDS = 60
# A curve ends where fewer than this many bags, or a tenth of a small group, are still followed.
_MIN_AT_RISK = 3
_MAX_STEPS = 1000


def kaplan_meier(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw Kaplan-Meier curves of the held-out bags, in thirds by their risk, or halves if few.

    Bands are 95% intervals that count each group of bags once. Dots are the mean predictions.

    Examples
    --------
    >>> from kmedist import AutoSMMSurvival, evaluate
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(40, 1))
    >>> months = rng.exponential(12 * np.exp(x[:, 0]))
    >>> y = np.rec.fromarrays([months < 24, months.clip(max=24)], names="event,time")
    >>> ax = kaplan_meier(evaluate(AutoSMMSurvival(), x, y, folds=2, baselines=[]))
    """
    check_evaluation(evaluation, "kaplan_meier")
    ax = prepare_axes(ax)
    details = evaluation.details
    table = evaluation.predictions.assign(weight=prediction_weights(evaluation), level=0.0)
    # Each fold has its own model, so risks are ranked as they are for the concordance.
    for rows in details.ranked_rows():
        table.loc[rows, "level"] = (table.loc[rows, "risk"].rank() - 0.5) / len(rows)
    if "repeat" in table:
        table = table[table["repeat"] == 0]
    names = ["low", "medium", "high"] if len(table) >= _MIN_BAGS_FOR_THIRDS else ["low", "high"]
    colours = {"low": COLOURS[0], "medium": COLOURS[2], "high": COLOURS[1]}
    for band, bags in table.groupby((table["level"] * len(names)).astype(int)):
        _draw_group(ax, bags, details.outcome.names, f"{names[band]} risk", colours[names[band]])
    time_name = output_names(details.bags)[0]
    ax.set(xlabel="time" if time_name == "y0" else as_label(time_name), ylim=(0, 1.02))
    ax.set(ylabel="share free of the event", xlim=(0, None))
    add_legend(ax, loc="best")
    return ax


def _draw_group(ax: Axes, bags: pd.DataFrame, horizons: np.ndarray, name: str, colour: str) -> None:
    times, events, weights = (
        bags[key].to_numpy() for key in ("label_time", "label_event", "weight")
    )
    n_units = bags["group"].nunique() if "group" in bags else len(bags)
    # So weighted, the bags count as many as the independent subjects that they amount to.
    weights = weights * min(n_units / weights.sum(), weights.sum() / (weights @ weights))
    sets = RiskSets(times, events, weights)
    end = np.sort(times)[-min(_MIN_AT_RISK, 1 + len(times) // 10)]
    steps = sets.times[(sets.n_events > 0) & (sets.times < end)]
    shown = np.r_[0, steps[:: 1 + len(steps) // _MAX_STEPS], end]
    curve, low, high = (
        step_values(sets.times, values, 1.0, shown)
        for values in (sets.kaplan_meier(), *sets.kaplan_meier_band())
    )
    label = f"{name}: {events.sum():,} events in {len(bags):,} bags"
    ax.step(shown, curve, where="post", color=colour, label=label)
    ax.fill_between(shown, low, high, step="post", color=colour, alpha=0.12, linewidth=0)
    predicted = np.average(bags.filter(regex="^survival_"), axis=0, weights=weights)
    ax.scatter(horizons, predicted, color=colour, edgecolors="white", s=36, zorder=3)
