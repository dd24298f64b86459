"""Accounting, in a table of results, for the ids and rows of which the reader made no example."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data import Collection, Distributions
from kmedist.data.space import Examples
from kmedist.data.table import Table


def with_row_numbers(data: Examples) -> Examples:
    """Name rows that stand alone by their numbers in the files, which dropped rows have too."""
    if not isinstance(data, Distributions) or not _lost_numbered_rows(data):
        return data
    return data.with_table(data.table.with_ids(compute(data.gather("source_rows"))))


def _lost_numbered_rows(data: Distributions | Table) -> bool:
    """Say whether the examples are rows without ids, of which the reader dropped some."""
    if not data.summary or not (data.summary["n_dropped_rows"] or data.summary["n_dropped_bags"]):
        return False
    if isinstance(data, Table):
        return True
    if "gaussians" in (data.recipe or {}):
        # Gaussians that were fitted to bags do not know the rows that they came from.
        return False
    # Gaussians are rows too, but may have ids from a column, which are text.
    return (data.recipe or {}).get("layout") == "rows" and data.ids.dtype.kind == "i"


def absent_ids(data: Collection | Table) -> pd.DataFrame:
    """List each ``id`` that has no example in the data, and the ``reason``.

    The ids of rows that stand alone are their numbers, from 0 through the files.
    """
    if isinstance(data, Table | Distributions) and _lost_numbered_rows(data):
        kept = data.points.array("source_rows") if isinstance(data, Table) else data.ids
        n_rows = sum(count for _, count in data.points.files)
        lost = np.setdiff1d(np.arange(n_rows), compute(kept))
        return pd.DataFrame({"id": lost, "reason": "the row has gaps"})
    reasons = {} if isinstance(data, Table) else data.table.absent
    return pd.DataFrame({"id": list(reasons), "reason": list(reasons.values())})


def with_absent_lines(
    parts: Iterable[pd.DataFrame], absent: pd.DataFrame
) -> Iterator[pd.DataFrame]:
    """Add the lines of ``absent_ids`` to the parts of a table, with their other fields empty.

    Numbered rows go in their places, so that the output lines up with the input. Bags go last.
    """
    if absent.empty:
        yield from parts
        return
    are_numbered = absent["id"].dtype.kind == "i"
    parts = iter(parts)
    part = next(parts)
    for following in parts:
        n_due = absent["id"].searchsorted(part["id"].max()) if are_numbered else 0
        yield _joined(part, absent[:n_due])
        absent = absent[n_due:]
        part = following
    yield _joined(part, absent)


def _joined(part: pd.DataFrame, absent: pd.DataFrame) -> pd.DataFrame:
    """Add the lines of some absent ids to one part of a table."""
    are_numbered = absent["id"].dtype.kind == "i"
    # Gaps must not turn whole numbers into floats, nor give a part types of its own.
    nullable = {"i": "Int64", "u": "Int64", "b": "boolean"}
    types = {name: nullable.get(dtype.kind, dtype) for name, dtype in part.dtypes.items()}
    types["id"] = part["id"].dtype if are_numbered else "string"
    part = part.astype(types).reset_index(drop=True)
    lines = part.reindex(range(len(part) + len(absent)))
    lines["id"] = pd.concat([part["id"], absent["id"].astype(types["id"])], ignore_index=True)
    lines["reason"] = pd.array([None] * len(part) + absent["reason"].tolist(), "string")
    return lines.sort_values("id", kind="stable", ignore_index=True) if are_numbered else lines
