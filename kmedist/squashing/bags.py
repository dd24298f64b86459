"""``squash_bags``: each bag to a few weighted points of its own."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.compute.persist import ArraysForCluster, persist_all
from kmedist.compute.planning import Resources
from kmedist.data import Bags
from kmedist.data.collection import inputs_of
from kmedist.data.points import Points, offsets_of
from kmedist.data.rows import Rows
from kmedist.data.sampling import choose_bags
from kmedist.data.space import conform
from kmedist.embedding.space_fitting import fit_space
from kmedist.errors import DataError, check_dtype, check_integer, check_seed, warn
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.read.inputs import as_collection
from kmedist.squashing.bag_graph import SEGMENT_ROWS, squashed_arrays
from kmedist.squashing.coreset_job import SQUASHING, CoresetJob
from kmedist.squashing.fidelity import FidelityReport, Reference, compression, mean_errors
from kmedist.squashing.selection import Selector
from kmedist.squashing.sources import one_stratum, space_to_keep
from kmedist.store.generation import open_store
from kmedist.typing import DataLike, KernelLike, PathLike, Seed

_MEASURED_BAGS = 8
_MOST_EXACT_ROWS = 2**14


def squash_bags(
    bags: DataLike,
    size: int,
    *,
    kernel: KernelLike = "auto",
    like: object = None,
    fidelity: bool = True,
    store: PathLike | None = None,
    overwrite: bool = False,
    random_state: Seed = 0,
    dtype: DTypeLike = "float32",
) -> Bags:
    """Keep ``size`` weighted points of each bag, with nearly the same embedding. A smaller bag
    stays as it is.

    The points keep their source rows and kept columns, and each bag its total weight. The other
    arguments are as for ``squash_rows``. The result's ``fidelity`` has the mean errors of up to
    eight of the bags.

    Examples
    --------
    >>> squash_bags(np.random.default_rng(0).normal(size=(3, 2000, 2)), 20)
    Bags(3 bags, 60 points, 2 columns)
    """
    source = as_collection(bags)
    size = check_integer("size", size)
    seed = check_seed(random_state)
    if not isinstance(source, Bags):
        raise DataError(f"squash_bags takes bags of points, not {source}.")
    if like is not None:
        source = conform(source, space_to_keep(like))
    space = fit_space(source, kernel, None, seed=seed, like=like).space
    selector = Selector(space.kernel, equal_weights=False, dtype=check_dtype(dtype))
    if source.sizes.max() <= size:
        warn(
            "nothing-to-squash",
            f"No bag has more than {size:,} points, so all of them are kept as they are.",
        )
        squashed = source.with_table(source.table)
    else:
        squashed = _squash(source, selector, size, seed, is_for_store=store is not None)
    if fidelity:
        with progress.listening(None):
            squashed.fidelity = _measure(source, squashed, space.kernel, size, seed)
    if store is None:
        return squashed
    squashed.table = squashed.table.with_input_paths(inputs_of(like))
    squashed.save(store, overwrite=overwrite)
    return Bags.from_store(open_store(store))


def _squash(bags: Bags, selector: Selector, size: int, seed: int, is_for_store: bool) -> Bags:
    """The squashed bags. They stay lazy if they are for a store, or are too large to hold."""
    build = partial(squashed_arrays, bags, selector, size, seed)
    arrays: Any = ArraysForCluster(build)
    identity = None
    if is_for_store:
        kernel = selector.kernel.identity()
        identity = fingerprint(bags.fingerprint(), size, kernel, seed, selector.dtype)
    elif Resources.current().can_hold(sum(array.nbytes for array in arrays.values())):
        held = dict(zip(arrays, persist_all(list(arrays.values()), SQUASHING), strict=True))
        if bags.points.is_lazy:
            arrays = ArraysForCluster(build, held)
        else:
            arrays = {name: compute(array) for name, array in held.items()}
    points = Points(arrays, None, bags.points.files, identity, bags.points.kept)
    offsets = offsets_of(np.minimum(bags.sizes, size))
    squashed = Bags.from_parts(points, offsets, bags.table, bags.columns, bags.weight_totals)
    squashed.recipe = bags.recipe
    return squashed


def _measure(bags: Bags, squashed: Bags, kernel: Kernel, size: int, seed: int) -> FidelityReport:
    """The mean fidelity of a few of the bags that were made smaller."""
    odds = np.where(bags.sizes > size, 1.0, 0.0)
    measured = choose_bags(odds, len(bags), _MEASURED_BAGS, np.random.default_rng([seed, 13]))
    reports = [_measure_bag(bags[[i]], squashed[[i]], kernel, size, seed) for i in measured]
    is_exact = all(report["mmd_kind"] == "exact" for report in reports)
    row_bytes = bags.n_columns * bags.dtype.itemsize
    return {
        "mmd_kind": "exact" if is_exact else "estimated",
        **mean_errors(reports),
        "effective_size": float(np.mean([report["effective_size"] for report in reports])),
        "random_sample": mean_errors([report["random_sample"] for report in reports]),
        **compression(bags.sizes.sum(), squashed.sizes.sum(), row_bytes),
    }


def _measure_bag(bag: Bags, squashed: Bags, kernel: Kernel, size: int, seed: int) -> FidelityReport:
    """The fidelity of one squashed bag, whose points are taken as the rows of a table."""
    summary = squashed.as_block().expand_words()
    x = bag.samples
    rows = Rows.from_arrays(x, one_stratum(x), bag.weights, None)
    if len(rows) <= SEGMENT_ROWS:
        # The bag is read once, and the passes over it still go to the workers.
        rows = replace(rows.gather(np.arange(len(rows))), is_local=False)
    sample = CoresetJob(rows, 1, seed).sample(size)
    reference = Reference.of(kernel, rows, sample, seed, _MOST_EXACT_ROWS)
    return reference.report(summary.points, summary.weights, seed)
