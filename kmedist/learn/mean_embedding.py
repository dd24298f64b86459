"""Kernel mean embeddings as a scikit-learn transformer."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from kmedist.compute.execution import compute
from kmedist.compute.progress import Stage
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import Header
from kmedist.data.space import Space
from kmedist.embedding.embed import plan_embedding
from kmedist.embedding.space_fitting import fit_space, warn_of_poor_features
from kmedist.errors import DataError, check_dtype, check_seed
from kmedist.kernels.features import FeatureMap
from kmedist.learn.kernel_machine.routes import check_precision
from kmedist.learn.model import Model
from kmedist.read.open import as_collection
from kmedist.store.generation import Generation
from kmedist.typing import Array, DataLike, FeaturesLike, KernelLike, Seed


class MeanEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Turns each bag into one row of features, for any estimator that takes a table.

    ``transform`` gives a NumPy array. For one that stays on the workers, use
    ``embed(X, like=fitted)``.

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
    >>> pipeline = make_pipeline(MeanEmbedding(), LogisticRegression())
    >>> pipeline.fit(X[:30], y[:30]).score(X[30:], y[30:])
    1.0
    """

    def __init__(
        self,
        kernel: KernelLike = "auto",
        features: FeaturesLike = "auto",
        *,
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.kernel = kernel
        self.features = features
        self.random_state = random_state
        self.dtype = dtype

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_valid = self.dtype in ("float32", "float64")
        tags.transformer_tags.preserves_dtype = [str(np.dtype(self.dtype))] if is_valid else []
        return tags

    def fit(self, X: DataLike, y: ArrayLike | None = None) -> Self:
        """Fit the kernel and the feature map on a sample of the bags. Labels are not used."""
        data = as_collection(X)
        seed = check_seed(self.random_state)
        dtype = check_dtype(self.dtype)
        if isinstance(data, Embeddings):
            data.space.check_options(self.kernel, self.features)
            check_precision(data, dtype)
            space = data.space
            self.error_ = data.error
        else:
            bags = _require_points(data)
            fitted = fit_space(
                bags, self.kernel, self.features, seed=seed, dtype=dtype, exact="never"
            )
            space = fitted.space
            self.error_ = fitted.error.gram
        warn_of_poor_features(space.features, self.error_)
        self.recipe_ = data.recipe
        self._training_paths = data.input_paths
        self._adopt_space(space)
        return self

    def transform(self, X: DataLike) -> np.ndarray:
        """Compute the embeddings, as (m, D)."""
        return compute(
            embed_lazily(self._conformed(X), self.space_), Stage("Embedding", is_long=True)
        )

    @property
    def _feature_map(self) -> FeatureMap:
        """``features_``, which is never None, since embeddings have no exact route."""
        assert self.features_ is not None
        return self.features_

    @property
    def _n_features_out(self) -> int:
        return self._feature_map.n_components

    @property
    def _approximation_error(self) -> float:
        return self.error_

    def _fitted_header(self) -> Header:
        attributes, arrays = self.space_.header()
        return attributes | {"error": self.error_, "recipe": self.recipe_}, arrays

    def _restore(self, stored: Generation) -> None:
        self._adopt_space(Space.from_store(stored))
        self.error_ = stored.attributes["error"]
        self.recipe_ = stored.attributes["recipe"]


def embed_lazily(bags: Collection, space: Space) -> Array:
    """Plan the embeddings of conformed bags in a space, or check that they are those already."""
    if isinstance(bags, Embeddings):
        space.require_same(bags.space)
        return bags.values
    return plan_embedding(_require_points(bags), space.features)[0]


def _require_points(data: Collection) -> Distributions:
    if not isinstance(data, Distributions):
        raise DataError("A Gram matrix holds no embeddings. Give the bags.")
    return data
