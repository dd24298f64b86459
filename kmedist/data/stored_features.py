"""Fitted feature maps in stores."""

from typing import Any

from kmedist.data.bag_table import Header
from kmedist.features import FeatureMap
from kmedist.store.generation import Generation


def map_header(features: FeatureMap | None, name: str) -> Header:
    if features is None:
        return {name: None}, {}
    return {name: features.to_json()}, {
        f"{name}_{part}": (values, None) for part, values in features.arrays.items()
    }


def read_map(stored: Generation, name: str, description: Any = None) -> FeatureMap | None:
    description = description or stored.attributes[name]
    if description is None:
        return None
    arrays = {
        part: stored.arrays[f"{name}_{part}"].read() for part in description.get("arrays", ())
    }
    return FeatureMap.from_json(description, arrays)
