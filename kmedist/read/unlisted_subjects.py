"""Finding subjects that no column names: in the bags' ids, or by a shared response.

These are guesses from less than a column says, so they ask for stronger evidence.
"""

import re

import numpy as np
import pandas as pd

from kmedist.read.subjects import MANY_SUBJECTS, subject_of_bags

# The fields of P3_rep0 and of s3r0 are two each, and p01 is one.
_FIELD = re.compile(r"[^\W\d_]*\d+|[^\W\d_]+")
_MAX_FIELDS = 8
_MIN_MEAN_SIZE = 1.5
_MAX_MEAN_SIZE = 20
_MAX_SHARE_ALONE = 0.2
_MAX_VARIATION_OF_SIZES = 0.4
_SPARE_DECIMALS = 3
# The gaps between measured values vary about as much as their mean, and those of doses hardly.
_MIN_VARIATION_OF_GAPS = 0.4


def subjects_in_ids(ids: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Give each bag's subject, if it is the start or one field of ids such as ``P3_rep0``.

    The ids of files begin with their sub-folders.
    """
    if ids.dtype.kind in "biuf":
        return None
    fields = [_FIELD.findall(str(name)) for name in ids]
    labels = labels.reshape(len(labels), -1)[:, 0]
    columns = {}
    for j in range(min(_MAX_FIELDS, max(map(len, fields)))):
        field = np.array(["".join(each[j : j + 1]) for each in fields], object)
        if _names_the_label(field, labels):
            continue
        start = np.array(["_".join(each[: j + 1]) or None for each in fields], object)
        if _may_be_subjects(start):
            columns[f"start {j}"] = start
        # A later field that merely goes with the label is more likely a visit.
        if j and all(field) and _may_be_subjects(field) and _determines(field, labels):
            columns[f"field {j}"] = field
    name = subject_of_bags(columns, labels, None, ())
    return None if name is None else columns[name]


def subjects_by_response(ids: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Give each bag's subject, if nearly all share a measured, fractional response with a few.

    Rounding would make ties too, but would leave many values alone, or fill a grid.
    """
    responses = labels.reshape(len(labels), -1)[:, 0]
    if responses.dtype.kind != "f" or not np.isfinite(responses).all():
        return None
    values, firsts, codes, sizes = np.unique(
        responses, return_index=True, return_inverse=True, return_counts=True
    )
    if len(values) < MANY_SUBJECTS or not (values % 1).any() or sizes.mean() > _MAX_MEAN_SIZE:
        return None
    # Values with many more digits than their gaps need cannot have been tied by rounding.
    n_decimals = _SPARE_DECIMALS - int(np.log10(np.median(np.diff(values))))
    is_fine = np.mean(np.round(values, n_decimals) != values) > 0.5
    are_even = sizes.std() <= _MAX_VARIATION_OF_SIZES * sizes.mean()
    are_shared = are_even and np.mean(sizes == 1) <= _MAX_SHARE_ALONE
    # The deviations of a few counts are the roots of ratios.
    can_tie = _are_ratios(values) or _are_ratios(values**2)
    is_evident = are_shared or (is_fine and not can_tie)
    if sizes.mean() < _MIN_MEAN_SIZE or not is_evident or not _look_measured(values):
        return None
    names = [f"{name} ({value:g})" for name, value in zip(ids[firsts], values, strict=True)]
    return np.array(names, object)[codes]


def _are_ratios(values: np.ndarray) -> bool:
    """Say whether most values are ratios of small counts, such as 2/7, which tie by chance."""
    multiples = values[:1000, None] * np.arange(1, 101)
    return bool(np.mean((np.abs(multiples - np.rint(multiples)) < 1e-4).any(axis=1)) > 0.5)


def _may_be_subjects(names: np.ndarray) -> bool:
    """Say whether names repeat, and are many or numbered. A few plain words are categories."""
    distinct = pd.Series(names).dropna().unique()
    if len(names) < _MIN_MEAN_SIZE * len(distinct):
        return False
    return len(distinct) >= MANY_SUBJECTS or all(re.search(r"\d", name) for name in distinct)


def _determines(values: np.ndarray, others: np.ndarray) -> bool:
    return bool(pd.Series(others).groupby(values).nunique().max() == 1)


def _names_the_label(field: np.ndarray, labels: np.ndarray) -> bool:
    """Say whether a field is the class, or a planned dose, in other words."""
    if not (_determines(field, labels) and _determines(labels, field)):
        return False
    return labels.dtype.kind not in "iuf" or not _look_measured(np.unique(labels))


def _look_measured(values: np.ndarray) -> bool:
    """Say whether sorted numbers lie unevenly, on a plain and on a logarithmic scale."""
    scales = [values.astype(np.float64), np.log(values[values > 0].astype(np.float64))]
    gaps = [np.diff(scale) for scale in scales if len(scale) > max(2, len(values) - 2)]
    return bool(gaps) and all(each.std() > _MIN_VARIATION_OF_GAPS * each.mean() for each in gaps)
