"""How stores name estimators, and hold their parameters: as JSON, with any arrays set aside."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data.space import map_header, read_map
from kmedist.errors import StoreError
from kmedist.kernels import Kernel
from kmedist.kernels.features import FeatureMap
from kmedist.store.generation import Generation
from kmedist.tasks import Task

# The module of each estimator. Only these can be named by a store.
_MODULES = {
    "AutoSMMClassifier": "auto",
    "AutoSMMRegressor": "auto",
    "ConditionalEmbedding": "conditional.estimator",
    "DomainContext": "context",
    "MeanEmbedding": "mean_embedding",
    "OneClassSMM": "one_class",
    "SMMClassifier": "classifier",
    "SMMRanker": "ranker",
    "SMMRegressor": "regressor",
    "SMMSearchCV": "search",
}
# Follows the stored name of an estimator that version 0.1.0 would misread, so that it refuses.
REVISED = ", revision 2"


def encoded(value: Any, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Any parameter's value as JSON. The arrays of a fitted feature map are added to ``arrays``.

    ``name`` is unique to this value, and begins the names of those arrays.
    """
    if isinstance(value, Kernel):
        return {"kernel": value.to_json()}
    if isinstance(value, FeatureMap):
        attributes, map_arrays = map_header(value, name)
        arrays.update(map_arrays)
        return {"features": attributes[name], "name": name}
    if isinstance(value, BaseEstimator):
        params = encoded(value.get_params(deep=False), name, arrays)
        return {"estimator": type(value).__name__, "params": params}
    if isinstance(value, Mapping):
        return {"mapping": encoded(list(value.items()), name, arrays)["list"]}
    if isinstance(value, list | tuple | range | np.ndarray):
        return {"list": [encoded(item, f"{name}_{i}", arrays) for i, item in enumerate(value)]}
    if isinstance(value, np.generic):
        return {"value": value.item()}
    if isinstance(value, np.dtype):
        return {"value": str(value)}
    if hasattr(value, "bytes") or hasattr(value, "get_n_splits"):
        # A random generator's state means nothing once the model is fitted, and a splitter is code.
        return {"value": getattr(value, "n_splits", None)}
    # A type such as np.float32 goes by its name.
    return {"value": getattr(value, "__name__", value)}


def decoded(described: dict[str, Any], stored: Generation) -> Any:
    """The value that ``encoded`` described, with any arrays read from the store."""
    if "kernel" in described:
        return Kernel.from_json(described["kernel"])
    if "features" in described:
        return read_map(stored, described["name"], described["features"])
    if "estimator" in described:
        estimator_class = estimator_named(described["estimator"], stored)
        return estimator_class(**decoded(described["params"], stored))
    if "mapping" in described:
        return dict(decoded(pair, stored) for pair in described["mapping"])
    if "list" in described:
        return [decoded(item, stored) for item in described["list"]]
    return described["value"]


def estimator_named(name: str, stored: Generation) -> type[BaseEstimator]:
    """The class of the estimator that a store names."""
    name = name.removesuffix(REVISED)
    if name not in _MODULES:
        raise StoreError(
            f"{stored.store} holds a {name!r}, which this version of kmedist cannot open. "
            "Upgrade kmedist."
        )
    return _estimator_class(name)


def estimator_for(task: Task) -> type[BaseEstimator]:
    """The class of the SMM that learns a task."""
    return _estimator_class(task.estimator_name)


def _estimator_class(name: str) -> type[BaseEstimator]:
    return getattr(import_module("kmedist"), name)
