"""``read_gaussians``: a table of values with error columns, to ``Gaussians``."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kmedist.data import Gaussians
from kmedist.data.recipes import FILLING
from kmedist.errors import OptionError
from kmedist.read.formats.frames import TableSource
from kmedist.read.options import ReadOptions
from kmedist.read.pipeline import read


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


def gaussians_from(source: TableSource, checked: ReadOptions) -> Gaussians:
    """Read Gaussians with checked options."""
    if not checked.errors:
        raise OptionError(
            "Say which column holds each value's error, as in errors={'u': 'sig_u'} "
            "(--errors u=sig_u)."
        )
    if checked.weight:
        raise OptionError(
            "A Gaussian has no points to weigh. Give its weight as bag_weight (--bag-weight)."
        )
    if checked.missing in FILLING:
        raise OptionError(
            "An imputed value would have no honest error. Use missing='drop' (--missing drop)."
        )
    result = read(source, checked, by_row=True)
    n_rows = result.summary["n_rows"]
    id_columns = result.layout.roles["id"]
    ids = result.values_of(id_columns[0]) if id_columns else np.arange(n_rows)
    return result.as_collection(Gaussians, ids, np.ones(n_rows, np.int64), np.ones(n_rows))
