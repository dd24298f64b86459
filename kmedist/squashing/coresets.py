"""``squash_rows`` and ``merge_coresets``."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kmedist.cluster.execution import compute
from kmedist.data.arrays import content_fingerprint
from kmedist.data.bag_table import BagTable, whole_numbers
from kmedist.data.coreset import Coreset
from kmedist.data.provenance import inputs_of
from kmedist.data.rows import Rows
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
from kmedist.hashing import as_stored_labels, fingerprint
from kmedist.kernels import as_kernel
from kmedist.squashing.coreset_job import CoresetJob
from kmedist.squashing.fidelity import Reference, compression, warn_of_poor_summary
from kmedist.squashing.selection import Goal
from kmedist.squashing.sources import as_source, coded, fitted_kernel, zeros_beside
from kmedist.store.writer import StoreWriter

_FIRST_SIZE, _BISECTIONS = 16, 3


def squash_rows(
    table: Any,
    size: int | None = None,
    *,
    max_mmd: float | None = None,
    weights: Any = None,
    strata: Any = None,
    equal_weights: bool = False,
    kernel: Any = "auto",
    like: Any = None,
    fidelity: bool = True,
    store: Any = None,
    overwrite: bool = False,
    random_state: Any = 0,
    dtype: Any = "float32",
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
        Give all the rows of a stratum one weight, for tools that take none. The MMD is then larger, and a heavy
        row is listed more than once.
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
    size, max_mmd = (
        size is not None and check_integer("size", size),
        max_mmd is not None and check_positive("max_mmd", max_mmd),
    )
    if isinstance(weights, str):
        raise OptionError(
            "weights is an array. To name a column, pass read_table(table, weight=...)."
        )
    if isinstance(table, Coreset):
        raise OptionError(
            "This is a coreset already. To make it smaller, use merge_coresets([coreset], size)."
        )
    source, seed, dtype = as_source(table, like), check_seed(random_state), check_dtype(dtype)
    names, codes = (
        (None, zeros_beside(source.values))
        if strata is None
        else coded(_strata(strata, source), len(source), "strata")
    )
    rows = Rows.checked(source.values, codes, weights, None)
    rows = rows if source.weights is None else replace(rows, weights=rows.weights * source.weights)
    if size and names is not None and size < len(names):
        raise OptionError(
            f"There are {len(names):,} strata, and each needs a row. Raise the size, or merge strata."
        )
    writer = None
    if store is not None:
        inputs = (
            source.fingerprint(),
            as_stored_labels(names),
            list(map(content_fingerprint, (rows.y, rows.weights))),
        )
        asked = as_kernel(kernel, None if like is None else Space.of(like).kernel).to_json()
        writer = StoreWriter(
            store,
            Coreset.kind,
            fingerprint(inputs, size, max_mmd, equal_weights, asked, fidelity, seed, dtype),
            overwrite,
            inputs=inputs_of(source, like, weights, strata),
        )
    with writer or nullcontext():
        if writer and (finished := writer.finished()):
            return Coreset.from_store(finished)
        job = CoresetJob(rows, 1 if names is None else len(names), seed)
        goal = Goal(fitted_kernel(kernel, like, job.drawn(1), seed), bool(equal_weights), dtype)
        reference = (
            Reference.of(goal.kernel, rows, job.drawn(size or 1), seed)
            if fidelity or max_mmd
            else None
        )
        size = size or _size_for(max_mmd, job, goal, reference)
        if job.keeps_all(goal, size):
            warn(
                "nothing-to-squash",
                f"There are only {job.counts.sum():,} rows, so all of them are kept as they are.",
            )
        (places, found), drawn = job.reduce(goal, size, writer), job.drawn(size)
        coreset = _coreset(source, drawn.positions[places], drawn.x[places], found, goal)
        coreset.strata = None if names is None else names[drawn.strata[places]]
        if reference is not None and fidelity:
            row_bytes = coreset.points[0].nbytes
            coreset.fidelity = reference.report(coreset.points, found, seed)
            if (mmd := coreset.fidelity["mmd"]) > (
                at_random := coreset.fidelity["random_sample"]["mmd"]
            ) + 1e-4:
                warn_of_poor_summary("MMD", mmd, at_random)
            coreset.fidelity |= compression(
                job.counts.sum(), len(coreset), row_bytes, row_bytes + 8
            )
        if writer:
            writer.write_header(*coreset.header())
            writer.commit()
    return coreset


def _strata(given: Any, source: Table) -> Any:
    if not isinstance(given, str):
        return given
    recipe = source.recipe or {}
    known = source.kept | {
        ",".join(recipe.get("label") or ()): source.labels,
        recipe.get("group"): source.groups,
    }
    known = {str(name).casefold(): values for name, values in known.items() if values is not None}
    if given.casefold() not in known:
        raise OptionError(
            f"strata names {given!r}, but the table carries only [{listing(known)}]. Read it with keep=."
        )
    return known[given.casefold()]


def _size_for(max_mmd: float, job: CoresetJob, goal: Goal, reference: Any) -> int:
    def is_enough(size: int) -> bool:
        places, weights = job.reduce(goal, size)
        mmd = reference.errors(job.drawn(size).x[places], weights)["mmd"]
        tried.append(mmd)
        return mmd <= max_mmd or job.keeps_all(goal, size)

    low, high, tried = len(job.counts) - 1, max(_FIRST_SIZE, len(job.counts)), list[float]()
    while not is_enough(high):
        if len(tried) > 3 and tried[-1] > 0.8 * tried[-4]:
            raise OptionError(
                f"The MMD stops falling at about {min(tried):.1e}. Ask for a larger max_mmd, or for a size."
            )
        low, high = high, 2 * high
    for _ in range(_BISECTIONS):
        if (middle := (low + high) // 2) > low:
            low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _coreset(
    source: Table, positions: np.ndarray, points: np.ndarray, weights: np.ndarray, goal: Goal
) -> Coreset:
    def taken(values: Any) -> Any:
        return None if values is None else compute(values[positions])

    indices = (
        taken(source.points.array("source_rows")) if source.points.has("source_rows") else positions
    )
    kept = pd.DataFrame(
        {name: taken(values) for name, values in source.kept.items()}, np.arange(len(positions))
    )
    table = BagTable(
        indices,
        whole_numbers(taken(source.labels)),
        taken(source.groups),
        weights,
        kept,
        source.input_paths,
    )
    space = Space(goal.kernel, None, source.columns, points.shape[1])
    return Coreset(points, table, None, space, len(source), source.points.files, source.recipe)


def merge_coresets(
    coresets: Sequence[Coreset],
    size: int,
    *,
    equal_weights: bool = False,
    store: Any = None,
    overwrite: bool = False,
    random_state: Any = 0,
) -> Coreset:
    """One coreset for the rows of several, which were made under one kernel with ``like=``.

    ``indices`` count through their sources in this order. In ``fidelity``, ``mmd`` is a bound: that of this step
    plus the coresets' own. The other errors are those of this step alone.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> monday = squash_rows(rng.normal(size=(2000, 2)), 50)
    >>> tuesday = squash_rows(rng.normal(size=(1000, 2)), 50, like=monday)
    >>> round(merge_coresets([monday, tuesday], 50).weights.sum())
    3000
    """
    parts = [coresets] if isinstance(coresets, Coreset) else list(coresets)
    if not parts or not all(isinstance(each, Coreset) for each in parts):
        raise OptionError(
            "merge_coresets takes a list of coresets. Make them with squash_rows, or open them with load."
        )
    first, tops = parts[0], np.cumsum([0, *(each._n_source_rows for each in parts)])
    for each in parts:
        if each.space.identity != first.space.identity or each.columns != first.columns:
            raise DataError(
                f"These coresets differ in their kernels or columns ({first.kernel}; {each.kernel}). "
                "Squash the later rows with like=the first coreset (--like)."
            )

    def joined(name: str) -> Any:
        arrays = [getattr(each, name) for each in parts]
        if len({values is None for values in arrays}) > 1:
            raise DataError(
                f"Only some of the coresets have {name}. Squash all of them in the same way."
            )
        return None if arrays[0] is None else np.concatenate(arrays)

    indices = np.concatenate([each.indices + top for each, top in zip(parts, tops, strict=False)])
    kept = pd.concat([each.kept for each in parts], ignore_index=True)
    union, points = (
        BagTable(
            indices, joined("labels"), joined("groups"), joined("weights"), kept, inputs_of(*parts)
        ),
        joined("points"),
    )
    options = {
        "strata": joined("strata"),
        "equal_weights": equal_weights,
        "random_state": random_state,
    }
    step = squash_rows(points, size, weights=union.bag_weights, kernel=first.kernel, **options)
    files = tuple(file for each in parts for file in each.files or [("", each.n_rows)]) * any(
        each.files for each in parts
    )
    table, report = (
        replace(union.take(step.indices), bag_weights=step.weights),
        dict(step.fidelity or {}),
    )
    if all(earlier := [each.fidelity or {} for each in parts]):
        own = np.average(
            [each["mmd"] for each in earlier], weights=[each.weights.sum() for each in parts]
        )
        is_sure = all(each["mmd_kind"] in ("exact", "bound") for each in (report, *earlier))
        report |= {
            "mmd": report["mmd"] + float(own),
            "mmd_kind": "bound" if is_sure else "estimated",
        }
        report |= compression(
            sum(each["n_rows"] for each in earlier),
            len(step),
            points[0].nbytes,
            points[0].nbytes + 8,
        )
    merged = Coreset(
        step.points,
        table,
        step.strata,
        first.space,
        sum(each.n_rows for each in parts),
        files,
        first.recipe,
        report if all(earlier) else None,
    )
    if store is not None:
        merged.save(store, overwrite=overwrite)
    return merged
