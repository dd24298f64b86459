from typing import Annotated

from kmedist.cli.command import Result
from kmedist.cli.descriptions import describe
from kmedist.cli.inputs import open_data, read_pairs
from kmedist.cli.options import Data, Modelling, OutputStore, Overwrite, Reading, flag
from kmedist.cli.tasks import estimator_and_data
from kmedist.errors import OptionError


def fit(
    data: Data,
    output: OutputStore,
    reading: Reading,
    modelling: Modelling,
    pairs: Annotated[
        str | None, flag("To rank by: a table of two ids, the higher bag first.", metavar="FILE")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Fit a support measure machine to bags, embeddings or a Gram matrix, and store it."""
    if pairs is not None and (
        modelling.task not in (None, "ranking") or reading.label or modelling.order
    ):
        raise OptionError("--pairs is for ranking, in place of --label. Leave one of them out.")
    bags = open_data(data, reading)
    model, bags = (
        (modelling.estimator("ranking"), bags) if pairs else estimator_and_data(bags, modelling)
    )
    return describe(
        model._fit_into(output, bags, overwrite, **({"pairs": read_pairs(pairs)} if pairs else {})),
        output,
    )
