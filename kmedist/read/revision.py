"""Surveying the rows until the layout, which was guessed from a sample, fits all of them."""

from kmedist.errors import DataError, listing
from kmedist.read.batches import NotNumbersError
from kmedist.read.catalog import Catalog
from kmedist.read.layout import MOST_CATEGORIES_ASKED_FOR, Layout
from kmedist.read.numbers import MISSING, are_mostly_numbers
from kmedist.read.options import ReadOptions
from kmedist.read.screening import BAG_FACT, screen
from kmedist.read.survey import Survey, survey_rows


def survey_and_revise(catalog: Catalog, layout: Layout, options: ReadOptions, hold: bool) -> Survey:
    """Correct the layout in place, and give the survey that agrees with it."""
    has_earlier_categories = options.earlier.get("categories") is not None
    is_settled = has_earlier_categories and not options.is_newly_given("columns")
    while True:
        _require_features(layout, catalog)
        try:
            survey = survey_rows(catalog, layout, hold)
        except NotNumbersError as error:
            layout.per_row[error.args[0]] = False
            continue
        if is_settled or not _revise(layout, survey, catalog, options):
            _refuse_gaps(layout, survey, catalog)
            return survey


def _require_features(layout: Layout, catalog: Catalog) -> None:
    if layout.features:
        return
    message = f"{catalog.name} has no column of measurements, only {listing(catalog.names.all)}."
    for name, reason in list(layout.left_out.items())[:5]:
        message += f" {name!r} was left out: {reason}."
    raise DataError(message)


def _revise(layout: Layout, survey: Survey, catalog: Catalog, options: ReadOptions) -> bool:
    """Change what the sample misjudged, and say whether anything was."""
    n_gaps = survey.statistics.gaps.counts
    n_source_rows = survey.n_source_rows
    empty = [
        name
        for name in layout.features
        if n_gaps.get(name, 0) == n_source_rows and name not in layout.errors
    ]
    if options.is_compared:
        # The other side may have values there. Text that is empty may yet be numbers.
        empty = [name for name in empty if name in layout.text]
    for name in empty:
        layout.leave_out(name, "it is empty")
    if empty:
        # The rows that were dropped for these hide the other columns' values, so survey again.
        return True

    # A model that was fitted on arrays needs all of its columns.
    if survey.n_rows and (not options.earlier or options.is_newly_given("columns")):
        screen(layout, survey, catalog, options)
    categorical = catalog.select(options.categorical, "categorical")
    for name in list(layout.text):
        words = survey.statistics.words[name]
        is_asked_for = name in layout.asked_for
        most = MOST_CATEGORIES_ASKED_FOR if is_asked_for else layout.most_categories
        present = [word for word in words if word not in MISSING]
        if name not in categorical and are_mostly_numbers(present):
            layout.make_numeric(name)
        elif name in layout.categorical:
            continue
        elif len(words) > most:
            layout.leave_out(name, f"text with more than {most:,} values")
        elif is_asked_for or (options.is_compared and len(words) < survey.n_rows):
            continue
        elif 2 * n_gaps.get(name, 0) > n_source_rows:
            layout.leave_out(name, "text that is mostly blank")
            # Its dropped rows hide the other columns' values too.
            break
        elif survey.n_rows and len(words) == 1:
            layout.leave_out(name, "text with one value")
        elif survey.n_rows and len(words) == survey.n_rows:
            layout.leave_out(name, "text that differs in every row")
    return _needs_another_survey(layout, survey)


def _needs_another_survey(layout: Layout, survey: Survey) -> bool:
    """Say whether the batches do not fit the revised layout. If they do, forget idle gaps."""
    parsed = survey.parsed_as
    gaps = survey.statistics.gaps
    removed = set(parsed.features) - set(layout.features)
    totals = survey.statistics.bags
    constant = set() if totals is None else {*totals.values, *totals.numbers}
    for name in parsed.features:
        if name in removed and name in constant:
            layout.watch(name)
    for name in constant.intersection(layout.watched):
        if layout.left_out.get(name, "").startswith("text with more"):
            layout.left_out[name] = BAG_FACT
    if set(layout.numeric) - set(parsed.numeric) or layout.per_row.keys() - set(parsed.as_written):
        return True
    idle = removed & gaps.counts.keys()
    if idle and layout.missing == "drop":
        return True
    if layout.missing == "refuse" and idle and gaps.counts.keys() - idle:
        # The place that the refusal names may be in a column that is left out.
        return True
    for name in idle:
        gaps.n_filled = max(0, gaps.n_filled - gaps.counts.pop(name))
    return not layout.features


def _refuse_gaps(layout: Layout, survey: Survey, catalog: Catalog) -> None:
    """Refuse gaps that the user did not say what to do with, or that leave no row."""
    gaps = survey.statistics.gaps
    if gaps.counts and layout.missing == "refuse":
        name, place = next(iter(gaps.places.items()))
        problem = "is blank, and it names the bag" if name == layout.bag else "has a missing value"
        columns = [f"{column} ({count:,})" for column, count in gaps.counts.items()]
        counts = listing(columns, 6).replace("'", "")
        raise DataError(
            f"{place}: column {name!r} {problem}. Values are missing in: {counts}. Drop such rows "
            "with missing='drop' (--missing drop), fill them with missing='impute' or 'indicate', "
            "or leave out the columns (--exclude)."
        )
    if not survey.n_rows:
        reason = "it has no rows"
        if gaps.counts:
            reason = f"every row lacks a value in {listing(gaps.counts)}"
        raise DataError(f"Nothing is left of {catalog.name}: {reason}.")
