"""Finding the subjects whose rows make up two tables, so that those are permuted whole.

A labelled table gets its groups from the reader. Two tables are read apart, so only here can it be
seen that a column's values each lie on one side.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data import Bags
from kmedist.data.recipes import NO_GROUP
from kmedist.data.table import Table

# With fewer on a side no p-value could be small, and they are more likely a version or a source.
_MIN_SUBJECTS = 4
# Groups cost the client a few numbers for each row.
_MAX_ROWS = 2**22


def subject_column(first: Table, second: Table) -> str | None:
    """Name a text column that has several values in each table, and none in both.

    Categories that were renamed are drift, and no subjects. So the values must hold digits, as ids
    do, and must differ by more than case and punctuation.
    """
    if first.preprocessor is None or second.preprocessor is None:
        return None
    if len(first) + len(second) > _MAX_ROWS:
        return None
    for table in (first, second):
        if table.groups is not None or (table.recipe or {}).get("subject") == NO_GROUP:
            return None
    for name, own in first.preprocessor.categories.items():
        theirs = second.preprocessor.categories.get(name, ())
        are_several = min(len(own), len(theirs)) >= _MIN_SUBJECTS
        are_ids = all(re.search(r"\d", word) for word in (*own, *theirs))
        if are_several and are_ids and _plainly(own).isdisjoint(_plainly(theirs)):
            return name
    return None


def _plainly(words: Sequence[str]) -> set[str]:
    return {re.sub(r"[\W_]", "", word).casefold() for word in words}


def grouped_by(table: Table, column: str) -> Bags:
    """Make the rows one-point bags, grouped by a text column. A row with a gap stands alone."""
    assert table.preprocessor is not None
    assert table.columns is not None
    positions = [table.columns.index(name) for name in table.preprocessor.outputs_of(column)]
    words = np.array([None, *table.preprocessor.categories[column]], object)
    numbered = np.arange(1, len(words))
    codes = compute(table.values[:, positions[: len(numbered)]] @ numbered).astype(np.int64)
    groups = words[codes]
    # The first word belongs to this table alone, so the other's rows get other names.
    groups[codes == 0] = [f"row {row} beside {words[1]}" for row in np.flatnonzero(codes == 0)]
    bags = table.as_bags()
    return bags.with_table(replace(bags.table, groups=groups))
