"""`kmedist fit`, which stores a model, and `evaluate`, which cross-validates one."""

from typing import Annotated, Any

from kmedist.cli.modelling import (
    allows_task,
    covariate_columns,
    estimator_and_data,
    estimator_for_data,
    settle_auto,
)
from kmedist.cli.options import (
    Data,
    GivenFlags,
    Modelling,
    OutputStore,
    OutputTable,
    Overwrite,
    Permutations,
    Positive,
    Report,
    flag,
)
from kmedist.cli.outputs import (
    Result,
    check_report,
    describe,
    warn_of_neglected_classes,
    write_report,
)
from kmedist.cli.tables import check_table_output, resuming, write_table_parts
from kmedist.errors import OptionError
from kmedist.read.options import ReadOptions


def fit(
    data: Data,
    output: OutputStore,
    reading: ReadOptions,
    modelling: Modelling,
    given: GivenFlags,
    pairs: Annotated[
        str | None, flag("To rank by: a table of two ids, the higher bag first.", metavar="FILE")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Fit the automatic SMM, or an SMM on one kernel, and store it."""
    from kmedist.data import Collection
    from kmedist.learn.outcomes import Ranks
    from kmedist.read.open import open_data, read_pairs

    modelling = settle_auto(modelling, given)
    has_labels = bool(reading.label or modelling.order)
    if pairs is not None and (has_labels or not allows_task(modelling, Ranks)):
        raise OptionError("--pairs is for ranking, in place of --label. Leave one of them out.")
    bags = open_data(data, reading.carrying(covariate_columns(modelling)), kind=Collection)
    if pairs:
        model = estimator_for_data(bags, modelling, Ranks)
        fitted = model.fit_into(output, bags, overwrite, pairs=read_pairs(pairs))
    else:
        model, bags = estimator_and_data(bags, modelling)
        fitted = model.fit_into(output, bags, overwrite)
    return describe(fitted, output)


def evaluate(
    data: Data,
    reading: ReadOptions,
    modelling: Modelling,
    given: GivenFlags,
    folds: Annotated[
        str | None,
        flag(
            "The number of folds, a column whose values are left out in turn, or forward. "
            "[default: forward for several cut-offs, or else 5]",
            metavar="N|COLUMN",
        ),
    ] = None,
    gap: Annotated[
        str | None,
        flag("How long a label takes to be known, as in 60D, for forward folds.", metavar="SPAN"),
    ] = None,
    repeats: Annotated[int, flag("How many times to draw the folds.", metavar="N")] = 1,
    baselines: Annotated[
        str | None,
        flag(
            "forest_on_summaries (the default), boosted_trees_on_aggregates (that for events), "
            "svm_on_means (that for one kernel, and for anomalies), augmented_svm, "
            "cox_on_summaries and cox_on_covariates (those for survival), or none.",
            metavar="A,B",
        ),
    ] = None,
    n_permutations: Permutations = 0,
    positive: Positive = None,
    output: OutputTable = None,
    report: Report = None,
    overwrite: Overwrite = False,
) -> Result:
    """Cross-validate by bag, beside a simpler baseline and a trivial guess."""
    import kmedist as km
    from kmedist.data import Collection
    from kmedist.read.absent import absent_ids, with_absent_lines, with_row_numbers
    from kmedist.read.open import open_data

    modelling = settle_auto(modelling, given)
    check_table_output(output, overwrite)
    check_report(report, overwrite)
    design = None if folds is None else _parse_folds(folds)
    carried = covariate_columns(modelling)
    if isinstance(design, str):
        carried.append(design)
    bags = with_row_numbers(open_data(data, reading.carrying(carried), kind=Collection))
    model, bags = estimator_and_data(bags, modelling)
    options: dict[str, Any] = {
        "folds": design,
        "gap": gap,
        "repeats": repeats,
        "baselines": None if baselines is None else _parse_baselines(baselines),
        "n_permutations": n_permutations,
        "positive": positive,
        "random_state": modelling.seed,
    }
    with resuming(output or report, lambda: (model.params_header(), bags.fingerprint(), options)):
        evaluation = km.evaluate(model, bags, **options)
        if output is not None:
            write_table_parts(with_absent_lines([evaluation.predictions], absent_ids(bags)), output)
        warn_of_neglected_classes(evaluation)
        fields = {"estimator": type(model).__name__}
        if report is not None:
            from kmedist.report.evaluation_page import evaluation_page

            fields |= write_report(evaluation_page(evaluation), report)
    return Result.from_summary(evaluation.summarize(), **fields)


def _parse_folds(text: str) -> int | str:
    """Parse a number of folds, or else take the text as the name of a column."""
    if text == "prefit":
        raise OptionError("To judge a stored model on new data, use `kmedist report MODEL DATA`.")
    try:
        return int(text)
    except ValueError:
        return text


def _parse_baselines(text: str) -> list[str]:
    return [name for name in text.split(",") if name != "none"]
