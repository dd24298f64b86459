"""The page about a comparison or its confirmation, and the regions on an evaluation's page."""

from collections.abc import Sequence
from dataclasses import replace

from kmedist import plot
from kmedist.comparison.confirmation import Confirmation
from kmedist.comparison.differences import Differences, compare
from kmedist.comparison.wording import region_name
from kmedist.data import Distributions
from kmedist.data.collection import inputs_of
from kmedist.data.description import preparation_notes
from kmedist.errors import KmedistError, withholding_warnings
from kmedist.plot.markers import marker_pairs, sample_sides, two_markers
from kmedist.plot.regions import column_distributions
from kmedist.report.methods import comparison_methods, confirmation_methods
from kmedist.report.page import Page, check_report_path
from kmedist.summary import SummaryTable
from kmedist.typing import PathLike

MAX_DRAWN_COLUMNS = 3
_NOT_CONFIRMED = (
    "They were searched for afresh in this cohort, so they do not confirm the training cohort's "
    "regions. To test those, use kmedist compare with --save, and then with --confirm."
)


def save_comparison_report(
    result: Differences | Confirmation, path: PathLike, overwrite: bool
) -> None:
    """Write a result's page, with the call that made it and the warnings that it gave."""
    inputs = (
        inputs_of(*result.cohort.parts) if isinstance(result, Confirmation) else inputs_of(result)
    )
    check_report_path(path, overwrite, inputs)
    comparison_page(result).save(path, result.study.call, result.study.warned)


def comparison_page(result: Differences | Confirmation) -> Page:
    """Make the page about a comparison, or about its confirmation."""
    if isinstance(result, Confirmation):
        return _confirmation_page(result)
    return _differences_page(result)


def _differences_page(result: Differences) -> Page:
    """Make the page about a comparison: its findings, pictures of them, and its methods."""
    study = result.study
    page = Page.from_summary(result.summarize())
    page.notes += preparation_notes(result.template.recipe)
    if result.has_points:
        _draw_regions(page, result)
        _draw_columns(page, result)
    else:
        page.notes.append("A saved comparison holds no points, so there are no pictures.")
    page.methods = comparison_methods(result)
    page.facts["Data"] = {
        "n_bags": None if study.are_rows else sum(study.side_sizes),
        "n_rows" if study.are_rows else "n_samples": sum(study.side_rows),
        "n_columns": len(result.atlas.coding.columns),
    }
    return page


def _confirmation_page(result: Confirmation) -> Page:
    """Make the page about a comparison's findings in a second cohort."""
    page = Page.from_summary(result.summarize())
    if len(result.regions):
        _draw_shares(page, result)
    page.methods = confirmation_methods(result)
    return page


def add_regions_of_labels(
    page: Page,
    data: Distributions,
    label_name: str,
    covariates: str | Sequence[str] | None,
    is_new_cohort: bool,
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
    summary = result.summarize()
    [table] = [table for table in summary.tables if table.key == "regions"]
    notes = [
        table.note,
        "They come from all the bags, and play no part in the scores.",
        _NOT_CONFIRMED if is_new_cohort else "",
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
    _draw_shares(page, result)
    _draw_markers(page, result)


def _draw_shares(page: Page, result: Differences | Confirmation) -> None:
    caption = "Each side's share, with its 95% interval."
    if not result.study.are_rows:
        caption = "Small dots are bags. Large ones are the sides' means, with 95% intervals."
    page.draw("The regions' shares", caption, plot.region_shares, result)


def _draw_markers(page: Page, result: Differences) -> None:
    """Draw each region on two of its markers, if the data has two columns of numbers."""
    if len(result.atlas.coding.numbers) < 2:
        return
    sample = sample_sides(result)
    caption = (
        "Equal samples of points, with the region's in colour and its share above. "
        "Dashed lines are its rule's cuts."
    )
    for number, columns in enumerate(marker_pairs(result), 1):
        title = ": ".join(filter(None, [f"Region {number}", region_name(result, number)]))
        page.draw(title, caption, two_markers, result, sample, number, columns)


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
