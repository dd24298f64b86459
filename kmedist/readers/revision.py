"""Judging a layout by the survey of every row."""

from typing import Any

import numpy as np

from kmedist.data.recipes import warn_of_unseen
from kmedist.errors import DataError, listing
from kmedist.readers.batches import Encoding, category
from kmedist.readers.catalog import Catalog
from kmedist.readers.layout import (
    MOST_CATEGORIES,
    MOST_CATEGORIES_ASKED_FOR,
    Layout,
    are_mostly_numbers,
)
from kmedist.readers.numbers import MISSING
from kmedist.readers.options import ReadOptions
from kmedist.readers.survey import Survey


def revise(layout: Layout, surveyed: Survey, catalog: Catalog, options: ReadOptions) -> bool:
    """Change what the sample misjudged, and say whether anything was."""
    if (
        options.earlier.get("categories") is not None
        and options.columns == options.earlier["columns"]
    ):
        return False
    before, gaps, n_rows = (
        (list(layout.numeric), list(layout.text)),
        surveyed.found.gaps.counts,
        sum(surveyed.sheet_sizes),
    )
    categorical = {
        name
        for each in catalog.names.split(options.categorical or ())
        for name in catalog.names.matching(each)
    }
    # Rows that were dropped for a column that is left out hide the others' values, so those are judged afterwards.
    for name in list(layout.features):
        if gaps.get(name, 0) == n_rows and name not in layout.errors:
            layout.leave_out(name, "it is empty")
    for name in list(layout.text) if before == (layout.numeric, layout.text) else ():
        words, asked = surveyed.found.words[name], name in layout.asked_for
        most = MOST_CATEGORIES_ASKED_FOR if asked else MOST_CATEGORIES
        if name not in categorical and are_mostly_numbers(
            [word for word in words if word not in MISSING]
        ):
            layout.make_numeric(name)
        elif len(words) > most:
            layout.leave_out(name, f"text with more than {most:,} values")
        elif not asked and 2 * gaps.get(name, 0) > n_rows:
            layout.leave_out(name, "text that is mostly blank")
            break
        elif not asked and surveyed.n_rows and len(words) in (1, surveyed.n_rows):
            layout.leave_out(
                name, "text with one value" if len(words) == 1 else "text that differs in every row"
            )
    return before != (layout.numeric, layout.text)


def refuse_gaps(layout: Layout, surveyed: Survey, catalog: Catalog) -> None:
    gaps = surveyed.found.gaps
    if gaps.counts and layout.missing == "refuse":
        name, place = next(iter(gaps.places.items()))
        counts = listing((f"{each} ({count:,})" for each, count in gaps.counts.items()), 6).replace(
            "'", ""
        )
        what = "is blank, and it names the bag" if name == layout.bag else "has a missing value"
        raise DataError(
            f"{place}: column {name!r} {what}. Values are missing in: {counts}. Drop such rows with missing='drop' "
            "(--missing drop), fill them with missing='impute', or leave out the columns (--exclude)."
        )
    if not surveyed.n_rows:
        reason = (
            f"every row lacks a value in {listing(gaps.counts)}"
            if gaps.counts
            else "it has no rows"
        )
        raise DataError(f"Nothing is left of {catalog.name}: {reason}.")


def settle_encoding(
    layout: Layout, surveyed: Survey, catalog: Catalog, options: ReadOptions
) -> Encoding:
    """Earlier data's categories and means hold, so that new rows get the same features."""
    found = surveyed.found

    def earlier(what: str) -> dict[Any, Any]:
        return {
            catalog.names.find(name): value
            for name, value in (options.earlier.get(what) or {}).items()
        }

    categories, known = (
        {name: sorted(set(map(category, found.words[name]))) for name in layout.text},
        earlier("categories"),
    )
    for name in known.keys() & categories.keys():
        warn_of_unseen(name, set(categories[name]) - set(known[name]))
        categories[name] = known[name]
    means = dict(
        zip(layout.numeric, (found.sums / np.maximum(found.counts, 1)).tolist(), strict=False)
    ) | earlier("means")
    is_single = all(tally.is_single for tally in surveyed.tallies)
    traces_rows = not surveyed.is_grouped or surveyed.n_rows < sum(surveyed.sheet_sizes)
    return Encoding(layout, categories, means, np.float32 if is_single else np.float64, traces_rows)
