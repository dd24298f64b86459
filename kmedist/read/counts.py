"""What the scan counts: each column's numbers, gaps and words, the bags, and a sample of rows.

``Counts.from_batch`` counts one batch, and ``Counts.merged`` adds up consecutive ones. Their size
grows with the number of bags, but not with the number of rows.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from kmedist.read.bag_totals import BagTotals
from kmedist.read.column_plan import ColumnPlan
from kmedist.read.parse import Batch, Parsed, Stray
from kmedist.read.values import codes_of

# Of each text column, the counts of so many of the commonest words are kept.
_MAX_COUNTED_WORDS = 2**16
_MAX_SAMPLED_ROWS = 2**13
_MIN_SAMPLED_ROWS = 2**8
_MAX_SAMPLED_NUMBERS = 2**20
_MAX_SAMPLED_BATCHES = 32
# Rows are taken in runs, since counters and clocks show in neighbouring rows.
_RUN_LENGTH = 64


class Gaps(NamedTuple):
    """How many values a column lacks, and the first row that lacks one."""

    n_rows: int
    row: int


class Outline(NamedTuple):
    """The size of one batch, and how its bags lie in it."""

    n_rows: int
    # The number of runs of consecutive rows of one bag.
    n_runs: int = 0
    first_bag: str = ""
    last_bag: str = ""


@dataclass(frozen=True)
class RowSample:
    """A few thousand rows from all over a source, in its order and before any transform."""

    # Of shape (rows, number_columns).
    numbers: np.ndarray
    # The other columns of the same rows. A gap is None in text, and NaN in numbers.
    others: dict[str, np.ndarray]
    # Whether each row directly follows the one before it in the source.
    follows: np.ndarray
    # The text measurements, bags and labels of further rows, drawn singly so as to meet many bags.
    scattered: dict[str, np.ndarray]

    @classmethod
    def from_parsed(cls, plan: ColumnPlan, parsed: Parsed, n_rows: int) -> Self:
        """Take about ``n_rows`` rows of a batch in evenly spaced runs, and as many at random."""
        batch = parsed.batch
        rows = np.arange(min(n_rows, len(batch)))
        scattered = rows
        if 0 < n_rows < len(batch):
            length = min(_RUN_LENGTH, n_rows)
            starts = np.linspace(0, len(batch) - length, n_rows // length).astype(np.int64)
            rows = np.add.outer(starts, np.arange(length)).ravel()
            scattered = np.sort(np.random.default_rng(0).choice(len(batch), n_rows, replace=False))
        names = [*batch.carried, *batch.text]
        wanted = {*plan.text_features, plan.bag, *plan.roles.label} if plan.text_features else ()
        return cls(
            parsed.raw_numbers[rows].astype(np.float64),
            others={name: _cells_at(batch, name, rows) for name in names},
            follows=np.diff(rows, prepend=-2) == 1,
            scattered={name: _cells_at(batch, name, scattered) for name in names if name in wanted},
        )

    @classmethod
    def merged(cls, parts: Sequence["RowSample"]) -> Self:
        """Put the samples of consecutive batches end to end."""
        return cls(
            np.concatenate([part.numbers for part in parts]),
            _concatenated([part.others for part in parts]),
            np.concatenate([part.follows for part in parts]),
            _concatenated([part.scattered for part in parts]),
        )


def _cells_at(batch: Batch, name: str, rows: np.ndarray) -> np.ndarray:
    if name in batch.carried:
        return batch.carried[name][rows]
    return batch.text[name].take(rows).dictionary_decode().to_numpy(zero_copy_only=False)


def _concatenated(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def sample_sizes(n_batches: int, n_columns: int) -> list[int]:
    """Say how many rows to sample from each batch. Of very many batches, most give none."""
    affordable = _MAX_SAMPLED_NUMBERS // max(n_columns, 1)
    n_rows = np.clip(affordable, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS)
    n_chosen = min(n_batches, _MAX_SAMPLED_BATCHES)
    sizes = np.zeros(n_batches, np.int64)
    sizes[np.linspace(0, n_batches - 1, n_chosen).astype(np.int64)] = n_rows // n_chosen
    return sizes.tolist()


@dataclass(frozen=True)
class Counts:
    """What one batch holds, or several consecutive ones."""

    outlines: list[Outline]
    # The number of rows in each part that was read.
    part_sizes: list[int]
    is_float32: bool
    # The plan's ``number_columns``, and the sum of each without its gaps.
    number_names: list[str]
    sums: np.ndarray
    # The gaps of the columns that need values, as they were parsed: as numbers, and as text.
    number_gaps: dict[str, Gaps]
    text_gaps: dict[str, Gaps]
    # By text measurement, the number of rows that have each word.
    words: dict[str, Counter[str]]
    # None where each row stands alone.
    bags: BagTotals | None
    sample: RowSample
    strays: dict[str, Stray] = field(default_factory=dict)

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.bags) + self.sample.numbers.nbytes

    @classmethod
    def from_batch(cls, plan: ColumnPlan, parsed: Parsed, n_sampled: int) -> Self:
        """Count a batch, and sample ``n_sampled`` of its rows."""
        batch = parsed.batch
        with np.errstate(over="ignore"):
            sums = batch.numbers.sum(axis=0, dtype=np.float64)
        number_masks = {}
        for j in np.flatnonzero(np.isnan(sums)):
            sums[j] = np.nansum(batch.numbers[:, j], dtype=np.float64)
            number_masks[plan.number_columns[j]] = np.isnan(batch.numbers[:, j])
        text_masks = {}
        for name in columns_needing_values(plan):
            if name in batch.carried:
                number_masks[name] = np.isnan(batch.carried[name])
            elif name in batch.text and batch.text[name].null_count:
                text_masks[name] = codes_of(batch.text[name]) < 0
        return cls(
            outlines=[_outline(batch, plan.bag)],
            part_sizes=parsed.part_sizes,
            is_float32=batch.numbers.dtype == np.float32,
            number_names=plan.number_columns,
            sums=sums,
            number_gaps=_gaps_in(number_masks),
            text_gaps=_gaps_in(text_masks),
            words={name: _count_words(batch.text[name]) for name in plan.text_features},
            bags=None if plan.bag is None else BagTotals.from_batch(plan, parsed),
            sample=RowSample.from_parsed(plan, parsed, n_sampled),
            strays=parsed.strays,
        )

    @classmethod
    def merged(cls, *parts: "Counts") -> Self:
        """Add up the counts of consecutive runs of batches."""
        first_rows = np.cumsum([0, *(part.n_rows for part in parts[:-1])]).tolist()
        words = {}
        for name in parts[0].words:
            counts = Counter[str]()
            for part in parts:
                counts.update(part.words[name])
            words[name] = Counter(dict(counts.most_common(_MAX_COUNTED_WORDS)))
        bags = [part.bags for part in parts if part.bags is not None]
        return cls(
            outlines=[outline for part in parts for outline in part.outlines],
            part_sizes=[size for part in parts for size in part.part_sizes],
            is_float32=all(part.is_float32 for part in parts),
            number_names=parts[0].number_names,
            sums=np.sum([part.sums for part in parts], axis=0),
            number_gaps=_merge_gaps([part.number_gaps for part in parts], first_rows),
            text_gaps=_merge_gaps([part.text_gaps for part in parts], first_rows),
            words=words,
            bags=BagTotals.merged(bags) if bags else None,
            sample=RowSample.merged([part.sample for part in parts]),
            strays=_earliest([part.strays for part in parts], first_rows),
        )

    @cached_property
    def n_rows(self) -> int:
        return sum(outline.n_rows for outline in self.outlines)

    @property
    def is_grouped(self) -> bool:
        """Whether each bag's rows already lie together."""
        if self.bags is None:
            return True
        filled = [outline for outline in self.outlines if outline.n_rows]
        n_continued = sum(a.last_bag == b.first_bag for a, b in pairwise(filled))
        return sum(outline.n_runs for outline in filled) - n_continued == len(self.bags.ids)

    def n_gaps(self, name: str, as_text: bool) -> int:
        """Count a column's gaps, as it was parsed: as text, or else as numbers."""
        gaps = self.text_gaps if as_text else self.number_gaps
        return gaps[name].n_rows if name in gaps else 0

    def patchy_facts(self) -> list[str]:
        """Name the columns with one value in each bag, which only some of a bag's rows give."""
        totals = self.bags
        assert totals is not None
        names = set(totals.patchy)
        for name, values in totals.numbers.items():
            n_filled = self.n_rows - self.n_gaps(name, as_text=False)
            if name not in totals.values and n_filled < (totals.sizes * ~np.isnan(values)).sum():
                names.add(name)
        return sorted(names)

    def means(self) -> dict[str, float]:
        """Compute the mean of each column of numbers, or 0 for one that has none."""
        means = {}
        for name, total in zip(self.number_names, self.sums.tolist(), strict=True):
            means[name] = total / max(self.n_rows - self.n_gaps(name, as_text=False), 1)
        return means

    def gaps(self, plan: ColumnPlan) -> dict[str, Gaps]:
        """Give the gaps of the columns that a plan needs values in. Unsure ones count as text."""
        gaps = {}
        for name in columns_needing_values(plan):
            found = self.number_gaps if name in plan.numeric else self.text_gaps
            if name in found:
                gaps[name] = found[name]
        return gaps


