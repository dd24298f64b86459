"""Stores as inputs: opening stored data, and holding the reading options against its recipe."""

import copy
import logging
import os
from dataclasses import replace
from typing import cast

from kmedist.data import Bags, Collection, Embeddings, Gaussians, Gram
from kmedist.data.coreset import Coreset
from kmedist.data.events import Events
from kmedist.data.recipes import Recipe, recipe_of
from kmedist.data.space import preprocessed_as
from kmedist.data.stored_events import is_log, log_recipe, stored_events, uncut_recipe
from kmedist.errors import DataError, OptionError, StoreError, listing
from kmedist.read.earlier import carried_for, earlier_classes, earlier_events
from kmedist.read.events import cut_events, with_lookback
from kmedist.read.label_table import LabelTable
from kmedist.read.labels import plan_roles
from kmedist.read.names import Names
from kmedist.read.options import ReadOptions
from kmedist.read.relabel import regrouped, relabel
from kmedist.read.subjects import with_stored_subjects
from kmedist.store.generation import Generation, open_for_appending, open_store
from kmedist.store.location import Location, has_password
from kmedist.typing import PathLike

# The class of each kind of stored data. The other kinds are "model" and "comparison".
DATA_CLASSES: dict[str, type[Bags | Gaussians | Embeddings | Gram | Coreset]] = {
    Bags.kind: Bags,
    Gaussians.kind: Gaussians,
    Embeddings.kind: Embeddings,
    Gram.kind: Gram,
    Coreset.kind: Coreset,
}
# The options that can still be applied to data that is stored.
_APPLICABLE_OPTIONS = {"name_pattern", "group", "batch", "gaussians", "thin"}
_CUTTING_OPTIONS = {"cutoff", "lookback", "group"}
_READ_ALREADY = "These events were read already"
# Beside a label table, these options say how to read that table.
_LABEL_TABLE_OPTIONS = {
    "label_table",
    "label_key",
    "bag",
    "label",
    "event",
    "bag_weight",
    "missing",
    "na_values",
    "row_names",
}


def is_store(source: object) -> bool:
    """Say whether a source is the path or URL of a store, and not files or data in memory."""
    return isinstance(source, str | os.PathLike) and Location.from_path(source).is_store()


def stored_kind(source: PathLike | None) -> str | None:
    """Give the kind of a store, such as "bags", without opening its arrays. Files have none."""
    if source is None or not is_store(source):
        return None
    return open_store(source, check_chunks=False).kind


def data_in(stored: Generation) -> Collection | Coreset:
    """Give the data in an opened store, as an object of the class that wrote it."""
    data = _written_in(stored)
    return stored_events(cast(Bags, data), stored) if is_log(data) else data


def _written_in(stored: Generation) -> Collection | Coreset:
    """Give the same, but of events only their log, which takes no pass over it."""
    if stored.kind in ("model", "comparison"):
        raise OptionError(
            f"{stored.store} holds a {stored.kind}, but data is needed here. "
            "Check the order of the arguments."
        )
    if stored.kind not in DATA_CLASSES:
        raise StoreError(
            f"{stored.store} holds a {stored.kind!r}, which this version of kmedist cannot open. "
            "Upgrade kmedist."
        )
    data = DATA_CLASSES[stored.kind].from_store(stored)
    if isinstance(data, Coreset):
        return data
    return with_stored_subjects(data, is_appended=stored.base is not None)


def open_stored(path: PathLike, options: ReadOptions, like: object) -> Collection:
    """Open stored data as a collection. A coreset's rows become one-point bags.

    The ``options`` may bring new labels and groups. Any other must agree with the store's recipe.
    If ``like`` is a model, its covariates are taken from the label table too.
    """
    stored = open_store(path)
    data = _written_in(stored)
    if is_log(data):
        return _events_in(stored, cast(Bags, data), options, like)
    if isinstance(data, Coreset):
        data = data.as_table().as_bags()
    recipe = data.recipe or {}
    _refuse_settled_options(options, recipe, _APPLICABLE_OPTIONS, f"{path} is a store")
    for_labels = replace(options, bag=options.bag or recipe.get("bag"))
    for_labels = for_labels.following(None).carrying(carried_for(like))
    for_labels = replace(for_labels, earlier_classes=earlier_classes(like))
    return relabel(data, for_labels, earlier=recipe_of(like) or {}, group=options.group)


def _refuse_settled_options(
    options: ReadOptions, recipe: Recipe, applicable: set[str], cause: str
) -> None:
    if options.label_table is not None:
        applicable = applicable | _LABEL_TABLE_OPTIONS
    for name, value in options.given().items():
        if name in applicable:
            continue
        # A recipe leaves out a switch that was off.
        is_same = value == recipe.get(name) or (value is False and name not in recipe)
        if not is_same:
            flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
            raise OptionError(
                f"{cause}, so {flag} was settled when it was written. Leave the flag "
                "out, or start from the files; new labels can come from a --label-table."
            )


