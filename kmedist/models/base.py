"""What the estimators share: nested parameters, saving and loading."""

from collections import defaultdict
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator

from kmedist.data import Collection, as_collection
from kmedist.data.bag_table import Header
from kmedist.data.description import facts_html
from kmedist.data.space import Space
from kmedist.errors import DataError, KmedistError, KmedistWarning, OptionError, listing
from kmedist.features import FeatureMap, as_feature_map
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel, as_kernel
from kmedist.models.description import model_facts
from kmedist.models.parameters import decoded, encoded
from kmedist.store.checkpoints import kept_in
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter


class NotFittedError(KmedistError, exceptions.NotFittedError):
    code = "not-fitted"


class ConvergenceWarning(KmedistWarning, exceptions.ConvergenceWarning):
    """The solver stopped before it reached the duality gap that was asked for."""


class Model(BaseEstimator):
    kind: ClassVar[str] = "model"
    recipe_: dict[str, Any] | None
    # The store that it was loaded from; and the files and stores that it was fitted on, which saving must spare.
    input_paths: tuple[str, ...] = ()
    _training_paths: tuple[str, ...] = ()

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn, but kernels and feature maps are immutable, so they are replaced."""
        own, nested = self.get_params(deep=False), defaultdict[str, dict[str, Any]](dict)
        for key, value in params.items():
            name, _, inner = key.partition("__")
            if name not in own:
                raise OptionError(
                    f"Invalid parameter {name!r} for {type(self).__name__}. It has: {listing(own, 20)}."
                )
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
            if isinstance(value, Model):
                value.set_params(**changes)
                continue
            if not isinstance(value, Kernel | FeatureMap):
                raise OptionError(
                    f"{name}={getattr(self, name)!r} has no {listing(changes)}. Set {name} to an object first."
                )
            setattr(self, name, value.with_params(**changes))
        return self

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """In a notebook, what the fit chose follows scikit-learn's view of the parameters."""
        bundle = super()._repr_mimebundle_(**options)
        if "text/html" in bundle and hasattr(self, "space_"):
            bundle["text/html"] += facts_html("Fitted", model_facts(self))
        return bundle

    def _require_fitted(self) -> None:
        if not hasattr(self, "space_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _adopt_space(self, space: Space) -> None:
        self.space_, self.kernel_, self.features_ = space, space.kernel, space.features
        self.n_features_in_ = space.n_columns

    @property
    def feature_names_in_(self) -> np.ndarray:
        if self.space_.columns is None:
            raise AttributeError("The training data had no column names.")
        return np.array(self.space_.columns, dtype=object)

    def _conformed(self, X: Any) -> Any:
        """X with the transforms, categories and order of columns that the training data had."""
        self._require_fitted()
        data = as_collection(X).read_as(self.recipe_)
        if data.n_columns != self.n_features_in_ and not (data.columns and self.space_.columns):
            raise DataError(
                f"X has {data.n_columns} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input. Give the same columns as for fit."
            )
        return data.with_columns(self.space_.columns, self.space_.n_columns)

    def _params_header(self) -> Header:
        arrays: dict[str, Any] = {}
        described = {
            name: encoded(value, f"param_{name}", arrays)
            for name, value in self.get_params(deep=False).items()
        }
        return {"estimator": type(self).__name__, "params": described}, arrays

    def _warn_of_shortfalls(self) -> None:
        """Repeat the warnings of the fit, for a model that was found in its store."""

    def _fitted_header(self) -> Header:
        raise NotImplementedError

    def _restore(self, stored: Generation) -> None:
        raise NotImplementedError

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write the fitted model as a Zarr store, which ``kmedist.load`` opens. Nothing is pickled."""
        self._require_fitted()
        job = fingerprint(self._params_header(), self._fitted_header())
        with StoreWriter(path, self.kind, job, overwrite, inputs=self._training_paths) as writer:
            self._write(writer)

    def _fit_into(self, path: Any, data: Collection, overwrite: bool, **extra: Any) -> Self:
        """Fit and save. The path is claimed first, so that a refusal comes before the work."""
        job = fingerprint(data.fingerprint(), self._params_header(), extra)
        with StoreWriter(path, self.kind, job, overwrite, inputs=data.input_paths) as writer:
            if (finished := writer.finished()) is not None:
                (model := self.from_store(finished))._warn_of_shortfalls()
                return model
            with kept_in(writer.checkpoints):
                self.fit(data, **extra)
            self._write(writer)
        return self

    def _write(self, writer: StoreWriter) -> None:
        (params, param_arrays), (fitted, arrays) = self._params_header(), self._fitted_header()
        writer.write_header(params | fitted, param_arrays | arrays)
        writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        params = {
            name: decoded(described, stored)
            for name, described in stored.attributes["params"].items()
        }
        model = cls(**params)
        model._restore(stored)
        model.input_paths = (stored.store.url,)
        return model
