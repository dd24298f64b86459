"""`kmedist conditional`: the distribution of a label, given a row or a bag."""

from typing import Annotated

from kmedist.cli.inputs import open_examples
from kmedist.cli.kernel_arguments import embedding_arguments
from kmedist.cli.options import Data, Embedding, Overwrite, Reading, Report, flag
from kmedist.cli.outputs import Result, check_report, describe, metrics_text, write_report
from kmedist.cli.parsing import parse_level2, parse_number
from kmedist.errors import check_choice

_DETREND_CHOICES: dict[str, str | bool] = {"auto": "auto", "yes": True, "no": False}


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
    """Learn the whole distribution of the label at each row or bag, and judge it on rows that were
    held out.
    """
    from sklearn.base import clone

    import kmedist as km
    from kmedist.conditional.scoring import held_out, rows_to_test, score_distributions
    from kmedist.model_selection.prefit import without_training_rows

    check_report(report, overwrite)
    check_choice("--detrend", detrend, list(_DETREND_CHOICES))
    arguments = embedding_arguments(embedding)
    if regularization != "auto":
        arguments["regularization"] = parse_number("--regularization", regularization)
    model = km.ConditionalEmbedding(
        **arguments, detrend=_DETREND_CHOICES[detrend], level2=parse_level2(level2)
    )
    examples = open_examples(data, reading)
    test_examples = None if test is None else open_examples(test, reading, examples)

    # The stored model sees all the data, so only the rows of --test can score it.
    stored = None if output is None else clone(model)._fit_into(output, examples, overwrite)
    train = model._validate_data(examples)
    if test_examples is None:
        train, tested = held_out(train, embedding.seed)
        model._fit_rows(train)
    else:
        model = model._fit_rows(train) if stored is None else stored
        tested = without_training_rows(rows_to_test(model, test_examples, embedding.seed), model)
    metrics, marginal = score_distributions(model._distributions_at(tested.x), train, tested)
    baselines = {"marginal": marginal}

    description = describe(model if stored is None else stored, output)
    fields = description.fields | {
        "n_rows": len(train),
        "n_test": len(tested),
        "metrics": metrics,
        "baselines": baselines,
    }
    if report is not None:
        from kmedist.report.model_pages import conditional_page

        page = conditional_page(model, examples, tested, metrics, baselines)
        fields |= write_report(page, report)
    paragraphs = [
        description.text,
        f"On {len(tested):,} rows that it did not see:",
        metrics_text(metrics, baselines, "conditional embedding"),
    ]
    return Result(fields, "\n\n".join(paragraphs))
