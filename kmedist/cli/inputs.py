"""Data arguments, which are files or a store."""

from dataclasses import asdict
from typing import Any

from kmedist.cli.options import Reading
from kmedist.errors import OptionError

_PER_BAG = ("label", "group", "bag_weight")


def open_data(source: str, reading: Reading, fitted: Any = None) -> Any:
    """Open a store, or read files. Files are read as they were for ``fitted``, unless a flag says otherwise."""
    import kmedist as km
    from kmedist.store.location import Location

    given = {name: value for name, value in asdict(reading).items() if value is not None}
    if "columns" in given:
        given["columns"] = [name.strip() for name in given["columns"].split(",")]
    if Location.of(source).is_store():
        return _from_store(source, given)
    recipe = getattr(fitted, "recipe_", None) or getattr(fitted, "recipe", None) or {}
    remembered = {name: value for name, value in recipe.items() if name not in _PER_BAG}
    return km.read_bags(source, **(remembered | given))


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
