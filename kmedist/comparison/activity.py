"""The tests of what bags of events have besides their points: how many rows, and how far apart."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.comparison.column_tests import Change
from kmedist.comparison.contrasts import Probe
from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.multiple_testing import ALPHA, FeatureTest
from kmedist.comparison.tallies import filled_from_groups
from kmedist.comparison.units import Units
from kmedist.data.events import Events
from kmedist.data.preprocessing import TABLE
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.kernels.event_rows import EventRows

# The plainest measure is named if it has this deviance, which is four standard errors.
_CLEAR_DEVIANCE = 16.0


class _Measure(NamedTuple):
    """A ``value`` for each unit, or NaN. The mean of ``is_logged`` values is shown as its exp."""

    name: str
    values: np.ndarray
    is_logged: bool = False


class ActivityTest:
    """A test of some ``measures`` of one thing, such as the number of rows, the plainest first."""

    def __init__(self, name: str, measures: list[_Measure], groups: np.ndarray) -> None:
        self.name = name
        self._measures = measures
        values = np.column_stack([measure.values for measure in measures])
        self._has_values = ~np.isnan(values[:, 0])
        self.test = FeatureTest(filled_from_groups(values, self._has_values, groups), 1.0)

    def _plainest(self) -> int:
        """Choose the plainest measure that shows the change."""
        deviances = self.test.evidence.deviances
        enough = min(_CLEAR_DEVIANCE, deviances.max() / 2)
        if self.test.pvalue > ALPHA:
            enough = 0
        return int(np.argmax(deviances >= enough))

    def probe(self) -> Probe:
        chosen = self._plainest()
        return Probe.from_feature(self.name, self._measures[chosen].name, self.test, chosen)

    def change(self, design: PermutationDesign) -> Change:
        """Give the change in the plainest measure that shows it."""
        chosen = self._plainest()
        measure = self._measures[chosen]
        contrast = self.test.evidence.contrasts[chosen]
        sides = design.side_and_rest(measure.values[:, None], contrast, self._has_values)
        means = np.concatenate(sides)
        means = np.exp(means) if measure.is_logged else means.round(12).clip(min=0)
        return Change(measure.name, contrast, *means)


def activity_tests(parts: Sequence[Events], units: Units, weight: float) -> list[ActivityTest]:
    """Make the tests of all the rows, and of each table's. They share a prior ``weight``."""
    preprocessor = parts[0].preprocessor
    assert preprocessor.timing is not None
    tables = list(preprocessor.tables) if len(preprocessor.tables) > 1 else []
    totals = np.concatenate([part.counts for part in parts])
    sums = np.vstack([_table_sums(part, bool(tables)) for part in parts])
    counts, n_pauses, log_pauses = np.split(sums, 3, axis=1)
    log_pauses = log_pauses / np.where(n_pauses > 0, n_pauses, np.nan)

    def of_units(values: np.ndarray) -> np.ndarray:
        means = pd.Series(values, dtype=float).groupby(units.of_bags).mean()
        return means.reindex(range(len(units))).to_numpy()

    tests = []
    by_table = {f"number of rows of {table}": counts[:, i] for i, table in enumerate(tables)}
    for name, own in ({"number of rows": totals} | by_table).items():
        measures = [
            _Measure("mean for a bag", of_units(own)),
            _Measure("share of bags with none", of_units(own == 0)),
            _Measure("geometric mean of 1 + rows", of_units(np.log1p(own)), is_logged=True),
        ]
        tests.append(ActivityTest(name, measures, units.groups))
    measure = "geometric mean, in days" if preprocessor.timing.is_dated else "geometric mean"
    names = [f"pause between rows of {table}" for table in tables] or ["pause between rows"]
    for name, own in zip(names, log_pauses.T, strict=True):
        tests.append(ActivityTest(name, [_Measure(measure, of_units(own), True)], units.groups))
    for each in tests:
        each.test.weight = weight / len(tests)
    return tests


def _table_sums(events: Events, has_tables: bool) -> np.ndarray:
    """Sum each bag's rows, its pauses and their logarithms, each with a column for each table."""
    assert events.columns is not None
    outputs = events.preprocessor.outputs_of(TABLE) if has_tables else ()
    positions = [events.columns.index(name) for name in outputs]
    n_numbers = len(events.preprocessor.event_columns[0])
    reduction = BagReduction(
        partial=partial(_block_sums, positions, n_numbers), width=3 * max(len(positions), 1)
    )
    return reduce_bags(events, reduction).compute("Counting rows")


def _block_sums(table_positions: list[int], n_numbers: int, block: Block) -> np.ndarray:
    assert block.events is not None
    pauses = EventRows(block.events, n_numbers).gap[:, None]
    is_pause = pauses > 0
    tables = block.points[:, table_positions] if table_positions else np.ones_like(pauses)
    values = np.hstack([tables, tables * is_pause, tables * np.log(np.where(is_pause, pauses, 1))])
    return np.add.reduceat(values, block.offsets[:-1])
