from typing import Annotated, Any

from typer import Argument

from kmedist.cli.command import Result
from kmedist.cli.inputs import open_data, open_examples
from kmedist.cli.options import Modelling, Overwrite, Positive, Reading, flag
from kmedist.cli.report_flag import check_report, write_report
from kmedist.cli.tasks import estimator_and_data, in_order
from kmedist.errors import OptionError

_FLATTERY = "If the model was fitted on these examples, the scores flatter it."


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

    Labelled data is cross-validated with the defaults. For other settings, use `kmedist evaluate --report`.
    """
    import kmedist as km
    from kmedist.report.data_pages import squashed_page
    from kmedist.store.location import Location

    check_report(output, overwrite)
    stored = km.load(source) if Location.of(source).is_store() else None
    is_squashed = isinstance(stored, km.Coreset) or any(
        getattr(stored, name, None) for name in ("fidelity", "made_for")
    )
    if stored is None or not (is_squashed or stored.kind == "model"):
        if data is not None:
            raise OptionError(
                f"{source} is no stored model or squashed set, so nothing may follow it. Quote a glob."
            )
        page = _of_data(open_data(source, reading), positive)
    elif data is None and reading != Reading():
        raise OptionError(f"The flags for reading files apply to data. Name it after {source}.")
    elif is_squashed:
        _refuse(positive)
        page = squashed_page(stored, data and open_examples(data, reading, stored))
    else:
        page = _of_model(stored, data, reading, positive)
    return Result(
        write_report(page, output) | {"path": output},
        page.comparison.verdict if page.comparison else output,
    )


def _refuse(positive: str | None) -> None:
    if positive is not None:
        raise OptionError(
            "--positive applies where classes are scored against labels. Leave it out."
        )


def _of_data(bags: Any, positive: str | None) -> Any:
    import kmedist as km
    from kmedist.report.data_pages import data_page
    from kmedist.report.score_pages import evaluation_page

    if bags.labels is not None:
        return evaluation_page(
            km.evaluate(*estimator_and_data(bags, Modelling()), positive=positive)
        )
    _refuse(positive)
    return data_page(bags)


def _of_model(model: Any, data: str | None, reading: Reading, positive: str | None) -> Any:
    from kmedist.model_selection.cross_validation import score_fitted
    from kmedist.report.model_pages import model_page
    from kmedist.report.score_pages import evaluation_page

    if data is None:
        _refuse(positive)
        return model_page(model, "To see how well it predicts, name some labelled data after it.")
    if not hasattr(model, "predict"):
        raise OptionError(
            f"A {type(model).__name__} does not predict, so it cannot be judged. Leave out the data."
        )
    if hasattr(model, "predict_distribution"):
        _refuse(positive)
        page = _of_conditional(model, open_examples(data, reading.labelled_as(model), model))
    else:
        bags, order = (
            open_data(data, reading.labelled_as(model), model),
            (model.recipe_ or {}).get("order"),
        )
        bags = in_order(bags, order) if order and bags.labels is not None else bags
        page = evaluation_page(score_fitted(model, bags, positive, {}))
    page.notes.insert(0, _FLATTERY)
    return page


def _of_conditional(model: Any, examples: Any) -> Any:
    from kmedist.models.conditional.metrics import rows_to_test, score_distributions
    from kmedist.report.score_pages import conditional_page

    tested = rows_to_test(model, examples, 0)
    metrics, marginal = score_distributions(model._distributions_at(tested.x), tested, tested)
    return conditional_page(model, examples, tested, metrics, {"marginal": marginal})
