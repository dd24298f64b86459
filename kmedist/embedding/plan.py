"""The embedding job: a feature map, run as a reduction of each bag."""

import dask.array as da

from kmedist.data import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels.features import FeatureMap


def plan_embedding(bags: Distributions, features: FeatureMap) -> tuple[da.Array, da.Array | None]:
    """The lazy (bags, features) matrix in regular chunks, and the partial sums of giant bags."""
    reduction = BagReduction(
        partial=features.sums,
        finish=features.finish,
        width=features.n_components,
        dtype=features.dtype,
        partial_width=features.sum_width,
        max_bags=features.max_bags_at_once,
    )
    reduced = reduce_bags(bags, reduction, streamed=True)
    return reduced.values, reduced.checkpoint
