"""The page about a comparison, and the regions on an evaluation's page."""

from collections.abc import Sequence
from dataclasses import replace

from kmedist import plot
from kmedist.comparison.compare import compare
from kmedist.comparison.result import Findings, change_texts, faithfulness_text
from kmedist.data import Distributions
from kmedist.data.description import preparation_notes
from kmedist.errors import KmedistError, KmedistWarning, withholding_warnings
from kmedist.plot.regions import column_distributions
from kmedist.report.page import Page, check_report_path
from kmedist.summary import Entry, Summary, SummaryTable
from kmedist.typing import PathLike

MAX_DRAWN_COLUMNS = 3


def save_comparison_report(
    result: Findings, path: PathLike, overwrite: bool, call: str, warnings: Sequence[KmedistWarning]
) -> None:
    """Write a comparison's page, with the ``call`` that made it and the warnings that it gave."""
    inputs = [source for part in result._search.cohort.parts for source in part.input_paths]
    check_report_path(path, overwrite, inputs)
    differences_page(result).save(path, call, warnings)


def differences_page(result: Findings) -> Page:
    """Make the page about a comparison: its regions, its columns, and pictures of both."""
    search = result._search
    cohort = search.cohort
    page = Page.from_summary(_summarize(result))
    page.notes += preparation_notes(cohort.parts[0].recipe)
    _draw_regions(page, result)
    _draw_columns(page, result)
    page.facts["Data"] = {
        "n_bags": None if cohort.are_rows else len(cohort),
        "n_rows" if cohort.are_rows else "n_samples": int(cohort.sizes.sum()),
        "n_columns": len(search.atlas.coding.columns),
    }
    return page


def add_regions_of_labels(
    page: Page, data: Distributions, label_name: str, covariates: str | Sequence[str] | None
) -> None:
    """Add the regions that go with the bags' first label, or else the reason why there are none."""
    assert data.labels is not None
    title = "Regions that differ"
    if data.labels.ndim > 1:
        title += f" with {label_name}"
        data = data.with_table(replace(data.table, labels=data.labels[:, 0]))
    try:
        with withholding_warnings() as warned:
            result = compare(data, covariates=covariates)
    except KmedistError as error:
        if error.retryable:
            raise
        page.tables.append(SummaryTable("regions", title, note=f"Not searched for. {error}"))
        return
    summary = _summarize(result)
    [table] = [
        table for table in summary.tables if table.key == "regions" and table.only_in != "text"
    ]
    notes = [
        table.note if table.rows else "No region differs significantly.",
        "They come from all the bags, and play no part in the scores.",
        *summary.notes,
        *map(str, warned),
    ]
    page.tables.append(replace(table, title=title, note=" ".join(filter(None, notes))))
    _draw_regions(page, result)


def _draw_regions(page: Page, result: Findings) -> None:
    """Draw where the regions lie, what they are like, and each side's share of them."""
    if result.regions.empty:
        return
    caption = "A sample of the points of all sides. Grey ones lie in no region."
    page.draw("A map of the regions", caption, plot.region_map, result)
    caption = "Medians. Red is higher than among all the points, and blue is lower."
    page.draw("What the regions are like", caption, plot.region_profiles, result)
    caption = "Each side's share, with its 95% interval."
    if not result._search.cohort.are_rows:
        caption = "Small dots are bags. Large ones are the sides' means, with 95% intervals."
    page.draw("The regions' shares", caption, plot.region_shares, result)


def _draw_columns(page: Page, result: Findings) -> None:
    """Draw the distributions of the few columns of numbers whose values changed most."""
    search = result._search
    positions = {column.name: i for i, column in enumerate(search.atlas.coding.numbers)}
    changed = result._changed_columns
    # A change in a correlation, or in the gaps, would not show in the column's distribution.
    changed = changed[~changed["measure"].str.match("correlation|share missing")]
    names = [name for name in changed["column"] if name in positions]
    caption = "A curve further to the right has higher values."
    if search.design.is_adjusted:
        caption += " These are as observed, with no allowance for groups or covariates."
    for name in names[:MAX_DRAWN_COLUMNS]:
        title = f"The distribution of {name}"
        page.draw(title, caption, column_distributions, result, positions[name])


def _summarize(result: Findings) -> Summary:
    tables = [_regions_table(result), _columns_table(result)]
    if result._search.cohort.are_rows:
        tables.reverse()
    return Summary(
        "Where the distributions differ",
        result._heading,
        verdict=result._verdict,
        tables=tables,
        notes=result._notes,
    )


def _regions_table(result: Findings) -> SummaryTable:
    rows = [
        [
            Entry(f"{region['region']}. {region['rule']}", faithfulness_text(region)),
            *(Entry(*texts) for texts in result._share_texts(region)),
            Entry(f"{region['pvalue']:.3g}", f"{region['direction']} in {region['side']}"),
        ]
        for region in result.regions.to_dict("records")
    ]
    shares = [f"share of {side}" for side in result._search.cohort.side_names]
    caption = (
        "A region is a population of similar points, and its rule is a short description of it. "
        "Shares have 95% intervals. The regions were chosen for differing, so expect somewhat "
        "smaller differences in new data."
    )
    note = "" if rows else "No region differs significantly."
    headings = ["region and rule", *shares, "p"]
    return SummaryTable("regions", "Regions that differ", headings, rows, note, caption)


def _columns_table(result: Findings) -> SummaryTable:
    changed = result._changed_columns
    rows = []
    for change in changed.head(24).to_dict("records"):
        value, rest, effect = change_texts(change)
        rows.append(
            [
                Entry(change["column"], change["measure"]),
                Entry(rest, result._rest_of(change["side"])),
                Entry(value, change["side"]),
                Entry(effect),
                Entry(f"{change['pvalue']:.3g}"),
            ]
        )
    note = f"{len(changed):,} of the {len(result.columns):,} columns differ significantly."
    if len(changed) > len(rows):
        note += f" The {len(rows)} strongest are shown."
    headings = ["column and measure", "from", "to", "change", "p"]
    return SummaryTable("changes", "Columns that differ", headings, rows, note)
