"""The Gram matrix of two samples together, which an exact two-sample test permutes."""

from dataclasses import dataclass

import numpy as np

from kmedist.compute.planning import Resources
from kmedist.data import Distributions, Gram
from kmedist.embedding.embed import embed
from kmedist.embedding.gram import gram
from kmedist.errors import OptionError
from kmedist.kernels import as_kernel
from kmedist.typing import FeaturesLike, KernelLike


@dataclass(frozen=True)
class GramOptions:
    """The arguments of a two-sample test that it passes on to ``gram``."""

    kernel: KernelLike
    features: "FeaturesLike | None"
    seed: int
    dtype: str


def pooled_gram(pooled: Distributions, options: GramOptions, level2: str | None = None) -> Gram:
    """The Gram matrix of both samples, refused if it would not fit in memory."""
    if not Resources.current().can_hold(8 * len(pooled) ** 2):
        raise OptionError(
            f"The exact test on {len(pooled):,} points or bags does not fit in memory. For tables, "
            "use method='linear'; for collections, test a random subset of the bags."
        )
    if as_kernel(options.kernel).embeds_as_mean:
        # The statistic ignores the origin, and inner products far from it would cancel.
        pooled = pooled.shifted(-embed(pooled[:1], kernel="linear")[0].astype(np.float64))
    return gram(
        pooled,
        kernel=options.kernel,
        level2=level2,
        features=options.features,
        random_state=options.seed,
        dtype=options.dtype,
    )
