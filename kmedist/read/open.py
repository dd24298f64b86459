"""Opening an input: the one way from a path, a store, a frame or an array to a job's data.

``open_data`` is the entrance. The public readers, the estimators and the commands all call it,
directly or through the short functions that follow it here.
"""

import copy
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from kmedist import context
from kmedist.data import Bags, Collection, Gaussians
from kmedist.data.batches import aligned, batch_column
from kmedist.data.coreset import Coreset
from kmedist.data.events import Events
from kmedist.data.preprocessing import OneHot
from kmedist.data.recipes import (
    FILLING,
    NO_GROUP,
    Recipe,
    alignment_of,
    preprocessor_of,
    recipe_of,
    recording,
)
from kmedist.data.space import preprocessed_as
from kmedist.data.stored_events import is_log
from kmedist.data.table import Table
from kmedist.errors import (
    DataError,
    OptionError,
    check_integer,
    emit,
    listing,
    warn,
    withholding_warnings,
)
from kmedist.read.absent_roles import absent_roles
from kmedist.read.collect import bags_from, gaussians_from, read_compared
from kmedist.read.formats.anndata import is_anndata
from kmedist.read.formats.frames import Frame, as_frame, is_frame
from kmedist.read.in_memory import (
    bags_of_arrays,
    has_id_columns,
    has_only_raw_measurements,
    has_text,
    needs_recipe,
    single_points,
    table_of_array,
)
from kmedist.read.input_summary import report
from kmedist.read.label_table import LabelTable
from kmedist.read.names import is_unnamed
from kmedist.read.options import ReadOptions
from kmedist.read.plain_tables import read_rows, with_written_columns
from kmedist.read.stored import cut_again, is_store, is_stored_log, load_appended_to, open_stored
from kmedist.typing import DataLike

Kind = TypeVar("Kind", bound=Collection | Table)

# Any of these options says that the examples are bags or Gaussians, and not the rows of a table.
_BAG_OPTIONS = {
    "bag",
    "window",
    "time",
    "cutoff",
    "lookback",
    "label_table",
    "batch",
    "name_pattern",
    "errors",
    "gaussians",
    "thin",
}
# The name under which ``read_beside_labels`` adds y to a frame.
_LABEL = "<label>"


@overload
def open_data(
    source: Any, options: ReadOptions | None = None, like: object = None, *, kind: type[Kind]
) -> Kind: ...


@overload
def open_data(
    source: Any,
    options: ReadOptions | None = None,
    like: object = None,
    *,
    every_column: bool = False,
) -> Collection | Table: ...


def open_data(
    source: Any,
    options: ReadOptions | None = None,
    like: object = None,
    *,
    kind: type | None = None,
    every_column: bool = False,
) -> Any:
    """Open any input as a collection, or as a table if its rows stand alone.

    Parameters
    ----------
    source
        Data that is open already, which is returned as it is; the path of a store; files, a frame
        or an AnnData; an (n, d) array; or an (n_i, d) array for each bag.
    options : ReadOptions, optional
        The options as the user gave them. Without any, a frame of finished numbers is taken as an
        array, and does not go through the reader.
    like : data, result or fitted model, optional
        Its recipe supplies the options that were left out, and any thinning or Gaussians.
    kind : {Collection, Bags, Gaussians, Table}, optional
        ``Collection`` makes one-point bags of rows that stand alone. The other three are for the
        public readers: the source is read as just that, and is no store unless of events.
    every_column : bool
        Whether a table also keeps, as they were written, the columns that are no measurements.
    """
    if kind in (Bags, Gaussians, Table):
        return _read(source, options or ReadOptions(), like, kind)
    if isinstance(source, Collection):
        source.require_bags()
        return source.padded()
    data: Collection | Table
    if isinstance(source, Coreset):
        data = source.as_table()
    elif isinstance(source, Table):
        data = with_written_columns(source) if every_column else source
    elif options is not None or isinstance(source, str | os.PathLike) or _names_tables(source):
        data = _open_source(source, options or ReadOptions(), like, kind, every_column)
    elif is_anndata(source):
        if not recipe_of(like):
            raise DataError("Say what makes a bag of this AnnData: read it with read_bags.")
        data = _open_source(source, ReadOptions(), like, kind, every_column)
    elif is_frame(source):
        data = _open_frame(as_frame(source), like, kind, every_column)
    else:
        data = _open_arrays(source, kind)
    if isinstance(data, Table):
        return data.as_bags() if kind is Collection else data
    return data.padded()


