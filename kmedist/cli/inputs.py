"""Opening a command's inputs: data, which is files or a store, and stored models."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, cast

from kmedist.cli.options import Reading
from kmedist.errors import OptionError, listing

if TYPE_CHECKING:
    import numpy as np

    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.recipes import Recipe
    from kmedist.data.table import Table
    from kmedist.models.base import Model

    # Earlier data or a model, whose recipe says how to read more files.
    Precedent = Collection | Table | Coreset | Model

# Beside a store, these flags say how to read a --label-table.
_LABEL_TABLE_FLAGS = {
    "label_table",
    "label_key",
    "name_pattern",
    "bag",
    "label",
    "group",
    "bag_weight",
    "missing",
    "na_values",
    "row_names",
}
# Any of these says that the examples are bags or Gaussians, and not the rows of a table.
_BAG_FLAGS = {"bag", "window", "label_table", "name_pattern", "errors", "gaussians", "thin"}


def open_data(
    source: str,
    reading: Reading,
    like: "Precedent | None" = None,
    *,
    keep: str | None = None,
    carried: Sequence[str] = (),
) -> "Collection":
    """Open a store, or read files as they were read for ``like``, unless a flag says otherwise.

    ``keep`` is one more column of the files to keep for each point, and ``carried`` are columns for
    the bags' ``meta``.
    """
    import kmedist as km
    from kmedist.data.recipes import preprocessor_of, recipe_of
    from kmedist.data.space import preprocessed_as
    from kmedist.read.collect import bags_from, gaussians_from
    from kmedist.read.earlier import carried_for
    from kmedist.read.options import ReadOptions
    from kmedist.store.location import Location

    recipe = recipe_of(like) or {}
    flags = _flags_set(replace(reading, gaussians=None, thin=None))
    if Location.from_path(source).is_store():
        data = _open_store(source, flags, [*carried, *carried_for(like)])
    else:
        if keep is not None:
            flags["keep"] = [*flags.get("keep", ()), keep]
        options = ReadOptions.from_arguments(like, **flags).carrying(carried)
        # Bags are thinned below, where stores are too.
        options.earlier.pop("thin", None)
        if reading.errors or recipe.get("errors"):
            data = gaussians_from(source, options)
        else:
            data = bags_from(source, options)
    data = _thinned(preprocessed_as(data, preprocessor_of(recipe)), reading, recipe)
    if reading.gaussians:
        # It refuses any other kind of collection.
        return km.Gaussians.from_bags(cast(km.Bags, data), covariance=reading.gaussians)
    if recipe.get("gaussians") and isinstance(data, km.Bags):
        return km.Gaussians.from_bags(data, covariance=recipe["gaussians"])
    return data


def _thinned(data: "Collection", reading: Reading, recipe: "Recipe") -> "Collection":
    """The data thinned as --thin says, or else as the earlier data was."""
    from kmedist.data import Bags
    from kmedist.errors import check_integer

    if reading.thin is not None:
        if not isinstance(data, Bags) or data.sizes.max() == 1:
            raise OptionError(f"--thin needs bags of several points, and this is {data}.")
        return data.thin(check_integer("--thin", reading.thin), random_state=reading.seed)
    thinning = recipe.get("thin")
    if thinning and isinstance(data, Bags) and data.sizes.max() > thinning["size"]:
        return data.thin(**thinning)
    return data


def open_examples(
    source: str, reading: Reading, like: "Precedent | None" = None, *, every_column: bool = False
) -> "Collection | Table":
    """Open data as ``open_data`` does, but give rows that stand alone as a table.

    With ``every_column``, that table also keeps the columns that are no measurements.
    """
    from kmedist.data.recipes import recipe_of
    from kmedist.read.plain import read_table, read_whole_table
    from kmedist.store.location import Location

    recipe = recipe_of(like) or {}
    flags = _flags_set(reading)
    asks_for_bags = not _BAG_FLAGS.isdisjoint(flags)
    had_bags = bool(recipe.get("errors")) or recipe.get("layout", "rows") != "rows"
    if asks_for_bags or had_bags or Location.from_path(source).is_store():
        return open_data(source, reading, like)
    if "bag_weight" in flags:
        raise OptionError("The rows stand alone, so give their weights with --weight.")
    if every_column:
        return read_whole_table(source, like=like, **flags)
    return read_table(source, like=like, **flags)


def open_both(
    source: str,
    other: str | None,
    reading: Reading,
    like: "Precedent | None" = None,
    *,
    as_samples: bool = False,
) -> "tuple[Collection, Collection | None]":
    """Open one input or two. Both are read as ``like`` was, or else the first as the second was.

    With ``as_samples`` they are to be compared as equals. Then the first keeps the categories that
    the second lacks, since the comparison unites them.
    """
    from kmedist.store.location import Location

    second = None
    if other is not None:
        second = open_data(other, reading, like)
    if like is None and second is not None:
        like = second
        text_columns = _text_columns(second)
        if as_samples and text_columns:
            like = _without_categories(second)
            if not Location.from_path(source).is_store():
                reading = replace(reading, categorical=text_columns)
    return open_data(source, reading, like), second


def open_compared(
    source: str, reading: Reading, like: "Collection | Table | None", covariates: Sequence[str]
) -> "Collection | Table":
    """Open one side for ``compare``: files keep their gaps and their own categories."""
    from kmedist.data import Bags
    from kmedist.data.recipes import recipe_of
    from kmedist.read.collect import read_compared
    from kmedist.read.options import ReadOptions
    from kmedist.store.location import Location

    recipe = recipe_of(like) or {}
    are_gaussians = reading.errors or reading.gaussians or recipe.get("errors")
    if Location.from_path(source).is_store():
        return open_data(source, reading, carried=covariates)
    if are_gaussians or recipe.get("gaussians"):
        return open_data(source, reading, like, carried=covariates)
    flags = _flags_set(replace(reading, thin=None))
    options = ReadOptions.from_arguments(like, **flags)
    options.earlier.pop("thin", None)
    data = read_compared(source, options.carrying(covariates))
    if isinstance(data, Bags):
        return _thinned(data, reading, recipe)
    if reading.thin is not None:
        raise OptionError(f"--thin needs bags of several points, and this is {data}.")
    return data


def _text_columns(data: "Collection") -> list[str]:
    """The columns that were one-hot encoded, if the data is bags of points."""
    from kmedist.data import Bags

    if not isinstance(data, Bags) or data.preprocessor is None:
        return []
    return list(data.preprocessor.categories)


def _without_categories(data: "Collection") -> "Collection":
    """A precedent for reading that passes on all of the data's steps but its categories."""
    from kmedist.data.preprocessing import OneHot
    from kmedist.data.recipes import recording

    preprocessor = data.preprocessor
    assert preprocessor is not None
    steps = tuple(s for s in preprocessor.steps if not isinstance(s, OneHot) or s.is_pooled)
    precedent = copy.copy(data)
    precedent.recipe = recording(data.recipe, replace(preprocessor, steps=steps))
    return precedent


