"""``merge_coresets``: one coreset for the rows of several, such as the shards of a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable
from kmedist.data.collection import inputs_of
from kmedist.data.coreset import Coreset
from kmedist.errors import DataError, OptionError
from kmedist.squashing.fidelity import FidelityReport, compression
from kmedist.squashing.squash_rows import squash_rows
from kmedist.typing import PathLike, Seed


def merge_coresets(
    coresets: Sequence[Coreset],
    size: int,
    *,
    equal_weights: bool = False,
    store: PathLike | None = None,
    overwrite: bool = False,
    random_state: Seed = 0,
) -> Coreset:
    """Make one coreset for the rows of several, which were made under one kernel with ``like=``.

    The result's ``indices`` count through the coresets' sources in this order. In its ``fidelity``,
    ``mmd`` is a bound: the MMD of this step plus the coresets' own. The other errors are those of
    this step alone. The other arguments are as for ``squash_rows``.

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
    """Join several coresets' rows, with indices that count through their sources in turn."""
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
        _join_kept_columns(parts),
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


def _join_kept_columns(parts: list[Coreset]) -> pd.DataFrame:
    """Join the coresets' kept columns.

    One coreset may keep a measurement's exact values while another has it only among its points.
    The latter then gives the values of its points.
    """
    frames = [part.to_frame() for part in parts]
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.kept):
        absent = [pd.Series(None, frame.index, object) for frame in frames]
        pieces = [frame.get(name, gaps) for frame, gaps in zip(frames, absent, strict=True)]
        if len({piece.dtype for piece in pieces}) == 1:
            columns[name] = pd.concat(pieces, ignore_index=True)
        else:
            # pandas would join large integers and floats as floats.
            columns[name] = pd.array([value for piece in pieces for value in _exact_values(piece)])
    return pd.DataFrame(columns, np.arange(sum(map(len, parts))))


def _exact_values(column: pd.Series) -> list[object]:
    """List a column's values as Python objects, with whole floats as integers."""
    return [
        int(value) if isinstance(value, float) and value.is_integer() else value
        for value in column.tolist()
    ]


def _merged_fidelity(parts: list[Coreset], step: Coreset) -> FidelityReport | None:
    """Bound the fidelity to the parts' own sources of ``step``, a coreset of their union."""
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
