"""Preparing whatever a user compares: sides with the same columns, gaps marked, subjects grouped.

A gap is a value that is missing or infinite. Elsewhere gaps are imputed, but here a change in their
share is a finding, so they hold the marker ``GAP``.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.comparison.event_sides import aligned_events
from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.bag_table import BagTable, groups_by
from kmedist.data.checks import as_numbers
from kmedist.data.events import Events
from kmedist.data.preprocessing import GAP, Impute, Preprocessor
from kmedist.data.recipes import NO_GROUP, Recipe, recording
from kmedist.data.space import conform_to_each_other, preprocessed_as
from kmedist.data.table import Table
from kmedist.data.timeline import timeline_of
from kmedist.errors import DataError, UnclearGapsError, listing, warn
from kmedist.read.files import is_path
from kmedist.read.formats.anndata import is_anndata
from kmedist.read.formats.frames import is_frame
from kmedist.read.open import as_collection, as_table, open_sides
from kmedist.read.options import ReadOptions
from kmedist.read.stored import is_store
from kmedist.read.subject_rules import subjects_in_ids
from kmedist.read.subjects import MAX_SEARCHED_BAGS, with_found_subjects, with_subjects

Side = Distributions | Table

# A column with fewer values than this on a side more likely names a version or a source than
# subjects, and no p-value could be small.
_MIN_SUBJECTS = 4
# Larger tables are not searched for subjects, since groups cost the client memory for each row.
_MAX_GROUPED_ROWS = 2**22


@runtime_checkable
class _Array(Protocol):
    """An array or a series of any library."""

    ndim: int
    dtype: Any


class PreparedSides(NamedTuple):
    """One labelled side or two sides, and what the result should say of their reading.

    Attributes
    ----------
    left_out : dict
        The reason for each column that was not read.
    sources : list
        What each side was read from, or None.
    subject : str or None
        The column by which two tables' rows were grouped, if one was found.
    notes : list of str
        How sides of events were brought to one footing.
    """

    sides: list[Side]
    left_out: dict[str, str]
    sources: list[str | None]
    subject: str | None
    notes: list[str]


def prepare_sides(
    data: Any, other: Any, covariates: Sequence[str], within: str | None = None
) -> PreparedSides:
    """Open the arguments of ``compare``, find any subjects, and conform the sides to each other.

    ``other`` may be None. ``covariates`` names the columns of files or frames to keep in ``meta``,
    and ``within`` one to keep beside their points.
    """
    data = _as_source(data, None)
    if other is not None:
        other = _as_source(other, data)
    options = keeping(within, None, [data] if other is None else [data, other])
    sides = [_require_points(side) for side in open_sides(data, other, covariates, options)]
    left_out: dict[str, str] = {}
    for side in sides:
        left_out = (side.summary or {}).get("left_out", {}) | left_out
    sources = [(side.summary or {}).get("source") for side in sides]

    notes: list[str] = []
    events = [side for side in sides if isinstance(side, Events)]
    if events:
        if len(events) < len(sides):
            raise DataError("Only one sample was read with time= (--time). Read both alike.")
        events, unused, notes = aligned_events(events)
        sides = [*events]
        # What a side's own rows gave no reason to use may well differ from the other side.
        used = events[0].preprocessor.columns
        left_out = {name: why for name, why in (unused | left_out).items() if name not in used}

    tables = [side for side in sides if isinstance(side, Table)]
    collections = [side for side in sides if isinstance(side, Distributions)]
    subject = None
    if len(tables) == 2:
        subject = _subject_column(*tables)
        if subject is not None:
            sides = [_grouped_by(table, subject) for table in tables]
    elif len(collections) == 2:
        sides = [*_with_subjects_of_both(collections, covariates)]
    elif not tables:
        sides = [with_found_subjects(collections[0], covariates)]
    return PreparedSides(sides if events else _conformed(sides), left_out, sources, subject, notes)


def keeping(
    column: str | None, options: ReadOptions | None, sources: Sequence[object]
) -> ReadOptions | None:
    """Make the options keep a column, unless one of the sources was read already."""
    if column is None or any(map(is_read, sources)):
        return options
    options = options or ReadOptions()
    return replace(options, keep=list(dict.fromkeys([*(options.keep or ()), column])))


def is_read(source: object) -> bool:
    """Say whether a source is open data or a store, to which no reading option applies."""
    return isinstance(source, Collection | Table) or is_store(source)


def open_like(
    data: Any, compared: Distributions, covariates: Sequence[str], options: ReadOptions
) -> Side:
    """Open new data as a side that was ``compared`` was read, with its gaps marked."""
    source = _as_source(data, compared)
    options = replace(options, is_assigned=True)
    return _require_points(open_sides(compared, source, covariates, options)[1])


def as_one_bag(table: Table) -> Bags:
    """View all of a table's rows as a single bag, which takes no memory for each row."""
    n_rows = np.array([len(table)])
    ids = BagTable.from_arrays(1).with_input_paths(table.input_paths)
    bags = Bags.from_parts(table.points, np.r_[0, n_rows], ids, table.columns, n_rows.astype(float))
    bags.recipe = table.recipe
    return bags


