"""Fitted feature maps in stores."""

from typing import Any

from kmedist.data.bag_table import Header
from kmedist.kernels.features import FeatureMap
from kmedist.store.generation import Generation


def map_header(features: FeatureMap | None, name: str) -> Header:
    """The attribute and the arrays that store a feature map under a name."""
    if features is None:
        return {name: None}, {}
    arrays = {f"{name}_{part}": (values, None) for part, values in features.arrays.items()}
    return {name: features.to_json()}, arrays


def read_map(
    stored: Generation, name: str, description: dict[str, Any] | None = None
) -> FeatureMap | None:
    """The feature map of this name. Its description is the attribute of that name, by default."""
    description = description or stored.attributes[name]
    if description is None:
        return None
    parts = description.get("arrays", ())
    arrays = {part: stored.arrays[f"{name}_{part}"].read() for part in parts}
    return FeatureMap.from_json(description, arrays)
