"""The passes that align batches of bags: one measures each bag, and one moves its points."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kmedist.compute.graphs import (
    add_task,
    add_value,
    array_of,
    graph_of,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.data.alignment import MIN_TELLING_BAGS, Alignment, Moments
from kmedist.data.bag_table import whole_numbers
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.kept_columns import with_bag_columns
from kmedist.data.points import Points
from kmedist.data.preprocessing import GAP, Calendar, Indicate, Preprocessor
from kmedist.data.recipes import HasRecipe, Recipe
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.kernels import Block

# The client holds the moments of the measured bags, so of very many only some are measured.
_MAX_MOMENTS = 2**22
_MIN_MEASURED_BAGS = 64


@dataclass(frozen=True)
class _Columns:
    """Where the samples have the aligned columns, and the marks of those that have gaps."""

    positions: np.ndarray
    marks: dict[int, int]
    # Moments are summed about these values, so that they do not cancel.
    origins: np.ndarray

    @classmethod
    def among(cls, bags: Bags, names: list[str], preprocessor: Preprocessor) -> "_Columns":
        places = {name: j for j, name in enumerate(bags.columns or ())}
        marked = preprocessor.steps_of(Indicate)
        marks = {
            j: places[preprocessor.outputs_of(name)[-1]]
            for j, name in enumerate(names)
            if name in marked
        }
        means = preprocessor.means
        origins = np.array([means.get(name, 0.0) for name in names])
        return cls(np.array([places[name] for name in names]), marks, origins * (origins != GAP))

    def are_known(self, samples: np.ndarray) -> np.ndarray:
        known = samples[:, self.positions] != samples.dtype.type(GAP)
        known[:, list(self.marks)] &= samples[:, list(self.marks.values())] == 0
        return known

    def sums(self, block: Block) -> np.ndarray:
        """Sum each column's known values to the powers 0, 1 and 2, its zeros and its negatives."""
        known = self.are_known(block.points)
        raw = block.points[:, self.positions]
        values = np.where(known, raw - self.origins, 0)
        terms = (known, values, np.square(values), known & (raw == 0), known & (raw < 0))
        return np.hstack([block.reduce(term.astype(np.float64, copy=False)) for term in terms])


@dataclass(frozen=True)
class _Mover:
    """Moves rows, given each bag's first row in order, its batch, and the batches' ``moves``."""

    columns: _Columns
    starts: np.ndarray
    batches: np.ndarray
    moves: np.ndarray

    def __call__(self, samples: np.ndarray, first_row: int) -> np.ndarray:
        rows = np.arange(first_row, first_row + len(samples))
        batches = self.batches[np.searchsorted(self.starts, rows, side="right") - 1]
        values = samples[:, self.columns.positions]
        known = self.columns.are_known(samples)
        for batch in np.unique(batches):
            scales, shifts = self.moves[batch].astype(samples.dtype)
            is_moved = known & (batches == batch)[:, None]
            np.multiply(values, scales, out=values, where=is_moved)
            np.add(values, shifts, out=values, where=is_moved)
        moved = samples.copy()
        moved[:, self.columns.positions] = values
        return moved


def batch_column(data: HasRecipe) -> str | None:
    """Name the column of ``meta`` that has the batches, if the data was aligned."""
    return (data.recipe or {}).get("batch")


def with_batch(covariates: Sequence[str], data: HasRecipe) -> list[str]:
    """List all that a test must allow for: some covariates, and any batches."""
    return list(dict.fromkeys([*covariates, *filter(None, [batch_column(data)])]))


def aligned(data: Collection, column: str, like: Alignment | None = None) -> Bags:
    """Align the batches that a column names, to the reference of ``like`` or else to their own."""
    preprocessor = data.preprocessor
    if preprocessor and preprocessor.timing:
        raise OptionError(
            f"Events are not aligned by batch. Give {column!r} as a covariate (--covariates)."
        )
    if not isinstance(data, Bags) or not data.is_convertible or preprocessor is None:
        raise DataError(
            f"Batches of {column!r} can be aligned only in bags of points that were read from "
            "files or frames. Read those with like=, or with batch= (--batch)."
        )
    names = _batch_names(data, column)
    codes, batches = pd.factorize(names)
    numbers = _number_columns(preprocessor) if like is None else like.stored["columns"]
    if not numbers or not set(numbers) <= set(preprocessor.columns):
        raise DataError(
            "batch= (--batch) aligns columns of numbers, and these bags lack "
            f"{listing(numbers) or 'any'}. Leave it out, or give those columns."
        )
    if like is None and len(batches) == len(data):
        raise DataError(
            f"Each bag has its own value of {column!r}, so aligning would erase all that sets bags "
            "apart. Give a column that several bags share as batch= (--batch)."
        )
    columns = _Columns.among(data, numbers, preprocessor)
    measured, is_sparse = _measure(data, codes, columns)
    is_sparse = is_sparse if like is None else np.array(like.stored["is_sparse"])
    measured = [batch.without_strays(is_sparse) for batch in measured]
    moments = dict(zip(batches.tolist(), measured, strict=True))
    alignment = like or Alignment.from_batches(column, numbers, measured, is_sparse)
    alignment = alignment.with_batches(_new_batches(moments, alignment))

    moves = np.array([alignment.stored["batches"][name] for name in moments])
    order = np.argsort(data.starts)
    mover = _Mover(columns, data.starts[order], codes[order], moves)
    bags = copy.copy(data.with_table(data.table.with_meta({column: names})))
    bags.points = _moved(data.points, mover, [moves, mover.starts, mover.batches])
    bags.recipe = Recipe(**(data.recipe or {})) | {"batch": column, "alignment": alignment.stored}
    return bags


