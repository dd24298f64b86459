"""Kernel mean embeddings as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kmedist.cluster.execution import compute
from kmedist.data import Distributions, Embeddings, as_collection
from kmedist.data.bag_table import Header
from kmedist.data.space import Space
from kmedist.embedding.embed import settle_space
from kmedist.embedding.feature_selection import precision_for, warn_of_poor_features
from kmedist.embedding.plan import plan_embedding
from kmedist.errors import DataError, check_dtype, check_seed
from kmedist.features import as_feature_map
from kmedist.kernels import as_kernel
from kmedist.machines.routes import check_precision
from kmedist.models.base import Model
from kmedist.store.generation import Generation


class MeanEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Turns each bag into one row of features, for any estimator that takes a table.

    ``transform`` gives a NumPy array. For one that stays on the workers, use ``embed(X, like=fitted)``.

    Parameters
    ----------
    kernel, features, random_state, dtype
        As for ``embed``.

    Attributes
    ----------
    kernel_, features_, error_
        As for ``SMMClassifier``.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import make_pipeline
    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(40) % 2
    >>> X = [rng.normal(scale=1 + label, size=(100, 2)) for label in y]
    >>> make_pipeline(MeanEmbedding(), LogisticRegression()).fit(X[:30], y[:30]).score(X[30:], y[30:])
    1.0
    """

    def __init__(
        self,
        kernel: Any = "auto",
        features: Any = "auto",
        *,
        random_state: Any = 0,
        dtype: Any = "float32",
    ) -> None:
        self.kernel, self.features, self.random_state, self.dtype = (
            kernel,
            features,
            random_state,
            dtype,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = (
            [str(np.dtype(self.dtype))] if self.dtype in _TYPES else []
        )
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the kernel and the feature map on a sample of the bags. Labels are not used."""
        data, seed, dtype = as_collection(X), check_seed(self.random_state), check_dtype(self.dtype)
        if isinstance(data, Embeddings):
            data.space.check_options(self.kernel, self.features)
            check_precision(data, dtype)
            space, self.error_ = data.space, data.error
        else:
            bags, wanted = _bags(data), as_feature_map(self.features)
            kernel = as_kernel(self.kernel, wanted.kernel if wanted else None)
            space, self.error_ = settle_space(
                bags, kernel, wanted, seed, precision_for(bags, kernel, dtype)
            )
        warn_of_poor_features(space.features, self.error_)
        self.recipe_ = data.recipe
        self._training_paths = data.input_paths
        self._adopt_space(space)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The embeddings, as (m, D)."""
        return compute(self._lazily(X), "Embedding")

    def _lazily(self, X: Any) -> Any:
        data = self._conformed(X)
        if isinstance(data, Embeddings):
            self.space_.require_same(data.space)
            return data.values
        return plan_embedding(_bags(data), self.features_)[0]

    @property
    def _n_features_out(self) -> int:
        return self.features_.n_components

    def _fitted_header(self) -> Header:
        attributes, arrays = self.space_.header()
        return attributes | {"error": self.error_, "recipe": self.recipe_}, arrays

    def _restore(self, stored: Generation) -> None:
        self._adopt_space(Space.from_store(stored))
        self.error_, self.recipe_ = stored.attributes["error"], stored.attributes["recipe"]


_TYPES = ("float32", "float64")


def _bags(data: Any) -> Distributions:
    if not isinstance(data, Distributions):
        raise DataError("A Gram matrix holds no embeddings. Give the bags.")
    return data
