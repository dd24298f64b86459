"""The versions of the store format. A store takes the lowest one that can hold it."""

FIRST_VERSION = 1
# The readers of format 1 fail on views and cannot say why. They would ignore a conditional model's
# neighbours, and these keys of a recipe.
_SECOND_VERSION = 2
_LATER_RECIPE_KEYS = ("window", "label_from", "compensate", "dates", "indicated", "pooled")
# The newest that can be read.
FORMAT_VERSION = _SECOND_VERSION


def version_for(attributes: dict[str, object]) -> int:
    """The format of a generation with these attributes."""
    return _SECOND_VERSION if _needs_second(attributes) else FIRST_VERSION


def _needs_second(value: object) -> bool:
    """Whether some JSON holds views, neighbours or such a recipe, at any depth."""
    if isinstance(value, list):
        return any(map(_needs_second, value))
    if not isinstance(value, dict):
        return False
    features = value.get("features")
    if isinstance(features, dict) and features.get("name") == "views":
        return True
    conditional = value.get("conditional")
    if isinstance(conditional, dict) and "neighbours" in conditional:
        return True
    recipe = value.get("recipe")
    if isinstance(recipe, dict) and any(key in recipe for key in _LATER_RECIPE_KEYS):
        return True
    return any(map(_needs_second, value.values()))
