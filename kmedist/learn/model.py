"""``Model``: what every estimator shares, which is nested parameters, saving and loading."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn import exceptions
from sklearn.base import BaseEstimator

import kmedist
from kmedist.data import Collection
from kmedist.data.bag_table import Header
from kmedist.data.description import settings_of
from kmedist.data.recipes import Recipe
from kmedist.data.sampling import limit_sizes
from kmedist.data.space import Space, conform, map_header, read_map
from kmedist.embedding.space_fitting import asks_for_views
from kmedist.errors import KmedistError, OptionError, StoreError, listing
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import FeatureMap, as_feature_map
from kmedist.learn.splits.folds import is_splitter
from kmedist.learn.training_digests import TrainingDigests
from kmedist.read.open import as_collection
from kmedist.store.checkpoints import checkpointing_in
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter
from kmedist.summary import Facts, Summary
from kmedist.typing import DataLike, PathLike

# Every estimator that has been defined, by its name. Only these can be named by a store.
ESTIMATORS: dict[str, type["Model"]] = {}


class NotFittedError(KmedistError, exceptions.NotFittedError):
    """A model was used before it was fitted."""

    code = "not-fitted"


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
    # What it keeps to recognise its training bags in a second cohort.
    training_digests_: TrainingDigests | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A user's class cannot take the place of one of the package's own.
        if cls.__module__.startswith("kmedist.") or cls.__name__ not in kmedist.__all__:
            ESTIMATORS[cls.__name__] = cls

    def __sklearn_is_fitted__(self) -> bool:
        return "space_" in vars(self)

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
        """Show scikit-learn's view of the parameters in a notebook, and what the fit chose."""
        bundle = super()._repr_mimebundle_(**options)
        if "text/html" in bundle and self.__sklearn_is_fitted__():
            bundle["text/html"] += replace(self.summarize(), title="Fitted").as_html()
        return bundle

    def facts(self) -> Facts:
        """Say what the fit chose and reached, as JSON values. A subclass adds its own."""
        columns = self.space_.columns
        # Views have several kernels, and approximate none.
        has_one_kernel = not asks_for_views(self.features_)
        return {
            "estimator": type(self).__name__,
            "task": None,
            "classes": None,
            "outputs": None,
            "columns": None if columns is None else list(columns),
            "kernel": settings_of(self.kernel_) if has_one_kernel else None,
            "features": settings_of(self.features_),
            "approximation_error": self._approximation_error if has_one_kernel else None,
        }

    @property
    def _approximation_error(self) -> float | None:
        """The measured error of its feature map, if it has one that stands for a kernel."""
        return None

    def summarize(self) -> Summary:
        """Describe the fitted model, for a terminal, JSON or a page."""
        return Summary(facts=self.facts())

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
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
        """Open X, with the transforms, categories, columns and thinning of the training data."""
        self._require_fitted()
        return self.conform(as_collection(X, self))

    def conform(self, bags: Collection) -> Collection:
        """Do the same for bags that are open already."""
        return limit_sizes(conform(bags, self.space_, type(self).__name__), self.size_limit_)

    def _warn_of_shortfalls(self) -> None:
        """Give the warnings of the fit, which a model that is found in its store repeats."""

    def params_header(self) -> Header:
        """Return the attributes and arrays that store the estimator's name and parameters."""
        arrays: dict[str, Any] = {}
        params = {
            name: params_to_json(value, f"param_{name}", arrays)
            for name, value in self.get_params(deep=False).items()
        }
        return {"estimator": type(self).__name__, "params": params}, arrays

    def _fitted_header(self) -> Header:
        """Return the attributes and arrays that store what was fitted."""
        raise NotImplementedError

    def _restore(self, stored: Generation) -> None:
        """Set the fitted state from what ``_fitted_header`` stored."""
        raise NotImplementedError

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the fitted model as a Zarr store, for ``kmedist.load``. Nothing is pickled."""
        self._require_fitted()
        job = fingerprint(self.params_header(), self._fitted_header())
        with StoreWriter(path, self.kind, job, overwrite, inputs=self._training_paths) as writer:
            self._write(writer)

    def fit_into(
        self, path: PathLike, data: Collection, overwrite: bool, **fit_params: ArrayLike
    ) -> Self:
        """Fit and save. The path is claimed first, so that a refusal comes before the work."""
        job = fingerprint(data.fingerprint(), self.params_header(), fit_params)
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
        params, param_arrays = self.params_header()
        fitted, fitted_arrays = self._fitted_header()
        fitted["size_limit"] = self.size_limit_
        writer.write_header(params | fitted, param_arrays | fitted_arrays)
        writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        """Read the fitted model that a store holds."""
        params = {
            name: params_from_json(described, stored)
            for name, described in stored.attributes["params"].items()
        }
        model = cls(**params)
        model.size_limit_ = stored.attributes["size_limit"]
        model._restore(stored)
        model.input_paths = (stored.store.url,)
        return model


def params_to_json(value: Any, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Describe a parameter's value in JSON, and add any feature map's arrays to ``arrays``.

    ``name`` is unique to this value, and begins the names of those arrays.
    """
    if isinstance(value, Kernel):
        return {"kernel": value.to_json()}
    if isinstance(value, FeatureMap):
        attributes, map_arrays = map_header(value, name)
        arrays.update(map_arrays)
        return {"features": attributes[name], "name": name}
    if isinstance(value, BaseEstimator):
        params = params_to_json(value.get_params(deep=False), name, arrays)
        return {"estimator": type(value).__name__, "params": params}
    if isinstance(value, Mapping):
        return {"mapping": params_to_json(list(value.items()), name, arrays)["list"]}
    if isinstance(value, list | tuple | range | np.ndarray):
        return {
            "list": [params_to_json(item, f"{name}_{i}", arrays) for i, item in enumerate(value)]
        }
    if isinstance(value, np.generic):
        return {"value": value.item()}
    if isinstance(value, np.dtype):
        return {"value": str(value)}
    if isinstance(value, np.random.RandomState | np.random.Generator):
        # Its state means nothing once the model is fitted.
        return {"value": None}
    if is_splitter(value):
        # A splitter is code, so only its number of splits is kept, if that needs no data.
        with suppress(ValueError, TypeError, AttributeError):
            return {"value": int(cast(Any, value).get_n_splits())}
        return {"value": None}
    # A type such as np.float32 goes by its name.
    return {"value": value.__name__ if isinstance(value, type) else value}


def params_from_json(described: dict[str, Any], stored: Generation) -> Any:
    """Rebuild the value that ``params_to_json`` described, reading arrays from the store."""
    if "kernel" in described:
        return Kernel.from_json(described["kernel"])
    if "features" in described:
        return read_map(stored, described["name"], described["features"])
    if "estimator" in described:
        estimator_class = estimator_named(described["estimator"], stored)
        return estimator_class(**params_from_json(described["params"], stored))
    if "mapping" in described:
        return dict(params_from_json(pair, stored) for pair in described["mapping"])
    if "list" in described:
        return [params_from_json(item, stored) for item in described["list"]]
    return described["value"]


def estimator_named(name: str, stored: Generation) -> type[Model]:
    """Find the class of the estimator that a store names."""
    if name in kmedist.__all__:
        # The package imports an estimator, which registers it, when it is first asked for.
        getattr(kmedist, name)
    if name not in ESTIMATORS:
        raise StoreError(
            f"{stored.store} holds a {name!r}, which this version of kmedist cannot open. "
            "Upgrade kmedist."
        )
    return ESTIMATORS[name]
