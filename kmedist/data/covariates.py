"""Covariates: what is known of whole bags, such as age and sex, for a model to use beside points.

This finds the named columns, and turns them together into the features of one more kernel.
``covariate_coding`` codes each one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self, TypeAlias

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.data.bag_table import Header
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.covariate_coding import Covariate
from kmedist.data.kept_columns import bag_column, spelling_among, with_bag_columns
from kmedist.data.sampling import choose_bags, distinct_points
from kmedist.errors import OptionError, listing
from kmedist.kernels import RBF
from kmedist.kernels.features import Nystrom
from kmedist.store.generation import Generation

CovariateNames: TypeAlias = str | Sequence[str] | None

# The covariate that counts a bag's points.
BAG_SIZE = "size"
_N_LANDMARKS = 128
_SAMPLE_BAGS = 1024
_ROWS_AT_ONCE = 2**14
# Pairs of covariates are multiplied until their products have this many columns.
_MAX_PRODUCTS = 256
_MAX_EMPHASES = 10
_FINE_WEIGHT = 0.5
_LEADING_FACTOR = 3.0
_RECEDING_FACTOR = 0.1


def covariate_names(covariates: CovariateNames) -> list[str]:
    """Check an estimator's ``covariates``, and return them as a list of distinct names."""
    if covariates is None:
        return []
    is_list = isinstance(covariates, list | tuple | np.ndarray | pd.Index)
    names = list(covariates) if is_list else [covariates]
    if not all(isinstance(name, str) for name in names):
        raise OptionError(
            "covariates takes the names of columns of the bags' meta, such as ['age', 'sex'], or "
            "'size'. Put the values themselves in meta= or a label table."
        )
    return list(dict.fromkeys(map(str, names)))


def covariate_table(data: Collection, names: Sequence[str]) -> pd.DataFrame:
    """Return a frame with a row for each bag and a column for each covariate, not yet coded."""
    _refuse_labels(data, names)
    columns = _columns_among(names, data)
    table = with_bag_columns(data, columns, "covariate").meta[columns].reset_index(drop=True)
    if len(columns) == len(names):
        return table
    _refuse_measured_size(data)
    return table.assign(**{BAG_SIZE: data.counts})


def counts_points(names: Sequence[str], data: Collection) -> bool:
    """Say whether one of these covariates is the number of a bag's points."""
    return len(_columns_among(names, data)) < len(names)


def _columns_among(names: Sequence[str], data: Collection) -> list[str]:
    """Return the names that are columns: all but ``size``, unless the bags have such a column."""
    return [name for name in names if name != BAG_SIZE or bag_column(data, name) is not None]