def _flags_set(reading: Reading) -> dict[str, Any]:
    """The reading flags that the user gave, as the readers' keyword arguments."""
    return {
        name: value
        for name, value in asdict(reading).items()
        if name != "seed" and value is not None and value is not False and value != []
    }


def _open_store(source: str, flags: dict[str, Any], carried: Sequence[str]) -> "Collection":
    """Open stored data. Flags may bring new labels, and must otherwise agree with its recipe."""
    import kmedist as km
    from kmedist.data import Collection
    from kmedist.read.options import ReadOptions
    from kmedist.read.relabel import regrouped, relabelled, with_pattern_fields

    data = km.load(source)
    if isinstance(data, km.Coreset):
        data = data.as_table().as_bags()
    if not isinstance(data, Collection):
        raise OptionError(
            f"{source} holds a model, but data is needed here. Check the order of the arguments."
        )
    recipe = data.recipe or {}
    options = ReadOptions.from_arguments(**({"bag": recipe.get("bag")} | flags)).carrying(carried)
    must_agree = list(flags)
    if "name_pattern" in flags:
        must_agree.remove("name_pattern")
        data = with_pattern_fields(data, flags["name_pattern"])
    if "label_table" in flags:
        must_agree = [name for name in flags if name not in _LABEL_TABLE_FLAGS]
        data = relabelled(data, options)
        data.label_names = list(options.label) if options.label else None
        if options.label and data.recipe:
            data.recipe = data.recipe | {"label": options.label}
    if "group" in must_agree or not options.finds_groups:
        must_agree = [name for name in must_agree if name != "group"]
        data = regrouped(data, flags["group"])
    for name in must_agree:
        if getattr(options, name) != recipe.get(name):
            raise OptionError(
                f"{source} is a store, so --{name.replace('_', '-')} was settled when it was "
                "written. Leave the flag out, or start from the files; new labels can come from a "
                "--label-table."
            )
    return data


