"""The job behind every Gram matrix and MMD: two collections in one space, compared bag by bag.

An approximate Gram matrix is the same job as an exact one: it runs under the linear kernel, on the
embeddings taken as one-point bags.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from kmedist.compute.graphs import add_task, array_of, graph_of, unique_name
from kmedist.compute.planning import Resources
from kmedist.data import Bags, Collection, Distributions, Embeddings, Gaussians, Gram
from kmedist.data.matrices import GramAxis, chunk_side
from kmedist.data.space import Space
from kmedist.embedding.costs import count_pairs, estimated_seconds, format_duration, pair_seconds
from kmedist.embedding.embed import embed_bags
from kmedist.embedding.panels import Panels, panel_shape, plan_products
from kmedist.embedding.self_kernels import self_kernels, traces, unbiased_self_kernels
from kmedist.embedding.space_fitting import refuse_views
from kmedist.errors import DataError, OptionError
from kmedist.kernels import Kernel, Linear
from kmedist.kernels.features import FeatureMap, Identity
from kmedist.kernels.level2 import Finish

log = logging.getLogger("kmedist")
_MAX_TASKS = 250_000
_WORTH_A_WARNING_SECONDS = 60
# Turns inner products, the rows' self-kernels and the columns' into a matrix's values.
Finisher: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Operand:
    """One of a job's two collections, in the form in which it is summed.

    Attributes
    ----------
    rows : Distributions
        What is summed under ``kernel``, in source order: the bags themselves, or their embeddings
        as one-point bags under the linear kernel.
    restore : ndarray or None
        The positions in ``rows`` of the bags of ``data``, or None if the orders are the same.
    features, error
        The feature map of the embeddings, if there are any, and its relative error.
    """

    def __init__(self, data: Collection, space: Space, seed: int, dtype: str) -> None:
        self.data = data
        self.error = 0.0
        self.features: FeatureMap | None = None
        self.kernel: Kernel = space.kernel
        embeddings = _embeddings_in(space, data, seed, dtype)
        if embeddings is None:
            assert isinstance(data, Distributions)
            rows = data
        else:
            rows = Bags(embeddings.values, np.arange(len(embeddings) + 1))
            self.features = embeddings.features
            self.kernel = Linear()
            if space.features is not None:
                self.error = embeddings.error
        self.rows, self.restore = rows.in_source_order()

    def in_order(self, values: np.ndarray) -> np.ndarray:
        """Reorder the last axis of ``values`` from the order of ``rows`` to that of ``data``."""
        return values if self.restore is None else values[..., self.restore]


def _embeddings_in(space: Space, data: Collection, seed: int, dtype: str) -> Embeddings | None:
    """Embed ``data`` in ``space``. Return None if the kernel has to be summed pair by pair."""
    if isinstance(data, Embeddings):
        space.require_same(replace(data.space, finish=space.finish))
        return data
    features = space.features
    if features is None and space.kernel.embeds_as_mean:
        features = Identity()
    if features is None:
        return None
    assert isinstance(data, Distributions)
    return embed_bags(data, kernel=space.kernel, features=features, seed=seed, dtype=dtype)


class _SelfKernels(NamedTuple):
    """The self-kernels of an operand's m bags, in source order.

    ``values`` is (scales, m). ``signatures`` is (scales, 2, m): two numbers that depend on a bag's
    points, by which a stored Gram matrix recognises the bag later.
    """

    values: np.ndarray
    signatures: np.ndarray


class GramJob:
    """The kernel between the bags of ``a`` and of ``b``, or within ``a`` if ``b`` is None.

    ``scales`` multiply the kernel's lengthscale. Each gives a matrix, and they share one pass.
    """

    def __init__(
        self,
        a: Collection,
        b: Collection | None,
        space: Space,
        seed: int,
        dtype: str,
        scales: Sequence[float] = (1.0,),
    ) -> None:
        _check_options(a, space)
        if b is not None:
            _check_options(b, space)
        self.space = space
        self.seed = seed
        self.dtype = dtype
        self.scales = tuple(scales)
        self.left = Operand(a, space, seed, dtype)
        self.right = self.left if b is None else Operand(b, space, seed, dtype)
        self.kernel = self.left.kernel
        self._operands = [self.left] if b is None else [self.left, self.right]
        seconds = pair_seconds(self.kernel, self.left.rows, self.right.rows)
        # Products are float64 until they are finished, and there is one for each scale.
        max_bags = chunk_side(4 * (1 + len(self.scales)))
        self._panel_shapes = {
            operand: panel_shape(operand.rows, seconds, max_bags) for operand in self._operands
        }

    @property
    def error(self) -> float:
        """The feature map's error on the operand where it is greater."""
        return max(self.left.error, self.right.error)

    @property
    def value_dtype(self) -> str:
        """The matrix's dtype. Uncentred inner products need float64 to keep their differences."""
        kernels = (self.space.kernel, self.space.finish.level2)
        if any(kernel is not None and kernel.needs_float64 for kernel in kernels):
            return "float64"
        return self.dtype

    def announce(self, n_bytes: int, room: float, place: str, remedy: str) -> None:
        """Log how long and large the job will be, or refuse one that is too large.

        The result takes ``n_bytes``, and ``room`` bytes are free. ``place`` and ``remedy`` are the
        words for where that is, and for what to do if it is too little.
        """
        a = self.left.rows
        b = self.right.rows
        shape = f"{len(self.left.data):,} × {len(self.right.data):,}"
        size = f"{shape} values ({format_bytes(n_bytes)})"
        approximation = (
            "Embeddings give the same values approximately, in time and space that are linear in "
            f"the data: use embed (`kmedist embed`), which takes {format_bytes(4096 * len(a))} at "
            "1,024 features, or an estimator's features='auto'."
        )
        if n_bytes > room:
            raise OptionError(f"{size} do not fit {place}. {remedy} {approximation}")
        if self._count_tasks() > _MAX_TASKS:
            raise OptionError(
                f"{size} from {count_pairs(a, b):.1e} pairs of points are too many for one job. "
                f"{approximation}"
            )
        threads = Resources.current().threads
        seconds = estimated_seconds(self.kernel, a, b, self.scales, self.dtype) / threads
        if seconds >= 1:
            level = logging.WARNING if seconds > _WORTH_A_WARNING_SECONDS else logging.INFO
            message = "Computing %s should take about %s on %d threads."
            log.log(level, message, size, format_duration(seconds), threads)

    def _count_tasks(self) -> float:
        """Estimate the number of pairs of panels, each of which is a task."""

        def count_panels(operand: Operand) -> float:
            max_rows, per_chunk = self._panel_shapes[operand]
            return max(operand.rows.sizes.sum() / max_rows, len(operand.rows) / per_chunk)

        n_pairs = count_panels(self.left) * count_panels(self.right)
        return n_pairs / 2 if self.right is self.left else n_pairs

    @cached_property
    def _panels(self) -> dict[Operand, Panels]:
        shapes = self._panel_shapes
        return {
            operand: Panels.from_bags(operand.rows, *shape) for operand, shape in shapes.items()
        }

    @cached_property
    def _self_kernels(self) -> dict[Operand, _SelfKernels]:
        return {operand: self._compute_self_kernels(operand) for operand in self._operands}

    def _compute_self_kernels(self, operand: Operand) -> _SelfKernels:
        """Compute an operand's self-kernels, with the options ``unbiased`` and ``trace``."""
        panels = self._panels[operand]
        selves, projections = self_kernels(panels, self.kernel, self.scales, self.dtype)
        signatures = np.stack(np.broadcast_arrays(selves, projections), axis=1)
        finish = self.space.finish
        # Embedded rows are in the order of the data, and points in source order.
        bags = operand.rows if operand.features is None else operand.data
        if finish.unbiased and isinstance(bags, Distributions):
            selves = unbiased_self_kernels(
                bags, selves, self.space.kernel, operand.features, self.scales
            )
        if finish.trace and isinstance(bags, Distributions):
            selves = selves + traces(bags)
        if finish.normalize:
            _require_positive(operand.in_order(selves), operand.data.ids)
        return _SelfKernels(selves, signatures)

    def sides(self, scale_index: int = 0) -> tuple[GramAxis, GramAxis]:
        """Describe the rows' bags and the columns', with their self-kernels before finishing."""

        def side(operand: Operand) -> GramAxis:
            own = self._self_kernels[operand]
            selves = operand.in_order(own.values[scale_index])
            signatures = operand.in_order(own.signatures[scale_index]).T
            return GramAxis(operand.data.ids, selves, signatures)

        return side(self.left), side(self.right)

    @cached_property
    def _products(self) -> da.Array:
        left = self._panels[self.left]
        right = self._panels[self.right]
        return plan_products(left, right, self.kernel, self.scales, self.dtype)

    def values(self, finisher: Finisher, dtype: str, scale_index: int = 0) -> da.Array:
        """Plan the matrix of one scale, in regular chunks.

        ``finisher`` turns each chunk of inner products into its values, which are cast to
        ``dtype``.
        """
        products = self._products
        graph = graph_of(products)
        name = unique_name("gram")
        is_symmetric = self.right is self.left
        chunks = products.chunks[1:]
        row_selves = _split(self._self_kernels[self.left].values[scale_index], chunks[0])
        column_selves = _split(self._self_kernels[self.right].values[scale_index], chunks[1])
        for i, j in np.ndindex(len(row_selves), len(column_selves)):
            if is_symmetric and j < i:
                add_task(graph, (name, i, j), np.transpose, (name, j, i))
                continue
            add_task(
                graph,
                (name, i, j),
                _finish_chunk,
                (products.name, 0, i, j),
                row_selves=row_selves[i],
                column_selves=column_selves[j],
                finisher=finisher,
                scale_index=scale_index,
                dtype=dtype,
                on_diagonal=is_symmetric and i == j,
            )
        return self._in_order(array_of(graph, name, chunks, dtype))

    def _in_order(self, values: da.Array) -> da.Array:
        """Reorder a matrix from source order to the order of the two collections."""
        if self.left.restore is None and self.right.restore is None:
            return values
        chunk_shape = values.chunksize
        if self.left.restore is not None:
            values = values[self.left.restore]
        if self.right.restore is not None:
            values = values[:, self.right.restore]
        return values.rechunk(chunk_shape, method="tasks")

    def lazy_gram(self, finish: Finish | None = None, scale_index: int = 0) -> Gram:
        """Make a ``Gram`` whose self-kernels are computed, and whose values are still lazy.

        ``finish`` has the normalisation and the level 2. Without it, the values are inner products.
        """
        finish = finish or Finish()
        kernel = self.space.kernel.rescaled(self.scales[scale_index])
        space = replace(self.space, kernel=kernel, finish=finish)
        values = self.values(finish.values, self.value_dtype, scale_index)
        rows, columns = self.sides(scale_index)
        finish.check_rounding(columns.self_kernels, self.value_dtype)
        matrix = Gram(self.left.data, values, space, self.error).with_sides(
            replace(rows, self_kernels=finish.self_values(rows.self_kernels)),
            replace(columns, self_kernels=finish.self_values(columns.self_kernels)),
        )
        return matrix.with_table(matrix.table.with_input_paths(self.right.data.input_paths))


