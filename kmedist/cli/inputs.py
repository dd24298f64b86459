"""Data arguments, which are files or a store."""

import logging
from dataclasses import asdict
from typing import Any

from kmedist.cli.options import Reading
from kmedist.errors import OptionError, listing

_RELABELLING = {
    "label_table",
    "label_key",
    "bag",
    "label",
    "group",
    "bag_weight",
    "missing",
    "na_values",
    "row_names",
}


def open_data(
    source: str,
    reading: Reading,
    fitted: Any = None,
    rows_as_bags: bool = False,
    keep: str | None = None,
) -> Any:
    """Open a store, or read files. Files are read as they were for ``fitted``, unless a flag says otherwise."""
    import kmedist as km
    from kmedist.data.recipes import recipe_of
    from kmedist.readers.bags import bags_from
    from kmedist.readers.options import ReadOptions
    from kmedist.store.location import Location

    given = _given(reading)
    recipe, asked_form = recipe_of(fitted) or {}, given.pop("gaussians", None)
    is_store = Location.of(source).is_store()
    if keep is not None and not is_store:
        given["keep"] = [*given.get("keep", ()), keep]
    if is_store:
        data = _from_store(source, given)
    elif given.get("errors") or recipe.get("errors"):
        data = km.read_gaussians(source, like=fitted, **given)
    else:
        data = bags_from(source, ReadOptions.of(fitted, **given), rows_as_bags)
    data, form = data.read_as(recipe), asked_form or recipe.get("gaussians")
    return (
        km.Gaussians.from_bags(data, covariance=form)
        if form and (asked_form or isinstance(data, km.Bags))
        else data
    )


def open_examples(source: str, reading: Reading, fitted: Any = None, whole: bool = False) -> Any:
    """As ``open_data``, but rows that stand alone come as a plain table; with ``whole``, it keeps every column."""
    from kmedist.data.recipes import recipe_of
    from kmedist.readers.plain import read_table, read_whole_table
    from kmedist.store.location import Location

    recipe, given = recipe_of(fitted) or {}, _given(reading)
    on_bags = given.keys() & {
        "bag",
        "label_table",
        "name_pattern",
        "errors",
        "gaussians",
    } or recipe.get("errors")
    if on_bags or recipe.get("layout", "rows") != "rows" or Location.of(source).is_store():
        return open_data(source, reading, fitted)
    if "bag_weight" in given:
        raise OptionError("The rows stand alone, so give their weights with --weight.")
    return (read_whole_table if whole else read_table)(source, like=fitted, **given)


def _given(reading: Reading) -> dict[str, Any]:
    return {
        name: value
        for name, value in asdict(reading).items()
        if value is not None and value is not False and value != []
    }


def open_both(
    source: str, other: str | None, reading: Reading, fitted: Any = None, **options: Any
) -> tuple[Any, Any]:
    """The second collection is the reference: the first is read as it was."""
    second = None if other is None else open_data(other, reading, fitted, **options)
    return open_data(source, reading, second if fitted is None else fitted, **options), second


def _from_store(source: str, given: dict[str, Any]) -> Any:
    import kmedist as km
    from kmedist.data import Collection
    from kmedist.readers.label_table import relabelled
    from kmedist.readers.options import ReadOptions

    data = km.load(source)
    data = data.as_table().as_bags() if isinstance(data, km.Coreset) else data
    if not isinstance(data, Collection):
        raise OptionError(
            f"{source} holds a model, but data is needed here. Check the order of the arguments."
        )
    recipe = data.recipe or {}
    options = ReadOptions.of(**{"bag": recipe.get("bag")} | given)
    if "label_table" in given:
        data, given = (
            relabelled(data, options),
            {name: given[name] for name in given.keys() - _RELABELLING},
        )
        if options.label and data.recipe:
            data.recipe = data.recipe | {"label": options.label}
        data.label_names = options.label and list(options.label)
    if conflicts := [name for name in given if getattr(options, name) != recipe.get(name)]:
        raise OptionError(
            f"{source} is a store, so --{conflicts[0].replace('_', '-')} was settled when it was written. "
            "Leave the flag out, or start from the files; new labels can come from a --label-table."
        )
    return data


def load_predictor(path: str) -> Any:
    """Of a search, its best model."""
    import kmedist as km

    fitted = km.load(path)
    if not hasattr(fitted, "predict"):
        held = (
            f"a {type(fitted).__name__}, which does not predict"
            if fitted.kind == "model"
            else f"{fitted.kind}, not a model"
        )
        raise OptionError(f"{path} holds {held}. Give the model first, then the data.")
    return getattr(fitted, "best_estimator_", fitted)


def read_pairs(path: str) -> Any:
    import numpy as np

    from kmedist.readers.label_table import LabelTable
    from kmedist.readers.names import is_unnamed
    from kmedist.readers.options import ReadOptions

    columns = LabelTable.read(ReadOptions.of(label_table=path)).columns
    named = [name for name in columns if not is_unnamed(name)]
    if len(named) != 2:
        raise OptionError(
            f"{path} needs two columns of ids, the higher bag and the lower, but has {listing(named)}."
        )
    logging.getLogger("kmedist").info(
        "In %s, the bag in %r ranks above the one in %r.", path, *named
    )
    return np.stack([columns[name] for name in named], axis=1)


def load_appended_to(path: str) -> Any:
    """None if there is no finished store yet."""
    from kmedist.loading import from_generation
    from kmedist.store.index import open_for_appending
    from kmedist.store.location import Location

    pointer = Location.of(path).read_pointer()
    return from_generation(open_for_appending(path)) if pointer and pointer.current else None
