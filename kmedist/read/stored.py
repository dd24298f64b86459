"""Stores as inputs: opening stored data, and holding the reading options against its recipe."""

import os
from dataclasses import replace

from kmedist.data import Bags, Collection, Embeddings, Gaussians, Gram
from kmedist.data.coreset import Coreset
from kmedist.data.recipes import recipe_of
from kmedist.errors import OptionError, StoreError
from kmedist.read.earlier import carried_for, earlier_classes
from kmedist.read.options import ReadOptions
from kmedist.read.relabel import relabel
from kmedist.read.subjects import with_stored_subjects
from kmedist.store.generation import Generation, open_for_appending, open_store
from kmedist.store.location import Location
from kmedist.typing import PathLike

# The class of each kind of stored data. The one other kind is "model".
DATA_CLASSES: dict[str, type[Bags | Gaussians | Embeddings | Gram | Coreset]] = {
    Bags.kind: Bags,
    Gaussians.kind: Gaussians,
    Embeddings.kind: Embeddings,
    Gram.kind: Gram,
    Coreset.kind: Coreset,
}
# The options that can still be applied to data that is stored.
_APPLICABLE_OPTIONS = {"name_pattern", "group", "gaussians", "thin"}
# Beside a label table, these options say how to read that table.
_LABEL_TABLE_OPTIONS = {
    "label_table",
    "label_key",
    "bag",
    "label",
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
    if stored.kind == "model":
        raise OptionError(
            f"{stored.store} holds a model, but data is needed here. "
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
    data = data_in(open_store(path))
    if isinstance(data, Coreset):
        data = data.as_table().as_bags()
    recipe = data.recipe or {}
    applicable = _APPLICABLE_OPTIONS
    if options.label_table is not None:
        applicable = applicable | _LABEL_TABLE_OPTIONS
    for name, value in options.given().items():
        # A recipe leaves out a switch that was off.
        is_same = value == recipe.get(name) or (value is False and name not in recipe)
        if name not in applicable and not is_same:
            flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
            raise OptionError(
                f"{path} is a store, so {flag} was settled when it was written. Leave the flag "
                "out, or start from the files; new labels can come from a --label-table."
            )
    for_labels = replace(options, bag=options.bag or recipe.get("bag"))
    for_labels = for_labels.following(None).carrying(carried_for(like))
    for_labels = replace(for_labels, earlier_classes=earlier_classes(like))
    return relabel(data, for_labels, earlier=recipe_of(like) or {}, group=options.group)


def load_appended_to(path: PathLike) -> Collection | None:
    """Open the store that a job appends to, or give None if no finished store is there yet."""
    pointer = Location.from_path(path).read_pointer()
    if not pointer or not pointer.current:
        return None
    data = data_in(open_for_appending(path))
    assert isinstance(data, Collection)
    return data
