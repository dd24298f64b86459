"""Choosing what each column is for, from the options and a sample of the first rows."""

from collections.abc import Sequence

from kmedist.data.preprocessing import Transform, check_transform
from kmedist.errors import OptionError, listing
from kmedist.read.catalog import Catalog, CellSample
from kmedist.read.cells import ColumnCells, DeclaredType
from kmedist.read.column_kinds import declared_type, feature_kind, holds_plain_numbers, words_in
from kmedist.read.layout import MOST_CATEGORIES_COMPARED, Layout, RoleColumns
from kmedist.read.names import Names
from kmedist.read.numbers import are_distinct_numbers
from kmedist.read.options import NUMERIC_AGGREGATES, ReadOptions
from kmedist.read.watching import dates_of_a_series, unchosen_to_sample, worth_watching


def plan_layout(
    catalog: Catalog, options: ReadOptions, bag: str | None, roles: RoleColumns
) -> Layout:
    """A first layout. ``roles`` names the columns of the data that are its label, group, etc."""
    weight = catalog.require(options.weight, "weight") if options.weight else options.weight
    errors = {
        catalog.require(value, "value"): catalog.require(error, "error")
        for value, error in (options.errors or {}).items()
    }
    kept = catalog.select(options.keep, "keep")
    busy = {bag, weight, *errors.values(), *(name for names in roles.values() for name in names)}
    dates = {
        name: catalog.date_forms[name]
        for name in catalog.select(list(options.dates or ()), "dates")
    }
    features, asked_for, left_out = _choose_features(catalog, options, busy, kept, list(dates))
    dates = {name: form for name, form in dates.items() if name in features}
    _require_among(features, list(errors), "errors")

    with_roles = [name for role, names in roles.items() if role != "shadowed" for name in names]
    with_roles = list(dict.fromkeys(with_roles))
    aggregated = _aggregated_labels(options, bag, roles)
    per_bag = [name for name in with_roles if bag and name not in aggregated]
    # A carried column may have gaps, unless it is needed in another role too.
    optional = [name for name in roles["carried"] if name not in (*roles["key"], *roles["id"])]
    required = [] if bag else [name for name in with_roles if name not in optional]
    typed = [*kept, *roles["label"], *optional] if catalog.is_typed else []
    typed = [name for name in typed if name not in catalog.derivations]
    unused = unchosen_to_sample(catalog, left_out, bag, roles)
    wanted = [*features, *kept, *required, *typed, *unused, *([bag] if bag else [])]
    sample = catalog.sample(list(dict.fromkeys(wanted)))
    types = {name: options.type_of(name, declared_type(sample.get(name, ()))) for name in typed}

    categorical = catalog.select(options.categorical, "categorical")
    _require_among([name for name in features if name not in dates], categorical, "categorical")
    earlier_categories = options.earlier.get("categories")
    categorical += catalog.names.find_all(earlier_categories or ())
    kinds = {}
    for name in features:
        if name in dates:
            kinds[name] = "number"
        elif name in categorical:
            kinds[name] = "text"
        elif earlier_categories is not None or name in errors:
            kinds[name] = "number"
        else:
            kinds[name] = feature_kind(sample.get(name, ()))
    numeric = [name for name in features if kinds[name] == "number"]
    text = [name for name in features if kinds[name] == "text"]

    always_text = {bag, *roles["group"], *roles["id"], *roles["key"], *per_bag, *text}
    per_row = {
        name: name not in always_text
        and _is_carried_as_numbers(name, roles, types.get(name), sample.get(name, ()))
        for name in (*kept, *required)
    }
    per_row |= dict.fromkeys(aggregated, options.label_from in NUMERIC_AGGREGATES)
    if not bag:
        per_row |= {name: False for name in optional if name not in per_row}
    layout = Layout(
        bag=bag,
        weight=weight,
        roles=roles,
        features=features,
        numeric=list(dict.fromkeys([*numeric, *errors.values()])),
        text=text,
        per_bag=per_bag,
        per_row=per_row,
        required=required,
        optional=optional,
        kept=kept,
        errors=errors,
        transforms={},
        missing=options.missing or "refuse",
        na_values=options.na_values,
        asked_for=asked_for | set(categorical),
        left_out=left_out,
        categorical=categorical,
        dates=dates,
        aggregated=aggregated,
        types=types,
    )
    if options.is_compared:
        layout.most_categories = MOST_CATEGORIES_COMPARED
    _leave_out_unusable(layout, kinds, catalog, sample)
    layout.transforms = _choose_transforms(catalog, options, layout)
    if date := dates_of_a_series(layout, catalog, sample):
        layout.carry(date)
    for name in worth_watching(layout, catalog, sample):
        layout.watch(name)
    if catalog.is_typed:
        for name in {*layout.watched, *layout.text} - types.keys():
            types[name] = options.type_of(name, declared_type(sample.get(name, ())))
    return layout


