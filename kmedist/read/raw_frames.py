"""Frames that are given straight to a job, and that hold more than its numbers."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist import context
from kmedist.data import Gaussians
from kmedist.data.checks import frame_columns
from kmedist.data.recipes import FILLING, Recipe, preprocessor_of, recipe_of
from kmedist.data.table import Table
from kmedist.errors import DataError, emit, listing, warn, withholding_warnings
from kmedist.read.collect import bags_from, gaussians_from
from kmedist.read.formats.frames import Frame, as_frame, is_frame
from kmedist.read.input_summary import report
from kmedist.read.leaks import is_name_of_an_index
from kmedist.read.names import is_unnamed
from kmedist.read.options import ReadOptions
from kmedist.read.plain import read_table, read_whole_table, with_written_columns
from kmedist.read.subject_rules import is_name_of_a_subject

_SAMPLE_ROWS = 1000
_LABEL = "<label>"


def read_if_raw(data: Any, like: object = None, keeps_all: bool = False) -> Any:
    """Read a frame that has text, or that has the columns which ``like`` was read from.

    A frame of finished numbers comes back as a frame, and anything else as it is. With
    ``keeps_all``, a table keeps the columns that are no measurements.
    """
    if keeps_all and isinstance(data, Table):
        return with_written_columns(data)
    if not is_frame(data):
        return data
    frame = as_frame(data)
    recipe = recipe_of(like)
    if recipe and _needs_only_transforms(recipe, frame):
        # Such a table says that it is raw, so it is transformed when it is conformed to the model.
        return read_table(frame, columns=list(map(str, frame.columns)), missing=_filling(recipe))
    if not recipe or recipe.get("layout") == "files":
        like = None
        recipe = Recipe()
    if not _has_text(frame) and not _is_source_of(recipe, frame):
        return frame
    try:
        examples = _read(frame, like, recipe, keeps_all)
    except DataError as error:
        error.args = (f"{error} Such options are for read_table or read_bags, which take frames.",)
        raise
    if like is None and not keeps_all:
        _warn_of_unused(examples.summary["left_out"])
    return examples


def read_beside_labels(data: Any, y: ArrayLike | None) -> Any:
    """Read a frame together with its labels, if that shows subjects, a series or a leak.

    Anything else comes back as it is. A frame of numbers is looked at only if some column has the
    name of an index or of a subject.
    """
    frame = as_frame(data) if is_frame(data) else None
    if not isinstance(frame, pd.DataFrame):
        return data
    names = list(map(str, frame.columns))
    has_ids = any(is_name_of_an_index(name) or is_name_of_a_subject(name) for name in names)
    labels = _first_labels(y, len(frame)) if has_ids or _has_text(frame) else None
    if labels is None:
        return frame
    try:
        with withholding_warnings() as withheld, context.using(reports_inputs=False):
            rows = bags_from(
                frame.assign(**{_LABEL: labels}), ReadOptions.from_arguments(label=_LABEL)
            )
    except DataError:
        # The plain reading says what is wrong, if anything is.
        return frame
    assert rows.recipe is not None
    assert rows.summary is not None
    if not rows.recipe.get("set_aside") and rows.groups is None and not rows.table.meta_names:
        return frame
    rows.recipe["label"] = None
    for warning in withheld:
        emit(warning)
    report(rows.summary)
    _warn_of_unused(rows.summary["left_out"])
    return rows


def _first_labels(y: ArrayLike | None, n_rows: int) -> np.ndarray | None:
    """Give a label for each row in a form that reading cannot change, or None if y is unfit."""
    labels = np.asarray(y)
    if labels.shape[:1] != (n_rows,) or not labels.size or pd.isna(labels).any():
        return None
    labels = labels.reshape(n_rows, -1)[:, 0]
    if labels.dtype.kind in "iuf":
        return labels
    return np.char.add("class ", pd.factorize(labels)[0].astype(str))


def _warn_of_unused(left_out: dict[str, str]) -> None:
    unused = [name for name in left_out if left_out[name] != "an index" and not is_unnamed(name)]
    if unused:
        warn(
            "columns-left-out",
            f"Column {listing(unused)} of the frame is not used. To take it in, or to have it name "
            "the bags, read the frame with read_table or read_bags.",
        )


def _read(frame: Frame, like: object, recipe: Recipe, keeps_all: bool) -> Any:
    options = ReadOptions.from_arguments(like)
    is_bags = recipe.get("layout", "rows") != "rows"
    if options.missing == "drop" and not is_bags:
        # The results must line up with the frame's rows.
        options = replace(options, missing="refuse")
    if options.errors:
        return gaussians_from(frame, options)
    if is_bags:
        bags = bags_from(frame, options)
        if bags.table.absent:
            raise DataError(
                f"Every row of bag {listing(bags.table.absent)} has gaps, so the results would not "
                "line up with the frame's bags. Leave those out, or read the frame with like=, and "
                "see the ids that are left."
            )
        if "gaussians" not in recipe:
            return bags
        gaussians = Gaussians.from_bags(bags, covariance=recipe["gaussians"])
        gaussians.summary = bags.summary
        return gaussians
    if options.carried and not keeps_all:
        return bags_from(frame, options)
    reader = read_whole_table if keeps_all else read_table
    return reader(frame, like=like, missing=options.missing)


def _has_text(frame: Frame) -> bool:
    """Whether any column is something else than numbers, whatever its type says."""
    for j, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biufc":
            continue
        if dtype.kind in "Mm" or not isinstance(frame, pd.DataFrame):
            return True
        try:
            frame.iloc[:_SAMPLE_ROWS, j].to_numpy(object).astype(float)
        except (TypeError, ValueError):
            return True
    return False


def _needs_only_transforms(recipe: Recipe, frame: Frame) -> bool:
    """Say whether a frame has the raw measurements of a model of bags, and nothing to make bags."""
    if not recipe.get("transform") or recipe.get("layout", "rows") == "rows":
        return False
    return set(frame_columns(frame) or ()) == set(recipe["columns"])


def _filling(recipe: Recipe) -> str | None:
    missing = recipe.get("missing")
    return missing if missing in FILLING else None


def _is_source_of(recipe: Recipe, frame: Frame) -> bool:
    """Whether a frame of numbers has still to go through a recipe."""
    preprocessor = preprocessor_of(recipe)
    names = frame_columns(frame)
    if preprocessor is None or names is None:
        return False
    if set(names) != set(preprocessor.output_columns):
        return True
    if preprocessor.transforms:
        return set(names) == set(preprocessor.columns)
    fills_gaps = recipe.get("missing") in FILLING
    return fills_gaps and (not isinstance(frame, pd.DataFrame) or frame.isna().any(axis=None))
