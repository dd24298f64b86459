"""Putting a comparison into words: the one summary that its text, its JSON and its page show."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.multiple_testing import ALPHA
from kmedist.comparison.region_search import MAX_REGIONS
from kmedist.comparison.search import SearchRecord
from kmedist.comparison.sides import PreparedSides
from kmedist.data import Bags
from kmedist.errors import listing
from kmedist.learn.labels import single_output
from kmedist.summary import Entry, Summary, SummaryTable, format_fact, json_records

if TYPE_CHECKING:
    from kmedist.comparison.differences import Differences

_MAX_LISTED_COLUMNS = 24
_DIGITS = 4
# Reasons for leaving a column out that are the user's own.
_INTENDED = ("excluded", "not chosen", "kept", "in obs")
# Pooling bags leaves a few over, which is not worth a note.
_NEARLY_ALL = 0.95
_REGIONS_CAPTION = (
    "A region is a population of similar points, and its rule is a short description of it. "
    "Shares have 95% intervals. The regions were chosen for differing, so expect somewhat smaller "
    "differences in new data."
)


def summarize_differences(result: "Differences", every_column: bool = False) -> Summary:
    """Summarise a comparison: its verdict, the columns and regions that differ, and its design.

    With ``every_column``, the columns that do not differ are listed too.
    """
    cohort = result.search.cohort
    tables = [_regions_table(result), _columns_table(result, every_column)]
    if cohort.are_rows or cohort.events:
        # Drift in tables and events is mostly a matter of single columns.
        tables.reverse()
    return Summary(
        "Where the distributions differ",
        _heading(cohort),
        verdict=_verdict(result),
        tables=tables,
        notes=_notes(result.search, result.prepared),
        fields={
            "pvalue": result.pvalue,
            "n_permutations": result.n_permutations,
            "sides": cohort.side_names,
            "sizes": cohort.side_sizes,
            "n_rows": cohort.side_rows,
            "columns": json_records(result.columns),
            "regions": json_records(result.regions),
        },
    )


def _heading(cohort: Cohort) -> str:
    """Say what was compared with what."""
    counts = cohort.side_sizes
    noun = "rows" if cohort.are_rows else "bags"
    if cohort.ranks is not None:
        return f"{sum(counts):,} {noun}, along the label"
    named = zip(cohort.side_names, counts, strict=True)
    return " against ".join(f"{name} ({count:,} {noun})" for name, count in named)


def _verdict(result: "Differences") -> str:
    """Say in one sentence whether the sides differ, or why that cannot be told."""
    evidence = f"p = {result.pvalue:.3g}, from {result.n_permutations:,} permutations"
    if result.search.design.least_pvalue > ALPHA:
        return f"There are too few bags or groups to tell ({evidence})."
    if 1 / (result.n_permutations + 1) > ALPHA:
        return f"There are too few permutations to tell ({evidence})."
    if result.pvalue > ALPHA:
        return f"No difference was found ({evidence})."
    if result.regions.empty and result.changed_columns.empty:
        return f"They differ ({evidence}), but in no one column or region by enough to name it."
    return f"They differ ({evidence})."


def _regions_table(result: "Differences") -> SummaryTable:
    """Make a row for each region: its rule, each side's share with its interval, and p."""
    sides = result.search.cohort.side_names
    rows = []
    for region in result.regions.to_dict("records"):
        fit = (
            f"The rule takes in {region['rule_recall']:.0%} of the region, and "
            f"{region['rule_precision']:.0%} of what it takes in belongs there."
        )
        if region.get("markers"):
            fit += f" Its markers: {region['markers']}."
        row = [Entry(f"{region['region']}. {region['rule']}", fit)]
        for side in sides:
            low = as_percent(region[f"ci_low_{side}"])
            high = as_percent(region[f"ci_high_{side}"])
            row.append(Entry(as_percent(region[f"share_{side}"]), f"{low} to {high}"))
        row.append(Entry(f"{region['pvalue']:.3g}", f"{region['direction']} in {region['side']}"))
        rows.append(row)
    headings = ["region and rule", *(f"share of {side}" for side in sides), "p"]
    title = "Regions that differ"
    if not rows:
        note = "No region differs significantly."
        return SummaryTable("regions", title, headings, note=note, only_in="page")
    return SummaryTable("regions", title, headings, rows, caption=_REGIONS_CAPTION)


def _columns_table(result: "Differences", every_column: bool) -> SummaryTable:
    """Make a row for each column that differs most, or for every column."""
    changed = result.changed_columns
    listed = result.columns if every_column else changed.head(_MAX_LISTED_COLUMNS)
    rows = []
    for change in listed.to_dict("records"):
        value, rest, effect = _change_texts(change)
        others = [name for name in result.search.cohort.side_names if name != change["side"]]
        rows.append(
            [
                Entry(change["column"], change["measure"]),
                Entry(rest, others[0] if len(others) == 1 else "the rest"),
                Entry(value, change["side"]),
                Entry(effect),
                Entry(f"{change['pvalue']:.3g}"),
            ]
        )
    note = f"{len(changed):,} of the {len(result.columns):,} columns differ significantly."
    if len(changed) > len(listed):
        note += f" The {len(listed)} strongest are shown."
    title = "Columns" if every_column else "Columns that differ"
    headings = ["column and measure", "from", "to", "change", "p"]
    return SummaryTable("changes", title, headings, rows, note, only_in=None if rows else "page")