def _names_tables(source: object) -> bool:
    # SciPy's DOK matrices are mappings too.
    return isinstance(source, Mapping) and not sparse.issparse(source)


def as_collection(data: DataLike, like: object = None) -> Collection:
    """Open a job's argument as a collection. Rows that stand alone become one-point bags."""
    refuse_path(data)
    return open_data(data, like=like, kind=Collection)


def as_table(data: DataLike, like: object = None) -> Table | None:
    """Open a job's argument as a table, or give None if its examples are not single points.

    Unlike a collection, a lazy table holds nothing in memory for each row. Its values are checked
    when a job reads them.
    """
    refuse_path(data)
    opened = open_data(data, like=like)
    return opened if isinstance(opened, Table) else single_points(opened)


def refuse_path(data: object) -> None:
    """Refuse a path as a job's argument, since no option beside it could say what makes a bag."""
    if isinstance(data, str | os.PathLike):
        raise DataError(
            f"Expected Bags, a list of 2-D arrays or a table, not {data!r}. "
            "Open a file with kmedist.read_bags, and a store with kmedist.load."
        )


def _open_source(
    source: Any, options: ReadOptions, like: object, kind: type | None, every_column: bool
) -> Collection | Table:
    """Open a store or read files, and bring the data to the form that the data of ``like`` had."""
    recipe = recipe_of(like) or Recipe()
    data: Collection
    if is_store(source):
        data = preprocessed_as(open_stored(source, options, like), preprocessor_of(recipe))
        data = _with_batches_aligned(data, options.batch, recipe)
        data = _thinned(data, options, recipe, is_stored=True)
    elif kind is None and _rows_stand_alone(options, recipe):
        return read_rows(source, options, like, every_column)
    else:
        has_errors = options.errors or recipe.get("errors")
        data = _read(source, options, like, Gaussians if has_errors else Bags)
        if not is_log(like):
            data = preprocessed_as(data, preprocessor_of(recipe))
    return _with_gaussians_fitted(data, options, recipe)


def _rows_stand_alone(options: ReadOptions, recipe: Recipe) -> bool:
    """Say whether neither the options nor the earlier data's recipe make bags or Gaussians."""
    is_plain = not recipe.get("errors") and "batch" not in recipe
    had_rows = recipe.get("layout", "rows") == "rows" and is_plain
    return had_rows and _BAG_OPTIONS.isdisjoint(options.given())


def _read(source: Any, options: ReadOptions, like: object, kind: type) -> Any:
    """Read files or a frame as ``Bags``, ``Gaussians`` or a ``Table``."""
    if kind is Table and options.batch:
        raise OptionError("Batches are made of bags. Use read_bags.")
    if kind is Table:
        return read_rows(source, options, like)
    if kind is Bags and (isinstance(source, Events) or is_stored_log(source)):
        return cut_again(source, options, like)
    reader = gaussians_from if kind is Gaussians else bags_from
    options = options.following(like)
    data = _with_batches_aligned(reader(source, options), options.batch, options.earlier)
    assert data.summary is not None
    # This is a new dict, since the list may be long, and a command prints the reader's own.
    data.summary = data.summary | {"absent": dict(data.table.absent)}
    return _thinned(data, options, recipe_of(like) or Recipe())


