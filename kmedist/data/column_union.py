"""Giving two samples the same columns, with neither as the reference."""

from typing import TypeVar

from kmedist.data.collection import Collection
from kmedist.data.recipes import Recipe, require_alike

Data = TypeVar("Data", bound=Collection)


def lacks_categories(data: Collection, other: Collection) -> bool:
    """Whether a text column of ``other`` has a value that the same column of ``data`` never has."""
    categories = _categories(data)
    return any(
        set(values) - set(categories[name])
        for name, values in _categories(other).items()
        if name in categories
    )


def united(first: Data, second: Data) -> tuple[Data, Data]:
    """Both samples with a column for every category of either, in the order of the first's columns."""
    if first.recipe and second.recipe:
        first_recipe = _widened(first.recipe, second.recipe)
        second_recipe = _widened(second.recipe, first.recipe)
        require_alike(second_recipe, first_recipe)
        first = first.read_as(first_recipe)
        second = second.read_as(second_recipe)
    return first, second.with_columns(first.columns, first.n_columns)


def _categories(data: Collection) -> dict[str, list[str]]:
    return (data.recipe or {}).get("categories", {})


def _widened(recipe: Recipe, other: Recipe) -> Recipe:
    """A recipe with the other's categories added, and with the other's transforms if it has none.

    Gaps are filled halfway between the two samples' means, since two different fillings would tell them apart.
    """
    widened = recipe | {"transform": recipe.get("transform") or other.get("transform")}
    if "categories" in recipe:
        other_categories = other.get("categories", {})
        widened["categories"] = {
            name: _union(values, other_categories.get(name, values))
            for name, values in recipe["categories"].items()
        }
    if recipe.get("means") and other.get("means"):
        widened["means"] = {
            name: (mean + other["means"].get(name, mean)) / 2
            for name, mean in recipe["means"].items()
        }
    return widened


def _union(values: list[str], other_values: list[str]) -> list[str]:
    return values if set(values) == set(other_values) else sorted({*values, *other_values})
