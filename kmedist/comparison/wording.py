"""Putting a comparison into words: the one summary that its text, its JSON and its page show."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kmedist.comparison.contrasts import TREND
from kmedist.comparison.multiple_testing import ALPHA
from kmedist.comparison.study import Study
from kmedist.summary import Entry, Facts, Summary, SummaryTable, json_records

if TYPE_CHECKING:
    from kmedist.comparison.confirmation import Confirmation
    from kmedist.comparison.differences import Differences

_MAX_LISTED_ROWS = 24
_MAX_LISTED_WITHIN = 50
_MAX_LISTED_CATEGORIES = 3
_MAX_LISTED_PAIRS = 10
_DIGITS = 4
# A region is called after a category that makes up more than this share of it.
_NAMING_SHARE = 0.5
_REGIONS_CAPTION = (
    "A region is a population of similar points, and its rule is a short description of it. "
    "Shares have 95% intervals. The regions were chosen for differing, so expect somewhat smaller "
    "differences in new data."
)


def summarize_differences(result: "Differences", every_column: bool = False) -> Summary:
    """Summarise a comparison: its verdict, the columns and regions that differ, and its design.

    With ``every_column``, the columns that do not differ are listed too, and so is every finding.
    """
    study = result.study
    tables = [_regions_table(result), _columns_table(result, every_column)]
    if study.are_rows or study.are_events:
        # Drift in tables and events is mostly a matter of single columns.
        tables.reverse()
    if study.within is not None:
        tables.insert(0, _within_table(result, every_column))
    if len(result.contrasts):
        tables.append(_contrasts_table(result, every_column))
    return Summary(
        "Where the distributions differ",
        _heading(study),
        verdict=_verdict(result),
        tables=tables,
        notes=study.notes,
        fields={
            "pvalue": result.pvalue,
            **_study_fields(study),
            "columns": json_records(result.columns),
            "regions": json_records(result.regions),
            "composition": json_records(result.composition),
            "within": json_records(result.within if every_column else result.changed_within),
            "contrasts": json_records(result.contrasts),
        },
    )


def summarize_confirmation(result: "Confirmation") -> Summary:
    """Say which of a comparison's findings held in a second cohort."""
    study = result.study
    counts = []
    tables = []
    if len(result.regions):
        counts.append(f"{result.regions['confirmed'].sum()} of {len(result.regions)} regions")
        caption = "Shares are those of the new cohort, with 95% intervals."
        tables.append(SummaryTable("regions", "Regions", *_region_rows(result), caption=caption))
    if len(result.within):
        n_confirmed = result.within["confirmed"].sum()
        counts.append(f"{n_confirmed:,} of {len(result.within):,} findings within {study.within}")
        listed = result.within.head(_MAX_LISTED_WITHIN)
        note = _shortened(listed, result.within).strip()
        rows = _change_rows(listed, study)
        tables.append(SummaryTable("within", f"Columns within {study.within}", *rows, note))
    verdict = f"Confirmed: {' and '.join(counts)}, from {study.n_permutations:,} permutations."
    return Summary(
        "The findings in a second cohort",
        _heading(study),
        verdict=_why_blind(study, f"{study.n_permutations:,} permutations") or verdict,
        tables=tables,
        notes=study.notes,
        fields={
            **_study_fields(study),
            "regions": json_records(result.regions),
            "composition": json_records(result.composition),
            "within": json_records(result.within),
        },
    )


def _study_fields(study: Study) -> Facts:
    return {
        "n_permutations": study.n_permutations,
        "sides": study.side_names,
        "sizes": study.side_sizes,
        "n_rows": study.side_rows,
    }


def _heading(study: Study) -> str:
    """Say what was compared with what."""
    counts = study.side_sizes
    if study.kind in ("number", "risk"):
        along = "the label" if study.kind == "number" else "their risk"
        return f"{sum(counts):,} {study.noun}, along {along}"
    named = zip(study.side_names, counts, strict=True)
    return " against ".join(f"{name} ({count:,} {study.noun})" for name, count in named)


def _why_blind(study: Study, evidence: str) -> str:
    """Say why no p-value could be small, if none could."""
    if study.least_pvalue > ALPHA:
        return f"There are too few bags or groups to tell ({evidence})."
    if 1 / (study.n_permutations + 1) > ALPHA:
        return f"There are too few permutations to tell ({evidence})."
    return ""