def _batch_names(bags: Bags, column: str) -> np.ndarray:
    values = with_bag_columns(bags, [column], "batch").meta[column]
    if values.hasnans:
        raise DataError(
            f"Bag {listing(bags.ids[values.isna()], 3)} has no batch in {column!r}. Fill it in, or "
            "leave the bag out."
        )
    return whole_numbers(values.to_numpy()).astype(str).astype(object)


def _number_columns(preprocessor: Preprocessor) -> list[str]:
    others = {*preprocessor.categories, *preprocessor.steps_of(Calendar)}
    return [name for name in preprocessor.columns if name not in others]


def _measure(bags: Bags, codes: np.ndarray, columns: _Columns) -> tuple[list[Moments], np.ndarray]:
    """Give each batch's moments, and mark the columns that are mostly zeros and never negative."""
    n_columns = len(columns.positions)
    most = max(_MIN_MEASURED_BAGS, _MAX_MOMENTS // (n_columns * (codes.max() + 1)))
    shuffled = np.random.default_rng(36).permutation(len(codes))
    rows = np.sort(shuffled[pd.Series(shuffled).groupby(codes[shuffled]).cumcount() < most])
    reduction = BagReduction(partial=columns.sums, width=5 * n_columns)
    sums = reduce_bags(bags.take(rows), reduction).compute("Measuring batches")
    shares, firsts, seconds, zeros, negatives = np.split(sums, 5, axis=1)
    is_sparse = (2 * zeros.sum(axis=0) > shares.sum(axis=0)) & ~negatives.any(axis=0)
    shares = np.where(shares > 0, shares, np.nan)
    means = firsts / shares
    variances = (seconds / shares - np.square(means)).clip(min=0)
    by_batch = [codes[rows] == code for code in range(codes.max() + 1)]
    return [Moments(means[own] + columns.origins, variances[own]) for own in by_batch], is_sparse


def _new_batches(moments: dict[str, Moments], alignment: Alignment) -> dict[str, Moments]:
    """Pick the batches that have no stored move. The others keep theirs, however they look."""
    known = alignment.stored["batches"]
    namesakes = [n for n, batch in moments.items() if n in known and alignment.is_unlike(n, batch)]
    if namesakes:
        warn(
            "batch-changed",
            f"Batch {listing(namesakes)} lies far from the earlier batch of that name, whose "
            "alignment it was given. If it is another batch, give it a new name.",
        )
    new = {name: batch for name, batch in moments.items() if name not in known}
    if known and new:
        logging.getLogger("kmedist").info(
            "Batch %s is new. Aligning it assumes a mix of bags like that of the earlier batches.",
            listing(new),
        )
    small = [name for name, batch in new.items() if len(batch.means) < MIN_TELLING_BAGS]
    if small:
        warn(
            "small-batch",
            f"Batch {listing(small)} has only a bag or two, so its effect is hard to tell from "
            "theirs. Give all of a batch's bags together.",
        )
    return new


def _moved(points: Points, mover: _Mover, description: object) -> Points:
    identity = points.identity_after(description)
    if not points.is_lazy:
        return points.with_samples(mover(points.array("samples"), 0), identity)
    samples = points.chunked("samples")
    graph = graph_of(samples)
    shared = add_value(graph, unique_name("mover"), mover)
    name = unique_name("aligned")
    for i, first_row in enumerate(row_bounds(samples)[:-1].tolist()):
        add_task(
            graph, (name, i, 0), _Mover.__call__, shared, row_key(samples, i), first_row=first_row
        )
    return points.with_samples(array_of(graph, name, samples.chunks, samples.dtype), identity)
