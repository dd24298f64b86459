"""Choosing the columns of events, and their means and categories, from the rows of some bags.

A log keeps every value, so this is done again for each training set, and no later row has a say.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from kmedist.data.bags import Bags
from kmedist.data.conversion import require_alike
from kmedist.data.preprocessing import (
    MAX_PLAIN_CATEGORIES,
    TABLE,
    Impute,
    Indicate,
    OneHot,
    Preprocessor,
    Step,
    Transform,
)
from kmedist.data.recipes import Recipe, timing_of
from kmedist.data.spelling import word_codes
from kmedist.errors import DataError, listing
from kmedist.kernels.features.event_scalings import shared_codes

# A column is a fact about entities if it never varies within one, and so many could have shown it.
_MIN_REPEATS_OF_A_FACT = 10


def bare_preprocessor(log: Bags, recipe: Recipe) -> Preprocessor:
    """Describe all of a log's columns, with the timing of a recipe and with nothing fitted."""
    read = log.preprocessor
    assert read is not None
    assert log.recipe is not None
    steps: list[Step] = [*read.steps_of(Transform).values()]
    steps += [OneHot(name, ()) for name in log.recipe["coded"]]
    return replace(read, steps=tuple(steps), timing=timing_of(recipe))


def fit_event_preprocessor(
    bare: Preprocessor,
    columns: dict[str, np.ndarray],
    owners: np.ndarray,
    log: Bags,
    has_empty_bags: bool,
) -> Preprocessor:
    """Fit to some rows, given by column with NaN in the gaps, and the entity that owns each."""
    assert bare.timing is not None
    assert log.recipe is not None
    time = bare.timing.column
    words = log.recipe["coded"]
    named = {time, TABLE, *log.recipe.get("named", ())}
    used = [name for name in bare.columns if name in named or is_measured(columns[name], owners)]
    numbers = [name for name in used if name not in words]

    steps: list[Step] = [step for step in bare.steps_of(Transform).values() if step.column in used]
    for name in numbers:
        is_known = ~np.isnan(columns[name])
        if not is_known.all() or (name == time and has_empty_bags):
            steps.append(Indicate(name))
        steps.append(Impute(name, float(columns[name][is_known].sum() / max(is_known.sum(), 1))))
    for name in used:
        if name == TABLE:
            steps.append(OneHot(name, tuple(bare.tables)))
        elif name in words:
            common = _commonest_words(columns[name], owners, words[name])
            steps.append(OneHot.pooling(name, common) if common else OneHot(name, ()))
    tables = {table: [name for name in own if name in used] for table, own in bare.tables.items()}
    return replace(bare, columns=tuple(used), tables=tables).with_ordered(steps)


def is_measured(values: np.ndarray, owners: np.ndarray) -> bool:
    """Say whether a column is neither blank, nor the same in all of each entity's rows."""
    is_known = ~np.isnan(values)
    by_entity = pd.Series(values[is_known]).groupby(owners[is_known])
    if not is_known.any() or (by_entity.max() > by_entity.min()).any():
        return bool(is_known.any())
    if not np.ptp(values[is_known]):
        # One word that only some rows have, such as "refund", is a flag.
        return bool(np.isin(owners[~is_known], owners[is_known]).any())
    return int((by_entity.size() - 1).sum()) < _MIN_REPEATS_OF_A_FACT


def _commonest_words(codes: np.ndarray, owners: np.ndarray, words: list[str]) -> list[str]:
    spellings = dict(zip(word_codes(words)[::-1], words[::-1], strict=True))
    common = shared_codes(codes, owners)[:MAX_PLAIN_CATEGORIES]
    return sorted(spellings[code] for code in common if code in spellings)


def require_same_log(bare: Preprocessor, wanted: Preprocessor) -> None:
    """Refuse a log, given by its ``bare_preprocessor``, of which ``wanted`` makes no points."""
    remedy = "Read it with like= (the model or the earlier data)."
    assert bare.timing is not None
    if wanted.timing is None:
        raise DataError(f"This data was read with time=, and the earlier data was not. {remedy}")
    lacking = [name for name in wanted.columns if name not in bare.columns]
    if lacking:
        raise DataError(f"These events lack the column {listing(lacking)}. {remedy}")

    def kind(preprocessor: Preprocessor, name: str) -> tuple[bool, ...]:
        timing = preprocessor.timing
        assert timing is not None
        return name in preprocessor.categories, name in timing.dates, name == timing.column

    changed = [name for name in wanted.columns if kind(bare, name) != kind(wanted, name)]
    if changed:
        raise DataError(
            f"Column {listing(changed)} was read as another kind than in the earlier data, among "
            f"numbers, text and times. {remedy}"
        )
    unknown = [name for name in bare.tables if name not in wanted.tables]
    if unknown:
        raise DataError(f"The earlier data had no table {listing(unknown)}. {remedy}")
    used = bare.without(set(bare.columns) - set(wanted.columns))
    require_alike(replace(used, timing=wanted.timing), wanted)
