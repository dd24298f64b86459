"""Data arguments, which are files or a store."""

from dataclasses import asdict
from typing import Any

from kmedist.cli.options import Reading
from kmedist.errors import OptionError

_PER_BAG = ("label", "group", "bag_weight")


def open_data(
    source: str, reading: Reading, fitted: Any = None, output: str | None = None, rows_as_bags: bool = False
) -> Any:
    """Open a store, or read files. Files are read as they were for ``fitted``, unless a flag says otherwise."""
    import kmedist as km
    from kmedist.readers.bags import read_rows
    from kmedist.store.location import Location

    given = {name: value for name, value in asdict(reading).items() if value}
    if "columns" in given:
        given["columns"] = [name.strip() for name in given["columns"].split(",")]
    if output is not None and Location.of(output) == Location.of(source):
        raise OptionError(f"{output} is the input, and would be lost. Choose another output path.")
    if "errors" in given:
        given["errors"] = dict(pair.partition("=")[::2] for each in given["errors"] for pair in each.split(","))
    recipe = getattr(fitted, "recipe_", None) or getattr(fitted, "recipe", None) or {}
    options = {name: value for name, value in recipe.items() if name not in _PER_BAG} | given
    form = options.pop("gaussians", None)
    if Location.of(source).is_store():
        data = _from_store(source, {name: value for name, value in given.items() if name != "gaussians"})
    elif "errors" in options:
        data = km.read_gaussians(source, **options)
    else:
        data = read_rows(source, per_row=rows_as_bags, **options)
    wanted = "gaussians" in given or isinstance(data, km.Bags)
    return km.Gaussians.from_bags(data, covariance=form) if form and wanted else data


def open_both(
    source: str, other: str | None, reading: Reading, fitted: Any = None, output: str | None = None, **options: Any
) -> tuple[Any, Any]:
    """The second collection is the reference: the first is read as it was."""
    second = None if other is None else open_data(other, reading, fitted, output, **options)
    return open_data(source, reading, second if fitted is None else fitted, output, **options), second


def _from_store(source: str, given: dict[str, Any]) -> Any:
    import kmedist as km
    from kmedist.data import Collection
    from kmedist.readers.per_bag import relabelled

    data = km.load(source)
    if not isinstance(data, Collection):
        raise OptionError(f"{source} holds a model, but data is needed here. Check the order of the arguments.")
    recipe = data.recipe or {}
    if "label_table" in given:
        key, roles = given.pop("bag", recipe.get("bag")), [given.pop(name, None) for name in _PER_BAG]
        if key is None or not any(roles):
            raise OptionError("With --label-table, name its column of bag ids (--bag) and the one to use (--label).")
        data = relabelled(data, given.pop("label_table"), key, *roles)
    if conflicts := [name for name, value in given.items() if recipe.get(name) != value]:
        raise OptionError(
            f"{source} is a store, so --{conflicts[0].replace('_', '-')} was settled when it was written. "
            "Leave the flag out, or start from the files; new labels can come from a --label-table."
        )
    return data


def load_fitted(path: str, model_only: bool = False) -> Any:
    import kmedist as km

    fitted = km.load(path)
    if model_only and fitted.kind != "model":
        raise OptionError(f"{path} holds {fitted.kind}, not a model. Give the model first, then the data.")
    return fitted
