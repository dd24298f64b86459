"""Estimators' parameters as JSON, with any fitted arrays set aside."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data.stored_features import map_header, read_map
from kmedist.errors import StoreError
from kmedist.features import FeatureMap
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation

# Only these can be named by a store.
_MODULES = {
    "ConditionalEmbedding": "conditional.estimator",
    "DomainContext": "context",
    "MeanEmbedding": "mean_embedding",
    "OneClassSMM": "one_class",
    "SMMClassifier": "classifier",
    "SMMRanker": "ranker",
    "SMMRegressor": "regressor",
    "SMMSearchCV": "search",
}
# Follows the stored name of an estimator that version 0.1.0 would misread, which then asks for an upgrade.
REVISED = ", revision 2"


def encoded(value: Any, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """``name`` is unique to this value, and begins the names of the arrays that it adds."""
    if isinstance(value, Kernel):
        return {"kernel": value.to_json()}
    if isinstance(value, FeatureMap):
        attributes, fitted = map_header(value, name)
        arrays |= fitted
        return {"features": attributes[name], "name": name}
    if isinstance(value, BaseEstimator):
        return {
            "estimator": type(value).__name__,
            "params": encoded(value.get_params(deep=False), name, arrays),
        }
    if isinstance(value, Mapping):
        return {"mapping": encoded(list(value.items()), name, arrays)["list"]}
    if isinstance(value, list | tuple | range | np.ndarray):
        return {"list": [encoded(each, f"{name}_{i}", arrays) for i, each in enumerate(value)]}
    value = value.item() if isinstance(value, np.generic) else value
    if hasattr(value, "bytes") or hasattr(value, "get_n_splits"):
        # A random generator's state means nothing once the model is fitted, and a splitter is code.
        return {"value": getattr(value, "n_splits", None)}
    return {
        "value": str(value) if isinstance(value, np.dtype) else getattr(value, "__name__", value)
    }


def decoded(described: dict[str, Any], stored: Generation) -> Any:
    if "kernel" in described:
        return Kernel.from_json(described["kernel"])
    if "features" in described:
        return read_map(stored, described["name"], described["features"])
    if "estimator" in described:
        return estimator_named(described["estimator"], stored)(
            **decoded(described["params"], stored)
        )
    if "mapping" in described:
        return dict(decoded(each, stored) for each in described["mapping"])
    return (
        [decoded(each, stored) for each in described["list"]]
        if "list" in described
        else described["value"]
    )


def estimator_named(name: str, stored: Generation) -> Any:
    name = name.removesuffix(REVISED)
    if name not in _MODULES:
        raise StoreError(
            f"{stored.store} holds a {name!r}, which this version of kmedist cannot open. Upgrade kmedist."
        )
    return _imported(name)


TASKS = {
    "classification": "SMMClassifier",
    "regression": "SMMRegressor",
    "ranking": "SMMRanker",
    "anomaly": "OneClassSMM",
}


def estimator_for(task: str) -> Any:
    return _imported(TASKS[task])


def _imported(name: str) -> Any:
    return getattr(import_module(f"kmedist.models.{_MODULES[name]}"), name)