def _aggregated_labels(options: ReadOptions, bag: str | None, roles: RoleColumns) -> list[str]:
    if options.is_newly_given("label_from") and not (bag and roles["label"]):
        raise OptionError(
            "label_from (--label-from) makes a bag's label from its rows' labels. Give bags "
            "(--bag), and a label column of the data (--label)."
        )
    labels = roles["label"] if bag and options.label_from else []
    if bag and options.label_from and not labels:
        # A model's label goes into ``meta``, so that the model can be judged.
        earlier = Names(roles["carried"])
        return earlier.find_all(earlier.split(options.earlier.get("label") or ()))
    if set(labels) & {*roles["group"], *roles["bag_weight"], *roles["key"], *roles["carried"]}:
        raise OptionError(
            "A label that varies within bags can have no other role. Copy its column."
        )
    return labels


def _is_carried_as_numbers(
    name: str, roles: RoleColumns, declared: DeclaredType, sample: Sequence[ColumnCells]
) -> bool:
    """What a format calls text stays so, unless it is labels that lose nothing as numbers."""
    if name in roles["bag_weight"] or declared == "boolean":
        return True
    if declared == "text" and name not in roles["label"]:
        return False
    return holds_plain_numbers(sample) and (not declared or are_distinct_numbers(words_in(sample)))


def _require_among(features: list[str], names: list[str], option: str) -> None:
    strays = [name for name in names if name not in features]
    if strays:
        raise OptionError(f"{option} names {listing(strays)}, which is not among the measurements.")


def _choose_features(
    catalog: Catalog, options: ReadOptions, busy: set[str | None], kept: list[str], dates: list[str]
) -> tuple[list[str], set[str], dict[str, str]]:
    """The candidates in order, those that were named outright, and why the others are not."""
    names = catalog.names
    excluded = set(catalog.select(options.exclude, "exclude"))
    if not options.is_newly_given("dates"):
        dates = []
    asked_for = {*names.find_all(names.split(options.columns or ())), *dates} - excluded
    clashes = sorted(asked_for & busy)
    if clashes:
        raise OptionError(
            f"Column {listing(clashes)} already has another role, so it cannot be a measurement."
        )
    unchosen = "not chosen"
    if options.columns is None:
        candidates = names.all
    elif options.is_newly_given("columns"):
        candidates = catalog.select(options.columns, "columns")
    elif options.is_compared:
        candidates = catalog.select(options.columns, "the other sample")
        unchosen = "not among the other sample's measurements"
    else:
        candidates = catalog.select(options.columns, "the model, or the earlier data,")
    reasons = catalog.passive | dict.fromkeys(kept, "kept") | dict.fromkeys(excluded, "excluded")
    features = [
        name
        for name in dict.fromkeys([*candidates, *dates])
        if name in asked_for or (name not in reasons and name not in busy)
    ]
    used = busy.union(features, kept)
    left_out = {name: reasons.get(name, unchosen) for name in names.all if name not in used}
    return features, asked_for, left_out


def _leave_out_unusable(
    layout: Layout, kinds: dict[str, str], catalog: Catalog, sample: CellSample
) -> None:
    """Leave out what is neither numbers nor text, and text that the sample shows to be unfit."""
    for name, kind in kinds.items():
        if kind not in ("number", "text"):
            layout.leave_out(name, kind)
        elif kind == "text" and name not in layout.asked_for:
            n_values = len(set(words_in(sample.get(name, ()))))
            if n_values > layout.most_categories:
                layout.leave_out(name, f"text with more than {layout.most_categories} values")
    for name in list(layout.text):
        if name not in layout.asked_for and not catalog.is_in_every_sheet(name):
            layout.leave_out(name, "text that only some files have")


def _choose_transforms(
    catalog: Catalog, options: ReadOptions, layout: Layout
) -> dict[str, Transform]:
    transformable = set(layout.numeric) - {*layout.errors.values(), *layout.dates}
    transforms: dict[str, Transform] = {}
    for pattern, text in (options.transform or {}).items():
        names = [name for name in catalog.names.matching(pattern) if name in transformable]
        if not names:
            raise OptionError(
                f"transform names {pattern!r}, but the numeric columns are "
                f"{listing(layout.numeric, 20)}."
            )
        function = check_transform(text)
        transforms |= {name: Transform(name, function) for name in names}
    uncertain = [name for name in layout.errors if name in transforms]
    if uncertain:
        raise OptionError(
            f"A transform of {listing(uncertain)} would not fit its errors. Transform other "
            "columns only."
        )
    return transforms
