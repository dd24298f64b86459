"""``read_gaussians``: a table of values with error columns, to ``Gaussians``."""

from collections.abc import Mapping
from typing import Any

from kmedist.data import Gaussians
from kmedist.read.collect import gaussians_from
from kmedist.read.formats.frames import TableSource
from kmedist.read.options import ReadOptions


def read_gaussians(
    source: TableSource, *, errors: Mapping[str, str] | None = None, **options: Any
) -> Gaussians:
    """Read a table with a row for each uncertain point, as Gaussians with diagonal covariances.

    Parameters
    ----------
    errors : {value column: column of standard deviations}
        A measurement that has no error column is taken as exact. With ``like``, it may be left out.
    source, **options
        As for ``read_bags``. ``bag`` names a column of ids, which must all differ.

    Examples
    --------
    >>> import pandas as pd
    >>> stars = pd.DataFrame({"u": [19.0], "sig_u": [0.5]})
    >>> read_gaussians(stars, errors={"u": "sig_u"}).covariances
    array([[0.25]])
    """
    return gaussians_from(source, ReadOptions.from_arguments(errors=errors, **options))
