"""``squash_rows`` and ``merge_coresets``: a few weighted rows that stand for a table."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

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
from kmedist.squashing.coreset_job import CoresetJob
from kmedist.squashing.exact_rows import source_values
from kmedist.squashing.fidelity import FidelityReport, Reference, compression, warn_of_poor_summary
from kmedist.squashing.selection import Selector
from kmedist.squashing.sources import (
    as_source,
    factorize,
    fit_kernel_on_sample,
    one_stratum,
    source_identity,
    weighted_rows,
)
from kmedist.store.writer import StoreWriter
from kmedist.typing import Array, DataLike, KernelLike, PathLike, Seed

_FIRST_SIZE = 16
_BISECTIONS = 3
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
    source = as_source(table, like)
    seed = check_seed(random_state)
    dtype = check_dtype(dtype)
    names, codes = _strata(strata, source)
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
        job = CoresetJob(rows, n_strata, seed)
        if like is None:
            kernel = fit_kernel_on_sample(kernel, job.sample(1), seed)
        selector = Selector(kernel, bool(equal_weights), dtype)
        reference = None
        if fidelity or size is None:
            reference = Reference.of(kernel, rows, job.sample(size or 1), seed)
        if size is None:
            assert max_mmd is not None
            assert reference is not None
            size = _size_for(max_mmd, job, selector, reference)
        coreset = _squash(source, names, job, selector, size, writer)
        coreset.table = coreset.table.with_meta(
            dict(_exact_columns(coreset, source, table).items())
        )
        if fidelity and reference is not None:
            coreset.fidelity = _measure(coreset, job, reference)
        if writer is not None:
            writer.write_header(*coreset.header())
            writer.commit()
    return coreset


def _strata(strata: ArrayLike | str | None, source: Table) -> tuple[np.ndarray | None, Array]:
    """The strata's names, if there are any, and each row's code."""
    if strata is None:
        return None, one_stratum(source.values)
    values = _named_column(strata, source) if isinstance(strata, str) else strata
    return factorize(values, len(source), "strata")


def _named_column(name: str, source: Table) -> Array:
    """The table's label, group or kept column of this name, in any case."""
    recipe = source.recipe or {}
    label_name = ",".join(recipe.get("label") or ())
    carried = source.kept | {label_name: source.labels, str(recipe.get("group")): source.groups}
    columns = {str(key).casefold(): values for key, values in carried.items() if values is not None}
    if name.casefold() not in columns:
        raise OptionError(
            f"strata names {name!r}, but the table carries only [{listing(columns)}]. "
            "Read it with keep=."
        )
    return columns[name.casefold()]


def _size_for(max_mmd: float, job: CoresetJob, selector: Selector, reference: Reference) -> int:
    """About the least size that reaches an MMD: by doubling, and then a few bisections."""
    mmds = []

    def is_enough(size: int) -> bool:
        places, weights = job.select(selector, size)
        mmds.append(reference.errors(job.sample(size).x[places], weights)["mmd"])
        return mmds[-1] <= max_mmd or job.keeps_all(selector, size)

    too_few = len(job.counts) - 1
    size = max(_FIRST_SIZE, len(job.counts))
    while not is_enough(size):
        if len(mmds) > 3 and mmds[-1] > 0.8 * mmds[-4]:
            raise OptionError(
                f"The MMD stops falling at about {min(mmds):.1e}. "
                "Ask for a larger max_mmd, or for a size."
            )
        too_few = size
        size *= 2
    for _ in range(_BISECTIONS):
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
    job: CoresetJob,
    selector: Selector,
    size: int,
    writer: StoreWriter | None,
) -> Coreset:
    """Choose the rows, and fetch their labels, groups and kept columns from the source."""
    if job.keeps_all(selector, size):
        warn(
            "nothing-to-squash",
            f"There are only {job.counts.sum():,} rows, so all of them are kept as they are.",
        )
    places, weights = job.select(selector, size, writer)
    sample = job.sample(size)
    positions = sample.positions[places]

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
        points=sample.x[places],
        table=table,
        strata=None if strata_names is None else strata_names[sample.strata[places]],
        space=Space.for_data(source, selector.kernel, None),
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


def _measure(coreset: Coreset, job: CoresetJob, reference: Reference) -> FidelityReport:
    """A coreset's fidelity, with a warning if a random sample would do better."""
    report = reference.report(coreset.points, coreset.weights, job.seed)
    at_random = report["random_sample"]["mmd"]
    if report["mmd"] > at_random + 1e-4:
        warn_of_poor_summary("MMD", report["mmd"], at_random)
    return report | compression(job.counts.sum(), len(coreset), coreset.points[0].nbytes)


