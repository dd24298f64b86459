"""Splitting bags by a column that was kept."""

import numpy as np
import pandas as pd

from kmedist.cluster.execution import compute
from kmedist.data.bag_table import BagTable
from kmedist.data.bags import Bags
from kmedist.data.pieces import offsets_of
from kmedist.data.points import Points
from kmedist.errors import OptionError, listing


def split_bags(bags: Bags, column: str) -> tuple[Bags, pd.DataFrame]:
    """A bag for each value within each bag; and its ``owner``, ``value``, ``n_samples`` and ``share`` of the weight."""
    spelled = {name.strip().casefold(): name for name in bags.points.kept}
    if (name := spelled.get(column.strip().casefold())) is None:
        raise OptionError(
            f"The bags carry no column {column!r}, only [{listing(bags.points.kept)}]. Read them with --keep {column}."
        )
    codes, values = pd.factorize(compute(bags.kept[name]), sort=True, use_na_sentinel=False)
    keys = np.repeat(np.arange(len(bags)), bags.sizes) * len(values) + codes
    shares = (
        np.repeat(1 / bags.sizes, bags.sizes) if bags.weights is None else compute(bags.weights)
    )
    order = np.flatnonzero(shares)[np.argsort(keys[shares > 0], kind="stable")]
    found, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    totals, points = (
        np.add.reduceat(shares[order], starts),
        {"samples": bags.samples[order], "weights": shares[order]},
    )
    parts = Bags.of_parts(
        Points(points), offsets_of(sizes), BagTable.of_ids(found), bags.columns, totals
    )
    parts.recipe, (owners, codes) = bags.recipe, np.divmod(found, len(values))
    return parts, pd.DataFrame(
        {"owner": owners, "value": values[codes], "n_samples": sizes, "share": totals}
    )
