"""Compensation: taking out of each channel the light that spills into it from the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kmedist.errors import DataError
from kmedist.read.formats.fcs.keywords import Keywords

_KEYS = ("SPILLOVER", "SPILL")
_WORST_CONDITION = 1e8


class Compensation(NamedTuple):
    """The parameters at ``positions``, as a row, times ``unmixing`` are their true values."""

    positions: list[int]
    unmixing: np.ndarray


def has_spillover(keywords: Keywords) -> bool:
    return any(key in keywords.values for key in _KEYS)


def compensation_of(keywords: Keywords, channels: Sequence[str]) -> Compensation:
    if not has_spillover(keywords):
        raise _refusal(keywords, "no spillover matrix")
    text = next(keywords.values[key] for key in _KEYS if key in keywords.values)
    count, *cells = (cell.strip() for cell in text.rstrip(",").split(","))
    try:
        size = int(count)
        matrix = np.array(cells[size:], float).reshape(size, size)
    except ValueError:
        raise _refusal(keywords, "a spillover matrix without all its numbers") from None
    # Some instruments give the parameters' numbers in place of their names.
    by_name = {str(j + 1): j for j in range(len(channels))}
    by_name |= {channel: j for j, channel in enumerate(channels)}
    for name in cells[:size]:
        if name not in by_name or channels.count(name) > 1 or cells[:size].count(name) > 1:
            raise _refusal(keywords, f"a spillover matrix for {name!r}, which is not one channel")
    if not size or not np.isfinite(matrix).all() or np.linalg.cond(matrix) > _WORST_CONDITION:
        raise _refusal(keywords, "a spillover matrix that cannot be inverted")
    return Compensation([by_name[name] for name in cells[:size]], np.linalg.inv(matrix))


def _refusal(keywords: Keywords, problem: str) -> DataError:
    return DataError(
        f"{keywords.name} has {problem}. Export it with its matrix; or export all the files "
        "compensated, and leave out compensate (--compensate)."
    )
