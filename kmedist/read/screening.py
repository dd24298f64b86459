"""Finding the columns that the scan's counts show to be no measurements.

The rules are in ``leaks.py``, ``text_rules.py`` and ``subjects.py``. This module gives each rule
the rows that it judges. A column that the user named is never set aside.
"""

from collections.abc import Callable, Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.data.preprocessing import MAX_PLAIN_CATEGORIES
from kmedist.read import leaks, text_rules
from kmedist.read.bag_totals import BagTotals
from kmedist.read.column_plan import DATES, ColumnPlan
from kmedist.read.counts import Counts
from kmedist.read.labels import as_numbers_if_plain
from kmedist.read.names import at_the_ends
from kmedist.read.subject_rules import is_name_of_a_subject, subject_of_rows
from kmedist.read.values import codes_of

BAG_FACT = "one value in each bag, so it is in meta"
SUBJECT = "it names the subjects"
# Of a wide table, so many columns at each end are examined, and any other that stands out.
_EXAMINED_AT_AN_END = 24
# A number in fewer bags than this is a rare measurement.
_MIN_BAGS_WITH_A_FACT = 5


def screen_columns(plan: ColumnPlan, counts: Counts, named: Collection[str]) -> dict[str, str]:
    """Find facts about bags, counters, clocks, copies of the label, and the subjects of rows.

    Return the reason for each. The ``named`` columns are spared.
    """
    unasked = [name for name in plan.features if name not in named]
    totals = _bags_of_several_rows(counts)
    facts = {} if totals is None else _facts(unasked, plan, counts, totals)
    if len(facts) == len(plan.features):
        # Each bag is one row many times over.
        facts = {}
        totals = None
    suspects = [name for name in unasked if name not in facts]
    # An AnnData has its ids and labels in obs, apart from its matrix.
    columns = {} if plan.has_ids_apart else _examined(suspects, plan, counts)
    labels = _row_labels(plan, counts.sample.others, totals is not None)
    reasons = facts | _leaks(columns, labels, plan, counts, totals)
    if labels is not None and totals is None and not plan.roles.group:
        candidates = {name: values for name, values in columns.items() if name not in reasons}
        candidates |= {name: counts.sample.others[name] for name in plan.watched}
        if subject := subject_of_rows(candidates, labels):
            reasons[subject] = SUBJECT
    # A table of one sorted column has nothing else to learn from.
    return facts if reasons.keys() >= plan.features.keys() else reasons


def screen_gaps(
    plan: ColumnPlan,
    counts: Counts,
    named: Collection[str],
    bag_labels: Callable[[], np.ndarray | None],
) -> dict[str, str]:
    """Find the columns whose gaps, once marked, would tell a bag's label or its size.

    Return the reason for each. The ``named`` columns are spared.
    """
    names = [name for name in counts.gaps(plan) if name in plan.features and name not in named]
    if not names:
        return {}
    sample = counts.sample
    totals = _bags_of_several_rows(counts)
    columns = dict(zip(counts.number_names, sample.numbers.T, strict=True))
    columns |= {name: sample.others[name] for name in plan.text_features}
    units = np.arange(len(sample.numbers))
    if counts.bags is not None:
        units = _bag_positions(sample.others[str(plan.bag)], counts.bags)
    sampled, first_rows, units = np.unique(units, return_index=True, return_inverse=True)
    reasons = {}
    for name in names:
        if totals is not None and _is_written_once_in_a_bag(name, counts, totals):
            reasons[name] = BAG_FACT
            continue
        is_gap = pd.isna(columns[name])
        is_blank = is_gap[first_rows]
        if (is_gap != is_blank[units]).any():
            continue
        # Each bag, or each row that stands alone, is either filled or blank throughout.
        if counts.bags is None:
            labels = _row_labels(plan, sample.others, has_bags=False)
        else:
            labels = bag_labels()
            labels = None if labels is None else labels[sampled]
        if labels is not None and leaks.is_fixed_by(is_blank, labels):
            reasons[name] = leaks.GAPS_COPY_LABEL
    return {} if reasons.keys() >= plan.features.keys() else reasons


def _is_written_once_in_a_bag(name: str, counts: Counts, totals: BagTotals) -> bool:
    """Say whether no bag has a number in more than one row, as with an outcome in its last row."""
    values = totals.numbers.get(name)
    if not isinstance(values, np.ndarray) or name in counts.strays:
        return False
    n_filled = counts.n_rows - counts.n_gaps(name, as_text=False)
    return _MIN_BAGS_WITH_A_FACT <= n_filled <= int(np.count_nonzero(~np.isnan(values)))


def screen_many_valued(
    name: str, plan: ColumnPlan, counts: Counts, bag_labels: np.ndarray | None
) -> str | None:
    """Say why a text column of many values is not to be used, or return None if it is.

    ``bag_labels`` has a label for each of ``counts.bags``, or None in its place, if they are known.
    """
    words = counts.words[name]
    n_filled = counts.n_rows - counts.n_gaps(name, as_text=True)
    if text_rules.are_periods(words):
        return DATES
    if reason := text_rules.reason_against_categories(words, n_filled):
        return reason
    rows = counts.sample.scattered
    values = rows[name]
    totals = _bags_of_several_rows(counts)
    labels = _row_labels(plan, rows, totals is not None)
    units = np.arange(len(values))
    if counts.bags is not None:
        units = _bag_positions(rows[str(plan.bag)], counts.bags)
        if labels is None and bag_labels is not None:
            labels = bag_labels[units]
        elif totals is not None:
            # The rows have labels of their own, so each is a unit.
            units = np.arange(len(values))

    if is_name_of_a_subject(name):
        return text_rules.ID
    if totals is None:
        # Where rows are the examples, an id of a shop or a device puts one unit into many folds.
        if leaks.is_name_of_an_index(name) or (labels is None and text_rules.lie_in_runs(values)):
            return text_rules.ID
    elif text_rules.divides_bags(values, _bag_positions(rows[str(plan.bag)], totals)):
        return text_rules.NAMES_SETS_OF_BAGS
    common = text_rules.commonest(words, text_rules.MAX_COMMON_VALUES)
    if labels is not None and text_rules.gives_labels_away(values, common, units, labels):
        return text_rules.PECULIAR_TO_LABELS
    return None


