"""``squash_rows``: a few weighted rows that stand for a table."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike

from kmedist.compute.execution import compute
from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.collection import inputs_of
from kmedist.data.coreset import Coreset
from kmedist.data.space import Space
from kmedist.data.table import Table
from kmedist.errors import (
    DataError,
    OptionError,
    check_dtype,
    check_integer,
    check_positive,
    check_seed,
    listing,
    warn,
)
from kmedist.hashing import fingerprint
from kmedist.kernels import as_kernel
from kmedist.read.source_values import source_values
from kmedist.squashing.fidelity import (
    FidelityMeter,
    FidelityReport,
    compression,
    warn_of_poor_summary,
)
from kmedist.squashing.selection import CoresetSearch, Selector
from kmedist.squashing.source_table import (
    StratifiedRows,
    factorize,
    fit_kernel_on_sample,
    one_stratum,
    open_table_to_squash,
    source_identity,
    weighted_rows,
)
from kmedist.store.writer import StoreWriter
from kmedist.typing import Array, DataLike, KernelLike, PathLike, Seed

_FIRST_SIZE = 16
_N_BISECTIONS = 3
# Floats hold every integer below this.
_MAX_EXACT_INTEGER = 2**53
# What the reader makes of a column of booleans.
_BOOLEAN_WORDS = ("true", "false", "")


def squash_rows(
    table: DataLike,
    size: int | None = None,
    *,
    max_mmd: float | None = None,
    weights: ArrayLike | None = None,
    strata: ArrayLike | str | None = None,
    equal_weights: bool = False,
    kernel: KernelLike = "auto",
    like: object = None,
    fidelity: bool = True,
    store: PathLike | None = None,
    overwrite: bool = False,
    random_state: Seed = 0,
    dtype: DTypeLike = "float32",
) -> Coreset:
    """Choose a few rows, and weights for them, whose MMD to the whole table is small.

    Parameters
    ----------
    table : (n, d) NumPy or Dask array, frame, or ``read_table`` result
    size : int
        The rows to keep. There are fewer only if the table has fewer distinct rows.
    max_mmd : float, optional
        In place of a size: the MMD to reach, with about the fewest rows that do.
    weights : NumPy or Dask array of shape (n,), optional
        Multiplies the table's own weights.
    strata : array of shape (n,), or the name of the label, the group or a kept column; optional
        Each stratum gets at least one row, and keeps its weight exactly.
    equal_weights : bool
        Give all the rows of a stratum one weight, for tools that take none. The MMD is then
        larger, and a heavy row is listed more than once.
    kernel : "auto", name or Kernel
    like : Coreset or another result, optional
        Reuse its kernel, so that the coresets can be merged.
    fidelity : bool
        Measure the result, which takes one more pass.
    store, overwrite, random_state, dtype
        As for ``embed``.

    Examples
    --------
    >>> coreset = squash_rows(np.random.default_rng(0).normal(size=(5000, 2)), 50)
    >>> len(coreset), round(coreset.weights.sum())
    (50, 5000)
    >>> coreset.fidelity["mmd"] < coreset.fidelity["random_sample"]["mmd"] / 10
    True
    """
    if (size is None) == (max_mmd is None):
        raise OptionError("Give either a size (--size) or an MMD to reach (--max-mmd).")
    if size is None:
        max_mmd = check_positive("max_mmd", max_mmd)
    else:
        size = check_integer("size", size)
    if isinstance(weights, str):
        raise OptionError(
            "weights is an array. To name a column, pass read_table(table, weight=...)."
        )
    if isinstance(table, Coreset):
        raise OptionError(
            "This is a coreset already. To make it smaller, use merge_coresets([coreset], size)."
        )
    source = open_table_to_squash(table, like)
    seed = check_seed(random_state)
    dtype = check_dtype(dtype)
    names, codes = _code_strata(strata, source)
    n_strata = 1 if names is None else len(names)
    rows = weighted_rows(source, codes, weights)
    if size is not None and size < n_strata:
        raise OptionError(
            f"There are {n_strata:,} strata, and each needs a row. Raise the size, or merge strata."
        )
    kernel = as_kernel(kernel, None if like is None else Space.from_result(like).kernel)

    writer = None
    if store is not None:
        # Stored jobs have False for whichever of the size and the MMD was not asked for.
        options = (size or False, max_mmd or False, equal_weights, kernel.to_json(), fidelity)
        identity = fingerprint(source_identity(source, names, rows), *options, seed, dtype)
        inputs = inputs_of(source, like, weights, strata)
        writer = StoreWriter(store, Coreset.kind, identity, overwrite, inputs=inputs)
    with writer or nullcontext():
        finished = None if writer is None else writer.finished()
        if finished is not None:
            return Coreset.from_store(finished)
        stratified = StratifiedRows(rows, n_strata, seed)
        if like is None:
            kernel = fit_kernel_on_sample(kernel, stratified.sample(1), seed)
        search = CoresetSearch(stratified, Selector(kernel, bool(equal_weights), dtype))
        meter = None
        if fidelity or size is None:
            meter = FidelityMeter.from_rows(kernel, rows, stratified.sample(size or 1), seed)
        if size is None:
            assert max_mmd is not None
            assert meter is not None
            size = _search_size(max_mmd, search, meter)
        coreset = _squash(source, names, search, size, writer)
        exact = _exact_columns(coreset, source, table)
        coreset.table = coreset.table.with_meta(dict(exact.items()))
        if fidelity and meter is not None:
            coreset.fidelity = _measure(coreset, stratified, meter)
        if writer is not None:
            writer.write_header(*coreset.header())
            writer.commit()
    return coreset


def _code_strata(strata: ArrayLike | str | None, source: Table) -> tuple[np.ndarray | None, Array]:
    """Give the strata's names, or None if there are no strata, and each row's code."""
    if strata is None:
        return None, one_stratum(source.values)
    values = _named_column(strata, source) if isinstance(strata, str) else strata
    return factorize(values, len(source), "strata")


def _named_column(name: str, source: Table) -> Array:
    """Find the table's label, group or kept column that has this name, ignoring case."""
    recipe = source.recipe or {}
    label_name = ",".join(recipe.get("label") or ())
    meta_columns = source.kept | {
        label_name: source.labels,
        str(recipe.get("group")): source.groups,
    }
    columns = {
        str(key).casefold(): values for key, values in meta_columns.items() if values is not None
    }
    if name.casefold() not in columns:
        raise OptionError(
            f"strata names {name!r}, but the table carries only [{listing(columns)}]. "
            "Read it with keep=."
        )
    return columns[name.casefold()]