def _with_batches_aligned(data: Any, column: str | None, earlier: Recipe) -> Any:
    """Align any batches, to the reference of the ``earlier`` data if that has one."""
    if column is None or batch_column(data) == column:
        return data
    if batch_column(data) is not None:
        raise OptionError(f"These bags were aligned by {batch_column(data)!r}. Leave out --batch.")
    return aligned(data, column, alignment_of(earlier))


def _thinned(data: Kind, options: ReadOptions, recipe: Recipe, is_stored: bool = False) -> Kind:
    """Thin bags as the options say, or else as the earlier data's ``recipe`` says."""
    if options.thin is not None:
        if not isinstance(data, Bags) or data.sizes.max() == 1:
            raise OptionError(f"--thin needs bags of several points, and this is {data}.")
        return data.thin(check_integer("--thin", options.thin), random_state=options.seed)
    thinning = recipe.get("thin")
    if not thinning or not isinstance(data, Bags):
        return data
    if is_stored:
        is_due = data.sizes.max() > thinning["size"]
    else:
        # Even small bags go through it, so that their own recipe passes the thinning on.
        is_due = (data.recipe or {}).get("layout") != "rows"
    return data.thin(**thinning) if is_due else data


def _with_gaussians_fitted(data: Any, options: ReadOptions, recipe: Recipe) -> Collection:
    """Fit a Gaussian to each bag, if the options or the earlier data's ``recipe`` ask for it."""
    covariance = options.gaussians
    if covariance is None and isinstance(data, Bags):
        covariance = recipe.get("gaussians")
    if covariance is None:
        return data
    if isinstance(data, Events):
        raise OptionError("Gaussians have no times. Leave out --gaussians, or --time.")
    gaussians = Gaussians.from_bags(data, covariance=covariance)
    gaussians.summary = data.summary
    return gaussians


def _open_arrays(source: Any, kind: type | None) -> Collection | Table:
    """Take an (n, d) array as a table unless a collection is asked for, and the rest as bags."""
    table = table_of_array(source) if kind is None else None
    return bags_of_arrays(source) if table is None else table


def _open_frame(
    frame: Frame, like: object, kind: type | None, every_column: bool
) -> Collection | Table:
    """Open a frame that was passed straight to a job, with no options.

    It is read if it has text, or the columns that the data of ``like`` was read from. Otherwise
    it holds finished numbers, and is taken as an array.
    """
    recipe = recipe_of(like) or Recipe()
    if has_only_raw_measurements(frame, recipe):
        # This table's recipe says that it is raw, so conforming it to the model transforms it.
        missing = recipe.get("missing")
        columns = [str(name) for name in frame.columns]
        options = ReadOptions(columns=columns, missing=missing if missing in FILLING else "refuse")
        return read_rows(frame, options, None)
    if not recipe or recipe.get("layout") == "files":
        # One frame cannot be read as a file for each bag was.
        like = None
        recipe = Recipe()
    if not has_text(frame) and not needs_recipe(frame, recipe):
        return _open_arrays(frame, kind)
    try:
        data = _read_frame(frame, like, recipe, every_column)
    except DataError as error:
        error.args = (f"{error} Such options are for read_table or read_bags, which take frames.",)
        raise
    if like is None and not every_column:
        _warn_of_unused_columns(data)
    return data


def _read_frame(
    frame: Frame, like: object, recipe: Recipe, every_column: bool
) -> Collection | Table:
    """Read a frame as the data of ``like`` was read, losing none of its rows or bags."""
    had_bags = recipe.get("layout", "rows") != "rows"
    would_drop_rows = recipe.get("missing") == "drop" and not had_bags
    options = ReadOptions(missing="refuse" if would_drop_rows else None)
    # A model's covariates go into ``meta``, which only a collection has.
    needs_meta = bool(options.following(like).carried) and not every_column
    data = _open_source(frame, options, like, Collection if needs_meta else None, every_column)
    if had_bags and isinstance(data, Collection) and data.table.absent:
        raise DataError(
            f"Every row of bag {listing(data.table.absent)} has gaps, so the results would not "
            "line up with the frame's bags. Leave those out, or read the frame with like=, and "
            "see the ids that are left."
        )
    return data


