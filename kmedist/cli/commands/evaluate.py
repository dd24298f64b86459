"""`kmedist evaluate`: cross-validation beside baselines."""

from typing import Annotated, Any

from kmedist.cli.absent import absent_ids, with_absent_lines, with_row_numbers
from kmedist.cli.automatic import settle_auto
from kmedist.cli.command import GivenFlags
from kmedist.cli.estimators import covariate_columns, estimator_and_data
from kmedist.cli.inputs import open_data
from kmedist.cli.options import (
    Data,
    Modelling,
    OutputTable,
    Overwrite,
    Permutations,
    Positive,
    Reading,
    Report,
    flag,
)
from kmedist.cli.outputs import (
    Result,
    check_report,
    evaluation_fields,
    scores_result,
    warn_of_neglected_classes,
    write_report,
)
from kmedist.cli.resuming import resuming
from kmedist.cli.tables import check_table_output, write_table_parts
from kmedist.errors import OptionError


def evaluate(
    data: Data,
    reading: Reading,
    modelling: Modelling,
    given: GivenFlags,
    folds: Annotated[
        str,
        flag(
            "The number of folds, or a column whose values are left out in turn.",
            metavar="N|COLUMN",
        ),
    ] = "5",
    repeats: Annotated[int, flag("How many times to draw the folds.", metavar="N")] = 1,
    baselines: Annotated[
        str | None,
        flag(
            "forest_on_summaries (the default), svm_on_means (the default for one kernel), "
            "augmented_svm, or none.",
            metavar="A,B",
        ),
    ] = None,
    n_permutations: Permutations = 0,
    positive: Positive = None,
    output: OutputTable = None,
    report: Report = None,
    overwrite: Overwrite = False,
) -> Result:
    """Cross-validate by bag, beside a simpler rival and a trivial guess."""
    import kmedist as km

    modelling = settle_auto(modelling, given)
    check_table_output(output, overwrite)
    check_report(report, overwrite)
    design = _parse_folds(folds)
    carried = covariate_columns(modelling) + ([design] if isinstance(design, str) else [])
    bags = with_row_numbers(open_data(data, reading, carried=carried))
    model, bags = estimator_and_data(bags, modelling)
    options: dict[str, Any] = {
        "folds": design,
        "repeats": repeats,
        "baselines": None if baselines is None else _parse_baselines(baselines),
        "n_permutations": n_permutations,
        "positive": positive,
        "random_state": modelling.seed,
    }
    with resuming(output or report, lambda: (model._params_header(), bags.fingerprint(), options)):
        evaluation = km.evaluate(model, bags, **options)
        if output is not None:
            write_table_parts(with_absent_lines([evaluation.predictions], absent_ids(bags)), output)
        warn_of_neglected_classes(evaluation)
        fields = {"estimator": type(model).__name__} | evaluation_fields(evaluation)
        if report is not None:
            from kmedist.report.evaluation_page import evaluation_page

            fields |= write_report(evaluation_page(evaluation), report)
    heading = f"{evaluation._heading} of {evaluation.n_samples:,} points"
    if evaluation.classes:
        heading += f", in {len(evaluation.classes)} classes"
    return scores_result(fields, heading, evaluation)


def _parse_folds(text: str) -> int | str:
    if text == "prefit":
        raise OptionError("To judge a stored model on new data, use `kmedist report MODEL DATA`.")
    try:
        return int(text)
    except ValueError:
        return text


def _parse_baselines(text: str) -> list[str]:
    return [name for name in text.split(",") if name != "none"]