def _verdict(result: "Differences") -> str:
    """Say in one sentence whether the sides differ, or why that cannot be told."""
    evidence = f"p = {result.pvalue:.3g}, from {result.n_permutations:,} permutations"
    if reason := _why_blind(result.study, evidence):
        return reason
    if result.pvalue > ALPHA:
        return f"No difference was found ({evidence})."
    if result.regions.empty and result.changed_columns.empty and result.changed_within.empty:
        return f"They differ ({evidence}), but in no one column or region by enough to name it."
    return f"They differ ({evidence})."


def _regions_table(result: "Differences") -> SummaryTable:
    headings, rows = _region_rows(result)
    title = "Regions that differ"
    if not rows:
        note = "No region differs significantly."
        return SummaryTable("regions", title, headings, note=note, only_in="page")
    return SummaryTable("regions", title, headings, rows, caption=_REGIONS_CAPTION)


def _region_rows(result: "Differences | Confirmation") -> tuple[list[str], list[list[Entry]]]:
    """Give the headings, and a row for each region: what it is, each side's share, and p."""
    sides = result.study.side_names
    rows = []
    for region in result.regions.to_dict("records"):
        name = region_name(result, region["region"])
        title = f"{name}: {region['rule']}" if name else region["rule"]
        row = [Entry(f"{region['region']}. {title}", _description(region, result.composition))]
        for side in sides:
            low = as_percent(region[f"ci_low_{side}"])
            high = as_percent(region[f"ci_high_{side}"])
            row.append(Entry(as_percent(region[f"share_{side}"]), f"{low} to {high}"))
        claim = f"{region['direction']} in {region['side']}"
        row.append(_pvalue_entry(region, claim))
        rows.append(row)
    return ["region and rule", *(f"share of {side}" for side in sides), "p"], rows


def region_name(result: "Differences | Confirmation", number: int) -> str:
    """Call a region after its main category, as in "98% monocyte", if it has one.

    Of several kept columns, the one that sets the region apart most gives the name.
    """
    table = result.composition
    table = table[(table["region"] == number) & (table["share"] > _NAMING_SHARE)]
    if table.empty:
        return ""
    main = table.iloc[int(np.argmax(table["share"] - table["share_of_all"]))]
    return f"{as_percent(main['share'])} {_category_name(main['column'], main['category'])}"


def _category_name(column: str | None, category: str) -> str:
    """Name a category. A cluster's number, or a flag, means nothing without its column."""
    is_bare = category.lstrip("-").isdigit() or category.lower() in ("true", "false", "yes", "no")
    return f"{column} {category}" if is_bare else category


def _description(region: dict[str, Any], composition: pd.DataFrame) -> str:
    """Say what a region is made of, what marks it, and how well its rule fits it."""
    sentences = []
    own = composition[composition["region"] == region["region"]]
    for column, table in own.groupby("column", sort=False):
        parts = [
            f"{as_percent(row.share)} {row.category} (of all points {as_percent(row.share_of_all)})"
            for row in table.head(_MAX_LISTED_CATEGORIES).itertuples()
        ]
        sentences.append(f"Its {column}: {', '.join(parts)}.")
    if region["markers"]:
        sentences.append(f"Its markers: {region['markers']}.")
    if "rule_recall" in region:
        sentences.append(
            f"The rule takes in {region['rule_recall']:.0%} of the region, and "
            f"{region['rule_precision']:.0%} of what it takes in belongs there."
        )
    return " ".join(sentences)


def _pvalue_entry(row: dict[str, Any], claim: str = "") -> Entry:
    """Write a row's p-value. Beside it go its ``claim``, and whether that was confirmed."""
    if pd.isna(row["pvalue"]):
        return Entry("-", "cannot be told")
    verdict = {True: "confirmed", False: "not confirmed", None: ""}[row.get("confirmed")]
    return Entry(f"{row['pvalue']:.3g}", ": ".join(filter(None, [claim, verdict])))


