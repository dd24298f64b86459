from typing import Annotated

from kmedist.cli.inputs import open_data
from kmedist.cli.options import Data, Modelling, OutputTable, Overwrite, Positive, Reading, flag
from kmedist.cli.outputs import check_table_output, metrics_text, write_table
from kmedist.cli.running import Result

_REPORTED = ("task", "n_bags", "n_samples", "n_folds", "classes", "positive", "metrics", "baselines")


def evaluate(
    data: Data,
    reading: Reading,
    modelling: Modelling,
    folds: Annotated[int, flag("The number of folds.", metavar="N")] = 5,
    positive: Positive = None,
    output: OutputTable = None,
    overwrite: Overwrite = False,
) -> Result:
    """Cross-validate by bag, beside an SVM on the bag means and the majority class."""
    import kmedist as km

    check_table_output(output, overwrite)
    model = modelling.estimator()
    found = km.evaluate(model, open_data(data, reading), folds=folds, positive=positive, random_state=modelling.seed)
    if output is not None:
        write_table(found.predictions, output)
    heading = (
        f"{found.n_folds}-fold cross-validation on {found.n_bags:,} bags, {found.n_samples:,} points "
        f"and {len(found.classes)} classes"
    )
    fields = {name: getattr(found, name) for name in _REPORTED}
    return Result(fields, f"{heading}\n\n{metrics_text(found.metrics, found.baselines)}")
