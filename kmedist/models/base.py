"""What the estimators share: nested parameters, saving and loading."""

from collections import defaultdict
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import exceptions
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.data.bag_table import Header
from kmedist.data.description import facts_html
from kmedist.data.recipes import Recipe
from kmedist.data.sampling import limit_sizes
from kmedist.data.space import Space, conform
from kmedist.errors import KmedistError, KmedistWarning, OptionError, listing
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import FeatureMap, as_feature_map
from kmedist.models.description import model_facts
from kmedist.models.parameters import decoded, encoded
from kmedist.read.open import as_collection
from kmedist.store.checkpoints import checkpointing_in
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter
from kmedist.typing import DataLike, PathLike


class NotFittedError(KmedistError, exceptions.NotFittedError):
    """A model was used before it was fitted."""

    code = "not-fitted"


class ConvergenceWarning(KmedistWarning, exceptions.ConvergenceWarning):
    """The solver stopped before it reached the duality gap that was asked for."""


class Model(BaseEstimator):
    """The base of every estimator. It is fitted once it has a ``space_``.

    A subclass is stored through ``_fitted_header``, and read back through ``_restore``.
    """

    kind: ClassVar[str] = "model"
    recipe_: Recipe | None
    # The store that it was loaded from.
    input_paths: tuple[str, ...] = ()
    # The files and stores that it was fitted on, which saving must spare.
    _training_paths: tuple[str, ...] = ()
    # Set where the bags' sizes would give their labels away: the most points of a bag that count.
    size_limit_: int | None = None

    def set_params(self, **params: Any) -> Self:
        """Set parameters as in scikit-learn. Kernels and feature maps are replaced, not changed."""
        names = self.get_params(deep=False)
        nested: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in params.items():
            name, _, inner_name = key.partition("__")
            if name not in names:
                raise OptionError(
                    f"Invalid parameter {name!r} for {type(self).__name__}. "
                    f"It has: {listing(names, 20)}."
                )
            if inner_name:
                nested[name][inner_name] = value
            else:
                setattr(self, name, value)
        for name, changes in nested.items():
            self._set_nested_params(name, changes)
        return self

    def _set_nested_params(self, name: str, changes: dict[str, Any]) -> None:
        """Change the estimator, kernel or feature map that one parameter holds or names."""
        value = getattr(self, name)
        if isinstance(value, str) and name in ("kernel", "level2"):
            value = as_kernel(value)
        elif isinstance(value, str) and name.endswith("features"):
            value = as_feature_map(value)
        if isinstance(value, Model):
            value.set_params(**changes)
        elif isinstance(value, Kernel | FeatureMap):
            setattr(self, name, value.with_params(**changes))
        else:
            raise OptionError(
                f"{name}={getattr(self, name)!r} has no {listing(changes)}. "
                f"Set {name} to an object first."
            )

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """A notebook's view: scikit-learn's of the parameters, and then what the fit chose."""
        bundle = super()._repr_mimebundle_(**options)
        if "text/html" in bundle and hasattr(self, "space_"):
            bundle["text/html"] += facts_html("Fitted", model_facts(self))
        return bundle

    def _require_fitted(self) -> None:
        if not hasattr(self, "space_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _adopt_space(self, space: Space) -> None:
        """Keep a fitted space, and set the public attributes that describe it."""
        self.space_ = space
        self.kernel_ = space.kernel
        self.features_ = space.features
        self.n_features_in_ = space.n_columns

    @property
    def feature_names_in_(self) -> np.ndarray:
        if self.space_.columns is None:
            raise AttributeError("The training data had no column names.")
        return np.array(self.space_.columns, dtype=object)

    def _conformed(self, X: DataLike) -> Collection:
        """X with the transforms, categories, order of columns and thinning of the training data."""
        self._require_fitted()
        data = conform(as_collection(X, self), self.space_, type(self).__name__)
        return limit_sizes(data, self.size_limit_)

    def _warn_of_shortfalls(self) -> None:
        """Give the warnings of the fit, which a model that is found in its store repeats."""

    def _params_header(self) -> Header:
        """The attributes and arrays that store the estimator's name and parameters."""
        arrays: dict[str, Any] = {}
        params = {
            name: encoded(value, f"param_{name}", arrays)
            for name, value in self.get_params(deep=False).items()
        }
        return {"estimator": type(self).__name__, "params": params}, arrays

    def _fitted_header(self) -> Header:
        """The attributes and arrays that store what was fitted."""
        raise NotImplementedError

    def _restore(self, stored: Generation) -> None:
        """Set the fitted state from what ``_fitted_header`` stored."""
        raise NotImplementedError

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the fitted model as a Zarr store, for ``kmedist.load``. Nothing is pickled."""
        self._require_fitted()
        job = fingerprint(self._params_header(), self._fitted_header())
        with StoreWriter(path, self.kind, job, overwrite, inputs=self._training_paths) as writer:
            self._write(writer)

    def _fit_into(
        self, path: PathLike, data: Collection, overwrite: bool, **fit_params: ArrayLike
    ) -> Self:
        """Fit and save. The path is claimed first, so that a refusal comes before the work."""
        job = fingerprint(data.fingerprint(), self._params_header(), fit_params)
        with StoreWriter(path, self.kind, job, overwrite, inputs=data.input_paths) as writer:
            finished = writer.finished()
            if finished is not None:
                model = self.from_store(finished)
                model._warn_of_shortfalls()
                return model
            with checkpointing_in(writer.checkpoints):
                self.fit(data, **fit_params)
            self._write(writer)
        return self

    def _write(self, writer: StoreWriter) -> None:
        params, param_arrays = self._params_header()
        fitted, fitted_arrays = self._fitted_header()
        fitted["size_limit"] = self.size_limit_
        writer.write_header(params | fitted, param_arrays | fitted_arrays)
        writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        """The fitted model that a store holds."""
        params = {
            name: decoded(described, stored)
            for name, described in stored.attributes["params"].items()
        }
        model = cls(**params)
        model.size_limit_ = stored.attributes.get("size_limit")
        model._restore(stored)
        model.input_paths = (stored.store.url,)
        return model