def _columns_table(result: "Differences", every_column: bool) -> SummaryTable:
    """Make a row for each column that differs most, or for every column."""
    changed = result.changed_columns
    listed = result.columns if every_column else changed.head(_MAX_LISTED_ROWS)
    verb = "differs" if len(changed) == 1 else "differ"
    note = f"{len(changed):,} of the {len(result.columns):,} columns {verb} significantly."
    note += _shortened(listed, changed)
    title = "Columns" if every_column else "Columns that differ"
    headings, rows = _change_rows(listed, result.study)
    return SummaryTable("changes", title, headings, rows, note, only_in=None if rows else "page")


def _within_table(result: "Differences", lists_all: bool) -> SummaryTable:
    """Make a row for each column that differs within a category."""
    changed = result.changed_within
    listed = changed if lists_all else changed.head(_MAX_LISTED_WITHIN)
    note = (
        f"{len(changed):,} of {len(result.within):,} tests, in "
        f"{result.within['category'].nunique()} categories, "
        f"{'is' if len(changed) == 1 else 'are'} significant"
    )
    counts = changed["category"].value_counts()
    by_category = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
    note += f": {by_category}." if by_category else "."
    title = f"Columns that differ within {result.study.within}"
    rows = _change_rows(listed, result.study)
    return SummaryTable("within", title, *rows, note + _shortened(listed, changed))


def _shortened(listed: pd.DataFrame, found: pd.DataFrame) -> str:
    return f" The {len(listed)} strongest are shown." if len(found) > len(listed) else ""


def _change_rows(changes: pd.DataFrame, study: Study) -> tuple[list[str], list[list[Entry]]]:
    """Give the headings, and a row for each of those of ``columns`` or of ``within``."""
    rows = []
    for change in changes.to_dict("records"):
        value, rest, effect = _change_texts(change)
        others = [name for name in study.side_names if name != change["side"]]
        name = change["column"]
        if "category" in change:
            name += f" in {_category_name(study.within, change['category'])}"
        rows.append(
            [
                Entry(name, change["measure"]),
                Entry(rest, others[0] if len(others) == 1 else "the rest"),
                Entry(value, change["side"]),
                Entry(effect),
                _pvalue_entry(change),
            ]
        )
    return ["column and measure", "from", "to", "change", "p"], rows


def _contrasts_table(result: "Differences", lists_all: bool) -> SummaryTable:
    """Make a row for each finding, with any trend, and the pairs of sides that differ in it."""
    by_finding = result.contrasts.groupby(["finding", "measure"], sort=False)
    has_trend = result.study.kind == "grades"
    rows = []
    for (finding, measure), table in list(by_finding)[: None if lists_all else _MAX_LISTED_ROWS]:
        is_trend = (table["side"] == TREND) & (table["against"] == "")
        pairs = table[~is_trend & (table["pvalue"] <= ALPHA)].sort_values("pvalue", kind="stable")
        texts = [
            f"{row.side} {'>' if row.direction == 'higher' else '<'} {row.against} "
            f"(p = {row.pvalue:.3g})"
            for row in pairs.head(_MAX_LISTED_PAIRS).itertuples()
        ]
        if len(pairs) > len(texts):
            texts.append(f"and {len(pairs) - len(texts)} more")
        row = [Entry(f"{finding}, {measure}", ", ".join(texts) or "no one pair differs")]
        row.append(Entry(f"{len(pairs)} of {np.count_nonzero(~is_trend)}"))
        for trend in table[is_trend].itertuples():
            way = "rises" if trend.direction == "higher" else "falls"
            row.append(Entry(f"{trend.pvalue:.3g}", way if trend.pvalue <= ALPHA else ""))
        rows.append(row)
    headings = ["finding", "pairs that differ", *["p of trend"] * has_trend]
    note = f"The first {len(rows)} findings are shown." if len(by_finding) > len(rows) else ""
    title = "Trends, and pairs of sides" if has_trend else "Pairs of sides"
    return SummaryTable("contrasts", title, headings, rows, note)


def _change_texts(change: dict[str, Any]) -> tuple[str, str, str]:
    """Write the ``value``, the ``rest`` and the signed ``effect`` of a row of ``columns``."""
    value = change["value"]
    rest = change["rest"]
    effect = change["effect"]
    if pd.isna(effect):
        return "unknown", "unknown", "unknown"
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
