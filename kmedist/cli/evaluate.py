from typing import Annotated

from kmedist.cli.command import Result
from kmedist.cli.inputs import open_data
from kmedist.cli.options import Data, Modelling, OutputTable, Overwrite, Positive, Reading, flag
from kmedist.cli.outputs import check_table_output, metrics_text, write_table
from kmedist.cli.report_flag import Report, check_report, write_report
from kmedist.cli.tasks import estimator_and_data

_REPORTED = (
    "task",
    "n_bags",
    "n_samples",
    "n_folds",
    "n_repeats",
    "classes",
    "positive",
    "metrics",
    "baselines",
)


def evaluate(
    data: Data,
    reading: Reading,
    modelling: Modelling,
    folds: Annotated[int, flag("The number of folds.", metavar="N")] = 5,
    repeats: Annotated[int, flag("How many times to draw the folds.", metavar="N")] = 1,
    baselines: Annotated[
        str | None, flag("svm_on_means (the default), augmented_svm, or none.", metavar="A,B")
    ] = None,
    positive: Positive = None,
    output: OutputTable = None,
    report: Report = None,
    overwrite: Overwrite = False,
) -> Result:
    """Cross-validate by bag, beside an SVM on the bag means and a trivial guess."""
    import kmedist as km

    check_table_output(output, overwrite)
    check_report(report, overwrite)
    bags, names = (
        open_data(data, reading),
        baselines and [name for name in baselines.split(",") if name != "none"],
    )
    model, bags = estimator_and_data(bags, modelling)
    found = km.evaluate(
        model,
        bags,
        folds=folds,
        repeats=repeats,
        baselines=names,
        positive=positive,
        random_state=modelling.seed,
    )
    if output is not None:
        write_table(found.predictions, output)
    classes = f", in {len(found.classes)} classes" if found.classes else ""
    heading = f"{found._heading} of {found.n_samples:,} points{classes}"
    fields = {name: getattr(found, name) for name in _REPORTED}
    if report is not None:
        from kmedist.report.score_pages import evaluation_page

        fields |= write_report(evaluation_page(found), report)
    return Result(fields, f"{heading}\n\n{metrics_text(found.metrics, found.baselines)}")