def labelled_like(source: str, reading: Reading, model: "Model") -> Reading:
    """Complete the flags with the model's label, unless a store has to bring its own."""
    from kmedist.store.location import Location

    if Location.from_path(source).is_store() and not reading.label_table:
        return reading
    return _completed(reading, model, ["label"])


def appending_to(reading: Reading, earlier: "Collection | None") -> Reading:
    """Complete the flags, so that new bags get the labels and other columns of earlier ones."""
    from kmedist.data.recipes import NO_GROUP

    names = ["label", "group", "bag_weight", "keep", "name_pattern"]
    if reading.label_table:
        names.append("label_key")
    reading = _completed(reading, earlier, names)
    if earlier is not None and reading.group is None:
        # Subjects are found in the whole store, when its parts are joined.
        reading = replace(reading, group=NO_GROUP)
    return reading


def _completed(reading: Reading, earlier: "Precedent | None", names: list[str]) -> Reading:
    """Take from an earlier recipe those of the named flags that were left out."""
    from kmedist.data.recipes import recipe_of

    recipe = recipe_of(earlier) or {}
    values: dict[str, Any] = {name: getattr(reading, name) or recipe.get(name) for name in names}
    return replace(reading, **values)


def load_like(path: str | None) -> "Collection | Coreset | Model | None":
    """Open the store that --like names, if it names one."""
    from kmedist.loading import load

    return load(path) if path else None


def load_predictor(path: str) -> "Model":
    """Open a stored model that predicts. A search gives its best model."""
    from kmedist.loading import load
    from kmedist.tasks.outputs import final_model

    stored = load(path)
    if hasattr(stored, "predict"):
        return final_model(stored)
    if stored.kind == "model":
        contents = f"a {type(stored).__name__}, which does not predict"
    else:
        contents = f"{stored.kind}, not a model"
    raise OptionError(f"{path} holds {contents}. Give the model first, then the data.")


def load_appended_to(path: str) -> "Collection | None":
    """Open the store that --append adds to, or give None if no finished store is there yet."""
    from kmedist.loading import from_generation
    from kmedist.store.generation import open_for_appending
    from kmedist.store.location import Location

    pointer = Location.from_path(path).read_pointer()
    if not pointer or not pointer.current:
        return None
    return from_generation(open_for_appending(path))


def read_pairs(path: str) -> "np.ndarray":
    """Read the table of --pairs, as an (n, 2) array of ids with the higher bag first."""
    import numpy as np

    from kmedist.read.label_table import LabelTable
    from kmedist.read.names import is_unnamed
    from kmedist.read.options import ReadOptions

    columns = LabelTable.read(ReadOptions.from_arguments(label_table=path)).columns
    names = [name for name in columns if not is_unnamed(name)]
    if len(names) != 2:
        raise OptionError(
            f"{path} needs two columns of ids, the higher bag and the lower, "
            f"but has {listing(names)}."
        )
    higher, lower = names
    log = logging.getLogger("kmedist")
    log.info("In %s, the bag in %r ranks above the one in %r.", path, higher, lower)
    return np.stack([columns[higher], columns[lower]], axis=1)
