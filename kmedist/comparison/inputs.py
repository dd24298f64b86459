"""Bringing whatever a user compares to one form: bags with the same columns, and gaps marked."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.comparison.subjects import grouped_by, subject_column
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.arrays import as_numbers
from kmedist.data.bag_table import BagTable, groups_by
from kmedist.data.conform import conform_to_each_other, preprocessed_as
from kmedist.data.preprocessing import GAP, Impute, Preprocessor
from kmedist.data.recipes import NO_GROUP, Recipe, recording
from kmedist.data.table import Table
from kmedist.data.timeline import timeline_of
from kmedist.errors import DataError, UnclearGapsError, listing, warn
from kmedist.read.compared import read_compared
from kmedist.read.files import is_path
from kmedist.read.frames import is_frame
from kmedist.read.inputs import as_collection, as_table
from kmedist.read.options import ReadOptions
from kmedist.read.subject_rules import subjects_in_ids
from kmedist.read.subjects import MAX_SEARCHED_BAGS, with_found_subjects, with_subjects
from kmedist.store.location import Location

Side = Distributions | Table


class Inputs(NamedTuple):
    """One labelled side, or two sides. ``left_out`` gives the reason for each unused column."""

    sides: list[Side]
    left_out: dict[str, str]
    # What each side was read from, if it was.
    sources: list[str | None]
    # The column by which two tables' rows were grouped, if one was found.
    subject: str | None = None


def as_inputs(data: Any, other: Any, covariates: Sequence[str]) -> Inputs:
    """Read any frames and files, and conform the sides to each other."""
    if other is None:
        side = as_side(data, None, covariates)
        sides = [side if isinstance(side, Table) else with_found_subjects(side)]
    elif _is_unread(data) and not _is_unread(other):
        second = as_side(other, None, covariates)
        sides = [_one_of_two("first", data, second, covariates), second]
    else:
        first = _one_of_two("first", data, None, covariates)
        sides = [first, _one_of_two("second", other, first, covariates)]
    left_out: dict[str, str] = {}
    for side in sides:
        left_out = (side.summary or {}).get("left_out", {}) | left_out
    sources = [(side.summary or {}).get("source") for side in sides]
    tables = [side for side in sides if isinstance(side, Table)]
    subject = subject_column(*tables) if len(tables) == 2 else None
    if subject is not None:
        sides = [grouped_by(table, subject) for table in tables]
    elif len(sides) == 2 and not tables:
        sides = _with_subjects_of_both(sides)
    return Inputs(_conformed(sides), left_out, sources, subject)


def _with_subjects_of_both(sides: list[Side]) -> list[Side]:
    """Group two collections by any subject that their bags show, with the sides for labels."""
    parts = [side for side in sides if isinstance(side, Distributions)]
    are_settled = any(
        part.groups is not None or (part.recipe or {}).get("subject") == NO_GROUP for part in parts
    )
    sizes = [len(part) for part in parts]
    if are_settled or sum(sizes) > MAX_SEARCHED_BAGS:
        return sides
    if any(timeline_of(part) is not None for part in parts):
        return sides
    meta = pd.concat([part.meta for part in parts], join="inner", ignore_index=True)
    ids = np.concatenate([part.ids for part in parts])
    labels = np.repeat([0, 1], sizes)
    table = replace(BagTable.from_ids(ids).with_meta(dict(meta.items())), labels=labels)
    groups = with_subjects(table, Recipe())[0].groups
    if groups is None and (subjects := subjects_in_ids(ids, labels)) is not None:
        groups = groups_by(subjects, ids)
    if groups is None:
        return sides
    return [
        part.with_table(replace(part.table, groups=own))
        for part, own in zip(parts, np.split(groups, sizes[:1]), strict=True)
    ]


def _one_of_two(which: str, data: Any, like: Side | None, covariates: Sequence[str]) -> Side:
    try:
        return as_side(data, like, covariates)
    except DataError as error:
        if _is_unread(data):
            error.args = (
                f"In the {which} sample, {error} To give a reader's options, compare what "
                "read_table or read_bags returns.",
            )
        raise


def as_side(data: Any, like: Side | None, covariates: Sequence[str] = ()) -> Side:
    """Bags, Gaussians or a table. A frame or a file is read as ``like`` was."""
    if is_path(data) and Location.from_path(data).is_store():
        raise DataError(f"{data} is a store. Open it with kmedist.load, and compare that.")
    if isinstance(data, pd.Series) and not _holds_arrays(data):
        data = data.to_frame(_name_of(data, like))
    if _is_unread(data):
        has_names = like is not None and like.columns is not None
        return read_compared(
            data, ReadOptions.from_arguments(like if has_names else None).carrying(covariates)
        )
    if isinstance(data, Collection):
        if not isinstance(data, Distributions):
            raise DataError(
                f"Columns and regions are found among points, and {data} holds none. Compare the "
                "bags themselves, or ask for the distances between them (mmd, --distances)."
            )
        data.require_bags()
        return data
    data = _with_gaps_marked(data)
    side = as_table(data) or as_collection(data)
    assert isinstance(side, Side)
    return side


def _holds_arrays(series: pd.Series) -> bool:
    return len(series) > 0 and np.ndim(series.iloc[0]) > 0


def _name_of(series: pd.Series, like: Side | None) -> str:
    """Two series are one column, whatever each is called."""
    if like is not None and like.preprocessor is not None and len(like.preprocessor.columns) == 1:
        return like.preprocessor.columns[0]
    return "column 0" if series.name is None else str(series.name)


def _is_unread(data: Any) -> bool:
    return is_frame(data) or is_path(data)


def _with_gaps_marked(data: Any) -> Any:
    """A plain table or a flat run of numbers as a matrix, with ``GAP`` for NaN. Else the same."""
    if isinstance(data, list | tuple) and data and np.ndim(data[0]) < 2:
        data = np.asarray(data)
    if getattr(data, "ndim", None) not in (1, 2) or (data.ndim == 1 and data.dtype == object):
        return data
    values = as_numbers(data, "A table that is not a frame")
    if values.ndim == 1:
        values = values[:, None]
    return values.map_blocks(_marked) if isinstance(values, da.Array) else _marked(values)


def _marked(values: np.ndarray) -> np.ndarray:
    is_gap = np.isnan(values)
    return np.where(is_gap, values.dtype.type(GAP), values) if is_gap.any() else values


def _marking_gaps(preprocessor: Preprocessor) -> Preprocessor:
    """The same steps, but filling gaps with ``GAP``."""
    fillings = preprocessor.steps_of(Impute).values()
    return preprocessor.with_steps(replace(step, mean=GAP) for step in fillings)


def _conformed(sides: list[Side]) -> list[Side]:
    """The sides with the same columns, and with gaps that were imputed marked again."""
    try:
        marked = [
            _with_imputed_marked(side, other.preprocessor)
            for side, other in zip(sides, sides[::-1], strict=True)
        ]
    except UnclearGapsError as error:
        warn(
            "unclear-gaps",
            f"The gaps in {listing(error.columns)} were filled with a value that cannot be told "
            "from a measurement, so gaps count as measured. To compare them too, give compare the "
            "frames or the files' paths themselves.",
        )
        marked = sides
    return marked if len(marked) == 1 else list(conform_to_each_other(*marked))


def _with_imputed_marked(side: Side, other: Preprocessor | None) -> Side:
    """The side with ``GAP`` in its gaps, and with any transforms and categories of the other's."""
    own = side.preprocessor
    if own is None:
        return side
    wanted = _marking_gaps(own.widened(other or own))
    side = copy.copy(preprocessed_as(side, wanted))
    # Columns without gaps keep their means, which ``united`` would average with the other side's.
    side.recipe = recording(side.recipe, wanted)
    return side


def as_one_bag(table: Table) -> Bags:
    """All of a table's rows as a single bag, which holds nothing for each row."""
    n_rows = np.array([len(table)])
    ids = BagTable.from_arrays(1).with_input_paths(table.input_paths)
    bags = Bags.from_parts(table.points, np.r_[0, n_rows], ids, table.columns, n_rows.astype(float))
    bags.recipe = table.recipe
    return bags
