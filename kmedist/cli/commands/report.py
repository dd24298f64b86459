"""`kmedist report`: an HTML page about data, a model or a squashed set."""

import logging
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from kmedist.cli.cohorts import open_cohort
from kmedist.cli.estimators import estimator_and_data, with_ordered_labels
from kmedist.cli.inputs import labelled_like, open_data, open_examples
from kmedist.cli.options import Modelling, Overwrite, Permutations, Positive, Reading, flag
from kmedist.cli.outputs import (
    Result,
    check_report,
    evaluation_fields,
    warn_of_neglected_classes,
    write_report,
)
from kmedist.errors import OptionError

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.model_selection.results import CVResult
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
    n_permutations: Permutations = 0,
    positive: Positive = None,
    overwrite: Overwrite = False,
) -> Result:
    """Write a self-contained HTML page about data, a model or a squashed set.

    Labelled data is cross-validated as `kmedist evaluate` does by default. For other settings, use
    `kmedist evaluate --report`. A model is judged on the bags that it was not fitted on.
    """
    import kmedist as km
    from kmedist.model_selection.results import CVResult
    from kmedist.report.data_pages import squashed_page
    from kmedist.report.evaluation_page import evaluation_page
    from kmedist.store.location import Location

    check_report(output, overwrite)
    stored = km.load(source) if Location.from_path(source).is_store() else None
    scoring = {"positive": positive, "n_permutations": n_permutations}
    outcome: Page | CVResult
    if stored is None or not (stored.kind == "model" or _is_squashed(stored)):
        if data is not None:
            raise OptionError(
                f"{source} is no stored model or squashed set, so nothing may follow it. "
                "Quote a glob."
            )
        outcome = _judge_data(open_data(source, reading), scoring)
    elif data is None and reading != Reading():
        raise OptionError(f"The flags for reading files apply to data. Name it after {source}.")
    elif _is_squashed(stored):
        _refuse_scoring(scoring)
        outcome = squashed_page(stored, open_examples(data, reading, stored) if data else None)
    else:
        outcome = _judge_model(stored, data, reading, scoring)
    fields = {}
    if isinstance(outcome, CVResult):
        warn_of_neglected_classes(outcome)
        fields = evaluation_fields(outcome)
        outcome = evaluation_page(outcome)
    fields |= write_report(outcome, output) | {"path": output}
    return Result(fields, outcome.verdict if outcome.verdict else output)


def _is_squashed(stored: "Collection | Coreset | Model") -> bool:
    if stored.kind == "coreset":
        return True
    return any(getattr(stored, name, None) for name in ("fidelity", "made_for"))


def _refuse_scoring(scoring: dict[str, Any]) -> None:
    if scoring["positive"] is not None:
        raise OptionError(
            "--positive applies where classes are scored against labels. Leave it out."
        )
    if scoring["n_permutations"]:
        raise OptionError(
            "--n-permutations applies where an SMM is scored against labels. Leave it out."
        )


def _judge_data(bags: "Collection", scoring: dict[str, Any]) -> "Page | CVResult":
    """Cross-validate the default model if the bags have labels, or else describe them."""
    import kmedist as km
    from kmedist.report.data_pages import data_page

    if bags.labels is None:
        _refuse_scoring(scoring)
        return data_page(bags)
    model, bags = estimator_and_data(bags, Modelling())
    return km.evaluate(model, bags, **scoring)


def _judge_model(
    model: "Model", data: str | None, reading: Reading, scoring: dict[str, Any]
) -> "Page | CVResult":
    """Score a stored model on the data if there is any, or else describe it."""
    import kmedist as km
    from kmedist.evaluation.summaries import FLATTERY
    from kmedist.model_selection.prefit import digests_of, with_labels_like
    from kmedist.report.model_pages import model_page

    if data is None:
        _refuse_scoring(scoring)
        return model_page(model, "To see how well it predicts, name some labelled data after it.")
    if not hasattr(model, "predict"):
        raise OptionError(
            f"A {type(model).__name__} does not predict, so it cannot be judged. "
            "Leave out the data."
        )
    reading = labelled_like(data, reading, model)
    if hasattr(model, "predict_distribution"):
        _refuse_scoring(scoring)
        return _score_conditional(model, data, reading)
    bags = with_labels_like(open_cohort(data, reading, model, open_data), model)
    order = (model.recipe_ or {}).get("order")
    if order and bags.labels is not None:
        bags = with_ordered_labels(bags, order)
    if digests_of(model) is None:
        logging.getLogger("kmedist").info(FLATTERY)
    return km.evaluate(model, bags, folds="prefit", **scoring)


def _score_conditional(model: "Model", data: str, reading: Reading) -> "Page":
    """The page of a fitted conditional model's scores on labelled data."""
    from kmedist.conditional.scoring import rows_to_test, score_distributions
    from kmedist.evaluation.summaries import FLATTERY
    from kmedist.model_selection.prefit import without_training_rows
    from kmedist.report.model_pages import conditional_page

    examples = open_cohort(data, reading, model, open_examples)
    tested = without_training_rows(rows_to_test(model, examples, 0), model)
    metrics, marginal = score_distributions(model._distributions_at(tested.x), tested, tested)
    page = conditional_page(model, examples, tested, metrics, {"marginal": marginal})
    page.notes.insert(0, FLATTERY)
    return page
