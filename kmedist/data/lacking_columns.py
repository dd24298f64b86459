"""When new data may lack some of the earlier data's columns, or have others.

Two cohorts seldom list quite the same genes, and one gene among thousands matters little. In a
narrow table each column counts, so there all are needed.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from kmedist.data.preprocessing import Calendar, Preprocessor
from kmedist.data.recipes import Recipe, preprocessor_of
from kmedist.errors import DataError, listing, warn

_MIN_WIDE_COLUMNS = 100
_MAX_LACKING_SHARE = 0.1
# What the reader calls the columns of an array or a vector: c1, or features_1.
_NUMBERED = re.compile(r"(c|.+_)(0|[1-9]\d*)")


def may_differ(earlier: Preprocessor, columns: Iterable[str]) -> bool:
    """Say whether data with these ``columns`` need not have exactly the earlier data's.

    That needs wide data. A vector of another length is another vector, whatever its items' names.
    """
    if len(earlier.means) < _MIN_WIDE_COLUMNS:
        return False
    lengths = _vector_lengths(earlier.columns)
    return all(lengths.get(stem, n) == n for stem, n in _vector_lengths(columns).items())


def _vector_lengths(columns: Iterable[str]) -> dict[str, int]:
    """Find the runs of names that are numbered from 1 with no break, and each one's length."""
    numbers: dict[str, set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, columns)):
        numbers.setdefault(match[1], set()).add(int(match[2]))
    return {stem: len(own) for stem, own in numbers.items() if 0 < min(own) <= max(own) == len(own)}


def require_fillable(earlier: Preprocessor, lacking: Collection[str], place: str) -> None:
    """Refuse wide data that lacks many columns, or any that no mean can stand in for."""
    numbers = earlier.means.keys() - earlier.steps_of(Calendar).keys()
    others = [name for name in lacking if name not in numbers]
    if others:
        raise DataError(
            f"{place} has no column {listing(others)}, which the model, or the earlier data, has. "
            "Only columns of numbers can be filled in, so add it."
        )
    limit = int(_MAX_LACKING_SHARE * len(numbers))
    if len(lacking) > limit:
        raise DataError(
            f"{place} lacks {len(lacking):,} of the {len(numbers):,} columns of the model, or the "
            f"earlier data: {listing(lacking)}. At most {limit:,} can be filled in. See that both "
            "name their columns alike, or fit again on those that they share (--columns)."
        )


def filled_positions(recipe: Recipe | None, columns: Sequence[str] | None) -> list[int]:
    """Find where data's ``columns`` only stand in for those that it lacked, marks included."""
    preprocessor = preprocessor_of(recipe) if recipe and recipe.get("lacking") else None
    if preprocessor is None:
        return []
    lacking = preprocessor.findings.lacking
    outputs = {name for column in lacking for name in preprocessor.outputs_of(column)}
    return [i for i, name in enumerate(columns or ()) if name in outputs]


def warn_of_lacking(lacking: Sequence[str], place: str) -> None:
    """Warn that some columns were filled in, if any were."""
    if lacking:
        warn(
            "lacking-columns",
            f"{len(lacking):,} of the earlier data's columns are lacking in {place}: "
            f"{listing(lacking, 20)}. They count as gaps, which a model fills with its training "
            "means.",
        )
