"""The aggregates that a careful analyst would write for a table of events, in pandas."""

import numpy as np
import pandas as pd

N_COMMON = 100
# Numbers are described within each value of a text column that has at most so many.
MAX_PAIRED_VALUES = 50
RECENT_SHARES = (0.1, 1 / 3)


def aggregates(
    rows: pd.DataFrame, bag: str, time: str | None, cutoff: pd.Timestamp | None = None
) -> pd.DataFrame:
    """Give a row for each bag. Times count back from ``cutoff``, or else from the last of all."""
    rows = rows.sort_values([bag, time] if time else bag, kind="stable")
    keys = rows.pop(bag)
    if time:
        ages = (rows[time].max() if cutoff is None else cutoff) - rows[time]
        rows[time] = ages / pd.Timedelta("1D") if ages.dtype.kind == "m" else ages
    texts = rows.select_dtypes(["object", "string"])
    numbers = rows.drop(columns=texts.columns).astype(float)
    by_bag = numbers.groupby(keys)
    parts = {
        "size": by_bag.size(),
        "distinct": texts.groupby(keys).nunique(),
        "moments": by_bag.agg(["sum", "mean", "std", "min", "max"]),
        "quantiles": by_bag.quantile([0.25, 0.5, 0.75]).unstack(),
    }
    if time:
        parts |= _in_time(numbers, keys, time)
    for name, words in texts.items():
        common = words.value_counts().index
        counts = pd.crosstab(keys, words.where(words.isin(common[:N_COMMON])))
        counts = counts.reindex(parts["size"].index, fill_value=0)
        parts |= {f"{name} counts": counts, f"{name} shares": counts.div(parts["size"], axis=0)}
        if len(common) <= MAX_PAIRED_VALUES:
            within = numbers.drop(columns=[time] if time else []).groupby([keys, words])
            parts[f"by {name}"] = within.agg(["mean", "min", "max", "last"]).unstack()
    named = [pd.DataFrame(part).pipe(_with_flat_names, title) for title, part in parts.items()]
    return pd.concat(named, axis=1).astype(float).replace([np.inf, -np.inf], np.nan)


def _with_flat_names(part: pd.DataFrame, title: str) -> pd.DataFrame:
    return part.set_axis([f"{title} {name}" for name in part.columns], axis=1)


def _in_time(numbers: pd.DataFrame, keys: pd.Series, time: str) -> dict[str, pd.DataFrame]:
    by_bag = numbers.groupby(keys)
    ages = numbers[time]
    centred = numbers - by_bag.transform("mean")
    covariances = centred.mul(centred[time], axis=0).groupby(keys).mean()
    gaps = -ages.groupby(keys).diff()
    parts = {
        "first": by_bag.first(),
        "last": by_bag.last(),
        "change": by_bag.last() - by_bag.first(),
        "slope": covariances.div(covariances[time], axis=0),
        "gaps": gaps.where(gaps > 0).groupby(keys).agg(["count", "mean", "std", "max"]),
    }
    for share in RECENT_SHARES:
        is_recent = ages <= ages.min() + share * np.ptp(ages)
        recent = numbers.where(is_recent, axis=0).groupby(keys)
        parts[f"last {share:.0%}"] = recent.agg(["count", "sum", "mean"])
    return parts
