"""A few thousand rows from all over a source, which the survey takes as it passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.read.batches import Batch

_MAX_ROWS = 2**13
_MIN_ROWS = 2**8
_MAX_NUMBERS = 2**20
_MAX_BATCHES = 32
# Rows are taken in runs, since counters and clocks show in neighbouring rows.
_RUN_LENGTH = 64


@dataclass
class RowSample:
    """Some rows in the source's order, before any transform."""

    numbers: np.ndarray
    # The columns of ``Layout.as_written``. A gap is None in text, and NaN in numbers.
    others: dict[str, np.ndarray]
    # Whether each row directly follows the one before it in the source.
    follows: np.ndarray

    def __sizeof__(self) -> int:
        return self.numbers.nbytes + sum(column.nbytes for column in self.others.values())

    @classmethod
    def of(cls, batch: Batch, raw_numbers: np.ndarray, n_rows: int) -> Self:
        """Take about ``n_rows`` rows of a batch, in evenly spaced runs."""
        rows = np.arange(min(n_rows, len(batch)))
        if 0 < n_rows < len(batch):
            length = min(_RUN_LENGTH, n_rows)
            starts = np.linspace(0, len(batch) - length, n_rows // length).astype(np.int64)
            rows = np.add.outer(starts, np.arange(length)).ravel()
        others = {name: column[rows] for name, column in batch.carried.items()}
        for name, column in batch.text.items():
            others[name] = column.take(rows).dictionary_decode().to_numpy(zero_copy_only=False)
        follows = np.diff(rows, prepend=-2) == 1
        return cls(raw_numbers[rows].astype(np.float64), others, follows)

    @classmethod
    def joined(cls, parts: Sequence["RowSample"]) -> Self:
        """Put the samples of consecutive batches end to end."""
        others = {
            name: np.concatenate([part.others[name] for part in parts]) for name in parts[0].others
        }
        numbers = np.concatenate([part.numbers for part in parts])
        return cls(numbers, others, np.concatenate([part.follows for part in parts]))


def quotas(n_batches: int, n_columns: int) -> list[int]:
    """Say how many rows to take from each batch. Of very many batches, most give none."""
    n_rows = np.clip(_MAX_NUMBERS // max(n_columns, 1), _MIN_ROWS, _MAX_ROWS)
    n_chosen = min(n_batches, _MAX_BATCHES)
    counts = np.zeros(n_batches, np.int64)
    counts[np.linspace(0, n_batches - 1, n_chosen).astype(np.int64)] = n_rows // n_chosen
    return counts.tolist()
