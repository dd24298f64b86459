"""A recipe says how files were read. This applies its transforms, and makes later data agree with it."""

import math
from typing import Any

import numpy as np

from kmedist.data.imputation import refusal, wrongly_imputed
from kmedist.errors import DataError, OptionError, listing, warn

Recipe = dict[str, Any]
# By column: the value that filled its gaps, and the one that should have.
Refills = dict[int, tuple[float, float]]


def check_transform(text: str) -> str:
    """Its one spelling: ``log1p``, or ``arcsinh:<cofactor>``."""
    name, _, given = text.lower().replace(" ", "").partition(":")
    if name == "log1p" and not given:
        return name
    try:
        if name in ("arcsinh", "asinh") and 0 < (cofactor := float(given or 1)) < math.inf:
            return f"arcsinh:{cofactor!r}".removesuffix(".0")
    except ValueError:
        pass
    raise OptionError(
        f"A transform is log1p, or arcsinh with a positive cofactor as in arcsinh:5, not {text!r}."
    )


def transformed(values: np.ndarray, transform: str) -> np.ndarray:
    """A value outside the domain becomes infinite, so that it is not taken for a missing one."""
    if transform != "log1p":
        return np.arcsinh(values / float(transform.partition(":")[2]))
    with np.errstate(divide="ignore"):
        return np.log1p(np.maximum(values, -1))


def feature_names(recipe: Recipe) -> tuple[str, ...]:
    """A text column becomes a column for each of its values."""
    categories = recipe["categories"]
    return tuple(
        each
        for name in recipe["columns"]
        for each in (
            [f"{name}={value}" for value in categories[name]] if name in categories else [name]
        )
    )


def warn_of_unseen(column: str, values: Any) -> None:
    if values:
        warn(
            "unseen-category",
            f"Column {column!r} has {listing(sorted(values))}, which the earlier data lacked. "
            "Such rows count as having none of its values.",
        )


def require_alike(own: Recipe, earlier: Recipe) -> None:
    differences = {
        "weight": bool(own.get("weight")) != bool(earlier.get("weight")),
        "transform": (own.get("transform") or {}) != (earlier.get("transform") or {}),
    }
    for name in filter(differences.get, differences):
        raise DataError(
            f"The earlier data was read with {name}={earlier.get(name)!r}, and this with {name}={own.get(name)!r}. "
            f"Read both in the same way: pass like= to the reader, or leave out --{name}."
        )
    if names := wrongly_imputed(own, earlier):
        raise refusal(names)


def conversion(
    own: Recipe, earlier: Recipe
) -> tuple[Recipe, list[tuple[int | None, str | None]], Refills] | None:
    """For data that was read without regard to the earlier data: its new recipe, and each new column's origin."""
    if "categories" not in own or "categories" not in earlier:
        return None
    added = {} if own["transform"] else earlier["transform"] or {}
    categories = {
        name: earlier["categories"].get(name, values) for name, values in own["categories"].items()
    }
    misfilled = wrongly_imputed(own, earlier)
    if not added and not misfilled and categories == own["categories"]:
        return None
    for name, values in own["categories"].items():
        warn_of_unseen(name, set(values) - set(categories[name]))
    recipe = own | {"transform": own["transform"] or added or None, "categories": categories}
    positions = {name: i for i, name in enumerate(feature_names(own))}
    names = feature_names(recipe)
    refills = {
        names.index(name): (own["means"][name], earlier["means"][name]) for name in misfilled
    }
    recipe["means"] = own["means"] | {name: earlier["means"][name] for name in misfilled}
    return recipe, [(positions.get(name), added.get(name)) for name in names], refills


def converted(
    change: tuple[list[tuple[int | None, str | None]], Refills], block: np.ndarray
) -> np.ndarray:
    origins, refills = change
    result = np.zeros((len(block), len(origins)), block.dtype)
    for j, (source, transform) in enumerate(origins):
        if source is not None:
            result[:, j] = (
                transformed(block[:, source], transform) if transform else block[:, source]
            )
        if j in refills:
            wrong, right = refills[j]
            result[block[:, source] == block.dtype.type(wrong), j] = right
    return result


def recipe_of(result: Any) -> Recipe | None:
    return getattr(result, "recipe", None) or getattr(result, "recipe_", None)
