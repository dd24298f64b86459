"""What bags and Gaussians share: each is a run of rows in common arrays, so a subset copies nothing."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.cluster.execution import compute, run
from kmedist.cluster.graphs import (
    Graph,
    add_task,
    array_of,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.cluster.planning import chunk_rows
from kmedist.data.append import (
    base_for,
    continued,
    existing,
    joined_points,
    joined_tables,
    require_same_arrays,
)
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.checks import check_weight_summary
from kmedist.data.collection import Collection
from kmedist.data.conform import conform, require_recognisable_gaps
from kmedist.data.merged_parts import merged_parts
from kmedist.data.pieces import Piece, cut, offsets_of, rows_of
from kmedist.data.points import DIMENSIONS, Points
from kmedist.data.provenance import inputs_of
from kmedist.data.recipes import joined_recipes, recording, without_counts
from kmedist.errors import DataError, OptionError
from kmedist.hashing import fingerprint
from kmedist.kernels import Block
from kmedist.preprocessing import Conversion
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter


class Distributions(Collection):
    # Set only while this is all that a store holds, unchanged.
    stored: Generation | None = None

    def __copy__(self) -> Self:
        """Copies are made to be changed."""
        changed = type(self).__new__(type(self))
        vars(changed).update(vars(self), stored=None)
        return changed

    def _assemble(self, points: Points, offsets: np.ndarray, table: BagTable, columns: Any) -> None:
        """Take on the parts, and check those that are in memory. Jobs check the others as they read them."""
        self.points, self.columns = points, columns
        self.table = table.coming_from(inputs_of(*points.arrays.values()))
        self._starts, self._sizes = offsets[:-1], np.diff(offsets)
        self._totals: np.ndarray | None = None
        # The bags as they were made: whether weights make sense cannot be judged from a subset.
        self._whole: tuple[Distributions, np.ndarray] | None = None
        if not self._sizes.all():
            raise DataError(f"Bag {str(self.ids[self._sizes.argmin()])!r} is empty. Leave it out.")
        whole = self.as_piece(self._sizes)
        for name, array in points.arrays.items():
            if isinstance(array, np.ndarray) and name == "weights":
                self._totals = check_weight_summary(
                    whole.weight_summary(array), self.ids, points.has("words")
                )
            elif isinstance(array, np.ndarray):
                whole.checked(array, name)

    def as_piece(self, totals: np.ndarray) -> Piece:
        return Piece(0, 0, self._starts, self._sizes, self.ids, totals, self.columns)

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
    def offsets(self) -> np.ndarray:
        return offsets_of(self._sizes)

    @property
    def weight_totals(self) -> np.ndarray:
        """Each bag's sum of weights before they were normalised; without weights, its size."""
        if not self.points.has("weights"):
            return self._sizes.astype(np.float64)
        if self._totals is None:
            self._totals = (
                self._whole[0].weight_totals[self._whole[1]] if self._whole else self._sum_weights()
            )
        return self._totals

    @property
    def kept(self) -> dict[str, Any]:
        """The columns that were carried along from the files, each with a value for each point."""
        return {name: self.gather(f"kept_{i}") for i, name in enumerate(self.points.kept)}

    @property
    def is_subset(self) -> bool:
        return self._whole is not None

    @property
    def is_convertible(self) -> bool:
        return self.points.has("samples") and not self.points.has("covariances")

    def converted(self, conversion: Conversion) -> Self:
        require_recognisable_gaps(self.points.chunked("samples"), conversion)
        converted = copy.copy(self)
        converted.points = self.points.converted(conversion)
        converted.columns = conversion.result.output_columns
        converted.recipe = recording(self.recipe, conversion.result)
        return converted

    def _sum_weights(self) -> np.ndarray:
        weights, name = self.points.chunked("weights"), unique_name("weights")
        graph, pieces = graph_of(weights), self._pieces(weights, self._sizes)
        keys = [
            add_task(graph, (name, i), each.weight_summary, row_key(weights, each.chunk))
            for i, each in enumerate(pieces)
        ]
        summary = np.tile([0.0, np.inf, 0.0], (len(self), 1))
        for piece, part in zip(pieces, run(graph, keys, "Checking weights"), strict=True):
            rows = summary[piece.first_bag : piece.first_bag + piece.n_bags]
            for column, ufunc in enumerate((np.add, np.minimum, np.maximum)):
                rows[:, column] = ufunc(rows[:, column], part[:, column])
        return check_weight_summary(summary, self.ids, self.points.has("words"))

    def _keep(self, rows: np.ndarray, whole: Self) -> None:
        self._starts, self._sizes, self._totals = self._starts[rows], self._sizes[rows], None
        self._whole = (self._whole[0], self._whole[1][rows]) if self._whole else (whole, rows)

    def reordered(self, order: list[int]) -> Self:
        assert self.columns is not None
        reordered = copy.copy(self)
        reordered.points, reordered.columns = (
            self.points.with_column_order(order),
            tuple(self.columns[i] for i in order),
        )
        return reordered

    def shifted(self, shift: np.ndarray) -> Self:
        moved, points = copy.copy(self), replace(self.points, identity=None)
        if points.vocabulary is None:
            moved.points = replace(
                points, arrays=points.arrays | {"samples": points.coordinates + shift}
            )
        else:
            moved.points = replace(points, vocabulary=points.vocabulary + shift)
        return moved

    def in_source_order(self) -> tuple[Self, np.ndarray | None]:
        """These bags, once each, in the order of their rows; and the positions that restore this order."""
        if (np.diff(self._starts) > 0).all():
            return self, None
        _, first, restore = np.unique(self._starts, return_index=True, return_inverse=True)
        return self.take(first), restore

    def _pieces(
        self, source: da.Array, totals: np.ndarray, bag_cuts: Any = (), most_rows: int = 2**62
    ) -> list[Piece]:
        cuts = cut(
            self._starts, self._sizes, row_bounds(source), np.asarray(bag_cuts, np.int64), most_rows
        )
        return [
            Piece(chunk, bags.start, starts, sizes, self.ids[bags], totals[bags], self.columns)
            for chunk, bags, starts, sizes in cuts
        ]

    @property
    def task_rows(self) -> int:
        """How many rows make a good task."""
        return chunk_rows(int(self._sizes.sum()), self.points.row_bytes)

    def cut(
        self, bag_cuts: Any = (), most_rows: int | None = None
    ) -> tuple[Graph, list[tuple[Piece, Any]]]:
        """Pieces of bags that are in source order, each with the key of the chunk that ``Piece.block`` takes."""
        graph, keys, source = self.points.chunk_tasks()
        pieces = self._pieces(source, self.weight_totals, bag_cuts, most_rows or 2 * self.task_rows)
        return graph, [(piece, keys[piece.chunk]) for piece in pieces]

    def gather(
        self, name: str, take: Callable[..., np.ndarray] | None = None, dtype: Any = None
    ) -> Any:
        """These bags' rows of one of the arrays of ``Points``, or ``take(piece, chunk)`` of them. Lazy if they are."""
        array = self.points.array(name)
        if not len(self) or (take is None and self._whole is None):
            return array if len(self) else array[:0]
        if not self.points.is_lazy:
            return (take or Piece.take)(self.as_piece(self.weight_totals), array)
        (ordered, restore), source, task = (
            self.in_source_order(),
            self.points.chunked(name),
            unique_name("gather"),
        )
        graph = graph_of(source)
        pieces = ordered._pieces(source, ordered.weight_totals if take else ordered.sizes)
        for i, piece in enumerate(pieces):
            key = (task, i) + (0,) * (array.ndim - 1)
            add_task(graph, key, partial(take or Piece.take, piece), row_key(source, piece.chunk))
        result = array_of(
            graph,
            task,
            ([each.sizes.sum() for each in pieces], *source.chunks[1:]),
            dtype or array.dtype,
        )
        return result if restore is None else result[rows_of(ordered.offsets[restore], self._sizes)]

    def in_memory(self) -> Self:
        """A copy that holds its own rows in NumPy arrays, and nothing else."""
        arrays = {name: np.array(compute(self.gather(name))) for name in self.points.essential}
        return self.of_parts(
            Points(arrays, self.points.vocabulary),
            self.offsets,
            self.table,
            self.columns,
            self.weight_totals,
        )

    def as_block(self) -> Block:
        """All the rows, in this process."""
        held = self.in_memory()
        return held.as_piece(held.weight_totals).block(
            held.points.arrays | {"vocabulary": held.points.vocabulary}
        )

    @classmethod
    def of_parts(
        cls, points: Points, offsets: np.ndarray, table: BagTable, columns: Any, totals: np.ndarray
    ) -> Self:
        """From parts that were checked before."""
        made = cls.__new__(cls)
        made.points, made.table, made.columns = points, table, columns and tuple(columns)
        made._starts, made._sizes, made._totals, made._whole = (
            offsets[:-1],
            np.diff(offsets),
            totals,
            None,
        )
        return made

    def fingerprint(self) -> str:
        parts = (
            self._starts,
            self._sizes,
            self.columns,
            without_counts(self.recipe),
            self.fidelity,
            self.made_for,
        )
        return fingerprint(self.points.fingerprint(), self.table.fingerprint(), parts)

    def header(self, prefix: str = "") -> Header:
        """All but the arrays that have a row for each point."""
        attributes, arrays = self.table.header(prefix)
        own: dict[str, Any] = {
            "offsets": (self.offsets, ("boundary",)),
            "weight_totals": (self.weight_totals, ("bag",)),
        }
        if self.points.vocabulary is not None:
            own["vocabulary"] = (self.points.vocabulary, ("word", "column"))
        arrays |= {
            prefix + name: (values, [prefix + each for each in axes])
            for name, (values, axes) in own.items()
        }
        return attributes | {
            "columns": self.columns,
            "recipe": self.recipe,
            "fidelity": self.fidelity,
            "made_for": self.made_for,
            f"{prefix}files": self.points.files,
            f"{prefix}kept": self.points.kept,
        }, arrays

    def save(self, path: Any, *, overwrite: bool = False, append: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens lazily. Saving again resumes.

        With ``append``, add these bags to those that the store has, which are neither read nor rewritten.
        """
        self.require_bags()
        if append and overwrite:
            raise OptionError(
                "append keeps what a store has, and overwrite replaces it. Choose one."
            )
        data, job = self, self.fingerprint()
        base, is_there = base_for(existing(path, self.kind) if append else None, job)
        if is_there:
            return
        if base is not None:
            earlier = self.from_store(base)
            data = conform(self, earlier)
            require_same_arrays(data.points, earlier.points, base.store)
            data = data.with_table(continued(data.table, earlier.table, base.store))
        with StoreWriter(path, self.kind, job, overwrite, base, inputs=self.input_paths) as writer:
            data.write_into(writer)

    def write_into(self, writer: StoreWriter) -> None:
        blocks = {}
        for name in sorted({*self.points.arrays, "source_rows"}):
            rows = self.gather(name, partial(Piece.checked, name=name))
            blocks[name] = (
                in_row_blocks(rows, self.task_rows),
                DIMENSIONS.get(name, ("point",))[: rows.ndim],
            )
        writer.write_header(*self.header())
        writer.write_blocks(blocks, f"Writing {self.kind}")
        writer.commit()

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        parts = merged_parts(stored)

        def joined(name: str, of: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
            return np.concatenate([of(part.arrays[prefix + name].read()) for part in parts])

        loaded = cls.of_parts(
            joined_points([Points.from_store(part, prefix) for part in parts]),
            offsets_of(joined("offsets", np.diff)),
            joined_tables([BagTable.from_store(part, prefix) for part in parts]),
            parts[0].attributes["columns"],
            joined("weight_totals"),
        )
        loaded.recipe, loaded.stored = parts[0].attributes["recipe"], None if prefix else stored
        if len(parts) > 1:
            loaded.recipe = joined_recipes([part.attributes["recipe"] for part in parts])
        if len(parts) == 1 and not prefix:
            loaded.fidelity, loaded.made_for = (
                stored.attributes["fidelity"],
                stored.attributes["made_for"],
            )
        return loaded