def _split(values: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(sizes)[:-1])


def _finish_chunk(
    products: np.ndarray,
    row_selves: np.ndarray,
    column_selves: np.ndarray,
    finisher: Finisher,
    scale_index: int,
    dtype: str,
    on_diagonal: bool,
) -> np.ndarray:
    """Turn a chunk of (scales, rows, columns) inner products into one scale's values.

    A chunk on the diagonal gets its diagonal from the self-kernels, and is made exactly symmetric.
    """
    chunk = products[scale_index]
    if on_diagonal:
        chunk = chunk.copy()
        np.fill_diagonal(chunk, row_selves)
    values = finisher(chunk, row_selves, column_selves)
    if on_diagonal:
        values = (values + values.T) / 2
    return values.astype(dtype, copy=False)


def _require_positive(selves: np.ndarray, ids: np.ndarray) -> None:
    """Refuse to normalise if any of the (scales, bags) self-kernels is not positive."""
    has_no_norm = selves.min(axis=0) <= 0
    if has_no_norm.any():
        raise DataError(
            f"Bag {str(ids[has_no_norm][0])!r} has a self-kernel of zero or less, so it cannot be "
            "normalised. Leave it out, or use another kernel."
        )


def _check_options(data: Collection, space: Space) -> None:
    """Refuse a space that cannot be computed for this kind of collection."""
    allows_trace = isinstance(data, Gaussians) and space.kernel.embeds_as_mean
    if space.finish.trace and not allows_trace:
        raise OptionError(
            "The trace term applies to Gaussians under the linear kernel only. Leave it out."
        )
    if space.finish.unbiased:
        remedy = "Leave out unbiased, or use the exact kernel or random features."
        refuse_views(space.features, "An unbiased estimate", remedy)
    uses_landmarks = space.features is not None and space.features.uses_landmarks
    allows_unbiased = isinstance(data, Bags) and not uses_landmarks
    if space.finish.unbiased and not allows_unbiased:
        raise OptionError(
            "An unbiased diagonal needs bags of points, and the exact kernel or random features. "
            "(The self-kernels of Gaussians have no bias.)"
        )
    if isinstance(data, Gaussians) and space.features is None:
        space.kernel.require_gaussian_formula()
    if isinstance(data, Embeddings) and space.features is None:
        raise OptionError("Embeddings cannot give the exact kernel. Give the bags themselves.")
