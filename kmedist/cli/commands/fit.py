"""`kmedist fit`: from data to a stored support measure machine."""

from typing import Annotated

from kmedist.cli.automatic import settle_auto
from kmedist.cli.command import GivenFlags
from kmedist.cli.estimators import (
    allows_task,
    build_estimator,
    covariate_columns,
    estimator_and_data,
)
from kmedist.cli.inputs import open_data, read_pairs
from kmedist.cli.options import Data, Modelling, OutputStore, Overwrite, Reading, flag
from kmedist.cli.outputs import Result, describe
from kmedist.errors import OptionError


def fit(
    data: Data,
    output: OutputStore,
    reading: Reading,
    modelling: Modelling,
    given: GivenFlags,
    pairs: Annotated[
        str | None, flag("To rank by: a table of two ids, the higher bag first.", metavar="FILE")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Fit the automatic SMM, or an SMM on one kernel, and store it."""
    from kmedist.tasks import RANKING

    modelling = settle_auto(modelling, given)
    has_labels = bool(reading.label or modelling.order)
    if pairs is not None and (has_labels or not allows_task(modelling, RANKING)):
        raise OptionError("--pairs is for ranking, in place of --label. Leave one of them out.")
    bags = open_data(data, reading, carried=covariate_columns(modelling))
    if pairs:
        model = build_estimator(modelling, RANKING)
        fitted = model._fit_into(output, bags, overwrite, pairs=read_pairs(pairs))
    else:
        model, bags = estimator_and_data(bags, modelling)
        fitted = model._fit_into(output, bags, overwrite)
    return describe(fitted, output)
