"""``DomainContext``: each row, joined with what its whole group looks like."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import linalg
from sklearn.base import TransformerMixin

from kmedist.cluster.execution import compute
from kmedist.data import Bags
from kmedist.data.arrays import as_table
from kmedist.data.bag_table import Header
from kmedist.data.pieces import offsets_of
from kmedist.data.provenance import inputs_of
from kmedist.data.table import Table
from kmedist.errors import DataError, OptionError, check_integer, check_positive, listing
from kmedist.kernels.lengthscale import column_spreads
from kmedist.models.base import Model
from kmedist.models.mean_embedding import MeanEmbedding
from kmedist.store.generation import Generation

_KEPT_VARIANCE, _MOST_COMPONENTS = 0.9, 16
_SAMPLE_ROWS = 2**16


class DomainContext(TransformerMixin, Model):
    """Joins each row of a table with its group's embedding, so that a model of rows can adapt to a new group.

    The output has the table's columns as they were, without the group, and then the embedding's leading principal
    components. ``transform`` embeds each group from the rows that it is given, so pass whole groups.
    The weights of a table from ``read_table(weight=...)`` count in the embeddings.

    Parameters
    ----------
    group : str or int, optional
        The name or position of the column that says which site, patient or other domain a row is from.
        For a table from ``read_table(group=...)``, leave it out.
    n_components : "auto" or int
        "auto" keeps 90% of the variance between groups, in at most 16 components.
    relative_variance : float
        The components' total variance, as a multiple of that of the table's own columns.
    kernel, features, random_state, dtype
        As for ``embed``.

    Examples
    --------
    >>> import pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> rows = pd.DataFrame({"site": np.repeat(["a", "b", "c"], 50), "x": rng.normal(np.repeat([0, 1, 2], 50))})
    >>> DomainContext(group="site", n_components=2).fit(rows).get_feature_names_out().tolist()
    ['x', 'context0', 'context1']
    """

    def __init__(
        self,
        group: str | int | None = None,
        *,
        n_components: Any = "auto",
        relative_variance: float = 1.0,
        kernel: Any = "auto",
        features: Any = "auto",
        random_state: Any = 0,
        dtype: Any = "float32",
    ) -> None:
        self.group, self.n_components, self.relative_variance = (
            group,
            n_components,
            relative_variance,
        )
        self.kernel, self.features, self.random_state, self.dtype = (
            kernel,
            features,
            random_state,
            dtype,
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to a table of shape (n, d), in which groups may lie in any order. Labels are not used."""
        wanted = (
            None
            if str(self.n_components) == "auto"
            else check_integer("n_components", self.n_components)
        )
        multiple, (bags, _) = (
            check_positive("relative_variance", self.relative_variance),
            self._grouped(X),
        )
        self._embedding = MeanEmbedding(
            self.kernel, self.features, random_state=self.random_state, dtype=self.dtype
        )
        values = self._embedding.fit(bags).transform(bags).astype(np.float64)
        shares = bags.weight_totals / bags.weight_totals.sum()
        self._center = shares @ values
        _, roots, axes = linalg.svd(
            (values - self._center) * np.sqrt(shares)[:, None], full_matrices=False
        )
        variances = np.where(roots > 1e-5 * np.linalg.norm(self._center), roots**2, 0)
        count = wanted or min(
            _MOST_COMPONENTS,
            1 + int((np.cumsum(variances) < _KEPT_VARIANCE * variances.sum()).sum()),
        )
        if count > len(axes):
            raise OptionError(
                f"{len(bags):,} groups give at most {len(axes)} components. Lower n_components."
            )
        own = _total_variance(bags)
        axes = (
            axes[:count]
            * np.sign(axes[np.arange(count), np.abs(axes[:count]).argmax(axis=1)])[:, None]
        )
        self._axes = (
            axes.T
            * (variances[:count] > 0)
            * np.sqrt(multiple * own / (variances[:count].sum() or 1.0))
        )
        self._adopt_embedding()
        self._training_paths = inputs_of(X)
        return self

    def _adopt_embedding(self) -> None:
        self._adopt_space(self._embedding.space_)
        self.recipe_, self.n_components_ = self._embedding.recipe_, self._axes.shape[1]
        self.n_features_in_ += self.group is not None

    def transform(self, X: Any) -> np.ndarray:
        """The rows in their own order, as (n, d + ``n_components_``)."""
        self._require_fitted()
        X = X if hasattr(X, "shape") else np.asarray(X)
        if not hasattr(X, "columns") and len(X.shape) == 2 and X.shape[1] != self.n_features_in_:
            raise DataError(
                f"X has {X.shape[1]} features, but DomainContext is expecting {self.n_features_in_} features as input."
            )
        bags, order = self._grouped(X)
        bags = self._embedding._conformed(bags)
        context = (self._embedding.transform(bags) - self._center) @ self._axes
        joined = np.empty((len(order), bags.n_columns + self.n_components_))
        joined[order] = np.hstack([compute(bags.samples), np.repeat(context, bags.sizes, axis=0)])
        return joined

    @property
    def feature_names_in_(self) -> np.ndarray:
        raise AttributeError("Columns are matched by name, in any order.")

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        self._require_fitted()
        own = self.space_.columns or [f"x{j}" for j in range(self.space_.n_columns)]
        return np.array([*own, *(f"context{j}" for j in range(self.n_components_))], dtype=object)

    def _grouped(self, X: Any) -> tuple[Bags, np.ndarray]:
        """A bag for each group, and the rows' positions in X."""
        (values, columns), groups = self._separated(X)
        if not len(values):
            raise DataError("The table has no rows. Give at least one.")
        codes, names = pd.factorize(
            pd.Series(groups).replace([np.inf, -np.inf], np.nan)
            if groups.dtype.kind == "f"
            else groups
        )
        if (codes < 0).any():
            raise DataError(
                f"The group of row {codes.argmin():,} is missing, NaN or inf. Fill it in, or drop the row."
            )
        order = np.argsort(codes, kind="stable")
        weights = (
            compute(X.weights)[order] if isinstance(X, Table) and X.weights is not None else None
        )
        offsets = offsets_of(np.bincount(codes))
        bags = Bags(
            compute(values)[order], offsets, weights=weights, columns=columns, ids=names.astype(str)
        )
        bags.recipe = X.recipe if isinstance(X, Table) else None
        return bags, order

    def _separated(self, X: Any) -> tuple[tuple[Any, Any], Any]:
        if isinstance(X, Table) or self.group is None:
            if not isinstance(X, Table) or X.groups is None or self.group is not None:
                raise OptionError(
                    "Name the column of groups once: with DomainContext(group=...) for a frame or an array, or else "
                    "with read_table(group=...)."
                )
            return (X.values, X.columns), compute(X.groups)
        if not isinstance(X, pd.DataFrame):
            X = X.compute() if hasattr(X, "compute") else X
            is_mixed = (
                getattr(X, "dtype", None) is not None and X.dtype.kind in "OU" and X.ndim == 2
            )
            X = pd.DataFrame(
                X if is_mixed or isinstance(X, pd.DataFrame) else as_table(X, "X", None)[0]
            )
        name = self.group
        if name not in X.columns and isinstance(name, int) and -X.shape[1] <= name < X.shape[1]:
            name = X.columns[name]
        if name not in X.columns:
            raise DataError(
                f"X has no group column {self.group!r}. Its columns are {listing(X.columns, 20)}."
            )
        if X.shape[1] < 2:
            raise DataError("X has 1 feature(s), which is the group, so there is nothing to embed.")
        return as_table(X.drop(columns=name), "X", None), X[name].to_numpy()

    def _fitted_header(self) -> Header:
        attributes, arrays = self._embedding._fitted_header()
        return attributes, arrays | {
            "center": (self._center, ("feature",)),
            "axes": (self._axes, ("feature", "axis")),
        }

    def _restore(self, stored: Generation) -> None:
        self._embedding = MeanEmbedding()
        self._embedding._restore(stored)
        self._center, self._axes = stored.arrays["center"].read(), stored.arrays["axes"].read()
        self._adopt_embedding()


def _total_variance(bags: Bags) -> float:
    """The sum of the columns' squared spreads, on a sample of the rows that have any weight."""
    weights = np.ones(len(bags.samples))
    if bags.weights is not None:
        weights = compute(bags.weights) * np.repeat(bags.weight_totals, bags.sizes)
    rows = np.flatnonzero(weights)
    rows = rows[:: len(rows) // _SAMPLE_ROWS + 1]
    sample = bags.samples[rows].astype(np.float64)
    varies = np.ptp(sample, axis=0) > 0
    return float((column_spreads(sample, weights[rows])[varies] ** 2).sum())
