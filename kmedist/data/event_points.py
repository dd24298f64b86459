"""What a task does to the rows of some whole entities: sort them, cut them, and make points."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.data.points import offsets_of, rows_of
from kmedist.data.preprocessing import GAP, TABLE, ColumnValues, Preprocessor, TextColumn, Transform
from kmedist.data.spelling import word_codes
from kmedist.data.timing import Timing, rounded_days
from kmedist.kernels.event_rows import EventRows

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Spans(NamedTuple):
    """Some bags: each one's entity, and the times from ``starts`` to just before ``stops``.

    Ages count back from the ``origins``. An entity of −1 has no rows at all.
    """

    entities: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    origins: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Spans":
        return Spans(*(values[rows] for values in self))


class TimeIndex:
    """Finds the rows of any entity and span, among entities that have ``sizes`` rows in turn.

    Rows of one time are ordered by their ``ties``, so that the order of the file does not matter.
    """

    def __init__(
        self, times: np.ndarray, sizes: np.ndarray, ties: np.ndarray | None = None
    ) -> None:
        self._times, ranks = np.unique(times, return_inverse=True)
        self._stride = len(self._times) + 1
        keys = np.repeat(np.arange(len(sizes)) * self._stride, sizes) + ranks
        spare_bits = 62 - (len(sizes) * self._stride).bit_length()
        if ties is None:
            self.order = np.argsort(keys)
        else:
            low_bits = (ties >> np.uint64(64 - spare_bits)).astype(np.int64)
            self.order = np.argsort(keys << spare_bits | low_bits)
        self._keys = keys[self.order]

    def runs(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """Give the start and the size of each span's run in ``order``."""
        firsts = spans.entities * self._stride
        starts, stops = (
            np.searchsorted(self._keys, firsts + np.searchsorted(self._times, bounds))
            for bounds in (spans.starts, spans.stops)
        )
        return starts, stops - starts


def _row_hashes(values: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(values), np.uint64)
    for column in values.T:
        hashes = (hashes ^ column.view(np.uint64)) * _HASH_FACTOR
        hashes ^= hashes >> np.uint64(29)
    return hashes * _HASH_FACTOR


