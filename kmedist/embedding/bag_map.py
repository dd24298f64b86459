"""``bag_map``: a few coordinates for each bag, by kernel PCA."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from kmedist.compute.execution import compute
from kmedist.compute.graphs import matmul
from kmedist.compute.progress import Stage
from kmedist.data import Collection, Distributions, Embeddings, Gram
from kmedist.data.sampling import choose_bags
from kmedist.embedding.embed import embed_bags
from kmedist.embedding.pairwise import gram_within
from kmedist.embedding.space_fitting import double_centred
from kmedist.errors import check_integer
from kmedist.read.open import as_collection
from kmedist.typing import DataLike

# The axes are found from so many bags, and any others are projected onto them.
MAX_MAPPED_BAGS = 1500
_STAGE = Stage("Mapping", is_long=True)


class PrincipalAxes(NamedTuple):
    """The result of kernel PCA.

    ``places`` is (bags, axes), and ``shares`` has each axis's share of the variance. ``weights`` is
    (bags, axes): a new bag's kernel with these bags, times it, gives the new bag's place.
    """

    places: np.ndarray
    shares: np.ndarray
    weights: np.ndarray


def bag_map(data: DataLike, *, n_components: int = 2) -> pd.DataFrame:
    """Give each bag coordinates whose distances approximate the bags' MMDs. No label is used.

    Parameters
    ----------
    data : Bags, Gaussians, list of arrays, Embeddings or Gram
        For another kernel than the automatic one, give its embeddings or its Gram matrix.

    Returns
    -------
    DataFrame
        ``axis_1``, ``axis_2`` and so on, in order of variance, indexed by the bags' ids.

    Examples
    --------
    >>> bag_map(np.random.default_rng(0).normal(size=(20, 50, 2))).shape
    (20, 2)
    """
    n_components = check_integer("n_components", n_components)
    bags = as_collection(data)
    if len(bags) <= MAX_MAPPED_BAGS:
        places = principal_axes(square_values(gram_of(bags)), n_components).places
    else:
        places = _projected(bags, n_components)
    names = [f"axis_{i + 1}" for i in range(n_components)]
    return pd.DataFrame(places, pd.Index(bags.ids, name="id"), names)


def _projected(bags: Collection, n_components: int) -> np.ndarray:
    """Fit the axes to a sample, and project every bag onto them on the workers."""
    rows = choose_bags(None, len(bags), MAX_MAPPED_BAGS, np.random.default_rng(0))
    if isinstance(bags, Gram):
        values = bags.values
        weights = principal_axes(square_values(bags[rows]), n_components).weights
        factors = np.zeros((bags.shape[1], n_components))
        np.add.at(factors, columns_of_rows(bags[rows]), weights)
    else:
        embeddings = embed_bags(bags) if isinstance(bags, Distributions) else bags
        assert isinstance(embeddings, Embeddings)
        values = embeddings.values
        sample = compute(values[rows]).astype(np.float64)
        factors = sample.T @ principal_axes(sample @ sample.T, n_components).weights
    places = compute(matmul(values, factors), _STAGE)
    return places - places.mean(axis=0)


def principal_axes(kernel_matrix: np.ndarray, count: int) -> PrincipalAxes:
    """Find the first ``count`` axes of a square kernel matrix. Those beyond its rank are zero."""
    n_bags = len(kernel_matrix)
    centred = double_centred(kernel_matrix)
    variances, vectors = linalg.eigh(centred, subset_by_index=[max(0, n_bags - count), n_bags - 1])
    n_lacking = count - len(variances)
    variances = np.pad(np.maximum(variances[::-1], 0), (0, n_lacking))
    vectors = np.pad(vectors[:, ::-1], [(0, 0), (0, n_lacking)])
    # An eigenvector's sign is arbitrary, so its largest entry is made positive.
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    total_variance = max(np.trace(centred), variances.sum(), 1e-300)
    lengths = np.sqrt(variances)
    weights = vectors / np.where(variances > 1e-9 * total_variance, lengths, np.inf)
    return PrincipalAxes(vectors * lengths, variances / total_variance, weights)


def gram_of(bags: Collection) -> Gram:
    """Compute the Gram matrix of some bags, unless they are one already."""
    return bags if isinstance(bags, Gram) else gram_within(bags, features="auto")


def columns_of_rows(matrix: Gram) -> np.ndarray:
    """Find, for each row of a Gram matrix, the column that holds the same bag."""
    return matrix.column_side.find(matrix.row_side, "bags in its rows")


def square_values(matrix: Gram) -> np.ndarray:
    """Read the square kernel matrix among the bags of a Gram matrix's rows."""
    return compute(matrix.values[:, columns_of_rows(matrix)])