@dataclass(frozen=True, eq=False)
class Covariates:
    """A fitted map from the bags' covariates to features. No label is used.

    The features come in blocks: the covariates' columns, Nyström features of an RBF kernel on
    those columns, each covariate's ``details``, and the interactions of pairs of covariates.

    Attributes
    ----------
    members
        The coding of each covariate.
    kernel, landmarks, whitening
        The Nyström map, which is ``kernel.matrix(columns, landmarks) @ whitening``.
    pairs
        The positions in ``members`` of each two covariates whose columns are multiplied.
    """

    members: list[Covariate]
    kernel: RBF
    landmarks: np.ndarray
    whitening: np.ndarray
    pairs: list[list[int]]

    @classmethod
    def fit(cls, data: Collection, names: list[str], seed: int) -> Self:
        """Code the named covariates of the training bags, and choose landmarks among them."""
        table = covariate_table(data, names)
        columns = _columns_among(names, data)
        data = with_bag_columns(data, columns, "covariate")
        members = [Covariate.fit(name, table[name], name not in columns) for name in names]
        rows = choose_bags(None, len(data), _SAMPLE_BAGS, np.random.default_rng([seed, 24]))
        sample = _columns(members, _values(members, data[rows]))
        points, weights = distinct_points(sample, np.ones(len(sample)))
        # Two bags' columns are about this far apart.
        kernel = RBF(2**0.5)
        fitted = Nystrom(_N_LANDMARKS).fit_in_any_basis(kernel, points, weights, seed, "float32")
        arrays = fitted.arrays
        return cls(members, kernel, arrays["landmarks"], arrays["whitening"], _pairs_among(members))

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def column_names(self) -> list[str]:
        """The covariates that new bags must bring along."""
        return [member.name for member in self.members if not member.is_bag_size]

    def added_to(self, data: Collection) -> Collection:
        """Return the data with the covariates in its ``meta``, or refuse it if it lacks one."""
        return with_bag_columns(data, self.column_names, "covariate")

    def values(self, data: Collection) -> np.ndarray:
        """Return a (bags, covariates) array, from which workers can make the ``features``."""
        return _values(self.members, self.added_to(data))

    def columns(self, values: np.ndarray) -> np.ndarray:
        """Code (bags, covariates) ``values`` plainly: standardised numbers, and one-hot text."""
        return _columns(self.members, values)

    def features(self, values: np.ndarray) -> np.ndarray:
        """Map (bags, covariates) ``values`` to all the (bags, features)."""
        return np.hstack(self._blocks(values))

    def _blocks(self, values: np.ndarray) -> list[np.ndarray]:
        columns = self.columns(values)
        blocks = [columns, self.kernel.matrix(columns, self.landmarks) @ self.whitening]
        coded = list(zip(self.members, values.T, strict=True))
        details = [block for member, own in coded for block in member.details(own)]
        own_columns = [member.columns(own) for member, own in coded]
        products = [row_products(own_columns[i], own_columns[j]) for i, j in self.pairs]
        # Together, the finer blocks weigh less than the columns do, however many they are.
        for fine in (details, products):
            blocks += [_FINE_WEIGHT / len(fine) ** 0.5 * block for block in fine]
        return blocks

    def emphases(self) -> list[np.ndarray]:
        """List (features,) vectors of scale factors, among which held-out bags choose.

        One penalty cannot suit every block. So beside equal factors, each block in turn leads with
        the columns, while the others recede.
        """
        widths = [block.shape[1] for block in self._blocks(np.zeros((1, len(self.members))))]
        block_of = np.repeat(np.arange(len(widths)), widths)
        # Beyond the limit, the remaining pairs count as one block.
        block_of = np.minimum(block_of, max(_MAX_EMPHASES, len(widths) - len(self.pairs)))
        receding = np.where(block_of == 0, 1, _RECEDING_FACTOR)
        leading = [np.where(block_of == i, _LEADING_FACTOR, receding) for i in np.unique(block_of)]
        return [np.ones(len(block_of)), *leading]

    def scores(self, data: Collection, coef: np.ndarray) -> np.ndarray:
        """Multiply the bags' features by (machines, features) ``coef``, giving (bags, machines)."""
        batches = np.split(self.values(data), range(_ROWS_AT_ONCE, len(data), _ROWS_AT_ONCE))
        return np.vstack([self.features(batch) @ coef.T for batch in batches])

    def header(self) -> Header:
        """Return the attributes and small arrays that a model's store holds of this."""
        attributes = {
            "covariates": [member.to_json() for member in self.members],
            "covariate_lengthscale": self.kernel.lengthscale,
            "covariate_pairs": self.pairs,
        }
        return attributes, {
            "covariate_landmarks": (self.landmarks, None),
            "covariate_whitening": (self.whitening, None),
        }

    @classmethod
    def from_store(cls, stored: Generation) -> Self | None:
        """Read what ``header`` stored, or return None for a model without covariates."""
        if "covariates" not in stored.attributes:
            return None
        return cls(
            [Covariate(**member) for member in stored.attributes["covariates"]],
            RBF(stored.attributes["covariate_lengthscale"]),
            stored.arrays["covariate_landmarks"].read(),
            stored.arrays["covariate_whitening"].read(),
            stored.attributes["covariate_pairs"],
        )


def _refuse_labels(data: Collection, names: Sequence[str]) -> None:
    labels = [name for name in names if name in ((data.recipe or {}).get("label") or ())]
    if labels:
        raise OptionError(f"{listing(labels)} is the label, so it is no covariate. Leave it out.")


def _refuse_measured_size(data: Collection) -> None:
    """Refuse a measurement called size that has one value in each bag, as a tumour's size has."""
    name = spelling_among(BAG_SIZE, data.columns or ())
    if name is None or not isinstance(data, Bags) or data.sizes.max() == 1:
        return
    assert data.columns is not None
    largest = data[np.argsort(-data.sizes)[:8]]
    deviations = compute(means_and_deviations(largest))[:, data.n_columns :]
    if not deviations[:, data.columns.index(name)].any():
        raise OptionError(
            f"The covariate 'size' could be a bag's number of points, or the column {name!r}. For "
            f"the column, read it with keep= (--keep {name}); for the count, leave the column out."
        )


def row_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply each column of an (n, a) matrix by each of an (n, b) one, giving (n, a × b)."""
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)


def _pairs_among(members: list[Covariate]) -> list[list[int]]:
    """Choose the pairs of members whose columns are multiplied: the narrowest, up to a limit."""
    widths = np.array([member.columns(np.zeros(1)).shape[1] for member in members])
    pairs = np.array(list(combinations(range(len(members)), 2)), np.int64).reshape(-1, 2)
    pairs = pairs[np.argsort(widths[pairs].prod(axis=1), kind="stable")]
    return pairs[widths[pairs].prod(axis=1).cumsum() <= _MAX_PRODUCTS].tolist()


def _values(members: list[Covariate], data: Collection) -> np.ndarray:
    return np.column_stack([member.values(data) for member in members])


def _columns(members: list[Covariate], values: np.ndarray) -> np.ndarray:
    columns = [member.columns(column) for member, column in zip(members, values.T, strict=True)]
    return np.hstack(columns) / len(members) ** 0.5
