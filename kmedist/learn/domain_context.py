"""``DomainContext``: each row, joined with what its whole group looks like."""

from typing import Any, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike
from scipy import linalg, sparse
from sklearn.base import TransformerMixin

from kmedist.compute.execution import compute
from kmedist.data import Bags
from kmedist.data.bag_table import Header
from kmedist.data.checks import as_matrix
from kmedist.data.collection import inputs_of
from kmedist.data.points import offsets_of
from kmedist.data.table import Table
from kmedist.errors import DataError, OptionError, check_integer, check_positive, listing
from kmedist.kernels.lengthscale import column_spreads
from kmedist.learn.mean_embedding import MeanEmbedding
from kmedist.learn.model import Model
from kmedist.read.formats.frames import as_frame, is_frame
from kmedist.read.open import as_table
from kmedist.store.generation import Generation
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed

# What n_components="auto" keeps.
_KEPT_VARIANCE = 0.9
_MAX_COMPONENTS = 16
# The columns' spreads are measured on at most this many rows.
_SAMPLE_ROWS = 2**16


class DomainContext(TransformerMixin, Model):
    """Joins each row of a table with its group's embedding, so that a model of rows can adapt to a
    new group.

    The output has the table's columns as they were, without the group, and then the embedding's
    leading principal components. ``transform`` embeds each group from the rows that it is given,
    so pass whole groups. The weights of a table from ``read_table(weight=...)`` count in the
    embeddings.

    Parameters
    ----------
    group : str or int, optional
        The name or position of the column that says which site, patient or other domain a row is
        from. For a table from ``read_table(group=...)``, leave it out.
    n_components : "auto" or int
        "auto" keeps 90% of the variance between groups, in at most 16 components.
    relative_variance : float
        The components' total variance, as a multiple of that of the table's own columns.
    kernel, features, random_state, dtype
        As for ``embed``.

    Examples
    --------
    >>> import pandas as pd
    >>> x = np.random.default_rng(0).normal(np.repeat([0, 1, 2], 50))
    >>> rows = pd.DataFrame({"site": np.repeat(["a", "b", "c"], 50), "x": x})
    >>> DomainContext(group="site", n_components=2).fit(rows).get_feature_names_out().tolist()
    ['x', 'context0', 'context1']
    """

    def __init__(
        self,
        group: str | int | None = None,
        *,
        n_components: str | int = "auto",
        relative_variance: float = 1.0,
        kernel: KernelLike = "auto",
        features: FeaturesLike = "auto",
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.group = group
        self.n_components = n_components
        self.relative_variance = relative_variance
        self.kernel = kernel
        self.features = features
        self.random_state = random_state
        self.dtype = dtype

    def fit(self, X: DataLike, y: ArrayLike | None = None) -> Self:
        """Fit to a table of shape (n, d), with its groups in any order. Labels are not used."""
        n_components = None
        if str(self.n_components) != "auto":
            n_components = check_integer("n_components", self.n_components)
        relative_variance = check_positive("relative_variance", self.relative_variance)
        bags, _ = self._as_bags(X, None)
        self._embedding = MeanEmbedding(
            self.kernel, self.features, random_state=self.random_state, dtype=self.dtype
        )
        embeddings = self._embedding.fit(bags).transform(bags).astype(np.float64)
        shares = bags.weight_totals / bags.weight_totals.sum()
        self._center = shares @ embeddings
        axes, variances = _principal_axes(embeddings, self._center, shares, n_components)
        scale = np.sqrt(relative_variance * _total_variance(bags) / (variances.sum() or 1.0))
        self._axes = axes.T * np.where(variances > 0, scale, 0.0)
        self._adopt_embedding()
        self._training_paths = inputs_of(X)
        return self

    def _adopt_embedding(self) -> None:
        """Set the public attributes from the fitted embedding and axes."""
        self._adopt_space(self._embedding.space_)
        self.recipe_ = self._embedding.recipe_
        self.n_components_ = self._axes.shape[1]
        if self.group is not None:
            self.n_features_in_ += 1

    def transform(self, X: DataLike) -> np.ndarray:
        """Return the rows in their own order, as (n, d + ``n_components_``)."""
        self._require_fitted()
        has_names = is_frame(X) or isinstance(X, Table)
        is_array = sparse.issparse(X) or isinstance(X, da.Array)
        table: Any = X if has_names or is_array else np.asarray(X)
        shape: tuple[int, ...] = () if has_names else table.shape
        if len(shape) == 2 and shape[1] != self.n_features_in_:
            raise DataError(
                f"X has {shape[1]} features, but DomainContext is expecting "
                f"{self.n_features_in_} features as input."
            )
        unconformed, order = self._as_bags(table, self)
        bags = self._embedding.conform(unconformed)
        assert isinstance(bags, Bags)
        context = (self._embedding.transform(bags) - self._center) @ self._axes
        joined = np.empty((len(order), bags.n_columns + self.n_components_))
        joined[order] = np.hstack([compute(bags.samples), np.repeat(context, bags.sizes, axis=0)])
        return joined

    @property
    def feature_names_in_(self) -> np.ndarray:
        raise AttributeError("Columns are matched by name, in any order.")

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        self._require_fitted()
        columns = self.space_.columns or [f"x{j}" for j in range(self.space_.n_columns)]
        components = [f"context{j}" for j in range(self.n_components_)]
        return np.array([*columns, *components], dtype=object)

    def _as_bags(self, X: DataLike, like: object) -> tuple[Bags, np.ndarray]:
        """Make a bag of each group, and give the position in X of each of their points."""
        table, groups = self.separate_groups(X, like)
        if groups.dtype.kind == "f":
            groups = np.where(np.isinf(groups), np.nan, groups)
        codes, names = pd.factorize(groups)
        if (codes < 0).any():
            raise DataError(
                f"The group of row {codes.argmin():,} is missing, NaN or inf. "
                "Fill it in, or drop the row."
            )
        order = np.argsort(codes, kind="stable")
        weights = None if table.weights is None else compute(table.weights)[order]
        offsets = offsets_of(np.bincount(codes))
        bags = Bags(
            compute(table.values)[order],
            offsets,
            weights=weights,
            columns=table.columns,
            ids=names.astype(str),
        )
        bags.recipe = table.recipe
        return bags, order

    def separate_groups(self, X: DataLike, like: object = None) -> tuple[Table, np.ndarray]:
        """Split X into a table of the other columns, and each row's group."""
        if isinstance(X, Table) and X.groups is not None and self.group is None:
            return X, compute(X.groups)
        if isinstance(X, Table) or self.group is None:
            raise OptionError(
                "Name the column of groups once: with DomainContext(group=...) for a frame or an "
                "array, or else with read_table(group=...)."
            )
        frame = _in_memory(X)
        n_columns = frame.shape[1]
        name = self.group
        if name not in frame.columns and isinstance(name, int) and -n_columns <= name < n_columns:
            name = frame.columns[name]
        if name not in frame.columns:
            raise DataError(
                f"X has no group column {self.group!r}. "
                f"Its columns are {listing(frame.columns, 20)}."
            )
        if n_columns < 2:
            raise DataError("X has 1 feature(s), which is the group, so there is nothing to embed.")
        if frame.empty:
            raise DataError("The table has no rows. Give at least one.")
        table = as_table(frame.drop(columns=name), like)
        assert table is not None
        return table, frame[name].to_numpy()

    def _fitted_header(self) -> Header:
        attributes, arrays = self._embedding._fitted_header()
        return attributes, arrays | {
            "center": (self._center, ("feature",)),
            "axes": (self._axes, ("feature", "axis")),
        }

    def _restore(self, stored: Generation) -> None:
        self._embedding = MeanEmbedding()
        self._embedding._restore(stored)
        self._center = stored.arrays["center"].read()
        self._axes = stored.arrays["axes"].read()
        self._adopt_embedding()


def _in_memory(X: DataLike) -> pd.DataFrame:
    """Bring a table into memory as a frame. An array may hold text, as its groups may."""
    table: Any = as_frame(X) if is_frame(X) else X
    if dask.is_dask_collection(table):
        table = table.compute()
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, np.ndarray) and table.dtype.kind in "OU" and table.ndim == 2:
        return pd.DataFrame(table)
    values, _ = as_matrix(table, "X")
    return pd.DataFrame(values)


