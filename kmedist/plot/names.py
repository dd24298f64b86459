"""Users' names for columns, bags and classes: showing them as they are, and looking them up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kmedist.errors import OptionError, listing

_LONGEST_LABEL = 28


def as_label(name: object) -> str:
    """Make a name short enough for an axis, and safe from matplotlib's own markup."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    if len(text) > _LONGEST_LABEL:
        half = _LONGEST_LABEL // 2
        text = f"{text[:half]}…{text[1 - half :]}"
    # A legend hides a label that starts with an underscore, and dollars enclose a formula.
    if text.startswith("_"):
        text = f" {text}"
    return text.replace("$", r"\$")


def column_names(columns: Sequence[str] | None, n_columns: int) -> list[str]:
    """The columns' names, or "column 0", "column 1" and so on if they have none."""
    if columns:
        return list(columns)
    return [f"column {position}" for position in range(n_columns)]


def position_of(wanted: str | int, names: Sequence[Any] | np.ndarray, role: str) -> int:
    """Find a name among ``names``, or else take it as a position. ``role`` is for the error."""
    texts = [str(name) for name in names]
    if str(wanted) in texts:
        return texts.index(str(wanted))
    if isinstance(wanted, int | np.integer) and 0 <= wanted < len(names):
        return int(wanted)
    raise OptionError(f"There is no {role} {wanted!r}. Choose from {listing(names)}.")