def _change_texts(change: dict[str, Any]) -> tuple[str, str, str]:
    """Write the ``value``, the ``rest`` and the signed ``effect`` of a row of ``columns``."""
    value = change["value"]
    rest = change["rest"]
    effect = change["effect"]
    sign = "-" if effect < 0 else "+"
    if change["measure"].startswith("share"):
        return as_percent(value), as_percent(rest), sign + as_percent(abs(effect))
    # Values that lie close together get the digits that tell them apart.
    ratio = abs(value / effect) if abs(effect) > 0 else 1
    digits = int(np.clip(np.log10(max(ratio, 1)) + 3, _DIGITS, 15))
    return _as_number(value, digits), _as_number(rest, digits), sign + _as_number(abs(effect))


def as_percent(share: float) -> str:
    """Write a share as a percentage, with two significant digits if it is small."""
    if share >= 0.0995:
        return f"{share:.1%}"
    return f"{100 * share:.2g}%" if share >= 1e-6 else "0%"


def _as_number(value: float, digits: int = _DIGITS) -> str:
    """Write a value to about ``digits`` significant digits. NaN is "unknown"."""
    if pd.isna(value):
        return "unknown"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:z.{digits}g}"


def _notes(search: SearchRecord, prepared: PreparedSides) -> list[str]:
    """List what a reader should know about how the comparison was made."""
    notes = ["Every p-value is adjusted for the whole search."]
    notes += _on_sides(search, prepared)
    notes += _on_counts(search.cohort)
    notes += prepared.notes
    notes += _on_adjustment(search)
    n_points = search.cohort.sizes.sum()
    if search.is_thinned and search.n_tested_points == n_points:
        # Counts and Gaussians keep their rows.
        notes.append(
            "To keep the sides alike in size, the tests saw the larger bags as smaller samples. "
            "Regions' shares are of all."
        )
    elif search.is_thinned or search.n_tested_points < _NEARLY_ALL * n_points:
        notes.append(
            f"To keep the sides alike in size, the tests used {search.n_tested_points:,} of "
            f"the {n_points:,} points. Regions' shares are of all."
        )
    if len(search.regions) == MAX_REGIONS:
        notes.append(f"Only the {MAX_REGIONS} strongest regions are listed.")
    unused = [f"{name} ({why})" for name, why in prepared.left_out.items() if why not in _INTENDED]
    if unused:
        notes.append(f"Not compared: {format_fact(unused)}.")
    return notes


def _on_sides(search: SearchRecord, prepared: PreparedSides) -> Iterator[str]:
    """Yield the notes on what the sides are, and on what counts as independent."""
    cohort = search.cohort
    if prepared.subject is not None:
        yield (
            f"No value of {prepared.subject!r} is on both sides, so each is taken for a subject, "
            "whose rows are a group. --group none takes the rows as independent."
        )
    elif cohort.are_rows and cohort.groups.max() + 1 == len(cohort):
        yield (
            "Rows count as independent. If they come in clumps, such as days, make each a bag "
            "(--bag) to ask whether the sides differ by more than the clumps do."
        )
    if len(cohort.parts) == 2:
        if len(set(prepared.sources)) > 1:
            named = zip(cohort.side_names, prepared.sources, strict=True)
            yield from (f"The {side} is {source}." for side, source in named if source)
        return
    assert cohort.parts[0].labels is not None
    labels = single_output(cohort.parts[0].labels)
    if cohort.ranks is not None:
        lower = labels[cohort.sides == 0]
        yield (
            f"The lower side has the labels up to {lower.max():g} ({len(lower):,} of them), and "
            f"the upper the other {len(labels) - len(lower):,}."
        )
    elif len(cohort.side_names) > 2 and np.issubdtype(labels.dtype, np.number):
        yield "The label has few whole numbers, so each is a class, and their order plays no part."


def _on_counts(cohort: Cohort) -> Iterator[str]:
    """Yield a note on the sides' numbers of rows, and on whether those were tested."""
    named = zip(cohort.side_names, cohort.side_rows, strict=True)
    rows = "Rows: " + ", ".join(f"{count:,} in {name}" for name, count in named) + "."
    if cohort.events and "size" not in cohort.covariates:
        yield f"{rows} Their number, and the pauses between them, are part of the test."
    elif cohort.events:
        yield f"{rows} Their number and their pauses are no part of the test."
    elif len(cohort.parts) == 2 and isinstance(cohort.parts[0], Bags):
        flags = "--time and --bag" if cohort.are_rows else "--time"
        yield f"{rows} Their number is no part of the test. For events, it is with {flags}."


def _on_adjustment(search: SearchRecord) -> Iterator[str]:
    """Yield the notes on what was permuted, and on what was adjusted for."""
    cohort = search.cohort
    design = search.design
    if design.is_in_time:
        yield "The bags are windows of series, so labels were permuted in long runs of time."
    elif any(len(level.rows) > len(level.strata) for level in design.levels):
        yield "Groups were compared with one another, and with themselves where labels vary."
    elif design.n_paired:
        yield "Groups that have several labels were compared with themselves."
    elif cohort.groups.max() + 1 < len(cohort):
        yield "Groups were permuted whole."
    if len(cohort.covariates.columns):
        yield f"Tests and columns' values are adjusted for {listing(cohort.covariates)}."
    if design.idle_share:
        yield (
            f"About {design.idle_share:.0%} of the data tell the tests nothing: they have no "
            "counterpart on another side, of the same group or with like covariates."
        )
    if design.is_adjusted and len(search.regions):
        yield "Regions' shares are as observed in all the data, so can lean against the tests."
