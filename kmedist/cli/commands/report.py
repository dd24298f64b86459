"""`kmedist report`: an HTML page about data, a model or a squashed set."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from kmedist.cli.automatic import holds_views
from kmedist.cli.estimators import estimator_and_data, with_ordered_labels
from kmedist.cli.inputs import labelled_like, open_data, open_examples
from kmedist.cli.options import Modelling, Overwrite, Positive, Reading, flag
from kmedist.cli.outputs import Result
from kmedist.cli.reports import check_report, write_report
from kmedist.errors import OptionError

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.models.base import Model
    from kmedist.report.page import Page


def report(
    source: Annotated[
        str, Argument(help="Data, as files or a store; or a stored model or squashed set.")
    ],
    output: Annotated[str, flag("The page to write.", "-o", "--output", metavar="HTML")],
    reading: Reading,
    data: Annotated[
        str | None,
        Argument(help="After a model, data to judge it on; after a squashed set, its source."),
    ] = None,
    positive: Positive = None,
    overwrite: Overwrite = False,
) -> Result:
    """Write a self-contained HTML page about data, a model or a squashed set.

    Labelled data is cross-validated with the defaults, and a store of views with the automatic
    SMM. For other settings, use `kmedist evaluate --report`.
    """
    import kmedist as km
    from kmedist.report.data_pages import squashed_page
    from kmedist.store.location import Location

    check_report(output, overwrite)
    stored = km.load(source) if Location.of(source).is_store() else None
    if stored is None or not (stored.kind == "model" or _is_squashed(stored)):
        if data is not None:
            raise OptionError(
                f"{source} is no stored model or squashed set, so nothing may follow it. "
                "Quote a glob."
            )
        page = _page_about_data(open_data(source, reading), positive)
    elif data is None and reading != Reading():
        raise OptionError(f"The flags for reading files apply to data. Name it after {source}.")
    elif _is_squashed(stored):
        _refuse_positive(positive)
        page = squashed_page(stored, open_examples(data, reading, stored) if data else None)
    else:
        page = _page_about_model(stored, data, reading, positive)
    fields = write_report(page, output) | {"path": output}
    return Result(fields, page.comparison.verdict if page.comparison else output)


def _is_squashed(stored: "Collection | Coreset | Model") -> bool:
    if stored.kind == "coreset":
        return True
    return any(getattr(stored, name, None) for name in ("fidelity", "made_for"))


def _refuse_positive(positive: str | None) -> None:
    if positive is not None:
        raise OptionError(
            "--positive applies where classes are scored against labels. Leave it out."
        )


def _page_about_data(bags: "Collection", positive: str | None) -> "Page":
    """Describe the bags, and cross-validate the default model if they have labels."""
    import kmedist as km
    from kmedist.report.data_pages import data_page
    from kmedist.report.score_pages import evaluation_page

    if bags.labels is None:
        _refuse_positive(positive)
        return data_page(bags)
    model, bags = estimator_and_data(bags, Modelling(auto=holds_views(bags)))
    return evaluation_page(km.evaluate(model, bags, positive=positive))


def _page_about_model(
    model: "Model", data: str | None, reading: Reading, positive: str | None
) -> "Page":
    """Describe a stored model, and score it on the data if there is any."""
    from kmedist.report.model_pages import model_page

    if data is None:
        _refuse_positive(positive)
        return model_page(model, "To see how well it predicts, name some labelled data after it.")
    if not hasattr(model, "predict"):
        raise OptionError(
            f"A {type(model).__name__} does not predict, so it cannot be judged. "
            "Leave out the data."
        )
    reading = labelled_like(reading, model)
    if hasattr(model, "predict_distribution"):
        _refuse_positive(positive)
        page = _score_conditional(model, data, reading)
    else:
        page = _score_smm(model, data, reading, positive)
    page.notes.insert(0, "If the model was fitted on these examples, the scores flatter it.")
    return page


def _score_smm(model: "Model", data: str, reading: Reading, positive: str | None) -> "Page":
    """The page of a fitted support measure machine's scores on labelled data."""
    from kmedist.model_selection.cross_validation import score_fitted
    from kmedist.report.score_pages import evaluation_page

    bags = open_data(data, reading, model)
    order = (model.recipe_ or {}).get("order")
    if order and bags.labels is not None:
        bags = with_ordered_labels(bags, order)
    return evaluation_page(score_fitted(model, bags, positive, {}))


def _score_conditional(model: "Model", data: str, reading: Reading) -> "Page":
    """The page of a fitted conditional model's scores on labelled data."""
    from kmedist.models.conditional.metrics import rows_to_test, score_distributions
    from kmedist.report.score_pages import conditional_page

    examples = open_examples(data, reading, model)
    tested = rows_to_test(model, examples, 0)
    metrics, marginal = score_distributions(model._distributions_at(tested.x), tested, tested)
    return conditional_page(model, examples, tested, metrics, {"marginal": marginal})
