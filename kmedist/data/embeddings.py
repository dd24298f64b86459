"""Kernel mean embeddings of bags, with the kernel and feature map that made them."""

from kmedist.compute.planning import CHUNK_BYTES
from kmedist.data.bag_matrix import BagMatrix


class Embeddings(BagMatrix):
    """One row of D features for each of m bags, whose inner products approximate the kernel
    between bags.

    ``kmedist.embed`` makes these, and ``kmedist.load`` opens stored ones.

    Attributes
    ----------
    values : Dask array of shape (m, D)
    kernel : Kernel
        The fitted kernel.
    features : RandomFeatures or Nystrom
        The fitted feature map.
    error : float
        ‖K̂ − K‖ / ‖K‖ (Frobenius) between the Gram matrix of these features and the exact one,
        on a sample of the bags.

    Examples
    --------
    >>> import kmedist as km
    >>> embeddings = km.embed([[[0.0], [1.0]], [[2.0]]], features=km.Nystrom(8))
    >>> embeddings.values.shape, embeddings[:1].shape
    ((2, 8), (1, 8))
    """

    kind = "embeddings"
    dimensions = ("bag", "feature")

    def __repr__(self) -> str:
        space = f"{self.kernel}, {self.features}"
        return f"Embeddings({len(self):,} bags, {space}, error={self.error:.2g})"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.features.n_components

    def _chunk_shape(self, itemsize: int) -> tuple[int, int]:
        return max(1, CHUNK_BYTES // (self.shape[1] * itemsize)), self.shape[1]