def _warn_of_unused_columns(data: Collection | Table) -> None:
    assert data.summary is not None
    unused = [
        name
        for name, reason in data.summary["left_out"].items()
        if reason != "an index" and not is_unnamed(name)
    ]
    if unused:
        warn(
            "columns-left-out",
            f"Column {listing(unused)} of the frame is not used. To take it in, or to have it name "
            "the bags, read the frame with read_table or read_bags.",
        )


def read_beside_labels(data: Any, y: ArrayLike | None) -> Any:
    """Read a training frame together with its labels y, if that shows subjects, a series or a leak.

    The result is then one-point bags, with groups or without the leaking columns. In any other
    case ``data`` comes back unread, for ``as_collection``. A frame of numbers is examined only if
    some column has the name of an index or of a subject.
    """
    if isinstance(data, Collection | Table) or not is_frame(data):
        return data
    frame = as_frame(data)
    if not isinstance(frame, pd.DataFrame) or not (has_id_columns(frame) or has_text(frame)):
        return frame
    labels = _first_labels(y, len(frame))
    if labels is None:
        return frame
    try:
        with withholding_warnings() as withheld, context.using(reports_inputs=False):
            rows = open_data(
                frame.assign(**{_LABEL: labels}), ReadOptions(label=[_LABEL]), kind=Bags
            )
    except DataError:
        # Reading the frame without its labels will say what is wrong, if anything is.
        return frame
    assert rows.recipe is not None
    assert rows.summary is not None
    if not rows.recipe.get("set_aside") and rows.groups is None and not rows.table.meta_names:
        return frame
    rows.recipe["label"] = None
    for warning in withheld:
        emit(warning)
    report(rows.summary)
    _warn_of_unused_columns(rows)
    return rows


def _first_labels(y: ArrayLike | None, n_rows: int) -> np.ndarray | None:
    """Give y's first column in a form that reading cannot change, or None if y is unusable."""
    labels = np.asarray(y)
    if labels.shape[:1] != (n_rows,) or not labels.size or pd.isna(labels).any():
        return None
    labels = labels.reshape(n_rows, -1)[:, 0]
    if labels.dtype.kind in "iuf":
        return labels
    return np.char.add("class ", pd.factorize(labels)[0].astype(str))


def open_to_append(
    source: Any, options: ReadOptions, store: str, like: object = None
) -> Collection:
    """Open bags that are to be appended to a store, with the labels and columns that its bags have.

    They are read as ``like`` was, or else as the store's own bags were.
    """
    earlier = load_appended_to(store)
    if earlier is None:
        logging.getLogger("kmedist").info("There is no store at %s yet, so this begins one.", store)
    else:
        names = ["label", "group", "bag_weight", "keep", "name_pattern"]
        if options.label_table is not None:
            names.append("label_key")
        recipe = earlier.recipe or Recipe()
        inherited: dict[str, Any] = {name: value for name, value in recipe.items() if name in names}
        if options.label_table is None and recipe.get("layout") == "column":
            # Rows of stored bags need not repeat what the store knows. Saving refuses new bags.
            inherited |= dict.fromkeys(absent_roles(source, options, earlier))
        options = replace(options, **(inherited | options.given()))
        # Subjects are found in the whole store, when its parts are joined.
        options = replace(options, group=options.group or NO_GROUP)
    return open_data(source, options, earlier if like is None else like, kind=Collection)


