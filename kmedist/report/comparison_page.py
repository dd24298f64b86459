"""The page about a comparison, and the regions on an evaluation's page."""

from collections.abc import Sequence
from dataclasses import replace

from kmedist import plot
from kmedist.comparison.differences import Differences, compare
from kmedist.comparison.wording import summarize_differences
from kmedist.data import Distributions
from kmedist.data.description import preparation_notes
from kmedist.errors import KmedistError, KmedistWarning, withholding_warnings
from kmedist.plot.regions import column_distributions
from kmedist.report.page import Page, check_report_path
from kmedist.summary import SummaryTable
from kmedist.typing import PathLike

MAX_DRAWN_COLUMNS = 3


def save_comparison_report(
    result: Differences,
    path: PathLike,
    overwrite: bool,
    call: str,
    warnings: Sequence[KmedistWarning],
) -> None:
    """Write a comparison's page, with the ``call`` that made it and the warnings that it gave."""
    inputs = [source for part in result.search.cohort.parts for source in part.input_paths]
    check_report_path(path, overwrite, inputs)
    differences_page(result).save(path, call, warnings)


def differences_page(result: Differences) -> Page:
    """Make the page about a comparison: its regions, its columns, and pictures of both."""
    search = result.search
    cohort = search.cohort
    page = Page.from_summary(summarize_differences(result))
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
    summary = summarize_differences(result)
    [table] = [table for table in summary.tables if table.key == "regions"]
    notes = [
        table.note,
        "They come from all the bags, and play no part in the scores.",
        *summary.notes,
        *map(str, warned),
    ]
    page.tables.append(replace(table, title=title, note=" ".join(filter(None, notes))))
    _draw_regions(page, result)


def _draw_regions(page: Page, result: Differences) -> None:
    """Draw where the regions lie, what they are like, and each side's share of them."""
    if result.regions.empty:
        return
    caption = "A sample of the points of all sides. Grey ones lie in no region."
    page.draw("A map of the regions", caption, plot.region_map, result)
    caption = "Medians. Red is higher than among all the points, and blue is lower."
    page.draw("What the regions are like", caption, plot.region_profiles, result)
    caption = "Each side's share, with its 95% interval."
    if not result.search.cohort.are_rows:
        caption = "Small dots are bags. Large ones are the sides' means, with 95% intervals."
    page.draw("The regions' shares", caption, plot.region_shares, result)


def _draw_columns(page: Page, result: Differences) -> None:
    """Draw the distributions of the few columns of numbers whose values changed most."""
    search = result.search
    positions = {column.name: i for i, column in enumerate(search.atlas.coding.numbers)}
    changed = result.changed_columns
    # A change in a correlation, or in the gaps, would not show in the column's distribution.
    changed = changed[~changed["measure"].str.match("correlation|share missing")]
    names = [name for name in changed["column"] if name in positions]
    caption = "A curve further to the right has higher values."
    if search.design.is_adjusted:
        caption += " These are as observed, with no allowance for groups or covariates."
    for name in names[:MAX_DRAWN_COLUMNS]:
        title = f"The distribution of {name}"
        page.draw(title, caption, column_distributions, result, positions[name])
