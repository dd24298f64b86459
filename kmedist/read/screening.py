"""Setting aside the columns that a survey shows to be no measurements.

The rules are in ``bag_facts.py``, ``leaks.py`` and ``subjects.py``. This applies them to a layout.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.read import leaks
from kmedist.read.bag_facts import has_several_rows, is_fact
from kmedist.read.bag_totals import BagTotals
from kmedist.read.catalog import Catalog
from kmedist.read.cells import codes_of
from kmedist.read.formats.anndata import IN_OBS
from kmedist.read.labels import as_numbers_if_plain
from kmedist.read.layout import Layout
from kmedist.read.names import at_the_ends
from kmedist.read.options import ReadOptions
from kmedist.read.row_sample import RowSample
from kmedist.read.subject_rules import is_name_of_a_subject, subject_of_rows
from kmedist.read.survey import Survey

BAG_FACT = "one value in each bag, so it is in meta"
SUBJECT = "it names the subjects"
# Of a wide table, so many columns at each end are examined, and any other that stands out.
_EXAMINED_AT_AN_END = 24


def screen(layout: Layout, survey: Survey, catalog: Catalog, options: ReadOptions) -> None:
    """Take out of the measurements those that the user did not name, and that are none."""
    named = {*layout.asked_for, *layout.errors, *layout.errors.values(), *(options.transform or ())}
    unasked = [name for name in layout.features if name not in named]
    totals = survey.statistics.bags
    if totals is not None and not has_several_rows(totals.sizes):
        totals = None
    facts = {} if totals is None else _facts(unasked, survey, totals)
    if len(facts) == len(layout.features):
        # Each bag is one row many times over.
        facts = {}
        totals = None
    suspects = [name for name in unasked if name not in facts]
    # An AnnData has its ids and labels in obs, apart from its matrix.
    columns = {} if IN_OBS in catalog.passive.values() else _examined(suspects, survey)
    labels = _row_labels(layout, survey.sample, totals is not None)
    reasons = facts | _leaks(columns, labels, layout, survey, totals)
    if labels is not None and totals is None and not layout.roles["group"]:
        candidates = {name: values for name, values in columns.items() if name not in reasons}
        candidates |= {name: survey.sample.others[name] for name in layout.watched}
        if subject := subject_of_rows(candidates, labels):
            reasons[subject] = SUBJECT
    if reasons.keys() >= set(layout.features):
        # A table of one sorted column has nothing else to learn from.
        reasons = {name: why for name, why in reasons.items() if name in facts}
    for name, reason in reasons.items():
        layout.set_aside(name, reason)
        if reason == SUBJECT and layout.bag is None and options.finds_groups:
            layout.group_rows_by(name)


def constant_measurements(
    layout: Layout, survey: Survey, options: ReadOptions
) -> dict[str, float | str | None]:
    """Give the measurements with one value in each bag, each with any that all the bags share."""
    totals = survey.statistics.bags
    if totals is None or not has_several_rows(totals.sizes):
        return {}
    constant: dict[str, float | str | None] = {}
    named = layout.asked_for if options.is_newly_given("columns") or options.categorical else ()
    for name in layout.features:
        if name in named:
            continue
        if name in layout.text and name in totals.values:
            words = totals.values[name].dictionary
            constant[name] = words[0].as_py() if len(words) == 1 else None
        elif name in totals.numbers:
            number = totals.numbers[name]
            constant[name] = number if isinstance(number, float) and np.isfinite(number) else None
    return constant


def _facts(names: list[str], survey: Survey, totals: BagTotals) -> dict[str, str]:
    facts = {}
    for name in names:
        if name in survey.statistics.words and name in totals.values:
            codes = codes_of(totals.values[name])
            values: np.ndarray | float = np.where(codes < 0, np.nan, codes)
        else:
            values = totals.numbers.get(name, np.nan)
        n_filled = survey.n_source_rows - survey.statistics.gaps.counts.get(name, 0)
        if not isinstance(values, float) and is_fact(values, totals.sizes, n_filled, len(names)):
            facts[name] = BAG_FACT
    return facts


def _examined(names: list[str], survey: Survey) -> dict[str, np.ndarray]:
    """Give the sampled values of the columns that are worth a close look."""
    sample = survey.sample
    columns = dict(zip(survey.number_names, sample.numbers.T, strict=True))
    columns |= {name: sample.others[name] for name in survey.statistics.words}
    steps = np.diff(sample.numbers, axis=0)
    rises = (steps > 0).sum(axis=0) > 4 * (steps < 0).sum(axis=0) + 4
    chosen = {*at_the_ends(names, _EXAMINED_AT_AN_END), *survey.statistics.words}
    chosen.update(survey.number_names[j] for j in np.flatnonzero(rises))
    return {
        name: columns[name]
        for name in names
        if name in chosen or leaks.is_name_of_an_index(name) or is_name_of_a_subject(name)
    }


def _row_labels(layout: Layout, sample: RowSample, has_bags: bool) -> np.ndarray | None:
    """Give the sampled rows' own labels, if they have any. Of several, give the first."""
    names = layout.aggregated if has_bags else layout.roles["label"]
    return as_numbers_if_plain(sample.others[names[0]], None) if names else None


def _leaks(
    columns: dict[str, np.ndarray],
    labels: np.ndarray | None,
    layout: Layout,
    survey: Survey,
    totals: BagTotals | None,
) -> dict[str, str]:
    sample = survey.sample
    bags = np.zeros(len(sample.numbers), np.int64)
    sizes = np.full(len(bags), survey.n_rows)
    if totals is not None:
        ids = pa.array(sample.others[str(layout.bag)], totals.ids.type)
        bags = pc.index_in(ids, totals.ids).fill_null(0).to_numpy()
        sizes = totals.sizes[bags]
    reasons: dict[str, str | None] = {}
    for name, values in columns.items():
        if labels is not None and leaks.restates(values, labels):
            reasons[name] = leaks.LABEL_COPY
        elif name in layout.text:
            reasons[name] = leaks.NESTED_ID if leaks.is_nested(values, bags) else None
        else:
            column = leaks.SampledColumn.of(values, sample.follows, bags, sizes)
            reasons[name] = leaks.reason_to_leave_out(name, column, survey.n_source_rows)
    return {name: reason for name, reason in reasons.items() if reason}
