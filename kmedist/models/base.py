"""What the estimators share: nested parameters, saving and loading."""

from collections import defaultdict
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.data.stored_maps import map_header, read_map
from kmedist.data.table import Header
from kmedist.errors import KmedistError, KmedistWarning, OptionError, listing
from kmedist.hashing import fingerprint
from kmedist.kernels import FeatureMap, Kernel, as_feature_map, as_kernel
from kmedist.store.reading import Generation
from kmedist.store.writing import StoreWriter


class NotFittedError(KmedistError, exceptions.NotFittedError):
    code = "not-fitted"


class ConvergenceWarning(KmedistWarning, exceptions.ConvergenceWarning):
    """The solver stopped before it reached the duality gap that was asked for."""


class Model(BaseEstimator):
    kind: ClassVar[str] = "model"

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn, but kernels and feature maps are immutable, so they are replaced."""
        own, nested = self.get_params(deep=False), defaultdict[str, dict[str, Any]](dict)
        for key, value in params.items():
            name, _, inner = key.partition("__")
            if name not in own:
                raise OptionError(f"Invalid parameter {name!r} for {type(self).__name__}. It has: {listing(own, 20)}.")
            if inner:
                nested[name][inner] = value
            else:
                setattr(self, name, value)
        for name, changes in nested.items():
            value = getattr(self, name)
            if isinstance(value, str) and name in ("kernel", "level2"):
                value = as_kernel(value)
            elif isinstance(value, str) and name.endswith("features"):
                value = as_feature_map(value)
            if not isinstance(value, Kernel | FeatureMap):
                raise OptionError(
                    f"{name}={getattr(self, name)!r} has no {listing(changes)}. Set {name} to an object first."
                )
            setattr(self, name, value.with_params(**changes))
        return self

    def _require_fitted(self) -> None:
        if not hasattr(self, "space_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def params_header(self) -> Header:
        described: dict[str, Any] = {}
        arrays: dict[str, Any] = {}
        for name, value in self.get_params(deep=False).items():
            if isinstance(value, Kernel):
                described[name] = {"kernel": value.to_json()}
            elif isinstance(value, FeatureMap):
                attributes, fitted = map_header(value, f"param_{name}")
                described[name], arrays = {"features": attributes[f"param_{name}"]}, arrays | fitted
            else:
                value = value.item() if isinstance(value, np.generic) else value
                # A random generator's state means nothing once the model is fitted.
                described[name] = {"value": None if hasattr(value, "bytes") else getattr(value, "__name__", value)}
        return {"estimator": type(self).__name__, "params": described}, arrays

    def warn_of_shortfalls(self) -> None:
        raise NotImplementedError

    def _fitted_header(self) -> Header:
        raise NotImplementedError

    def _restore(self, stored: Generation) -> None:
        raise NotImplementedError

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write the fitted model as a Zarr store, which ``kmedist.load`` opens. Nothing is pickled."""
        self._require_fitted()
        job = fingerprint(self.params_header(), self._fitted_header())
        with StoreWriter(path, self.kind, job, overwrite) as writer:
            self._write(writer)

    def fit_into(self, path: Any, data: Collection, overwrite: bool) -> Self:
        """Fit and save. The path is claimed first, so that a refusal comes before the work."""
        with StoreWriter(path, self.kind, fingerprint(data.fingerprint(), self.params_header()), overwrite) as writer:
            if (finished := writer.finished()) is not None:
                (model := self.from_store(finished)).warn_of_shortfalls()
                return model
            self.fit(data)._write(writer)
        return self

    def _write(self, writer: StoreWriter) -> None:
        (params, param_arrays), (fitted, arrays) = self.params_header(), self._fitted_header()
        writer.write_header(params | fitted, param_arrays | arrays)
        writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        params: dict[str, Any] = {}
        for name, described in stored.attributes["params"].items():
            if "kernel" in described:
                params[name] = Kernel.from_json(described["kernel"])
            elif "features" in described:
                params[name] = read_map(stored, f"param_{name}", described["features"])
            else:
                params[name] = described["value"]
        model = cls(**params)
        model._restore(stored)
        return model
