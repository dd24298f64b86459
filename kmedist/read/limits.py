"""What the readers refuse, so that a broken or hostile file fails quickly.

docs/input.md states these.
"""

from kmedist.errors import DataError

MOST_COLUMNS = 100_000
LONGEST_LINE = 16 * 2**20
# A compressed file may swell by any factor up to this size, and by the ratio beyond it.
FREE_SWELLING = 256 * 2**20
MOST_RATIO = 500
# For formats that can only be read whole.
LARGEST_WHOLE = 2 * 2**30
# One task reads about this much of its source.
PART_BYTES = 16 * 2**20


def check_columns(name: str, count: int) -> None:
    if count > MOST_COLUMNS:
        raise DataError(
            f"{name} has more than the limit of {MOST_COLUMNS:,} columns. Is it transposed?"
        )
