"""What is added up for each bag while its rows are surveyed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.errors import DataError, listing
from kmedist.read.bag_facts import BagNumbers, joined_numbers, one_number_per_bag
from kmedist.read.cells import codes_of, concatenate_text


@dataclass
class BagTotals:
    """The bags in some rows, in order of first appearance."""

    ids: pa.Array
    sizes: np.ndarray
    # Of shape (3, bags): the sum, the least and the greatest of each bag's weights.
    weights: np.ndarray | None
    # By column, each bag's one value.
    values: dict[str, pa.DictionaryArray]
    # The columns that are left out of ``values``, and not refused, if they vary within a bag.
    optional: Sequence[str]
    # The numeric measurements that have one value in each bag.
    numbers: BagNumbers

    def __sizeof__(self) -> int:
        arrays = (self.ids, self.sizes, self.weights, *self.values.values())
        n_bytes = sum(np.asarray(column).nbytes for column in self.numbers.values())
        return n_bytes + sum(array.nbytes for array in arrays if array is not None)

    @classmethod
    def of(
        cls,
        bag_column: pa.DictionaryArray,
        sizes: np.ndarray | None,
        weights: Sequence[np.ndarray] | np.ndarray | None,
        values: dict[str, pa.DictionaryArray],
        optional: Sequence[str],
        numbers: BagNumbers,
    ) -> Self:
        """Add up entries by bag. They are single rows if ``sizes`` is None, or else earlier totals.

        ``weights`` has each entry's sum, least and greatest. Entries with no bag are skipped; they
        only come here if they are about to be refused.
        """
        ids = bag_column.dictionary
        bags = codes_of(bag_column)
        rows = np.flatnonzero(bags >= 0) if bag_column.null_count else slice(None)
        bags = bags[rows]
        counts = np.bincount(bags, None if sizes is None else sizes[rows], len(ids))
        totals = cls(ids, counts.astype(np.int64), None, {}, optional, {})
        if weights is not None:
            totals.weights = np.tile([[0.0], [np.inf], [0.0]], len(ids))
            for i, combine in enumerate((np.add, np.fmin, np.fmax)):
                combine.at(totals.weights[i], bags, weights[i][rows])
        for name, column in values.items():
            words = column.dictionary
            place = f"column {name!r}"
            try:
                codes = one_code_per_bag(bags, codes_of(column)[rows], ids, words, place)
            except DataError:
                if name not in optional:
                    raise
                continue
            indices = pa.array(codes, mask=codes < 0)
            totals.values[name] = pa.DictionaryArray.from_arrays(indices, words, safe=False)
        for name, entries in numbers.items():
            if isinstance(entries, float):
                totals.numbers[name] = entries
            elif (chosen := one_number_per_bag(bags, entries[rows], len(ids))) is not None:
                totals.numbers[name] = chosen
        return totals

    @classmethod
    def merged(cls, parts: Sequence["BagTotals"]) -> Self:
        """The totals of consecutive runs of rows, taken together."""
        weights = [part.weights for part in parts if part.weights is not None]
        return cls.of(
            pc.dictionary_encode(pa.concat_arrays([part.ids for part in parts])),
            np.concatenate([part.sizes for part in parts]),
            np.hstack(weights) if weights else None,
            {
                name: concatenate_text([part.values[name] for part in parts])
                for name in parts[0].values
                if all(name in part.values for part in parts)
            },
            parts[0].optional,
            joined_numbers([part.numbers for part in parts], [len(part.ids) for part in parts]),
        )


def one_code_per_bag(
    bags: np.ndarray, codes: np.ndarray, ids: pa.Array | np.ndarray, words: pa.Array, place: str
) -> np.ndarray:
    """The one code that each bag's rows have, or −1. Rows whose code is −1 have no say.

    ``bags`` and ``codes`` have each row's position among the ``ids`` and the ``words``.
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
