"""From the scan's counts to the final plan of the columns, and to its fitted preprocessor.

Nothing here reads a row or changes an argument. With ``like=`` the earlier recipe has settled the
columns and their steps, so there is next to nothing to decide.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from kmedist.data.preprocessing import (
    GAP,
    MAX_PLAIN_CATEGORIES,
    TABLE,
    Calendar,
    Code,
    ColumnFindings,
    Impute,
    Indicate,
    OneHot,
    Preprocessor,
    Step,
    root_mean_square,
    transform_columns,
    warn_of_new_gaps,
)
from kmedist.data.recipes import FILLING, preprocessor_of
from kmedist.data.spelling import MISSING
from kmedist.errors import DataError
from kmedist.read import leaks, text_rules
from kmedist.read.column_plan import ALL_DIFFERENT, ColumnPlan
from kmedist.read.counts import Counts
from kmedist.read.options import ReadOptions
from kmedist.read.screening import (
    BAG_FACT,
    SUBJECT,
    constant_measurements,
    screen_columns,
    screen_gaps,
    screen_many_valued,
)
from kmedist.read.values import are_meant_as_numbers, are_padded_codes

EMPTY = "it is empty"
MOSTLY_BLANK = "text that is mostly blank"
ONE_VALUE = "text with one value"

# A column that was asked for by name keeps so many categories. Of more, the commonest stay apart.
_MAX_ASKED_CATEGORIES = 1000
_COMMON_ASKED_CATEGORIES = 100
# Data that is compared cannot be pooled, since one sample's commonest values are rarer in another.
_MAX_COMPARED_CATEGORIES = 200
TOO_MANY_TO_COMPARE = f"text with more than {_MAX_COMPARED_CATEGORIES} values"
# The many-valued text columns that were not asked for share about so many output columns.
_SHARED_WIDTH = 250
# Whether text is meant as numbers is judged on so many of its commonest words.
_JUDGED_WORDS = 1000
# A log keeps the names of so many of a column's commonest words.
_NAMED_WORDS = 1000
# Text that is no set of categories for these reasons still has a telling number of distinct values.
_IDS = (leaks.NESTED_ID, text_rules.RARELY_REPEATS, text_rules.ID, text_rules.FREE_TEXT)


def decide_columns(
    draft: ColumnPlan,
    counts: Counts,
    options: ReadOptions,
    bag_labels: Callable[[], np.ndarray | None],
) -> ColumnPlan:
    """Make the final plan, in which no column is unsure and every measurement is of use.

    ``bag_labels`` gives a label for each of ``counts.bags``, if they have any. It is called only if
    some column can be judged by nothing else.
    """
    plan = _with_settled_kinds(draft, counts)
    is_new = not options.earlier or options.is_newly_given("columns")
    empty = [
        name
        for name, kind in plan.features.items()
        if counts.n_gaps(name, kind == "text") == counts.n_rows and name not in plan.errors
    ]
    is_settled = options.earlier.get("categories") is not None and not is_new
    # In a comparison, the other sample may have values there.
    if not is_settled and not options.is_compared:
        plan = plan.without(dict.fromkeys(empty, EMPTY))

    if is_new and plan.features:
        named = {*plan.asked_for, *plan.errors, *(options.transform or ()), *empty}
        reasons = screen_columns(plan, counts, named)
        if plan.time:
            # Each training set finds the facts in a log for itself.
            reasons = {name: reason for name, reason in reasons.items() if reason != BAG_FACT}
        plan = _setting_aside(plan, reasons, options.finds_groups)
        if options.missing is None and plan.missing == "indicate":
            telling = screen_gaps(plan, counts, named, bag_labels)
            plan = _setting_aside(plan, telling, finds_groups=False)
    unasked_text = [
        name for name in plan.text_features if name not in plan.asked_for | plan.counted
    ]
    plan = _without_unfit_text(plan, unasked_text, counts, options.is_compared, bag_labels)
    return _with_facts_in_meta(plan, draft, counts)


def _with_settled_kinds(plan: ColumnPlan, counts: Counts) -> ColumnPlan:
    """Settle whether each unsure measurement, and each kept column, holds numbers or text."""
    features = dict(plan.features)
    for name in plan.text_features:
        if name in plan.categorical:
            continue
        words = dict(counts.words[name].most_common(_JUDGED_WORDS))
        holds_numbers = are_meant_as_numbers(words, is_typed=name in plan.types)
        # A column of 01234 that the user names as a measurement is taken for a quantity.
        if name not in plan.asked_for and are_padded_codes(words):
            holds_numbers = False
        if features[name] == "unsure":
            # An empty column counts as numbers, whose gaps can be marked.
            features[name] = "number" if holds_numbers or words.keys() <= MISSING else "text"
        elif holds_numbers and name not in plan.types:
            _refuse_words_before_numbers(name, counts.words[name])
    text = {name for name, kind in features.items() if kind == "text"}
    per_row = {
        name: is_number and name not in counts.strays for name, is_number in plan.per_row.items()
    }
    transforms = {name: step for name, step in plan.transforms.items() if name not in text}
    return replace(plan, features=features, per_row=per_row, transforms=transforms)


def _refuse_words_before_numbers(name: str, words: Iterable[str]) -> None:
    """Refuse a column that began with words and went on with numbers, unless all are codes."""
    for word in words:
        if word not in MISSING and not any(map(str.isdecimal, word)):
            raise DataError(
                f"Column {name!r} holds numbers, but also words such as {word[:80]!r}. List those "
                "in na_values (--na-values) if they mean a missing value. For a column that is no "
                "measurement, use --exclude or --categorical."
            )


def _setting_aside(plan: ColumnPlan, reasons: dict[str, str], finds_groups: bool) -> ColumnPlan:
    """Leave out columns for what their values showed, and group single rows by any subject."""
    if plan.time:
        counted = {name for name in plan.text_features if reasons.get(name) in _IDS}
        plan = replace(plan, counted=plan.counted | counted)
        reasons = {name: reason for name, reason in reasons.items() if name not in counted}
    plan = replace(plan.without(reasons), set_aside=(*plan.set_aside, *reasons))
    subject = next((name for name, reason in reasons.items() if reason == SUBJECT), None)
    if subject is None or plan.bag is not None or not finds_groups:
        return plan
    carried = [name for name in plan.roles.carried if name != subject]
    return replace(
        plan,
        subject=subject,
        roles=replace(plan.roles, group=[subject], carried=carried),
        per_row=plan.per_row | {subject: plan.per_row.get(subject, False)},
        left_out={name: reason for name, reason in plan.left_out.items() if name != subject},
    )


def _without_unfit_text(
    plan: ColumnPlan,
    names: list[str],
    counts: Counts,
    is_compared: bool,
    bag_labels: Callable[[], np.ndarray | None],
) -> ColumnPlan:
    """Leave out those of the named text columns that would make no useful categories."""
    useless: dict[str, str] = {}
    unfit: dict[str, str] = {}
    # Among events, or rows of several tables, a word that few rows have still marks those rows.
    allows_blanks = bool(plan.time) or TABLE in plan.features
    for name in names:
        words = counts.words[name]
        if len(words) == counts.n_rows > 1:
            # A few rows can all differ by chance, so other data need not lose the column.
            reasons = unfit if is_compared or len(words) > MAX_PLAIN_CATEGORIES else useless
            reasons[name] = ALL_DIFFERENT
        elif is_compared and len(words) < counts.n_rows:
            if len(words) > _MAX_COMPARED_CATEGORIES:
                unfit[name] = TOO_MANY_TO_COMPARE
        elif not allows_blanks and 2 * counts.n_gaps(name, as_text=True) > counts.n_rows:
            useless[name] = MOSTLY_BLANK
        elif len(words) > MAX_PLAIN_CATEGORIES:
            if reason := screen_many_valued(name, plan, counts, bag_labels()):
                unfit[name] = reason
        elif not plan.time and len(text_rules.count_categories(words)) == 1:
            useless[name] = ONE_VALUE
    return _setting_aside(plan.without(useless), unfit, finds_groups=False)


def _with_facts_in_meta(plan: ColumnPlan, draft: ColumnPlan, counts: Counts) -> ColumnPlan:
    """Watch the former measurements that have one value in each bag, so that ``meta`` gets them."""
    totals = counts.bags
    if totals is None:
        return plan
    removed = [name for name in draft.features if name not in plan.features]
    constant = [name for name in removed if totals.is_constant(name) and not plan.per_row.get(name)]
    watched = list(dict.fromkeys([*plan.watched, *constant]))
    id_like = (ALL_DIFFERENT, TOO_MANY_TO_COMPARE, text_rules.RARELY_REPEATS, text_rules.ID)
    facts = {
        name: BAG_FACT
        for name in watched
        if totals.is_constant(name) and plan.left_out.get(name) in id_like
    }
    return replace(plan, watched=watched, left_out=plan.left_out | facts)


def columns_that_drop_rows(plan: ColumnPlan, counts: Counts) -> list[str]:
    """List the columns whose gaps cannot be filled, so that their rows are dropped or refused."""
    fillable = plan.features if plan.missing in FILLING else plan.lacking
    return [name for name in counts.gaps(plan) if name not in fillable or name == plan.time]


def fit_preprocessor(
    plan: ColumnPlan, counts: Counts, kept: Counts, options: ReadOptions
) -> Preprocessor:
    """Fit the steps of the final plan's measurements, or take those of the earlier data.

    ``counts`` are of all the rows, and ``kept`` of those that are not dropped. The steps name the
    columns as the recipe does.
    """
    earlier = preprocessor_of(options.earlier) or Preprocessor(())
    has_earlier_steps = options.earlier.get("means") is not None
    stored = plan.stored_name
    numbers = [name for name, kind in plan.features.items() if kind == "number"]
    with_gaps = [stored(name) for name in counts.gaps(plan) if name in plan.features]

    steps: list[Step] = [
        replace(step, column=stored(name)) for name, step in plan.transforms.items()
    ]
    encodings: list[OneHot] = []
    if plan.time:
        steps += _log_codes(plan, kept)
    else:
        steps += [Calendar(stored(name)) for name in plan.dates]
        # A gap in text needs no mark, since it is in no category.
        marked = set(with_gaps if plan.missing == "indicate" else ())
        if has_earlier_steps:
            marked = set(earlier.steps_of(Indicate))
        steps += [Indicate(stored(name)) for name in numbers if stored(name) in marked]
        encodings = _encodings(plan, kept, earlier, options.is_compared)
    means = kept.means()
    earlier_means = earlier.means
    keeps_gaps = options.is_compared or plan.time
    for name in numbers:
        mean = GAP if keeps_gaps else earlier_means.get(stored(name), means[name])
        steps.append(Impute(stored(name), mean, kept.n_gaps(name, as_text=False)))

    known_gaps = frozenset(with_gaps) if plan.missing == "indicate" else None
    if has_earlier_steps:
        known_gaps = earlier.findings.with_gaps
    if known_gaps is not None and plan.missing == "indicate":
        expected = known_gaps.union(map(stored, plan.lacking))
        warn_of_new_gaps([name for name in with_gaps if name not in expected])
    is_chosen = options.is_newly_given("columns") or options.categorical
    constant = constant_measurements(plan, kept, plan.asked_for if is_chosen else ())
    asked_for = set(map(stored, plan.asked_for)) - earlier.findings.pooled_unasked
    empty = [name for name in numbers if kept.n_gaps(name, as_text=False) == kept.n_rows]
    findings = ColumnFindings(
        set_aside=earlier.findings.set_aside.union(plan.set_aside),
        magnitudes={stored(name): size for name, size in _magnitudes(plan, counts).items()},
        constant={stored(name): value for name, value in constant.items()},
        empty=frozenset(map(stored, empty if options.is_compared else ())),
        pooled_unasked=frozenset(step.column for step in encodings if step.is_pooled) - asked_for,
        with_gaps=known_gaps,
        lacking=frozenset(map(stored, plan.lacking)),
    )
    columns = tuple(map(stored, plan.features))
    return Preprocessor(columns, (*steps, *encodings), plan.weight, findings=findings)


def _log_codes(plan: ColumnPlan, counts: Counts) -> list[Code]:
    codes = []
    for name in plan.text_features:
        common = Counter(dict(counts.words[name].most_common(4 * _NAMED_WORDS)))
        words = text_rules.commonest(text_rules.count_categories(common), _NAMED_WORDS)
        codes.append(Code(plan.stored_name(name), () if name in plan.counted else tuple(words)))
    return codes


def _magnitudes(plan: ColumnPlan, counts: Counts) -> dict[str, float]:
    """Estimate the root mean square of each transformed column, from the sampled rows."""
    if not plan.transforms:
        return {}
    positions = {name: j for j, name in enumerate(counts.number_names)}
    transforms = {positions[name]: transform for name, transform in plan.transforms.items()}
    values = transform_columns(counts.sample.numbers, transforms)
    return {step.column: root_mean_square(values[:, j]) for j, step in transforms.items()}


def _encodings(
    plan: ColumnPlan, counts: Counts, earlier: Preprocessor, is_compared: bool
) -> list[OneHot]:
    """Choose each text measurement's categories: the earlier data's, or else its own."""
    known = earlier.steps_of(OneHot)
    unasked = [name for name in plan.text_features if name not in plan.asked_for]
    n_many_valued = sum(len(counts.words[name]) > MAX_PLAIN_CATEGORIES for name in unasked)
    share = _SHARED_WIDTH // max(n_many_valued, 1)
    most = int(np.clip(share, MAX_PLAIN_CATEGORIES, text_rules.MAX_COMMON_VALUES))
    encodings = []
    for name in plan.text_features:
        words = counts.words[name]
        column = plan.stored_name(name)
        step = known.get(column)
        if step is not None and (step.is_pooled or not is_compared):
            step.warn_of_unseen(words)
            encodings.append(step)
            continue
        if step is not None:
            # A compared sample keeps its own categories, but spells them as the other does.
            words = _respelled(words, step)
        categories = text_rules.count_categories(words)
        if name in plan.asked_for or is_compared:
            encodings.append(_asked_encoding(column, categories))
        else:
            encodings.append(_unasked_encoding(column, categories, most))
    return encodings


def _respelled(words: Counter[str], encoding: OneHot) -> Counter[str]:
    respelled = Counter[str]()
    for word, count in words.items():
        respelled[encoding.respell(word)] += count
    return respelled


def _asked_encoding(column: str, categories: Counter[str]) -> OneHot:
    if len(categories) <= _MAX_ASKED_CATEGORIES:
        return OneHot(column, tuple(sorted(categories)))
    common = text_rules.commonest(categories, _COMMON_ASKED_CATEGORIES)
    return OneHot.pooling(column, sorted(common))


def _unasked_encoding(column: str, categories: Counter[str], most: int) -> OneHot:
    if len(categories) <= most:
        return OneHot(column, tuple(sorted(categories)))
    common = text_rules.commonest(categories, most)
    common = [word for word in common if categories[word] >= text_rules.MIN_ROWS_OF_A_CATEGORY]
    return OneHot.pooling(column, sorted(common))
