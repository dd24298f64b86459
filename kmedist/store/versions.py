"""The versions of the store format. A store takes the lowest one that can hold it."""

FIRST_VERSION = 1
# The readers of format 1 fail on views, and cannot say why.
_VIEWS_VERSION = 2
# The newest that can be read.
FORMAT_VERSION = _VIEWS_VERSION


def version_for(attributes: dict[str, object]) -> int:
    """The format of a generation with these attributes."""
    return _VIEWS_VERSION if _describes_views(attributes) else FIRST_VERSION


def _describes_views(value: object) -> bool:
    """Whether some JSON holds views, as its space's feature map or among a model's parameters."""
    if isinstance(value, list):
        return any(map(_describes_views, value))
    if not isinstance(value, dict):
        return False
    features = value.get("features")
    if isinstance(features, dict) and features.get("name") == "views":
        return True
    return any(map(_describes_views, value.values()))
