"""Which views carried an automatic SMM's weight, over folds and in plain words."""

from collections.abc import Sequence

import pandas as pd

VIEWS_HEADING = "The views that carried the weight"
# A smaller weight would be shown as 0%.
_LEAST_WEIGHT_SHOWN = 0.005


def mean_views(tables: Sequence[pd.DataFrame]) -> pd.DataFrame | None:
    """The mean of several models' ``views_``, heaviest first. None if there are no tables."""
    if not tables:
        return None
    by_view = pd.concat(tables).groupby("view", as_index=False, sort=False)
    means = by_view.agg({"loss": "mean", "weight": "sum", "sees": "first"})
    # A model that lacks a view gives it no weight.
    means["weight"] /= len(tables)
    return means.sort_values(["weight", "loss"], ascending=[False, True], ignore_index=True)


def weighty_views(views: pd.DataFrame) -> pd.DataFrame:
    """The rows of a table of views whose weight is worth showing."""
    return views[views["weight"] >= _LEAST_WEIGHT_SHOWN]


def views_text(views: pd.DataFrame) -> str:
    """A heading, and a line for each view that has weight, which says what it sees."""
    shown = weighty_views(views)
    if shown.empty:
        return "No view carried any weight: none predicted held-out bags better than a constant."
    lines = [f"{view.weight:6.0%}  {view.sees}" for view in shown.itertuples()]
    return "\n".join([f"{VIEWS_HEADING}:", *lines])