def open_pair(
    source: Any,
    other: Any,
    options: ReadOptions,
    like: object = None,
    *,
    keep_categories: bool = False,
) -> tuple[Collection, Collection | None]:
    """Open the rows and the columns of a matrix between bags. ``other`` may be None.

    Both are read as ``like`` was, or else the first as the second was. With ``keep_categories``
    the first keeps any categories that the second lacks, for a job that unites them.
    """
    if other is None:
        return open_data(source, options, like, kind=Collection), None
    second = open_data(other, options, like, kind=Collection)
    if like is not None:
        return open_data(source, options, like, kind=Collection), second
    preprocessor = second.preprocessor if isinstance(second, Bags) else None
    like = second
    if keep_categories and preprocessor is not None and preprocessor.categories:
        steps = [
            step for step in preprocessor.steps if not isinstance(step, OneHot) or step.is_pooled
        ]
        like = copy.copy(second)
        like.recipe = recording(second.recipe, replace(preprocessor, steps=tuple(steps)))
        if not is_store(source):
            options = replace(options, categorical=list(preprocessor.categories))
    return open_data(source, options, like, kind=Collection), second


def open_sides(
    source: Any, other: Any, covariates: Sequence[str] = (), options: ReadOptions | None = None
) -> list[Collection | Table]:
    """Open one side or two for ``compare``. ``other`` may be None.

    A side is open data, a store, files or a frame. Files and frames are read as the other side
    was, but keep their gaps and their own categories. ``covariates`` are columns for ``meta``.
    A cut-off of the form A,B gives each side its own.
    """
    hint = ""
    if options is None:
        hint = " To give a reader's options, compare what read_table or read_bags returns."
    options = (options or ReadOptions()).carrying(covariates)
    if other is None:
        return [_open_side(source, options, None)]
    sources = {"first": source, "second": other}
    # A side whose columns are settled comes first, so that the other can be read like it.
    order = sorted(sources, key=lambda which: not _is_settled(sources[which]))
    cutoffs = re.split(r",(?! )", options.cutoff or "")
    own = dict.fromkeys(sources, options)
    if len(cutoffs) == 2:
        own = {which: replace(options, cutoff=cutoffs[i]) for i, which in enumerate(sources)}
    sides: dict[str, Collection | Table] = {}
    for which in order:
        try:
            sides[which] = _open_side(sources[which], own[which], sides.get(order[0]))
        except DataError as error:
            if not _is_settled(sources[which]):
                error.args = (f"In the {which} sample, {error}{hint}",)
            raise
    return [sides["first"], sides["second"]]


def _is_settled(source: object) -> bool:
    """Say whether a source is open data or a store, which no option or other side can change."""
    return isinstance(source, Collection | Table | Coreset) or is_store(source)


def _open_side(
    source: Any, options: ReadOptions, like: Collection | Table | None
) -> Collection | Table:
    if _is_settled(source):
        return open_data(source, options)
    if like is not None and like.columns is None:
        like = None
    recipe = recipe_of(like) or Recipe()
    are_gaussians = (
        options.errors or options.gaussians or recipe.get("errors") or recipe.get("gaussians")
    )
    if are_gaussians:
        return open_data(source, options, like, kind=Collection)
    # Events keep their own end and columns, until the comparison chooses from both sides.
    following = replace(options.following(like), earlier_events=None)
    side = _with_batches_aligned(read_compared(source, following), following.batch, recipe)
    side = _thinned(side, options, recipe)
    return side if isinstance(side, Table) else side.padded()


def read_pairs(path: str) -> np.ndarray:
    """Read a table of ranked pairs, as an (n, 2) array of ids with the higher bag first."""
    columns = LabelTable.read(ReadOptions(label_table=path).following(None)).columns
    names = [name for name in columns if not is_unnamed(name)]
    if len(names) != 2:
        raise OptionError(
            f"{path} needs two columns of ids, the higher bag and the lower, "
            f"but has {listing(names)}."
        )
    higher, lower = names
    log = logging.getLogger("kmedist")
    log.info("In %s, the bag in %r ranks above the one in %r.", path, higher, lower)
    return np.stack([columns[higher], columns[lower]], axis=1)
