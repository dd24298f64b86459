"""Splitting bags by a column that was kept."""

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.bag_columns import spelling_among
from kmedist.data.bag_table import BagTable
from kmedist.data.bags import Bags
from kmedist.data.pieces import offsets_of
from kmedist.data.points import Points
from kmedist.errors import OptionError, listing


def split_bags(bags: Bags, column: str) -> tuple[Bags, pd.DataFrame]:
    """A bag for each value of a column within each bag, and a frame that describes them.

    The frame has each one's ``owner``, ``value``, ``n_samples`` and ``share`` of the weight.
    Points of weight zero are left out.
    """
    cells = compute(bags.kept[_kept_name(bags, column)])
    codes, values = pd.factorize(cells, sort=True, use_na_sentinel=False)
    point_keys = np.repeat(np.arange(len(bags)), bags.sizes) * len(values) + codes
    shares = compute(bags.shares())
    counted = np.flatnonzero(shares)
    order = counted[np.argsort(point_keys[counted], kind="stable")]
    keys, starts, sizes = np.unique(point_keys[order], return_index=True, return_counts=True)
    totals = np.add.reduceat(shares[order], starts)

    points = Points({"samples": bags.samples[order], "weights": shares[order]})
    parts = Bags.from_parts(
        points, offsets_of(sizes), BagTable.from_ids(keys), bags.columns, totals
    )
    parts.recipe = bags.recipe
    owners, part_codes = np.divmod(keys, len(values))
    facts = {"owner": owners, "value": values[part_codes], "n_samples": sizes, "share": totals}
    return parts, pd.DataFrame(facts)


def _kept_name(bags: Bags, column: str) -> str:
    """The bags' spelling of a kept column's name, which may differ in case and outer spaces."""
    name = spelling_among(column, bags.points.kept)
    if name is None:
        raise OptionError(
            f"The bags carry no column {column!r}, only [{listing(bags.points.kept)}]. "
            f"Read them with --keep {column}."
        )
    return name
