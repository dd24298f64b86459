"""The label stage: attaching labels, weights and groups to bags, and checking them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data import Collection
from kmedist.data.bag_table import check_weights, constant, per_bag
from kmedist.data.survival import is_survival, plain_labels
from kmedist.data.table import Table
from kmedist.errors import DataError
from kmedist.learn.splits.batches import warn_if_confounded
from kmedist.read.formats.frames import as_frame, is_frame
from kmedist.read.open import as_collection, read_beside_labels
from kmedist.read.subjects import with_found_subjects
from kmedist.store.columns import Column
from kmedist.typing import DataLike

# One value of a label: a class, or the name of an output.
Label = str | int | float | bool

_MANY_BAGS = 2**17


def open_labelled(
    X: DataLike,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    like: object = None,
    covariates: Sequence[str] = (),
) -> Collection:
    """Open X, as the data of ``like`` was opened, and attach labels as ``with_labels`` does."""
    if groups is None and like is None:
        X = read_beside_labels(X, y)
    return with_labels(as_collection(X, like), y, sample_weight, groups, covariates)


def with_labels(
    bags: Collection,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    covariates: Sequence[str] = (),
) -> Collection:
    """Give the bags these labels, weights and groups. An argument of None keeps the bags' own.

    Bags that have no groups are grouped by any subject that their ids or ``meta`` show. A model's
    ``covariates`` are batches to allow for, and are not taken for subjects.
    """
    labels = bags.labels if y is None else y
    if labels is None:
        raise DataError(
            "The bags have no labels, and this requires y to be passed, but the target y is None. "
            "Pass y, or read them with label= (--label)."
        )
    checked = per_bag(labels, "labels", bags.table.lazy_ids, wide=True)
    labelled = _with_columns(bags, checked, sample_weight, groups)
    warn_if_confounded(labelled)
    labelled.label_names = label_names(bags, y, _n_columns(checked))
    return with_found_subjects(labelled, covariates=covariates if groups is None else ())


def without_labels(
    bags: Collection, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
) -> Collection:
    """Give the bags these weights and groups, and drop any labels, for a model that uses none."""
    return _with_columns(bags, None, sample_weight, groups)


def with_groups(bags: Collection, groups: np.ndarray | None) -> Collection:
    """Replace the bags' groups by some that have been checked already."""
    return bags.with_table(replace(bags.table, groups=groups))


def _with_columns(
    bags: Collection,
    labels: np.ndarray | None,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None,
) -> Collection:
    table = replace(
        bags.table,
        labels=labels,
        groups=bags.groups if groups is None else per_bag(groups, "groups", bags.table.lazy_ids),
        bag_weights=weights_of(bags, sample_weight),
    )
    return bags.with_table(table)


def known_labels(data: Collection | Table) -> np.ndarray:
    """Return the labels of data that is known to have them, as ``with_labels`` ensures."""
    assert data.labels is not None
    return data.labels


def single_output(labels: np.ndarray) -> np.ndarray:
    """Flatten labels of shape (bags,) or (bags, 1). Several columns are refused."""
    _refuse_survival(labels)
    if labels.shape[1:] not in ((), (1,)):
        raise DataError(f"This task takes one label for each bag, but y has shape {labels.shape}.")
    return labels.ravel()


def numeric_labels(labels: np.ndarray, ids: Column) -> np.ndarray:
    """Convert labels to float64. Text and infinities are refused, naming a bag by ``ids``."""
    _refuse_survival(labels)
    if labels.dtype == object:
        raise DataError(
            f"The labels are text such as {labels.flat[0]!r}, and this task needs numbers. "
            "Convert them, or treat them as classes (SMMClassifier, or --task classification)."
        )
    is_infinite = ~np.isfinite(labels)
    if is_infinite.any():
        bag = str(ids[np.argwhere(is_infinite)[0, 0]])
        raise DataError(f"Bag {bag!r} has an infinite label. Mend it or leave the bag out.")
    return labels.astype(np.float64)


def _refuse_survival(labels: np.ndarray) -> None:
    if is_survival(labels):
        raise DataError(
            "The labels are times to an event, and this task would ignore that some are censored. "
            "Use AutoSMMSurvival (--task survival)."
        )


def label_names(data: Collection | Table, y: ArrayLike | None, count: int) -> list[str]:
    """Name ``count`` label columns after y's columns, or after the data's own if y is None.

    Without a distinct name for each column, they are y0, y1 and so on.
    """
    if isinstance(y, pd.Series):
        names = [y.name]
    elif y is not None:
        names = list(as_frame(y).columns) if is_frame(y) else []
    else:
        replaced = data.label_names if isinstance(data, Collection) else None
        names = list(replaced or (data.recipe or {}).get("label") or [])
        if len(names) != count:
            names = [name.strip() for listed in names for name in listed.split(",")]
    if len(set(names)) == count and all(isinstance(name, str) for name in names):
        return names
    return [f"y{i}" for i in range(count)]


def output_names(data: Collection | Table) -> np.ndarray:
    """Return the names of labelled data's label columns."""
    labels = known_labels(data)
    return np.array(label_names(data, None, _n_columns(labels)), dtype=object)


def _n_columns(labels: np.ndarray) -> int:
    return plain_labels(labels).size // len(labels)


def weights_of(data: Collection, sample_weight: ArrayLike | None = None) -> np.ndarray:
    """Return each bag's own weight, or 1, times any ``sample_weight``."""
    weights = data.bag_weights
    if weights is None:
        weights = constant(1, len(data)) if len(data) >= _MANY_BAGS else np.ones(len(data))
    if sample_weight is not None:
        weights = weights * check_weights(sample_weight, "sample_weight", data.table.lazy_ids)
    if not weights.any():
        raise DataError("Every bag has a weight of zero. At least two need a positive weight.")
    return weights


def drop_zero_weights(data: Collection) -> Collection:
    """Keep the bags that have any weight."""
    weights = weights_of(data)
    return data if weights.all() else data[weights > 0]


def id_columns(data: Collection) -> dict[str, np.ndarray]:
    """Lay out what names each bag in a table: its ``id``, and for events its entity and cut-off."""
    columns = {"id": data.ids}
    recipe = data.recipe or {}
    if "time" not in recipe:
        return columns
    parts = [name for name in (recipe.get("bag") or "").split(",") if name]
    if "entity" not in recipe and len(parts) == 1 and "window" not in recipe:
        columns[parts[0]] = data.ids
    for name in (*parts, recipe.get("entity"), recipe.get("cutoff")):
        if name in data.table.meta_names:
            columns["entity" if name == "id" else str(name)] = data.meta[name].to_numpy()
    return columns


def label_columns(data: Collection | Table) -> dict[str, np.ndarray]:
    """Lay any labels out as a table's columns: ``label``, or ``label_<name>`` for several."""
    if data.labels is None:
        return {}
    if is_survival(data.labels):
        return {"label_time": data.labels["time"], "label_event": data.labels["event"]}
    columns = data.labels.reshape(len(data), -1).T
    if len(columns) == 1:
        return {"label": columns[0]}
    return {
        f"label_{name}": column for name, column in zip(output_names(data), columns, strict=True)
    }
