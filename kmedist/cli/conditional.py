from typing import Annotated, Any

from kmedist.cli.command import Result
from kmedist.cli.descriptions import describe
from kmedist.cli.inputs import open_examples
from kmedist.cli.options import Data, Embedding, Overwrite, Reading, flag, number, parse_level2
from kmedist.cli.outputs import metrics_text
from kmedist.cli.report_flag import Report, check_report, write_report
from kmedist.errors import check_choice

_SWITCH = {"auto": "auto", "yes": True, "no": False}


def conditional(
    data: Data,
    reading: Reading,
    embedding: Embedding,
    test: Annotated[
        str | None, flag("Judge on these rows. [default: a fifth of the data]", metavar="DATA")
    ] = None,
    regularization: Annotated[str, flag("ε, or auto.", metavar="NUMBER")] = "auto",
    detrend: Annotated[
        str, flag("Embed the residuals from a mean: auto, yes or no.", metavar="CHOICE")
    ] = "auto",
    level2: Annotated[
        str, flag("For bags, the kernel between their embeddings.", metavar="NAME")
    ] = "auto",
    output: Annotated[
        str | None, flag("Store a model of all the data.", "-o", "--output", metavar="STORE")
    ] = None,
    report: Report = None,
    overwrite: Overwrite = False,
) -> Result:
    """Learn the whole distribution of the label at each row or bag, and judge it on rows that were held out."""
    from sklearn.base import clone

    import kmedist as km
    from kmedist.models.conditional.metrics import held_out, rows_to_test, score_distributions

    check_report(report, overwrite)
    check_choice("--detrend", detrend, list(_SWITCH))
    model = km.ConditionalEmbedding(
        **embedding.arguments(),
        regularization=regularization
        if regularization == "auto"
        else number("--regularization", regularization),
        detrend=_SWITCH[detrend],
        level2=parse_level2(level2),
    )
    examples = open_examples(data, reading)
    others = None if test is None else open_examples(test, reading, examples)
    final = None if output is None else clone(model)._fit_into(output, examples, overwrite)
    train = model._validate_data(examples)
    if others is None:
        train, tested = held_out(train, embedding.seed)
        model._fit_rows(train)
    else:
        model = final or model._fit_rows(train)
        tested = rows_to_test(model, others, embedding.seed)
    metrics, marginal = score_distributions(model._distributions_at(tested.x), train, tested)
    described, baselines = describe(final or model, output), {"marginal": marginal}
    fields: dict[str, Any] = {
        "n_rows": len(train),
        "n_test": len(tested),
        "metrics": metrics,
        "baselines": baselines,
    }
    if report is not None:
        from kmedist.report.score_pages import conditional_page

        page = conditional_page(model, examples, tested, metrics, baselines)
        fields |= write_report(page, report)
    table = metrics_text(metrics, baselines, "conditional embedding")
    return Result(
        described.fields | fields,
        f"{described.text}\n\nOn {len(tested):,} rows that it did not see:\n\n{table}",
    )
