"""Finding the columns that have one value in each bag, and so are facts about the bags."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from kmedist.read.names import at_the_ends

# By column, a number for each row or each bag, or a single one that all of them have.
BagNumbers: TypeAlias = dict[str, np.ndarray | float]

_SCREENED_ROWS = 256
# Where no bag has two rows, every column has one value in each. So many at each end are followed.
_MAX_UNTESTED_AT_AN_END = 8
_MIN_SHARE_OF_REPEATS = 0.1
_SIGNIFICANCE = 0.05


def possibly_constant(numbers: np.ndarray, names: Sequence[str], bags: np.ndarray) -> BagNumbers:
    """Give the columns of a batch in which a few rows agree with the last rows of their bags.

    ``bags`` has each row's bag as a code. This cheap test rules out nearly every measurement.
    """
    if not len(numbers):
        return dict.fromkeys(names, np.nan)
    positions = np.arange(len(bags))
    last_rows = np.empty(bags.max() + 2, np.int64)
    last_rows[bags] = positions
    rows = np.flatnonzero(last_rows[bags] != positions)
    rows = rows[:: 1 + len(rows) // _SCREENED_ROWS]
    own = numbers[rows]
    last = numbers[last_rows[bags[rows]]]
    # Both comparisons are false for a gap, which has no say.
    columns = np.flatnonzero(~((own < last) | (own > last)).any(axis=0)).tolist()
    if not len(rows):
        columns = at_the_ends(columns, _MAX_UNTESTED_AT_AN_END)
    candidates: BagNumbers = {}
    for j in columns:
        column = numbers[:, j]
        candidates[names[j]] = float(column[0]) if (column == column[0]).all() else column
    return candidates


def one_number_per_bag(bags: np.ndarray, values: np.ndarray, n_bags: int) -> np.ndarray | None:
    """Give the one number that each bag's rows have, or None if some bag has two."""
    is_present = ~np.isnan(values)
    if not is_present.all():
        bags = bags[is_present]
        values = values[is_present]
    chosen = np.full(n_bags, np.nan, values.dtype)
    chosen[bags] = values
    return chosen if (chosen[bags] == values).all() else None


def joined_numbers(
    parts: Sequence[Mapping[str, np.ndarray | float]], sizes: list[int]
) -> BagNumbers:
    """Put end to end the columns that all the parts have. ``sizes`` are the parts' lengths."""
    joined: BagNumbers = {}
    for name, first in parts[0].items():
        pieces = [part[name] for part in parts if name in part]
        if len(pieces) < len(parts):
            continue
        if all(isinstance(piece, float) for piece in pieces) and len(set(pieces)) == 1:
            joined[name] = first
        else:
            joined[name] = np.concatenate(list(map(np.broadcast_to, pieces, sizes)))
    return joined


def has_several_rows(sizes: np.ndarray) -> bool:
    """Say whether enough bags have several rows to tell a fact from a measurement."""
    return bool(sizes.sum() - len(sizes) >= _MIN_SHARE_OF_REPEATS * sizes.sum())


def log_chance_of_agreement(codes: np.ndarray, sizes: np.ndarray) -> float:
    """Give the log of the chance that independent rows would agree within every set of rows.

    Each set has ``sizes`` rows, which all have the value that ``codes`` numbers from 0.
    """
    shares = np.bincount(codes, sizes) / sizes.sum()
    return float((sizes - 1) @ np.log(shares[codes]))


def is_fact(values: np.ndarray, sizes: np.ndarray, n_filled: int, n_columns: int) -> bool:
    """Say whether a column's one value in each bag is more than an accident.

    ``values`` has each bag's value or NaN, and ``n_filled`` counts the rows that have one. It is an
    accident for a column that is the same throughout, or that is zero or blank but for a few rows.
    """
    n_bags_with_value = np.count_nonzero(~np.isnan(values))
    if n_filled <= n_bags_with_value < len(values) / 2:
        return False
    codes, _ = pd.factorize(values, use_na_sentinel=False)
    return log_chance_of_agreement(codes, sizes) < np.log(_SIGNIFICANCE / n_columns)