def as_matrix_if_flat(data: Any) -> Any:
    """Turn a flat run of n numbers into an (n, 1) array. Return anything else as it is."""
    if isinstance(data, list | tuple) and data and np.ndim(data[0]) == 0:
        data = np.asarray(data)
    if isinstance(data, _Array) and data.ndim == 1 and data.dtype != object:
        return as_numbers(data, "A table that is not a frame")[:, None]
    return data


def _as_source(data: Any, like: Any) -> Any:
    """Turn a series into a frame, and open arrays. ``open_sides`` takes the rest as they are."""
    if isinstance(data, pd.Series) and not _holds_arrays(data):
        return data.to_frame(_series_name(data, like))
    if (
        is_frame(data)
        or is_anndata(data)
        or is_path(data)
        or isinstance(data, Collection | Mapping)
    ):
        return data
    data = as_matrix_if_flat(data)
    if isinstance(data, list | tuple) and data and np.ndim(data[0]) == 1:
        data = np.asarray(data)
    if isinstance(data, _Array) and data.ndim == 2:
        values = as_numbers(data, "A table that is not a frame")
        data = values.map_blocks(_marked) if isinstance(values, da.Array) else _marked(values)
    return as_table(data) or as_collection(data)


def _require_points(side: Collection | Table) -> Side:
    """Refuse embeddings and Gram matrices, which have no columns or regions."""
    if not isinstance(side, Side):
        raise DataError(
            f"Columns and regions are found among points, and {side} holds none. Compare the "
            "bags themselves, or ask for the distances between them (mmd, --distances)."
        )
    return side


def _holds_arrays(series: pd.Series) -> bool:
    return len(series) > 0 and np.ndim(series.iloc[0]) > 0


def _series_name(series: pd.Series, like: Any) -> str:
    """Name a series' column as the other side's only one, if it has just one."""
    names: Sequence[object] = ()
    if isinstance(like, pd.DataFrame):
        names = list(like.columns)
    elif isinstance(like, Side) and like.preprocessor is not None:
        names = like.preprocessor.columns
    if len(names) == 1:
        return str(names[0])
    return "column 0" if series.name is None else str(series.name)


def _marked(values: np.ndarray) -> np.ndarray:
    """Put ``GAP`` in place of NaN and infinity, copying the array only if it has any."""
    is_gap = ~np.isfinite(values)
    return np.where(is_gap, values.dtype.type(GAP), values) if is_gap.any() else values