def is_stored_log(source: object) -> bool:
    """Say whether a source is the path of a store of events."""
    # Files may have a URL with a password, which is refused for a store.
    if not isinstance(source, str | os.PathLike) or has_password(source) or not is_store(source):
        return False
    recipe = open_store(source, check_chunks=False).attributes.get("recipe")
    return "coded" in (recipe or {})


def cut_again(source: "Events | PathLike", options: ReadOptions, like: object) -> Collection:
    """Cut new bags from the log behind some events, or in a store."""
    if not isinstance(source, Events):
        return preprocessed_as(open_stored(source, options, like), earlier_events(like))
    log = copy.copy(source.log)
    log.recipe = log_recipe(source)
    if _asks_for_other_bags(options):
        return _cut(log, options, like)
    assert source.recipe is not None
    _refuse_settled_options(options, log.recipe, _CUTTING_OPTIONS, _READ_ALREADY)
    recipe = with_lookback(source.recipe, options.lookback, earlier_events(like))
    events = source.cut_again(recipe, earlier_events(like))
    return regrouped(events, options.group) if options.group else events


def _asks_for_other_bags(options: ReadOptions) -> bool:
    return options.label_table is not None or options.cutoff is not None


def _events_in(stored: Generation, log: Bags, options: ReadOptions, like: object) -> Collection:
    """Give a store's own bags of events, unless the options ask for others."""
    assert log.recipe is not None
    if _asks_for_other_bags(options):
        return _cut(log, options, like)
    _refuse_settled_options(options, log.recipe, _CUTTING_OPTIONS, f"{stored.store} is a store")
    log.recipe = with_lookback(log.recipe, options.lookback, earlier_events(like))
    events = stored_events(log, stored, earlier_events(like))
    return regrouped(events, options.group) if options.group else events


def _cut(log: Bags, options: ReadOptions, like: object) -> Collection:
    assert log.recipe is not None
    given = options
    options = replace(
        options.following(like),
        bag=log.recipe.get("bag"),
        window=log.recipe.get("window"),
        time=log.recipe["time"],
    )
    table = None if options.label_table is None else LabelTable.read(options)
    dated = list(given.dates or ())
    is_dated_by_table = table and all(map(table.names.find, table.names.split(dated)))
    applicable = _CUTTING_OPTIONS | ({"dates"} if is_dated_by_table else set())
    _refuse_settled_options(given, log.recipe, applicable, _READ_ALREADY)
    if table is not None and options.cutoff is None and "cutoff" in log.recipe:
        options = replace(options, cutoff=_cutoff_column(table, log.recipe["cutoff"], options))
    roles = None if table is None else plan_roles(Names(log.meta), "the store", table, options)
    if roles is not None and (elsewhere := [*roles.in_data["label"], *roles.in_data["bag_weight"]]):
        assert table is not None
        raise DataError(
            f"{table.name} has no column {listing(elsewhere)}. It has {listing(table.columns, 20)}."
        )
    log = copy.copy(log)
    log.recipe = uncut_recipe(cast(Recipe, log.recipe))
    if table is not None:
        roles_given = {
            name: getattr(options, name)
            for name in ("label", "event", "label_key", "group", "bag_weight")
        }
        log.recipe.update(
            cast(Recipe, {name: value for name, value in roles_given.items() if value})
        )
    notes: list[str] = []
    events = cut_events(log, table, roles, options, notes)
    logging.getLogger("kmedist").info("%s", " ".join(notes))
    is_grouped_by_table = roles is not None and roles.in_table["group"]
    return regrouped(events, given.group) if given.group and not is_grouped_by_table else events


def _cutoff_column(table: LabelTable, own: str, options: ReadOptions) -> str:
    """Find the cut-offs in a new label table, for events that had some in the column ``own``."""
    names = table.names.find_all([own, options.earlier.get("cutoff", own)])
    if not names:
        raise OptionError(
            f"These events had cut-offs, and {table.name} has no column {own!r}. Give a cutoff= "
            "(--cutoff), or 'none' to use all the rows."
        )
    return names[0]


def load_appended_to(path: PathLike) -> Collection | None:
    """Open the store that a job appends to, or give None if no finished store is there yet."""
    pointer = Location.from_path(path).read_pointer()
    if not pointer or not pointer.current:
        return None
    data = _written_in(open_for_appending(path))
    assert isinstance(data, Collection)
    return data
