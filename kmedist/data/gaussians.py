"""Examples that are Gaussians: uncertain measurements, or summaries of bags."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.compute.execution import compute
from kmedist.data.arrays import as_matrix, as_numbers, frame_columns
from kmedist.data.bag_table import BagTable
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.moments import bag_moments
from kmedist.data.points import Points
from kmedist.errors import DataError, check_choice
from kmedist.kernels import Kernel

COVARIANCES = ("full", "diagonal", "spherical")
# The column of ``meta`` that says how many points each Gaussian was fitted to.
N_POINTS = "n_points"


class Gaussians(Distributions):
    """m Gaussians in d dimensions.

    Parameters
    ----------
    means : NumPy or Dask array of shape (m, d)
    covariances : NumPy or Dask array
        Variances of shape (m,) or (m, d), or whole matrices of shape (m, d, d). They may be
        singular.
    columns, ids, labels, groups, bag_weights, meta
        As for ``Bags``.

    Examples
    --------
    >>> stars = Gaussians([[19.2, 18.7], [20.1, 19.9]], np.square([[0.02, 0.01], [0.3, 0.1]]))
    >>> stars
    Gaussians(2 Gaussians, 2 columns, diagonal)
    >>> mean, variances = stars[1]
    """

    kind = "gaussians"

    def __init__(
        self,
        means: ArrayLike,
        covariances: ArrayLike,
        *,
        columns: Sequence[str] | None = None,
        ids: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        bag_weights: ArrayLike | None = None,
        meta: pd.DataFrame | None = None,
    ) -> None:
        centres, columns = as_matrix(means, "means", columns)
        spreads = as_numbers(_in_order_of(covariances, columns), "covariances")
        m, d = centres.shape
        if spreads.shape not in ((m,), (m, d), (m, d, d)):
            raise DataError(
                f"The means have shape {(m, d)}, so covariances must have shape {(m,)}, {(m, d)} "
                f"or {(m, d, d)}, not {spreads.shape}."
            )
        if not m:
            raise DataError("There are no Gaussians. Give at least one.")
        table = BagTable.from_arrays(m, ids, labels, groups, bag_weights, meta)
        points = Points({"samples": centres, "covariances": spreads})
        self._assemble(points, np.arange(m + 1), table, columns)

    @classmethod
    def from_bags(cls, bags: Bags | Iterable[ArrayLike], *, covariance: str = "full") -> Self:
        """Fit one Gaussian to each bag: its weighted mean, and its weighted covariance about that
        mean.

        ``covariance`` is "full", "diagonal" or "spherical". A bag of one point gets a covariance of
        zero. ``meta["n_points"]`` keeps each bag's size, since a fit to fewer points is noisier.

        >>> Gaussians.from_bags([np.array([[0.0], [4.0]])]).covariances
        array([[[4.]]])
        """
        check_choice("covariance", covariance, COVARIANCES)
        if isinstance(bags, Collection) and not isinstance(bags, Bags):
            raise DataError(f"Gaussians are fitted to bags of points, not to {bags}.")
        if not isinstance(bags, Bags):
            bags = Bags.from_arrays(bags)
        bags.require_bags()
        means, covariances = bag_moments(bags, full=covariance == "full")
        if covariance == "spherical":
            covariances = covariances.mean(axis=1)
        fitted = cls(means, covariances, columns=bags.columns)
        if bags.recipe:
            fitted.recipe = bags.recipe | {"gaussians": covariance}
        return fitted.with_table(bags.table.with_meta({N_POINTS: bags.sizes}))

    def __repr__(self) -> str:
        form = COVARIANCES[3 - self.points.array("covariances").ndim]
        return f"Gaussians({len(self):,} Gaussians, {self.shape[1]:,} columns, {form})"

    @property
    def model_params(self) -> dict[str, Any]:
        """The arguments for the ``SMMClassifier`` or ``SMMRegressor`` that a result of
        ``squash_supervised`` was made for.
        """
        if self.made_for is None:
            raise AttributeError("Only a result of squash_supervised has model_params.")
        params = self.made_for["params"]
        return params | {"kernel": Kernel.from_json(params["kernel"])}

    @property
    def means(self) -> Any:
        return self.gather("samples")

    @property
    def covariances(self) -> Any:
        return self.gather("covariances")

    def _one(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        gaussian = self.take(np.array([row]))
        return compute(gaussian.means)[0], compute(gaussian.covariances)[0]


def _in_order_of(variances: Any, columns: tuple[str, ...] | None) -> ArrayLike:
    """A frame of variances that has the means' columns goes by name; anything else by position."""
    if columns and set(columns) <= set(frame_columns(variances) or ()):
        return variances[list(columns)]
    return variances
