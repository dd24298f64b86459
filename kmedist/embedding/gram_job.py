"""Two collections in one space, ready to be compared bag by bag."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from kmedist.cluster.graphs import add_task, array_of, graph_of, unique_name
from kmedist.cluster.planning import Resources
from kmedist.data import Bags, Collection, Distributions, Embeddings, Gaussians
from kmedist.data.gram import GramAxis, chunk_side
from kmedist.data.space import Space
from kmedist.embedding.costs import count_pairs, estimated_seconds, in_words, pair_seconds
from kmedist.embedding.embed import embed
from kmedist.embedding.panels import Panels, panel_shape, plan_products
from kmedist.embedding.self_kernels import self_kernels, traces
from kmedist.embedding.unbiased import unbiased_self_kernels
from kmedist.errors import DataError, OptionError
from kmedist.features import FeatureMap, Identity, Nystrom
from kmedist.kernels import Kernel, Linear

log = logging.getLogger("kmedist")

_MOST_TASKS = 250_000
_WORTH_A_WARNING_SECONDS = 60

Finisher = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Operand:
    """One of the two collections. ``rows`` is what is summed: its points, or its embeddings as one-point bags."""

    def __init__(self, data: Collection, space: Space, seed: int, dtype: str) -> None:
        self.data, self.error, self.kernel = data, 0.0, space.kernel
        features = space.features
        if isinstance(data, Embeddings):
            space.require_same(replace(data.space, finish=space.finish))
        elif features is None and isinstance(space.kernel, Linear):
            features = Identity()
        rows: Any = data
        self.features: FeatureMap | None = None
        if features is not None:
            if not isinstance(data, Embeddings):
                rows = embed(
                    data, kernel=space.kernel, features=features, random_state=seed, dtype=dtype
                )
            self.error, self.kernel = 0.0 if space.features is None else rows.error, Linear()
            self.features = rows.features
            rows = Bags(rows.values, np.arange(len(rows) + 1))
        self.rows: Distributions
        self.rows, self.restore = rows.in_source_order()

    def in_order(self, values: np.ndarray) -> np.ndarray:
        return values if self.restore is None else values[..., self.restore]


class GramJob:
    """``b=None`` pairs ``a`` with itself. ``stretches`` multiply the kernel's lengthscale."""

    def __init__(
        self,
        a: Collection,
        b: Collection | None,
        space: Space,
        seed: int,
        dtype: str,
        stretches: Sequence[float] = (1.0,),
    ) -> None:
        for data in (a, b or a):
            _check_options(data, space)
        self.space, self.dtype, self.stretches = space, dtype, tuple(stretches)
        self.left = Operand(a, space, seed, dtype)
        self.right = self.left if b is None else Operand(b, space, seed, dtype)
        self.kernel: Kernel = self.left.kernel
        self._operands = list(dict.fromkeys((self.left, self.right)))
        seconds = pair_seconds(self.kernel, self.left.rows, self.right.rows)
        # Products are float64 until they are finished, and there is one for each stretch.
        most_bags = chunk_side(4 * (1 + len(self.stretches)))
        self._shapes = {each: panel_shape(each.rows, seconds, most_bags) for each in self._operands}

    @property
    def error(self) -> float:
        return max(self.left.error, self.right.error)

    def announce(self, n_bytes: int, room: float, place: str, remedy: str) -> None:
        """Say how long and large the job will be, or refuse one that cannot fit in ``room`` bytes."""
        a, b = self.left.rows, self.right.rows
        size = (
            f"{len(self.left.data):,} × {len(self.right.data):,} values ({format_bytes(n_bytes)})"
        )
        approximation = (
            "Embeddings give the same values approximately, in time and space that are linear in the data: use embed "
            f"(`kmedist embed`), which takes {format_bytes(4096 * len(a))} at 1,024 features, "
            "or an estimator's features='auto'."
        )
        if n_bytes > room:
            raise OptionError(f"{size} do not fit {place}. {remedy} {approximation}")
        counts = [
            max(each.rows.sizes.sum() / rows, len(each.rows) / bags)
            for each, (rows, bags) in self._shapes.items()
        ]
        if counts[0] * counts[-1] / (3 - len(counts)) > _MOST_TASKS:
            raise OptionError(
                f"{size} from {count_pairs(a, b):.1e} pairs of points are too many for one job. {approximation}"
            )
        threads = Resources.current().threads
        seconds = estimated_seconds(self.kernel, a, b, self.stretches, self.dtype) / threads
        if seconds >= 1:
            level = logging.WARNING if seconds > _WORTH_A_WARNING_SECONDS else logging.INFO
            log.log(
                level,
                "Computing %s should take about %s on %d threads.",
                size,
                in_words(seconds),
                threads,
            )

    @cached_property
    def _panels(self) -> dict[Operand, Panels]:
        return {each: Panels.of(each.rows, *shape) for each, shape in self._shapes.items()}

    @cached_property
    def _selves(self) -> dict[Operand, tuple[np.ndarray, np.ndarray]]:
        return {each: self._survey(each) for each in self._operands}

    def _survey(self, operand: Operand) -> tuple[np.ndarray, np.ndarray]:
        """Self-kernels (stretches, m) and signatures (stretches, 2, m), in the order of ``operand.rows``."""
        selves, projections = self_kernels(
            self._panels[operand], self.kernel, self.stretches, self.dtype
        )
        signatures = np.stack(np.broadcast_arrays(selves, projections), axis=1)
        finish, data = self.space.finish, operand.data
        # Embedded rows are in the data's own order, and points in source order.
        bags = operand.rows if operand.features is None else data
        if finish.unbiased and isinstance(bags, Distributions):
            selves = unbiased_self_kernels(
                bags, selves, self.space.kernel, operand.features, self.stretches
            )
        if finish.trace and isinstance(bags, Distributions):
            selves = selves + traces(bags)
        if finish.normalize and (flat := operand.in_order(selves).min(axis=0) <= 0).any():
            raise DataError(
                f"Bag {str(data.ids[flat][0])!r} has a self-kernel of zero or less, so it cannot be normalised. "
                "Leave it out, or use another kernel."
            )
        return selves, signatures

    def sides(self, stretch: int = 0) -> tuple[GramAxis, GramAxis]:
        """With the self-kernels as they are before finishing."""
        left, right = (
            GramAxis(
                each.data.ids, *(each.in_order(part[stretch]).T for part in self._selves[each])
            )
            for each in (self.left, self.right)
        )
        return left, right

    @cached_property
    def _products(self) -> da.Array:
        return plan_products(
            self._panels[self.left],
            self._panels[self.right],
            self.kernel,
            self.stretches,
            self.dtype,
        )

    def values(self, finisher: Finisher, dtype: Any, stretch: int = 0) -> da.Array:
        """The lazy matrix of ``finisher(products, rows' self-kernels, columns')``, in regular chunks."""
        products, within, name = self._products, self.right is self.left, unique_name("gram")
        graph, chunks = graph_of(products), products.chunks[1:]
        rows, columns = (
            np.split(self._selves[each][0][stretch], np.cumsum(sizes)[:-1])
            for each, sizes in zip((self.left, self.right), chunks, strict=True)
        )
        for i, j in np.ndindex(len(rows), len(columns)):
            if within and j < i:
                add_task(graph, (name, i, j), np.transpose, (name, j, i))
            else:
                options = {
                    "finisher": finisher,
                    "stretch": stretch,
                    "dtype": dtype,
                    "diagonal": within and i == j,
                }
                add_task(
                    graph,
                    (name, i, j),
                    _finished,
                    (products.name, 0, i, j),
                    rows=rows[i],
                    columns=columns[j],
                    **options,
                )
        regular = values = array_of(graph, name, chunks, dtype)
        values = values if self.left.restore is None else values[self.left.restore]
        values = values if self.right.restore is None else values[:, self.right.restore]
        return values if values is regular else values.rechunk(regular.chunksize, method="tasks")


def _finished(
    products: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    finisher: Finisher,
    stretch: int,
    dtype: Any,
    diagonal: bool,
) -> np.ndarray:
    chunk = products[stretch]
    if diagonal:
        chunk = chunk.copy()
        np.fill_diagonal(chunk, rows)
    values = finisher(chunk, rows, columns)
    return ((values + values.T) / 2 if diagonal else values).astype(dtype, copy=False)


def _check_options(data: Collection, space: Space) -> None:
    if space.finish.trace and not (
        isinstance(data, Gaussians) and isinstance(space.kernel, Linear)
    ):
        raise OptionError(
            "The trace term applies to Gaussians under the linear kernel only. Leave it out."
        )
    if space.finish.unbiased and (
        not isinstance(data, Bags) or isinstance(space.features, Nystrom)
    ):
        raise OptionError(
            "An unbiased diagonal needs bags of points, and the exact kernel or random features. "
            "(The self-kernels of Gaussians have no bias.)"
        )
    if isinstance(data, Gaussians) and space.features is None:
        space.kernel.require_gaussian_formula()
    if isinstance(data, Embeddings) and space.features is None:
        raise OptionError("Embeddings cannot give the exact kernel. Give the bags themselves.")