def constant_measurements(
    plan: ColumnPlan, counts: Counts, named: Collection[str]
) -> dict[str, float | str | None]:
    """Find the measurements with one value in each bag, but for the ``named`` ones.

    Return for each the value that all the bags share, or None if they differ.
    """
    totals = _bags_of_several_rows(counts)
    if totals is None:
        return {}
    constant: dict[str, float | str | None] = {}
    for name, kind in plan.features.items():
        if name in named:
            continue
        if kind == "text" and name in totals.values:
            words = totals.values[name].dictionary
            constant[name] = words[0].as_py() if len(words) == 1 else None
        elif kind == "number" and name in totals.numbers:
            number = totals.numbers[name]
            constant[name] = number if isinstance(number, float) and np.isfinite(number) else None
    return constant


def _bags_of_several_rows(counts: Counts) -> BagTotals | None:
    """Return the bags' totals, unless there are none or nearly all bags are single rows."""
    totals = counts.bags
    return totals if totals is not None and leaks.has_several_rows(totals.sizes) else None


def _bag_positions(ids: np.ndarray, totals: BagTotals) -> np.ndarray:
    return pc.index_in(pa.array(ids, totals.ids.type), totals.ids).fill_null(0).to_numpy()


def _facts(names: list[str], plan: ColumnPlan, counts: Counts, totals: BagTotals) -> dict[str, str]:
    facts = {}
    for name in names:
        is_text = plan.features[name] == "text"
        values = None if is_text else totals.numbers.get(name)
        if is_text and name in totals.values:
            codes = codes_of(totals.values[name])
            values = np.where(codes < 0, np.nan, codes)
        if not isinstance(values, np.ndarray):
            continue
        n_filled = counts.n_rows - counts.n_gaps(name, is_text)
        if leaks.is_fact(values, totals.sizes, n_filled, len(names)):
            facts[name] = BAG_FACT
    return facts


def _examined(names: list[str], plan: ColumnPlan, counts: Counts) -> dict[str, np.ndarray]:
    """Give the sampled values of the columns that are worth a close look."""
    sample = counts.sample
    columns = dict(zip(counts.number_names, sample.numbers.T, strict=True))
    columns |= {name: sample.others[name] for name in plan.text_features}
    steps = np.diff(sample.numbers, axis=0)
    rises = (steps > 0).sum(axis=0) > 4 * (steps < 0).sum(axis=0) + 4
    chosen = {*at_the_ends(names, _EXAMINED_AT_AN_END), *plan.text_features}
    chosen.update(counts.number_names[j] for j in np.flatnonzero(rises))
    return {
        name: columns[name]
        for name in names
        if name in chosen or leaks.is_name_of_an_index(name) or is_name_of_a_subject(name)
    }


def _row_labels(plan: ColumnPlan, rows: dict[str, np.ndarray], has_bags: bool) -> np.ndarray | None:
    """Give some sampled rows' own labels, if they have any. Of several, give the first."""
    names = plan.aggregated if has_bags else plan.roles.label
    return as_numbers_if_plain(rows[names[0]], None) if names else None


def _leaks(
    columns: dict[str, np.ndarray],
    labels: np.ndarray | None,
    plan: ColumnPlan,
    counts: Counts,
    totals: BagTotals | None,
) -> dict[str, str]:
    """Find, among sampled columns, the counters, clocks, nested ids and copies of the label."""
    sample = counts.sample
    bags = np.zeros(len(sample.numbers), np.int64)
    sizes = np.full(len(bags), counts.n_rows)
    if totals is not None:
        bags = _bag_positions(sample.others[str(plan.bag)], totals)
        sizes = totals.sizes[bags]

    def reason_against_numbers(name: str, values: np.ndarray) -> str | None:
        column = leaks.SampledColumn.from_rows(values, sample.follows, bags, sizes)
        return leaks.reason_to_leave_out(name, column, counts.n_rows)

    reasons: dict[str, str | None] = {}
    for name, values in columns.items():
        if labels is not None and leaks.restates(values, labels):
            reasons[name] = leaks.LABEL_COPY
        elif plan.features[name] == "number":
            reasons[name] = reason_against_numbers(name, values)
        elif leaks.is_nested(values, bags):
            reasons[name] = leaks.NESTED_ID
        elif totals is not None and _may_be_a_counter(counts.words[name]):
            # The name has no say here: a product_id that is text is a category.
            numbers = text_rules.numbers_within(values)
            reasons[name] = None if numbers is None else reason_against_numbers("", numbers)
    return {name: reason for name, reason in reasons.items() if reason}


def _may_be_a_counter(words: Collection[str]) -> bool:
    return len(words) > MAX_PLAIN_CATEGORIES or all(word.isdecimal() for word in words)
