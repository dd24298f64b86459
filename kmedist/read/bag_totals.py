"""What the scan adds up for each bag: its size, its weights, and the columns with one value."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.data.spelling import Spellings
from kmedist.errors import DataError, listing
from kmedist.read.names import at_the_ends
from kmedist.read.values import codes_of, concatenate_text

if TYPE_CHECKING:
    from kmedist.read.column_plan import ColumnPlan
    from kmedist.read.parse import Parsed

# By column, a number for each row or each bag, or a single one that all of them have.
BagNumbers: TypeAlias = dict[str, np.ndarray | float]

_SCREENED_ROWS = 256
# Where no bag has two rows, every column has one value in each. So many at each end are followed.
_MAX_UNTESTED_AT_AN_END = 8


@dataclass(frozen=True)
class BagTotals:
    """The m bags in some rows, in order of first appearance."""

    ids: pa.Array
    sizes: np.ndarray
    # Of shape (3, m): the sum, the least and the greatest of each bag's weights.
    weights: np.ndarray | None
    # By column of text, each bag's one value. A column that varies within a bag is absent.
    values: dict[str, pa.DictionaryArray]
    # The same for the numeric measurements.
    numbers: BagNumbers
    # The columns of ``values`` that are refused if they vary within a bag.
    strict: Collection[str]
    # The columns of ``values`` in which some bag has both its value and a gap.
    patchy: frozenset[str] = frozenset()

    def __sizeof__(self) -> int:
        arrays = (self.ids, self.sizes, self.weights, *self.values.values())
        n_bytes = sum(np.asarray(column).nbytes for column in self.numbers.values())
        return n_bytes + sum(array.nbytes for array in arrays if array is not None)

    @classmethod
    def from_batch(cls, plan: "ColumnPlan", parsed: "Parsed") -> Self:
        """Add up the rows of one batch."""
        assert plan.bag is not None
        batch = parsed.batch
        bags = batch.text[plan.bag]
        names = dict.fromkeys([*plan.per_bag, *plan.watched, *plan.text_features])
        numbers = _possibly_constant(parsed.raw_numbers, plan.number_columns, codes_of(bags))
        numbers.pop(plan.weight or "", None)
        return cls._from_entries(
            bags,
            sizes=None,
            # A single row's weight is its own sum, least and greatest.
            weights=[batch.numbers[:, -1]] * 3 if plan.weight else None,
            values={name: batch.text[name] for name in names},
            numbers=numbers,
            strict=set(plan.per_bag) - set(plan.optional),
        )

    @classmethod
    def merged(cls, parts: Sequence["BagTotals"]) -> Self:
        """Add up the totals of consecutive runs of rows."""
        weights = [part.weights for part in parts if part.weights is not None]
        shared = [name for name in parts[0].values if all(name in part.values for part in parts)]
        totals = cls._from_entries(
            pc.dictionary_encode(pa.concat_arrays([part.ids for part in parts])),
            sizes=np.concatenate([part.sizes for part in parts]),
            weights=list(np.hstack(weights)) if weights else None,
            values={name: concatenate_text([p.values[name] for p in parts]) for name in shared},
            numbers=_joined_numbers([p.numbers for p in parts], [len(p.ids) for p in parts]),
            strict=parts[0].strict,
        )
        return replace(totals, patchy=totals.patchy.union(*(part.patchy for part in parts)))

    @classmethod
    def _from_entries(
        cls,
        bag_column: pa.DictionaryArray,
        sizes: np.ndarray | None,
        weights: Sequence[np.ndarray] | None,
        values: dict[str, pa.DictionaryArray],
        numbers: BagNumbers,
        strict: Collection[str],
    ) -> Self:
        """Add up entries by bag. They are single rows if ``sizes`` is None, or else earlier totals.

        ``weights`` has each entry's sum, least and greatest. Entries with no bag are skipped, since
        their rows will be refused or dropped.
        """
        ids = bag_column.dictionary
        bags = codes_of(bag_column)
        rows = np.flatnonzero(bags >= 0) if bag_column.null_count else slice(None)
        bags = bags[rows]
        counts = np.bincount(bags, None if sizes is None else sizes[rows], len(ids))
        bag_weights = None
        if weights is not None:
            bag_weights = np.tile([[0.0], [np.inf], [0.0]], len(ids))
            for i, combine in enumerate((np.add, np.fmin, np.fmax)):
                combine.at(bag_weights[i], bags, weights[i][rows])
        bag_values = {}
        patchy = set()
        for name, column in values.items():
            words = column.dictionary
            codes = codes_of(column)[rows]
            place = f"column {name!r}"
            try:
                codes = one_code_per_bag(bags, codes, ids, words, place)
            except DataError:
                if name not in strict:
                    continue
                codes = one_code_per_bag(bags, _respelled(codes, words), ids, words, place)
            if column.null_count and (codes[bags[codes_of(column)[rows] < 0]] >= 0).any():
                patchy.add(name)
            indices = pa.array(codes, mask=codes < 0)
            bag_values[name] = pa.DictionaryArray.from_arrays(indices, words, safe=False)
        bag_numbers: BagNumbers = {}
        for name, entries in numbers.items():
            if isinstance(entries, float):
                bag_numbers[name] = entries
            elif (chosen := _one_number_per_bag(bags, entries[rows], len(ids))) is not None:
                bag_numbers[name] = chosen
        sizes = counts.astype(np.int64)
        return cls(ids, sizes, bag_weights, bag_values, bag_numbers, strict, frozenset(patchy))

    def with_numbers_of(self, other: "BagTotals") -> Self:
        """Make a copy with the ``numbers`` of totals that have all these bags, and perhaps more."""
        positions = pc.index_in(self.ids, other.ids).to_numpy()
        numbers = {
            name: values if isinstance(values, float) else values[positions]
            for name, values in other.numbers.items()
        }
        return replace(self, numbers=numbers)

    def with_facts_of(self, other: "BagTotals") -> Self:
        """Make a copy with the facts that only some of the rows show, whose totals are given.

        Labels and the like may be written in any row, and stay.
        """
        positions = pc.index_in(self.ids, other.ids)
        rows = positions.fill_null(-1).to_numpy()
        values = {name: column.take(positions) for name, column in other.values.items()}
        numbers = {
            name: np.append(np.broadcast_to(column, len(other.ids)), np.nan)[rows]
            for name, column in other.numbers.items()
        }
        needed = {name: column for name, column in self.values.items() if name in self.strict}
        return replace(self, values=values | needed, numbers=dict(numbers))

    def ids_not_in(self, other: "BagTotals") -> list[str]:
        return self.ids.filter(pc.invert(pc.is_in(self.ids, other.ids))).to_pylist()

    def is_constant(self, name: str) -> bool:
        """Say whether a column has one value in each bag, gaps aside."""
        return name in self.values or name in self.numbers


def one_code_per_bag(
    bags: np.ndarray, codes: np.ndarray, ids: pa.Array | np.ndarray, words: pa.Array, place: str
) -> np.ndarray:
    """Find the one code that each bag's rows have, or −1. Refuse a bag that has two.

    ``bags`` and ``codes`` have each row's position among the ``ids`` and the ``words``. Rows whose
    code is −1 have no say. ``place`` names the column, for the message.
    """
    if len(codes) and codes.min() < 0:
        bags = bags[codes >= 0]
        codes = codes[codes >= 0]
    chosen = np.full(len(ids), -1, np.int32)
    chosen[bags] = codes
    differs = chosen[bags] != codes
    if differs.any():
        bag = bags[differs.argmax()]
        raise DataError(
            f"Bag {str(ids[bag])!r} has more than one value in {place}: "
            f"{listing(words.take(np.unique(codes[bags == bag])))}. Each bag must have exactly one "
            "label, group and bag weight. To make one label of several, give label_from= "
            "(--label-from)."
        )
    return chosen


def _respelled(codes: np.ndarray, words: pa.Array) -> np.ndarray:
    """Give words that differ only in case or spacing the code of their commonest spelling."""
    listed = words.to_pylist()
    counts = np.bincount(codes[codes >= 0], minlength=len(listed)).tolist()
    spellings = Spellings.from_counts(dict(zip(listed, counts, strict=True)))
    code_of = {word: code for code, word in enumerate(listed)}
    # The last entry is the one that a gap's code picks.
    return np.array([*(code_of[spellings.respell(word)] for word in listed), -1])[codes]


def _possibly_constant(numbers: np.ndarray, names: Sequence[str], bags: np.ndarray) -> BagNumbers:
    """Pick the columns of a batch in which a few rows agree with the last rows of their bags.

    ``bags`` has each row's bag as a code. This cheap test rules out nearly every measurement.
    """
    if not len(numbers):
        return dict.fromkeys(names, np.nan)
    positions = np.arange(len(bags))
    last_rows = np.empty(bags.max() + 2, np.int64)
    last_rows[bags] = positions
    rows = np.flatnonzero((last_rows[bags] != positions) & (bags >= 0))
    rows = rows[:: 1 + len(rows) // _SCREENED_ROWS]
    own = numbers[rows]
    last = numbers[last_rows[bags[rows]]]
    # Both comparisons are false for a gap, which has no say.
    columns = np.flatnonzero(~((own < last) | (own > last)).any(axis=0)).tolist()
    if not len(rows):
        columns = at_the_ends(columns, _MAX_UNTESTED_AT_AN_END)
    candidates: BagNumbers = {}
    for j in columns:
        column = numbers[:, j]
        candidates[names[j]] = float(column[0]) if (column == column[0]).all() else column
    return candidates


def _one_number_per_bag(bags: np.ndarray, values: np.ndarray, n_bags: int) -> np.ndarray | None:
    """Find the one number that each bag's rows have, or return None if some bag has two."""
    is_present = ~np.isnan(values)
    if not is_present.all():
        bags = bags[is_present]
        values = values[is_present]
    chosen = np.full(n_bags, np.nan, values.dtype)
    chosen[bags] = values
    return chosen if (chosen[bags] == values).all() else None


def _joined_numbers(
    parts: Sequence[Mapping[str, np.ndarray | float]], sizes: list[int]
) -> BagNumbers:
    """Put end to end the columns that all the parts have. ``sizes`` are the parts' lengths."""
    joined: BagNumbers = {}
    for name, first in parts[0].items():
        pieces = [part[name] for part in parts if name in part]
        if len(pieces) < len(parts):
            continue
        if all(isinstance(piece, float) for piece in pieces) and len(set(pieces)) == 1:
            joined[name] = first
        else:
            joined[name] = np.concatenate(list(map(np.broadcast_to, pieces, sizes)))
    return joined
