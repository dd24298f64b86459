"""`kmedist conditional`: the distribution of a label, given a row or a bag."""

from typing import Annotated

from kmedist.cli.options import Data, Embedding, Overwrite, Report, flag, parse_level2, parse_number
from kmedist.cli.outputs import Result, check_report, describe, write_report
from kmedist.errors import check_choice
from kmedist.read.options import ReadOptions

_DETREND_CHOICES: dict[str, str | bool] = {"auto": "auto", "yes": True, "no": False}


def conditional(
    data: Data,
    reading: ReadOptions,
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
    from kmedist.conditional.scoring import score_held_out, score_on_test
    from kmedist.read.open import open_data

    check_report(report, overwrite)
    check_choice("--detrend", detrend, list(_DETREND_CHOICES))
    arguments = embedding.arguments()
    if regularization != "auto":
        arguments["regularization"] = parse_number("--regularization", regularization)
    model = km.ConditionalEmbedding(
        **arguments, detrend=_DETREND_CHOICES[detrend], level2=parse_level2(level2)
    )
    examples = open_data(data, reading)
    test_examples = None if test is None else open_data(test, reading, examples)

    # The stored model sees all the data, so only the rows of --test can score it.
    stored = None if output is None else clone(model).fit_into(output, examples, overwrite)
    if test_examples is None:
        scores = score_held_out(model, examples, embedding.seed)
    else:
        model = model.fit(examples) if stored is None else stored
        scores = score_on_test(model, test_examples, embedding.seed, training=examples)

    description = describe(model if stored is None else stored, output)
    summary = scores.summary()
    fields = description.fields | {"n_rows": scores.n_rows} | summary.as_json()
    if report is not None:
        from kmedist.report.model_pages import distributions_page

        fields |= write_report(distributions_page(model, examples, scores), report)
    return Result(fields, f"{description.text}\n\n{summary.as_text()}")