def _search_size(max_mmd: float, search: CoresetSearch, meter: FidelityMeter) -> int:
    """Find about the least size that reaches an MMD, by doubling and then a few bisections."""
    mmds = []

    def is_enough(size: int) -> bool:
        chosen, weights = search.select(size)
        mmds.append(meter.errors(search.table.sample(size).x[chosen], weights)["mmd"])
        return mmds[-1] <= max_mmd or search.keeps_all(size)

    too_few = len(search.table.counts) - 1
    size = max(_FIRST_SIZE, len(search.table.counts))
    while not is_enough(size):
        if len(mmds) > 3 and mmds[-1] > 0.8 * mmds[-4]:
            raise OptionError(
                f"The MMD stops falling at about {min(mmds):.1e}. "
                "Ask for a larger max_mmd, or for a size."
            )
        too_few = size
        size *= 2
    for _ in range(_N_BISECTIONS):
        middle = (too_few + size) // 2
        if middle == too_few:
            break
        if is_enough(middle):
            size = middle
        else:
            too_few = middle
    return size


def _squash(
    source: Table,
    strata_names: np.ndarray | None,
    search: CoresetSearch,
    size: int,
    writer: StoreWriter | None,
) -> Coreset:
    """Choose the rows, and fetch their labels, groups and kept columns from the source."""
    if search.keeps_all(size):
        n_rows = search.table.counts.sum()
        warn(
            "nothing-to-squash",
            f"There are only {n_rows:,} rows, so all of them are kept as they are.",
        )
    chosen, weights = search.select(size, writer)
    sample = search.table.sample(size)
    positions = sample.positions[chosen]

    def fetch(values: "Array | None") -> np.ndarray | None:
        return None if values is None else compute(values[positions])

    indices = positions
    if source.points.has("source_rows"):
        indices = compute(source.points.array("source_rows")[positions])
    kept = {name: fetch(values) for name, values in source.kept.items()}
    table = BagTable(
        indices,
        whole_numbers(fetch(source.labels)),
        fetch(source.groups),
        weights,
        pd.DataFrame(kept, np.arange(len(positions))),
        source.input_paths,
    )
    return Coreset(
        points=sample.x[chosen],
        table=table,
        strata=None if strata_names is None else strata_names[sample.strata[chosen]],
        space=Space.for_data(source, search.selector.kernel, None),
        n_rows=len(source),
        files=source.points.files,
        recipe=source.recipe,
    )


def _exact_columns(coreset: Coreset, source: Table, given: DataLike) -> pd.DataFrame:
    """Fetch from the source the columns in which a coreset's points may differ from its rows.

    Points are floats, with any gaps filled. So they lose gaps, booleans, codes such as 007, and
    the last digits of large integers. ``given`` is what the user passed, and ``source`` is the
    table that was made of it.
    """
    frame = coreset.to_frame()
    floats = frame.select_dtypes("float")
    filled = (source.summary or {}).get("missing", {})
    inexact = [
        name
        for name, column in floats.items()
        if column.abs().max() >= _MAX_EXACT_INTEGER or (name in filled and name not in coreset.kept)
    ]
    possible_codes = [name for name in floats if (floats[name] % 1 == 0).all()]
    possible_codes += [name for name in coreset.kept if frame[name].isin(_BOOLEAN_WORDS).all()]
    exact = source_values(given, source, inexact, coreset.indices, possible_codes)

    numbers = exact.select_dtypes("number")
    is_equal = np.isclose(numbers.astype(float), floats[numbers.columns], rtol=1e-6, atol=0)
    has_changed = ~(is_equal | numbers.isna()).all()
    if has_changed.any():
        raise DataError(
            f"The table's source has changed in {listing(numbers.columns[has_changed])} since it "
            "was read. Read it again."
        )
    return exact


def _measure(coreset: Coreset, stratified: StratifiedRows, meter: FidelityMeter) -> FidelityReport:
    """Report a coreset's fidelity, and warn if a random sample would do better."""
    report = meter.report(coreset.points, coreset.weights, stratified.seed)
    at_random = report["random_sample"]["mmd"]
    if report["mmd"] > at_random + 1e-4:
        warn_of_poor_summary("MMD", report["mmd"], at_random)
    return report | compression(stratified.counts.sum(), len(coreset), coreset.points[0].nbytes)
