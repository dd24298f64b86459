"""The result of a comparison, and putting it in words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.column_tests import LEVEL
from kmedist.comparison.columns import Categories
from kmedist.comparison.inputs import Inputs, as_one_bag, as_side
from kmedist.comparison.notes import design_notes
from kmedist.comparison.search import Search, search
from kmedist.compute.execution import compute
from kmedist.data import Distributions
from kmedist.data.conform import conform
from kmedist.data.table import Table
from kmedist.data.tracing import trace_points
from kmedist.errors import KmedistWarning, printable
from kmedist.typing import DataLike

_PRINTED_COLUMNS = 10
_DIGITS = 4


@dataclass(eq=False, repr=False)
class Findings:
    """What a search found. ``kmedist.compare`` documents it, and adds the report."""

    pvalue: float
    columns: pd.DataFrame
    regions: pd.DataFrame
    n_permutations: int
    _search: Search
    _inputs: Inputs
    _call: str = ""
    _warnings: list[KmedistWarning] = field(default_factory=list)

    @classmethod
    def of(cls, inputs: Inputs, covariates: Sequence[str], n_permutations: int, seed: int) -> Self:
        found = search(Cohort.of(inputs.sides, covariates), n_permutations, seed)
        return cls(found.pvalue, found.columns, found.regions, n_permutations, found, inputs)

    def assign(self, X: DataLike) -> pd.DataFrame:
        """The ``region`` of each point, or 0 for none. The rows of a pandas frame keep their order
        and index; other points come bag by bag.

        Beside it are the bag's ``id`` and the ``point``'s position there, any ``file`` and ``row``
        (from 1), and any kept columns. A table has no ``id``.
        """
        compared = self._search.cohort.parts[0]
        side = as_side(X, compared)
        is_table = isinstance(side, Table)
        bags = as_one_bag(side) if isinstance(side, Table) else side
        conformed = conform(bags, compared)
        numbers = self._search.atlas.of_points(conformed)
        self._unassign_new_words(bags, numbers)
        table = trace_points(conformed, None, {"region": numbers})
        if isinstance(X, pd.DataFrame | pd.Series) and "row" in table:
            table = table.sort_values("row")
            table.index = X.index[table["row"].to_numpy() - 1]
        return table.drop(columns="id") if is_table else table

    def _unassign_new_words(self, bags: Distributions, numbers: np.ndarray) -> None:
        """A word that neither side had is coded as a gap, but lies in no region of gaps."""
        if bags.preprocessor is None or bags.columns is None:
            return
        columns = self._search.atlas.coding.columns
        for number, rule in enumerate(self._search.rules, 1):
            for column in (columns[c.column] for c in rule.conditions if c.number == 0):
                if isinstance(column, Categories):
                    outputs = bags.preprocessor.outputs_of(column.name)
                    positions = [bags.columns.index(name) for name in outputs]
                    has_word = compute(bags.gather("samples")[:, positions].any(axis=1))
                    numbers[has_word & (numbers == number)] = 0

    @property
    def _changed_columns(self) -> pd.DataFrame:
        return self.columns[self.columns["pvalue"] <= LEVEL]

    @property
    def _heading(self) -> str:
        """What was compared with what."""
        cohort = self._search.cohort
        counts = cohort.side_sizes
        noun = "rows" if cohort.are_rows else "bags"
        if cohort.ranks is not None:
            return f"{sum(counts):,} {noun}, along the label"
        named = zip(cohort.side_names, counts, strict=True)
        return " against ".join(f"{name} ({count:,} {noun})" for name, count in named)

    @property
    def _verdict(self) -> str:
        evidence = f"p = {self.pvalue:.3g}, from {self.n_permutations:,} permutations"
        if self._search.design.least_pvalue > LEVEL:
            return f"There are too few bags or groups to tell ({evidence})."
        if 1 / (self.n_permutations + 1) > LEVEL:
            return f"There are too few permutations to tell ({evidence})."
        if self.pvalue > LEVEL:
            return f"No difference was found ({evidence})."
        if self.regions.empty and self._changed_columns.empty:
            return f"They differ ({evidence}), but in no one column or region by enough to name it."
        return f"They differ ({evidence})."

    @property
    def _notes(self) -> list[str]:
        return design_notes(self._search, self._inputs)

    def _share_texts(self, region: dict[str, Any]) -> list[tuple[str, str]]:
        """Each side's share in one of ``regions``, and its interval."""
        texts = []
        for side in self._search.cohort.side_names:
            share, low, high = (region[f"{key}_{side}"] for key in ("share", "ci_low", "ci_high"))
            texts.append((as_percent(share), f"{as_percent(low)} to {as_percent(high)}"))
        return texts

    def _rest_of(self, side: str) -> str:
        others = [name for name in self._search.cohort.side_names if name != side]
        return others[0] if len(others) == 1 else "the rest"

    def __repr__(self) -> str:
        return printable(findings_text(self))


def findings_text(found: Findings, every_column: bool = False) -> str:
    """Put a comparison in words: its verdict, the columns that differ most, and its regions."""
    lines = [found._heading, found._verdict]
    changed = found._changed_columns
    listed = found.columns if every_column else changed.head(_PRINTED_COLUMNS)
    if len(listed):
        lines += ["", "Columns"]
    for change in listed.to_dict("records"):
        value, rest, effect = change_texts(change)
        lines.append(
            f"  {change['column']}: {change['measure']} {value} in {change['side']}, {rest} in "
            f"{found._rest_of(change['side'])} ({effect}), p = {change['pvalue']:.3g}"
        )
    if len(changed) > len(listed):
        lines.append(f"  and {len(changed) - len(listed):,} more")
    if len(found.regions):
        lines += ["", "Regions"]
    for region in found.regions.to_dict("records"):
        shares = zip(found._search.cohort.side_names, found._share_texts(region), strict=True)
        sides = ", ".join(f"{share} of {side} ({span})" for side, (share, span) in shares)
        lines.append(f"  {region['region']}. {region['rule']}")
        lean = f"{region['direction']} in {region['side']}"
        lines.append(f"     {sides}: {lean}, p = {region['pvalue']:.3g}")
        lines.append(f"     {faithfulness_text(region)}")
    return "\n".join([*lines, "", *found._notes])


def change_texts(change: dict[str, Any]) -> tuple[str, str, str]:
    """The ``value``, ``rest`` and signed ``effect`` of a row of ``columns``."""
    value = change["value"]
    rest = change["rest"]
    effect = change["effect"]
    sign = "-" if effect < 0 else "+"
    if change["measure"].startswith("share"):
        return as_percent(value), as_percent(rest), sign + as_percent(abs(effect))
    # Values that lie close together get the digits that tell them apart.
    ratio = abs(value / effect) if abs(effect) > 0 else 1
    digits = int(np.clip(np.log10(max(ratio, 1)) + 3, _DIGITS, 15))
    return as_number(value, digits), as_number(rest, digits), sign + as_number(abs(effect))


def faithfulness_text(region: dict[str, Any]) -> str:
    return (
        f"The rule takes in {region['rule_recall']:.0%} of the region, and "
        f"{region['rule_precision']:.0%} of what it takes in belongs there."
    )


def as_percent(share: float) -> str:
    if share >= 0.0995:
        return f"{share:.1%}"
    return f"{100 * share:.2g}%" if share >= 1e-6 else "0%"


def as_number(value: float, digits: int = _DIGITS) -> str:
    if pd.isna(value):
        return "unknown"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:z.{digits}g}"
