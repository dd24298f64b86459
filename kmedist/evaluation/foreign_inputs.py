"""The form in which an estimator that is no SMM gets the examples of an evaluation."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing

from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions, Embeddings
from kmedist.data.bag_statistics import TableScaling, bag_summaries
from kmedist.data.covariates import Covariates
from kmedist.data.table import Table
from kmedist.errors import OptionError
from kmedist.models.context import DomainContext
from kmedist.read.formats.frames import is_frame
from kmedist.tasks.targets import weights_of
from kmedist.typing import DataLike

# Their estimators take a table, and never bags.
_TABLE_LIBRARIES = ("sklearn", "lightgbm", "xgboost", "catboost", "imblearn")
# Scaled values beyond this are drawn in, in their order, or a sentinel would swamp its column.
_MAX_ORDINARY = 10.0
_MAX_SCALING_ROWS = 4096


def domain_context(estimator: BaseEstimator) -> DomainContext | None:
    """The first step of a pipeline that is a ``DomainContext``, if there is one."""
    for _, step in getattr(estimator, "steps", ()):
        if isinstance(step, DomainContext):
            return step
    return None


def foreign_inputs(estimator: BaseEstimator, X: DataLike, all_bags: Collection) -> DataLike:
    """The examples that have any weight: a plain table as the user gave it, or a collection."""
    has_weight = weights_of(all_bags) > 0
    inputs: DataLike
    if isinstance(X, Collection) or all_bags.sizes[has_weight].max() != 1:
        inputs = all_bags
    elif isinstance(X, Table) and domain_context(estimator) is None:
        inputs = np.asarray(X)
    elif is_frame(X) and all_bags.recipe and not _takes_columns(estimator):
        assert isinstance(all_bags, Bags)
        inputs = compute(all_bags.samples)
    else:
        inputs = X.compute() if is_frame(X) and hasattr(X, "dask") else X
    return _safe_indexing(inputs, np.flatnonzero(has_weight))


def _takes_columns(estimator: BaseEstimator) -> bool:
    """Whether it picks a frame's columns for itself, and so wants them as they were written."""
    steps = [estimator, *estimator.get_params().values()]
    return any(isinstance(step, ColumnTransformer | DomainContext) for step in steps)


def needs_table(estimator: BaseEstimator) -> bool:
    """Whether the step of an estimator that meets the data first is known to take only tables."""
    if hasattr(estimator, "steps"):
        steps = [step for _, step in estimator.steps if step not in (None, "passthrough")]
        return needs_table(steps[0])
    if not type(estimator).__module__.startswith(_TABLE_LIBRARIES):
        return False
    inner = getattr(estimator, "estimator", None)
    if inner is not None:
        return needs_table(inner)
    parts = getattr(estimator, "transformer_list", None) or getattr(estimator, "estimators", ())
    return not isinstance(estimator, FunctionTransformer) and all(
        needs_table(part) for _, part in parts if not isinstance(part, str)
    )


def bags_as_table(bags: Collection, covariates: Covariates | None) -> np.ndarray:
    """A row for each bag: its embedding, or its scaled point or summaries; and any covariates."""
    if isinstance(bags, Embeddings):
        table = compute(bags.values)
    elif not isinstance(bags, Distributions):
        raise OptionError(
            "A Gram matrix has no columns for a baseline to learn from. Give the bags."
        )
    elif bags.sizes.max() == 1 and not bags.points.has("covariances"):
        points = bags.as_block().expand_words().points.astype(np.float64)
        table = _scaled(points, TableScaling.from_rows(_sample_of(points)))
    else:
        summaries = compute(bag_summaries(bags), "Summarising")
        scaling = TableScaling.from_summaries(_sample_of(summaries), bags.n_columns)
        table = _scaled(summaries, scaling)
    if covariates is None:
        return table
    return np.hstack([table, covariates.columns(covariates.values(bags))])


def _sample_of(table: np.ndarray) -> np.ndarray:
    return table[:: 1 + len(table) // _MAX_SCALING_ROWS]


def _scaled(table: np.ndarray, scaling: TableScaling) -> np.ndarray:
    """Scale a table, and draw in its far values. A column without negative values gets none."""
    scaled = np.nan_to_num(scaling(table))
    ordinary = scaled.clip(-_MAX_ORDINARY, _MAX_ORDINARY)
    scaled = ordinary + np.sign(scaled) * np.log1p(np.log1p(np.abs(scaled - ordinary)))
    # Some estimators, such as naive Bayes for counts, take no others.
    return scaled - np.where((table >= 0).all(axis=0), scaled.min(axis=0), 0)