def _principal_axes(
    embeddings: np.ndarray, center: np.ndarray, shares: np.ndarray, n_components: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the leading axes of weighted embeddings, as rows, and the variance along each."""
    weighted = (embeddings - center) * np.sqrt(shares)[:, None]
    _, singular_values, axes = linalg.svd(weighted, full_matrices=False)
    # Anything smaller is the embeddings' rounding error.
    is_real = singular_values > 1e-5 * np.linalg.norm(center)
    variances = np.where(is_real, singular_values**2, 0)
    if n_components is None:
        falls_short = np.cumsum(variances) < _KEPT_VARIANCE * variances.sum()
        n_components = min(_MAX_COMPONENTS, 1 + int(np.count_nonzero(falls_short)))
    if n_components > len(axes):
        raise OptionError(
            f"{len(embeddings):,} groups give at most {len(axes)} components. Lower n_components."
        )
    axes = axes[:n_components]
    # The SVD leaves each sign open, so the largest entry is made positive.
    largest_entries = axes[np.arange(n_components), np.abs(axes).argmax(axis=1)]
    return axes * np.sign(largest_entries)[:, None], variances[:n_components]


def _total_variance(bags: Bags) -> float:
    """Sum the columns' squared spreads, on a sample of the rows that have any weight."""
    weights = np.ones(len(bags.samples))
    if bags.weights is not None:
        weights = compute(bags.weights) * np.repeat(bags.weight_totals, bags.sizes)
    rows = np.flatnonzero(weights)
    rows = rows[:: len(rows) // _SAMPLE_ROWS + 1]
    sample = bags.samples[rows].astype(np.float64)
    varies = np.ptp(sample, axis=0) > 0
    return float((column_spreads(sample, weights[rows])[varies] ** 2).sum())
