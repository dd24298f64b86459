"""Bags and Gaussians in stores: writing, appending and opening them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from kmedist.compute.graphs import in_row_blocks
from kmedist.compute.stage import Stage
from kmedist.data.append import (
    base_for,
    continue_table,
    joined_points,
    joined_tables,
    open_append_target,
    require_same_arrays,
)
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.conform import conform
from kmedist.data.merged_parts import merged_parts
from kmedist.data.pieces import Piece, offsets_of
from kmedist.data.points import DIMENSIONS, Points
from kmedist.data.recipes import joined_recipes
from kmedist.errors import OptionError
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter
from kmedist.typing import PathLike

if TYPE_CHECKING:
    from kmedist.data.distributions import Distributions

Stored = TypeVar("Stored", bound="Distributions")


def save(bags: Distributions, path: PathLike, *, overwrite: bool, append: bool) -> None:
    """Write bags as a new store, or as the next part of one."""
    bags.require_bags()
    if append and overwrite:
        raise OptionError("append keeps what a store has, and overwrite replaces it. Choose one.")
    job = bags.fingerprint()
    base, is_appended_already = base_for(
        open_append_target(path, bags.kind) if append else None, job
    )
    if is_appended_already:
        return
    if base is not None:
        bags = _as_next_part(bags, base)
    with StoreWriter(path, bags.kind, job, overwrite, base, inputs=bags.input_paths) as writer:
        write(bags, writer)


def _as_next_part(bags: Distributions, base: Generation) -> Distributions:
    """The bags with the columns and ids with which they can follow those of a store."""
    earlier = bags.from_store(base)
    bags = conform(bags, earlier)
    require_same_arrays(bags.points, earlier.points, base.store)
    return bags.with_table(continue_table(bags.table, earlier.table, base.store))


def header(bags: Distributions, prefix: str = "") -> Header:
    """The attributes and the small arrays: all but those that have a row for each point."""
    attributes, arrays = bags.table.header(prefix)
    attributes |= {
        "columns": bags.columns,
        "recipe": bags.recipe,
        "fidelity": bags.fidelity,
        "made_for": bags.made_for,
        f"{prefix}files": bags.points.files,
        f"{prefix}kept": bags.points.kept,
    }
    arrays[f"{prefix}offsets"] = (bags.offsets, [f"{prefix}boundary"])
    arrays[f"{prefix}weight_totals"] = (bags.weight_totals, [f"{prefix}bag"])
    if bags.points.vocabulary is not None:
        dimensions = [f"{prefix}word", f"{prefix}column"]
        arrays[f"{prefix}vocabulary"] = (bags.points.vocabulary, dimensions)
    return attributes, arrays


def write(bags: Distributions, writer: StoreWriter) -> None:
    """Write the header and the points, checking each chunk on the way, and commit."""
    blocks = {}
    for name in sorted({*bags.points.arrays, "source_rows"}):
        rows = bags.gather(name, partial(Piece.checked, name=name))
        dimensions = DIMENSIONS.get(name, ("point",))[: rows.ndim]
        blocks[name] = (in_row_blocks(rows, bags.task_rows), dimensions)
    writer.write_header(*header(bags))
    writer.write_blocks(blocks, Stage(f"Writing {bags.kind}", is_long=True))
    writer.commit()


def read(kind: type[Stored], stored: Generation, prefix: str = "") -> Stored:
    """Open all the parts of a store as one collection, whose points are lazy."""
    parts = merged_parts(stored)
    points = joined_points([Points.from_store(part, prefix) for part in parts])
    offsets = offsets_of(
        np.concatenate([np.diff(part.arrays[f"{prefix}offsets"].read()) for part in parts])
    )
    totals = None
    if points.has("weights"):
        totals = np.concatenate([part.arrays[f"{prefix}weight_totals"].read() for part in parts])
    bags = kind.from_parts(
        points,
        offsets,
        joined_tables([BagTable.from_store(part, prefix) for part in parts]),
        parts[0].attributes["columns"],
        totals,
    )
    bags.recipe = joined_recipes([part.attributes["recipe"] for part in parts])
    if prefix:
        return bags
    bags.stored = stored
    # What squashing found holds for the bags that it made, and not for any that were appended.
    if len(parts) == 1:
        bags.fidelity = stored.attributes["fidelity"]
        bags.made_for = stored.attributes["made_for"]
    return bags