def merge_coresets(
    coresets: Sequence[Coreset],
    size: int,
    *,
    equal_weights: bool = False,
    store: PathLike | None = None,
    overwrite: bool = False,
    random_state: Seed = 0,
) -> Coreset:
    """One coreset for the rows of several, which were made under one kernel with ``like=``.

    ``indices`` count through their sources in this order. In ``fidelity``, ``mmd`` is a bound: that
    of this step plus the coresets' own. The other errors are those of this step alone.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> monday = squash_rows(rng.normal(size=(2000, 2)), 50)
    >>> tuesday = squash_rows(rng.normal(size=(1000, 2)), 50, like=monday)
    >>> round(merge_coresets([monday, tuesday], 50).weights.sum())
    3000
    """
    parts: list[Coreset] = [coresets] if isinstance(coresets, Coreset) else list(coresets)
    if not parts or not all(isinstance(part, Coreset) for part in parts):
        raise OptionError(
            "merge_coresets takes a list of coresets. "
            "Make them with squash_rows, or open them with load."
        )
    union = _union(parts)
    step = squash_rows(
        union.points,
        size,
        weights=union.weights,
        strata=union.strata,
        equal_weights=equal_weights,
        kernel=union.kernel,
        random_state=random_state,
    )
    merged = replace(
        union,
        points=step.points,
        table=replace(union.table.take(step.indices), bag_weights=step.weights),
        strata=step.strata,
        fidelity=_merged_fidelity(parts, step),
    )
    if store is not None:
        merged.save(store, overwrite=overwrite)
    return merged


def _union(parts: list[Coreset]) -> Coreset:
    """All the rows of several coresets, with indices that count through their sources in turn."""
    first = parts[0]
    for part in parts:
        if part.space.identity != first.space.identity or part.columns != first.columns:
            raise DataError(
                "These coresets differ in their kernels or columns "
                f"({first.kernel}; {part.kernel}). "
                "Squash the later rows with like=the first coreset (--like)."
            )

    def joined(name: str) -> np.ndarray | None:
        arrays = [getattr(part, name) for part in parts]
        if len({values is None for values in arrays}) > 1:
            raise DataError(
                f"Only some of the coresets have {name}. Squash all of them in the same way."
            )
        return None if arrays[0] is None else np.concatenate(arrays)

    starts = np.cumsum([0, *(part.n_source_rows for part in parts[:-1])])
    table = BagTable(
        np.concatenate([part.indices + start for part, start in zip(parts, starts, strict=True)]),
        joined("labels"),
        joined("groups"),
        joined("weights"),
        _joined_kept(parts),
        inputs_of(*parts),
    )
    files: list[tuple[str, int]] = []
    if any(part.files for part in parts):
        for part in parts:
            files += part.files or [("", part.n_rows)]
    return Coreset(
        points=np.concatenate([part.points for part in parts]),
        table=table,
        strata=joined("strata"),
        space=first.space,
        n_rows=sum(part.n_rows for part in parts),
        files=tuple(files),
        recipe=first.recipe,
    )


def _joined_kept(parts: list[Coreset]) -> pd.DataFrame:
    """The coresets' kept columns. Where only some have kept a measurement, the rest give theirs."""
    frames = [part.to_frame() for part in parts]
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.kept):
        absent = [pd.Series(None, frame.index, object) for frame in frames]
        pieces = [frame.get(name, gaps) for frame, gaps in zip(frames, absent, strict=True)]
        if len({piece.dtype for piece in pieces}) == 1:
            columns[name] = pd.concat(pieces, ignore_index=True)
        else:
            # pandas would join large integers and floats as floats.
            columns[name] = pd.array([cell for piece in pieces for cell in _exact_cells(piece)])
    return pd.DataFrame(columns, np.arange(sum(map(len, parts))))


def _exact_cells(column: pd.Series) -> list[object]:
    """A column's values as Python's own, with whole floats as integers."""
    return [
        int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        for cell in column.tolist()
    ]


def _merged_fidelity(parts: list[Coreset], step: Coreset) -> FidelityReport | None:
    """The fidelity of ``step``, a coreset of the parts' union, to the parts' own sources."""
    reports = [part.fidelity for part in parts if part.fidelity]
    if len(reports) < len(parts) or step.fidelity is None:
        return None
    masses = [part.weights.sum() for part in parts]
    parts_mmd = float(np.average([report["mmd"] for report in reports], weights=masses))
    is_bound = all(report["mmd_kind"] in ("exact", "bound") for report in (step.fidelity, *reports))
    n_rows = sum(report["n_rows"] for report in reports)
    return {
        **step.fidelity,
        "mmd": step.fidelity["mmd"] + parts_mmd,
        "mmd_kind": "bound" if is_bound else "estimated",
        **compression(n_rows, len(step), step.points[0].nbytes),
    }