def columns_needing_values(plan: ColumnPlan) -> list[str]:
    """List the columns in which a gap has to be refused or filled, or its row dropped."""
    bag = [plan.bag] if plan.bag else []
    return list(dict.fromkeys([*plan.number_columns, *bag, *plan.text_features, *plan.required]))


def _outline(batch: Batch, bag: str | None) -> Outline:
    if bag is None:
        return Outline(len(batch))
    column = batch.text[bag]
    bags = codes_of(column.drop_null() if column.null_count else column)
    if not len(bags):
        return Outline(len(batch))
    n_runs = 1 + int(np.count_nonzero(bags[1:] != bags[:-1]))
    ids = column.dictionary
    return Outline(len(batch), n_runs, ids[bags[0]].as_py(), ids[bags[-1]].as_py())


def _gaps_in(masks: dict[str, np.ndarray]) -> dict[str, Gaps]:
    return {
        name: Gaps(int(mask.sum()), int(mask.argmax()))
        for name, mask in masks.items()
        if mask.any()
    }


def _count_words(text: pa.DictionaryArray) -> Counter[str]:
    counts = np.bincount(codes_of(text) + 1, minlength=len(text.dictionary) + 1)[1:]
    commonest = np.argsort(-counts, kind="stable")[:_MAX_COUNTED_WORDS]
    words = text.dictionary.take(commonest).to_pylist()
    return Counter(dict(zip(words, counts[commonest].tolist(), strict=True)))


Located = TypeVar("Located", Gaps, Stray)


def _earliest(parts: list[dict[str, Located]], first_rows: list[int]) -> dict[str, Located]:
    """Keep each column's first entry, with its row counted through all the parts."""
    earliest: dict[str, Located] = {}
    for entries, first_row in zip(parts, first_rows, strict=True):
        for name, entry in entries.items():
            earliest.setdefault(name, entry._replace(row=first_row + entry.row))
    return earliest


def _merge_gaps(parts: list[dict[str, Gaps]], first_rows: list[int]) -> dict[str, Gaps]:
    return {
        name: Gaps(sum(part[name].n_rows for part in parts if name in part), first.row)
        for name, first in _earliest(parts, first_rows).items()
    }