def _conformed(sides: list[Side]) -> list[Side]:
    """Give the sides the same columns, and mark again the gaps that a reader imputed."""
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
    """Put ``GAP`` in a side's imputed gaps, and add the other side's transforms and categories."""
    own = side.preprocessor
    if own is None:
        return side
    wanted = own.widened(other or own)
    wanted = wanted.with_steps(replace(step, mean=GAP) for step in wanted.steps_of(Impute).values())
    side = copy.copy(preprocessed_as(side, wanted))
    # Columns without gaps keep their means, which would be averaged with the other side's.
    side.recipe = recording(side.recipe, wanted)
    return side


def _with_subjects_of_both(
    parts: list[Distributions], covariates: Sequence[str]
) -> list[Distributions]:
    """Group two collections by any subject that their ids or ``meta`` show.

    The reader looks for subjects only where there are labels. Here the sides stand in for those.
    """
    are_settled = any(
        part.groups is not None or (part.recipe or {}).get("subject") == NO_GROUP for part in parts
    )
    sizes = [len(part) for part in parts]
    if are_settled or sum(sizes) > MAX_SEARCHED_BAGS:
        return parts
    if any(timeline_of(part) is not None for part in parts):
        return parts
    meta = pd.concat([part.meta for part in parts], join="inner", ignore_index=True)
    ids = np.concatenate([part.ids for part in parts])
    labels = np.repeat([0, 1], sizes)
    table = replace(BagTable.from_ids(ids).with_meta(dict(meta.items())), labels=labels)
    # A batch that is adjusted for must not be taken for a subject.
    adjusted = {name: meta[name].to_numpy() for name in covariates if name in meta}
    groups = with_subjects(table, Recipe(), covariates=adjusted)[0].groups
    if groups is None:
        subjects = subjects_in_ids(ids, labels, adjusted)
        if subjects is None:
            return parts
        groups = groups_by(subjects, ids)
    return [
        part.with_table(replace(part.table, groups=own))
        for part, own in zip(parts, np.split(groups, sizes[:1]), strict=True)
    ]


def _subject_column(first: Table, second: Table) -> str | None:
    """Find a text column of subjects: it has several values in each table, and none in both.

    The tables were read apart, so the reader could not see that. Categories that were renamed are
    drift, and not subjects. So the values must hold digits, as ids do, and must differ by more than
    case and punctuation.
    """
    if first.preprocessor is None or second.preprocessor is None:
        return None
    if len(first) + len(second) > _MAX_GROUPED_ROWS:
        return None
    for table in (first, second):
        if table.groups is not None or (table.recipe or {}).get("subject") == NO_GROUP:
            return None
    for name, own in first.preprocessor.categories.items():
        theirs = second.preprocessor.categories.get(name, ())
        are_several = min(len(own), len(theirs)) >= _MIN_SUBJECTS
        are_ids = all(re.search(r"\d", word) for word in (*own, *theirs))
        if are_several and are_ids and _folded(own).isdisjoint(_folded(theirs)):
            return name
    return None


def _folded(words: Sequence[str]) -> set[str]:
    """Reduce words to their letters and digits, in lower case."""
    return {re.sub(r"[\W_]", "", word).casefold() for word in words}


def _grouped_by(table: Table, column: str) -> Bags:
    """Make the rows one-point bags, grouped by a text column. A row with a gap stands alone."""
    assert table.preprocessor is not None
    assert table.columns is not None
    positions = [table.columns.index(name) for name in table.preprocessor.outputs_of(column)]
    words = np.array([None, *table.preprocessor.categories[column]], object)
    numbered = np.arange(1, len(words))
    codes = compute(table.values[:, positions[: len(numbered)]] @ numbered).astype(np.int64)
    groups = words[codes]
    # The first word belongs to this table alone, so the other's rows get other names.
    groups[codes == 0] = [f"row {row} beside {words[1]}" for row in np.flatnonzero(codes == 0)]
    bags = table.as_bags()
    return bags.with_table(replace(bags.table, groups=groups))