@dataclass(frozen=True, eq=False)
class PointMaker:
    """Turns rows of a log, which has the ``log_columns``, into the arrays of ``Points``.

    With ``pads``, a bag with no rows gets one that is all gaps and counts for nothing. Each column
    in ``stand_ins`` takes one of those values wherever it has any.
    """

    log_columns: tuple[str, ...]
    preprocessor: Preprocessor
    pads: bool = False
    stand_ins: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def timing(self) -> Timing:
        assert self.preprocessor.timing is not None
        return self.preprocessor.timing

    @property
    def event_width(self) -> int:
        return EventRows.width(*map(len, self.preprocessor.event_columns))

    def __call__(
        self, log: dict[str, np.ndarray], log_sizes: np.ndarray, spans: Spans
    ) -> dict[str, np.ndarray]:
        """Make the points of some spans, whose entities have ``log_sizes`` rows of ``log``."""
        rows, sizes = self.choose_rows(log["samples"], log_sizes, spans)
        points = {
            name: _take_or_blank(values, rows) for name, values in log.items() if name != "samples"
        }
        is_blank = rows < 0
        if "weights" in points:
            points["weights"][is_blank] = 1
        counts = points.get("weights", 1.0) * ~is_blank
        bags = np.repeat(np.arange(len(sizes)), sizes)
        columns = self.raw_columns(log["samples"], rows, spans.take(bags))
        points["samples"] = self._samples(columns, len(rows))

        series = (
            bags
            if TABLE not in columns
            else bags * len(self._tables) + self._table_of(columns[TABLE])
        )
        numbers, texts = (
            np.array([columns[name] for name in names]).reshape(len(names), len(rows))
            for names in self.preprocessor.event_columns
        )
        points["events"] = EventRows.from_series(
            np.diff(np.flatnonzero(np.diff(series, prepend=-2, append=-2))),
            np.bincount(bags, counts)[bags],
            columns[self.timing.column],
            numbers,
            texts,
        ).matrix
        return points

    def choose_rows(
        self, values: np.ndarray, log_sizes: np.ndarray, spans: Spans
    ) -> tuple[np.ndarray, np.ndarray]:
        """List the bags' rows among ``values``, by table and time, and give the bags' sizes.

        The row that pads a bag is −1.
        """
        # Neither unused columns nor the calendar may decide the order of ties.
        ages = (self.timing.column, *self.timing.dates)
        names = [name for name in self.preprocessor.columns if name in self.log_columns]
        used = [self.log_columns.index(name) for name in names if name not in ages]
        times = values[:, self.log_columns.index(self.timing.column)]
        index = TimeIndex(times, log_sizes, _row_hashes(values[:, used]))
        starts, sizes = index.runs(spans)
        rows = index.order[rows_of(starts, sizes)]
        if self._tables.size:
            tables = self._table_of(values[rows, self.log_columns.index(TABLE)])
            bags = np.repeat(np.arange(len(sizes)), sizes)
            rows = rows[np.argsort(bags * len(self._tables) + tables, kind="stable")]
        if not self.pads:
            return rows, sizes
        return np.insert(rows, offsets_of(sizes)[:-1][sizes == 0], -1), sizes.clip(min=1)

    @cached_property
    def _tables(self) -> pd.Index:
        return pd.Index(word_codes(self.preprocessor.tables))

    def _table_of(self, codes: np.ndarray) -> np.ndarray:
        return self._tables.get_indexer(codes).clip(min=0)

    def raw_columns(
        self, values: np.ndarray, rows: np.ndarray, spans: Spans
    ) -> dict[str, np.ndarray]:
        """Take some rows of each column, with NaN in the gaps, and with ages in place of times.

        ``spans`` has each row's own. A date that is not before its stop was not yet known.
        """
        timing = self.timing
        origins = spans.origins
        columns = {}
        for name in self.preprocessor.columns:
            if name not in self.log_columns:
                columns[name] = np.full(len(rows), np.nan)
                continue
            column = _take_or_blank(values[:, self.log_columns.index(name)], rows)
            column[column == GAP] = np.nan
            if name in timing.dates:
                column[column >= spans.stops] = np.nan
                column = rounded_days(origins - column)
            elif name == timing.column:
                column = origins - column
            if name in self.stand_ins:
                pool = self.stand_ins[name]
                column[~np.isnan(column)] = _drawn(pool, name, values[rows[~np.isnan(column)]])
            columns[name] = column
        return columns

    @cached_property
    def _categories(self) -> dict[str, tuple[list[str], pd.Index]]:
        """By text column, its categories and their codes. The pooled one has no code."""
        pooled = self.preprocessor.pooled
        return {
            name: (words, pd.Index(word_codes(words[:-1] if name in pooled else words)))
            for name, words in self.preprocessor.categories.items()
        }

    def _samples(self, columns: dict[str, np.ndarray], n_rows: int) -> np.ndarray:
        inputs: dict[str, ColumnValues] = dict(columns)
        for name, (words, codes) in self._categories.items():
            positions = codes.get_indexer(columns[name])
            if len(codes) < len(words):
                positions[(positions < 0) & ~np.isnan(columns[name])] = len(codes)
            inputs[name] = TextColumn(words, positions)
        return self._steps_after_reading.apply(inputs, n_rows, np.float64)

    @cached_property
    def _steps_after_reading(self) -> Preprocessor:
        """The log holds its numbers transformed already."""
        steps = [step for step in self.preprocessor.steps if not isinstance(step, Transform)]
        return Preprocessor(self.preprocessor.columns, tuple(steps))


def _take_or_blank(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Take some of (n,) values, with a blank of their type where the row is −1."""
    blank = {"f": np.nan, "i": -1, "b": False}.get(values.dtype.kind, "")
    taken = values[rows] if len(values) else np.empty(len(rows), values.dtype)
    taken[rows < 0] = blank
    return taken


def _drawn(pool: np.ndarray, name: str, rows: np.ndarray) -> np.ndarray:
    """Draw a value of a column for each row, by its contents, so that blocks play no part."""
    if len(pool) == 1:
        return pool
    keyed = pd.DataFrame(rows).assign(column=word_codes([name])[0])
    return pool[pd.util.hash_pandas_object(keyed, index=False).to_numpy() % len(pool)]
