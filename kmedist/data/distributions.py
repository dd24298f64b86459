"""``Distributions``, what bags and Gaussians share: subsets, pieces for tasks, and stores."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike

from kmedist.compute.execution import compute
from kmedist.compute.graphs import (
    Graph,
    add_task,
    array_of,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.compute.planning import chunk_rows
from kmedist.compute.progress import Stage
from kmedist.data.append import (
    Placement,
    base_for,
    continue_table,
    grow_table,
    open_append_target,
    place_bags,
    require_same_arrays,
    takes_rows,
    warn_of_stored_files,
)
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.checks import check_weight_summary
from kmedist.data.collection import Collection, inputs_of
from kmedist.data.conversion import Conversion
from kmedist.data.file_digests import DIGESTS, FileRows, as_array
from kmedist.data.parts import (
    POSITIONS,
    BagRuns,
    grouped_by_bag,
    join_points,
    join_tables,
    merged_parts,
    with_each_bag_once,
)
from kmedist.data.points import (
    DIMENSIONS,
    KeyedPiece,
    Piece,
    Points,
    combine_weight_summaries,
    cut_bags,
    offsets_of,
    rows_of,
)
from kmedist.data.recipes import joined_recipes, recording
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.space import conform, require_recognisable_gaps
from kmedist.data.sparse_rows import is_mostly_zeros
from kmedist.errors import DataError, OptionError
from kmedist.hashing import fingerprint
from kmedist.kernels import Block
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter
from kmedist.typing import PathLike

# Takes a piece and a chunk of an array, and gives values for the piece's rows.
RowTaker = Callable[[Piece, np.ndarray], np.ndarray]


class Distributions(Collection):
    """A collection in which each bag is a run of rows of ``points``, so a subset copies nothing."""

    points: Points
    # Set only while this is all that a store holds, unchanged.
    stored: Generation | None = None
    # Set on a subset: the bags as they were made, and its positions among them. Whether weights
    # make sense cannot be told from a subset.
    _subset_of: tuple[Distributions, np.ndarray] | None = None
    # Nor can it be told once points were dropped, which may leave each bag with equal weights.
    _is_thinned = False

    @classmethod
    def from_parts(
        cls,
        points: Points,
        offsets: np.ndarray,
        table: BagTable,
        columns: Sequence[str] | None,
        totals: np.ndarray | None,
    ) -> Self:
        """Make a collection from parts that were checked before.

        ``offsets`` has the m + 1 boundaries of the bags in ``points``. ``totals`` are the bags'
        ``weight_totals``, or None to find them when they are needed.
        """
        bags = cls.__new__(cls)
        bags._set_parts(points, offsets, table, columns)
        bags._totals = totals
        return bags

    def _set_parts(
        self, points: Points, offsets: np.ndarray, table: BagTable, columns: Sequence[str] | None
    ) -> None:
        self.points = points
        self.table = table
        self.columns = None if columns is None else tuple(columns)
        self._starts = offsets[:-1]
        self._sizes = np.diff(offsets)
        self._totals: np.ndarray | None = None

    def _assemble(
        self, points: Points, offsets: np.ndarray, table: BagTable, columns: Sequence[str] | None
    ) -> None:
        """Take on a user's parts, and check those in memory. Jobs check the rest as they read."""
        table = table.with_input_paths(inputs_of(*points.arrays.values()))
        self._set_parts(points, offsets, table, columns)
        if not self._sizes.all():
            raise DataError(f"Bag {str(self.ids[self._sizes.argmin()])!r} is empty. Leave it out.")
        piece = self.as_piece(self._sizes)
        for name, array in points.arrays.items():
            if not isinstance(array, np.ndarray):
                continue
            if name == "weights":
                self._totals = self._check_totals(piece.weight_summary(array))
            else:
                piece.checked(array, name)

    def __copy__(self) -> Self:
        """Copy all but ``stored``: a copy is made to be changed, so no store holds it."""
        duplicate = type(self).__new__(type(self))
        vars(duplicate).update(vars(self), stored=None)
        return duplicate

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.points.coordinates.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.points.coordinates.dtype

    @property
    def sizes(self) -> np.ndarray:
        return self._sizes

    @property
    def starts(self) -> np.ndarray:
        """Each bag's first row in ``points``. A subset's bags need not adjoin, nor be in order."""
        return self._starts

    @property
    def offsets(self) -> np.ndarray:
        return offsets_of(self._sizes)

    @property
    def kept(self) -> dict[str, Any]:
        """The columns that were carried along from the files, each with a value for each point."""
        return {name: self.gather(f"kept_{i}") for i, name in enumerate(self.points.kept)}

    @property
    def weight_totals(self) -> np.ndarray:
        """Each bag's sum of weights before they were normalised; without weights, its size."""
        if not self.points.has("weights"):
            return self._sizes.astype(np.float64)
        if self._totals is not None:
            return self._totals
        if self._subset_of is None:
            self._totals = self._sum_weights()
        else:
            original, positions = self._subset_of
            self._totals = original.weight_totals[positions]
        return self._totals

    @property
    def _piece_totals(self) -> np.ndarray:
        """``weight_totals``, without a copy of the sizes."""
        return self.weight_totals if self.points.has("weights") else self._sizes

    def _sum_weights(self) -> np.ndarray:
        """Read lazy weights once, to check them and to find each bag's total."""
        weights = self.points.chunked("weights")
        pieces = self.pieces(weights, self._sizes)
        keyed_pieces = [(piece, row_key(weights, piece.chunk)) for piece in pieces]
        reduction = BagReduction(
            partial=Piece.weight_summary, combine=combine_weight_summaries, width=3
        )
        summary = reduce_bags(self, reduction, cut=(graph_of(weights), keyed_pieces))
        return self._check_totals(summary.compute("Checking weights"))

    def _check_totals(self, summary: np.ndarray) -> np.ndarray:
        ids = self.table.lazy_ids
        may_be_constant = self.points.has("words") or self._is_thinned
        return check_weight_summary(summary, ids, may_be_constant)

    @property
    def is_subset(self) -> bool:
        return self._subset_of is not None

    def _narrow_to(self, rows: np.ndarray, parent: Self) -> None:
        self._starts = self._starts[rows]
        self._sizes = self._sizes[rows]
        self._totals = None
        if self._subset_of is None:
            self._subset_of = (parent, rows)
        else:
            original, positions = self._subset_of
            self._subset_of = (original, positions[rows])

    def in_source_order(self) -> tuple[Self, np.ndarray | None]:
        """Sort the bags by their first row, and drop repeats, so that a pass reads in order.

        Return those bags, and the positions among them that restore the present order. The
        positions are None if nothing had to change.
        """
        if (self._starts[1:] > self._starts[:-1]).all():
            return self, None
        _, firsts, restore = np.unique(self._starts, return_index=True, return_inverse=True)
        return self.take(firsts), restore

    @property
    def is_convertible(self) -> bool:
        return self.points.has("samples") and not self.points.has("covariances")

    def converted(self, conversion: Conversion) -> Self:
        require_recognisable_gaps(self.points.chunked("samples"), conversion)
        bags = self._with_points(self.points.converted(conversion))
        bags.columns = conversion.result.output_columns
        bags.recipe = recording(self.recipe, conversion.result)
        return bags

    def reordered(self, order: list[int]) -> Self:
        assert self.columns is not None
        bags = self._with_points(self.points.with_column_order(order))
        bags.columns = tuple(self.columns[i] for i in order)
        return bags

    def shifted(self, shift: np.ndarray) -> Self:
        """Return the same bags with a (d,) vector added to every point."""
        return self._with_points(self.points.shifted(shift))

    def _with_points(self, points: Points) -> Self:
        bags = copy.copy(self)
        bags.points = points
        return bags

    def with_rows(self, points: Points, offsets: np.ndarray, *, is_thinned: bool = False) -> Self:
        """Return the same bags, each made of another run of rows.

        ``is_thinned`` says that the new rows are a subset of the old, so that a bag's weights may
        all be equal without being a mistake.
        """
        bags = copy.copy(self)
        bags._set_parts(points, offsets, self.table, self.columns)
        bags._subset_of = None
        bags._is_thinned = self._is_thinned or is_thinned
        bags.fidelity = None
        return bags

    def with_weight_totals(self, totals: np.ndarray) -> Self:
        """Return the same bags with their sums of weights, which were found and checked already."""
        bags = copy.copy(self)
        bags._totals = totals
        return bags

    @property
    def task_rows(self) -> int:
        """How many rows make a good task."""
        return chunk_rows(int(self._sizes.sum()), self.points.row_bytes)

    def as_piece(self, totals: np.ndarray) -> Piece:
        """Describe all the bags as one piece, for arrays that are in memory."""
        return Piece(0, 0, self._starts, self._sizes, self.table.lazy_ids, totals, self.columns)

    def cut(
        self, bag_cuts: ArrayLike = (), max_rows: int | None = None
    ) -> tuple[Graph, list[KeyedPiece]]:
        """Cut bags that are in source order into pieces, also before each of ``bag_cuts``.

        Each piece comes with the key, in the graph, of the chunk that ``Piece.block`` takes.
        """
        graph, keys, source = self.points.chunk_tasks()
        pieces = self.pieces(source, self._piece_totals, bag_cuts, max_rows or 2 * self.task_rows)
        return graph, [(piece, keys[piece.chunk]) for piece in pieces]

    def pieces(
        self, source: da.Array, totals: np.ndarray, bag_cuts: ArrayLike = (), max_rows: int = 2**62
    ) -> list[Piece]:
        """Cut bags that are in source order into pieces, along the chunks of ``source``.

        ``totals`` has each bag's sum of weights. The other arguments are as for ``cut_bags``.
        """
        bag_cuts = np.asarray(bag_cuts, np.int64)
        cuts = cut_bags(self._starts, self._sizes, row_bounds(source), bag_cuts, max_rows)
        ids = self.table.lazy_ids
        return [
            Piece(chunk, bags.start, starts, sizes, ids[bags], totals[bags], self.columns)
            for chunk, bags, starts, sizes in cuts
        ]

    def gather(
        self, name: str, take: RowTaker | None = None, dtype: DTypeLike | None = None
    ) -> Any:
        """Collect these bags' rows of the named array of ``Points``, bag after bag.

        With ``take``, collect ``take(piece, chunk)`` instead, whose type is ``dtype``. The result
        is a Dask array if the points are lazy, and otherwise a NumPy array.
        """
        array = self.points.array(name)
        if not len(self):
            return array[:0]
        if take is None and not self.is_subset:
            return array
        if not self.points.is_lazy:
            return (take or Piece.take)(self.as_piece(self.weight_totals), array)
        ordered, restore = self.in_source_order()
        rows = ordered._gather_lazily(name, take, dtype or array.dtype)
        if restore is None:
            return rows
        return rows[rows_of(ordered.offsets[restore], self._sizes)]

    def _gather_lazily(self, name: str, take: RowTaker | None, dtype: DTypeLike) -> da.Array:
        """Do ``gather`` for bags in source order, with a task for each piece."""
        source = self.points.chunked(name)
        # Plain rows need no totals, which may cost a pass over the weights.
        pieces = self.pieces(source, self._sizes if take is None else self.weight_totals)
        graph = graph_of(source)
        task = unique_name("gather")
        other_axes = (0,) * (source.ndim - 1)
        for i, piece in enumerate(pieces):
            function = partial(take or Piece.take, piece)
            add_task(graph, (task, i, *other_axes), function, row_key(source, piece.chunk))
        row_counts = [piece.sizes.sum() for piece in pieces]
        return array_of(graph, task, (row_counts, *source.chunks[1:]), dtype)

    def in_memory(self) -> Self:
        """Make a copy that holds its own rows in NumPy arrays, and nothing else."""
        return self._with_points_in_memory().with_table(self.table.in_memory())

    def _with_points_in_memory(self) -> Self:
        arrays = {name: np.array(compute(self.gather(name))) for name in self.points.essential}
        points = Points(arrays, self.points.vocabulary)
        return self.from_parts(points, self.offsets, self.table, self.columns, self.weight_totals)

    def as_block(self) -> Block:
        """Bring all the rows into this process, as one block."""
        bags = self._with_points_in_memory()
        chunk = dict(bags.points.arrays)
        if bags.points.vocabulary is not None:
            chunk["vocabulary"] = bags.points.vocabulary
        return bags.as_piece(bags.weight_totals).block(chunk)

    def fingerprint(self) -> str:
        parts = (self._starts, self._sizes, self.columns, self.recipe, self.fidelity, self.made_for)
        return fingerprint(self.points.fingerprint(), self.table.fingerprint(), parts)

    def save(self, path: PathLike, *, overwrite: bool = False, append: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens lazily. Saving again resumes.

        With ``append``, add to what the store has, whose points are neither read nor rewritten.
        If a column names the bags, rows of a stored id join that bag, and a file or frame whose
        rows are stored already is skipped.
        """
        self.require_bags()
        if append and overwrite:
            raise OptionError(
                "append keeps what a store has, and overwrite replaces it. Choose one."
            )
        job = self.fingerprint()
        target = open_append_target(path, self.kind) if append else None
        base, is_appended_already = base_for(target, job)
        if is_appended_already:
            if target is not None and self._can_grow:
                warn_of_stored_files([name for name, _ in self.points.files], target.store)
            return
        part = (self, None) if base is None else self._as_next_part(base)
        if part is None:
            return
        bags, placement = part
        with StoreWriter(path, self.kind, job, overwrite, base, inputs=bags.input_paths) as writer:
            bags.write_into(writer, placement)

    @property
    def _can_grow(self) -> bool:
        """Whether each bag is all the rows of its id as they were read, so that more may follow."""
        recipe = self.recipe or {}
        if recipe.get("layout") != "column" or not self.points.files or not self.is_convertible:
            return False
        is_summary = self._is_thinned or self.fidelity or recipe.keys() & {"thin", "label_from"}
        # Squashing weighs points that no column did.
        is_reweighed = self.points.has("weights") and not recipe.get("weight")
        return not (is_summary or is_reweighed) and pd.Index(self.ids).is_unique

    def _as_next_part(self, base: Generation) -> tuple[Distributions, Placement | None] | None:
        """Give the rows that a store lacks its columns and ids. Return None if it lacks none."""
        earlier = self.from_store(base)
        bags: Distributions = conform(self, earlier)
        require_same_arrays(bags.points, earlier.points, base.store)
        if not (self._can_grow and takes_rows(base)):
            if DIGESTS in base.lineage[0].arrays and not pd.Index(self.ids).is_unique:
                raise DataError("Some of the new bags have the same id. Give each bag once.")
            return bags.with_table(continue_table(bags.table, earlier.table, base.store)), None
        bags = bags.with_table(grow_table(bags.table, earlier.table, base.store))
        rows = FileRows.from_bags(bags)
        is_stored, is_new = rows.find_stored(base)
        if is_stored.any():
            names = [bags.points.files[file][0] for file in np.flatnonzero(is_stored)]
            warn_of_stored_files(names, base.store)
            if not is_new.any():
                return None
            bags = rows.without_files(~is_new)
        # A log's first facts stand, since a later one must not reach bags of earlier cut-offs.
        return bags, place_bags(bags.table, earlier.table, "coded" not in (self.recipe or {}))

    def header(self, prefix: str = "") -> Header:
        """Collect all that is stored, except the arrays that have a row for each point."""
        attributes, arrays = self.table.header(prefix)
        attributes |= {
            "columns": self.columns,
            "recipe": self.recipe,
            "fidelity": self.fidelity,
            "made_for": self.made_for,
            f"{prefix}files": self.points.files,
            f"{prefix}kept": self.points.kept,
        }
        arrays[f"{prefix}offsets"] = (self.offsets, [f"{prefix}boundary"])
        arrays[f"{prefix}weight_totals"] = (self.weight_totals, [f"{prefix}bag"])
        if self.points.vocabulary is not None:
            dimensions = [f"{prefix}word", f"{prefix}column"]
            arrays[f"{prefix}vocabulary"] = (self.points.vocabulary, dimensions)
        return attributes, arrays

    def write_into(self, writer: StoreWriter, placement: Placement | None = None) -> None:
        """Write everything into a store that is claimed already, and commit it.

        Each chunk's values are checked on the way. A part that may add to stored bags has a
        ``placement``.
        """
        blocks = {}
        for name in sorted({*self.points.arrays, "source_rows"}):
            rows = self.gather(name, partial(Piece.checked, name=name))
            dimensions = DIMENSIONS.get(name, ("point",))[: rows.ndim]
            blocks[name] = (in_row_blocks(rows, self.task_rows), dimensions)
        if "samples" in blocks and is_mostly_zeros(blocks["samples"][0]):
            writer.sparse_arrays.add("samples")
        writer.write_header(*(self.header() if placement is None else self._part_header(placement)))
        writer.write_blocks(blocks, Stage(f"Writing {self.kind}", is_long=True))
        if self._can_grow:
            # Reading the chunks back costs less than parsing and grouping the files again.
            written = FileRows(self, {name: writer.array(name).to_dask() for name in blocks})
            writer.write_array(DIGESTS, as_array(written.digests()), ["file", "digest"])
        writer.commit()

    def _part_header(self, placement: Placement) -> Header:
        """Make a header with a run of rows for each bag, and a table of only what is new."""
        attributes, arrays = self.with_table(placement.table).header()
        arrays["weight_totals"] = (self.weight_totals, ["run"])
        arrays[POSITIONS] = (placement.positions, ["run"])
        return attributes, arrays

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        """Open all the parts of a store as one collection, whose points are lazy.

        Bags within a model's store have a ``prefix`` to their arrays' names.
        """
        parts = merged_parts(stored)
        points = join_points([Points.from_store(part, prefix) for part in parts])
        tables = [BagTable.from_store(part, prefix) for part in parts]
        table = join_tables(tables)
        runs = BagRuns(stored, prefix)
        sizes, totals, has_grown = runs.totals(len(table), points.has("weights"))
        if has_grown:
            points = grouped_by_bag(points, runs)
        if len(table) > len(sizes):
            table = with_each_bag_once(table, tables)
        offsets = offsets_of(sizes)
        bags = cls.from_parts(points, offsets, table, parts[0].attributes["columns"], totals)
        bags.recipe = joined_recipes([part.attributes["recipe"] for part in parts])
        if prefix:
            return bags
        bags.stored = stored
        # What squashing found holds for the bags that it made, and not for any that were appended.
        if len(parts) == 1:
            bags.fidelity = stored.attributes["fidelity"]
            bags.made_for = stored.attributes["made_for"]
        return bags
