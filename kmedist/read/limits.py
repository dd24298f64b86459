"""The sizes beyond which input is refused, so that a broken file fails quickly, and a task's size.

docs/formats.md states the limits.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from kmedist.errors import DataError

T = TypeVar("T")

MAX_COLUMNS = 100_000
MAX_LINE_BYTES = 16 * 2**20
# A compressed file may swell by any factor up to this size, and by the ratio beyond it.
FREE_SWELLING_BYTES = 256 * 2**20
MAX_SWELLING_RATIO = 500
# For formats that can only be read whole.
MAX_WHOLE_BYTES = 2 * 2**30
# One task reads about this much of its source.
PART_BYTES = 16 * 2**20
_MAX_ITEMS_IN_A_TASK = 256


def check_columns(name: str, count: int) -> None:
    """Refuse a table of ``count`` columns if that is too many."""
    if count > MAX_COLUMNS:
        raise DataError(
            f"{name} has more than the limit of {MAX_COLUMNS:,} columns. Is it transposed?"
        )


def check_line_length(name: str, n_bytes: int) -> None:
    """Refuse a text file that has a line of ``n_bytes`` if that is too long."""
    if n_bytes > MAX_LINE_BYTES:
        raise DataError(
            f"{name} has a line longer than the limit of {MAX_LINE_BYTES // 2**20} MB. Is it a "
            "table?"
        )


def is_swollen(content_bytes: int, stored_bytes: int) -> bool:
    """Say whether a file's content is far larger than real data of that size would be."""
    return content_bytes > max(FREE_SWELLING_BYTES, MAX_SWELLING_RATIO * stored_bytes)


def check_swelling(name: str, content_bytes: int, stored_bytes: int) -> None:
    """Refuse a file that decompresses to far more than real data would."""
    if is_swollen(content_bytes, stored_bytes):
        raise DataError(
            f"{name} decompresses to more than {MAX_SWELLING_RATIO} times its size, which is the "
            "limit. If it is real data, decompress it yourself, or save it without compression."
        )


def check_whole(name: str, n_bytes: int) -> None:
    """Refuse content that is too large to be read into memory at once."""
    if n_bytes > MAX_WHOLE_BYTES:
        raise DataError(
            f"{name} has to be read whole, and holds more than the limit of "
            f"{MAX_WHOLE_BYTES // 2**30} GB. Decompress it, split it, or export it as CSV or "
            "Parquet."
        )


def row_ranges(n_rows: int, row_bytes: int) -> list[tuple[int, int]]:
    """Divide rows of ``row_bytes`` each into parts, and return each part's start and stop."""
    step = max(1, PART_BYTES // max(1, row_bytes))
    return [(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def batched(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group consecutive items into lists that make one task each. ``size`` gives their bytes."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and (total + size(item) > PART_BYTES or len(batch) == _MAX_ITEMS_IN_A_TASK):
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
