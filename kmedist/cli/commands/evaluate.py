"""`kmedist evaluate`: cross-validation beside baselines."""

from typing import Annotated

from kmedist.cli.automatic import check_auto_flags, mention_auto
from kmedist.cli.estimators import estimator_and_data
from kmedist.cli.inputs import open_data
from kmedist.cli.options import (
    Data,
    Modelling,
    OutputTable,
    Overwrite,
    Positive,
    Reading,
    Report,
    flag,
)
from kmedist.cli.outputs import Result, scores_result
from kmedist.cli.reports import check_report, write_report
from kmedist.cli.tables import check_table_output, write_table

# The attributes of an evaluation that --json gives.
_JSON_FIELDS = (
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
        str | None,
        flag(
            "svm_on_means (the default), forest_on_summaries (the default with --auto), "
            "augmented_svm, or none.",
            metavar="A,B",
        ),
    ] = None,
    positive: Positive = None,
    output: OutputTable = None,
    report: Report = None,
    overwrite: Overwrite = False,
) -> Result:
    """Cross-validate by bag, beside a simpler rival and a trivial guess."""
    import kmedist as km

    check_auto_flags(modelling)
    check_table_output(output, overwrite)
    check_report(report, overwrite)
    model, bags = estimator_and_data(open_data(data, reading), modelling)
    evaluation = km.evaluate(
        model,
        bags,
        folds=folds,
        repeats=repeats,
        baselines=None if baselines is None else _parse_baselines(baselines),
        positive=positive,
        random_state=modelling.seed,
    )
    if output is not None:
        write_table(evaluation.predictions, output)
    fields = {name: getattr(evaluation, name) for name in _JSON_FIELDS}
    if report is not None:
        from kmedist.report.score_pages import evaluation_page

        fields |= write_report(evaluation_page(evaluation), report)
    heading = f"{evaluation._heading} of {evaluation.n_samples:,} points"
    if evaluation.classes:
        heading += f", in {len(evaluation.classes)} classes"
    mention_auto(modelling, model, bags)
    return scores_result(fields, heading, evaluation)


def _parse_baselines(text: str) -> list[str]:
    return [name for name in text.split(",") if name != "none"]
