"""`kmedist report`: an HTML page about data, a model or a squashed set."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from kmedist.cli.modelling import estimator_and_data, with_ordered_labels
from kmedist.cli.options import Modelling, Overwrite, Permutations, Positive, flag
from kmedist.cli.outputs import Result, check_report, warn_of_neglected_classes, write_report
from kmedist.errors import OptionError
from kmedist.read.options import ReadOptions

if TYPE_CHECKING:
    from kmedist.conditional.estimator import ConditionalEmbedding
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.table import Table
    from kmedist.learn.evaluation.result import Evaluation
    from kmedist.learn.model import Model
    from kmedist.report.page import Page


def report(
    source: Annotated[
        str, Argument(help="Data, as files or a store; or a stored model or squashed set.")
    ],
    output: Annotated[str, flag("The page to write.", "-o", "--output", metavar="HTML")],
    reading: ReadOptions,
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
    from kmedist.data import Collection
    from kmedist.learn.evaluation.result import Evaluation
    from kmedist.read.open import open_data
    from kmedist.read.stored import is_store
    from kmedist.report.data_pages import squashed_page
    from kmedist.report.evaluation_page import evaluation_page

    check_report(output, overwrite)
    stored = km.load(source) if is_store(source) else None
    scoring = {"positive": positive, "n_permutations": n_permutations}
    found: Page | Evaluation
    if stored is None or not (stored.kind == "model" or _is_squashed(stored)):
        if data is not None:
            raise OptionError(
                f"{source} is no stored model or squashed set, so nothing may follow it. "
                "Quote a glob."
            )
        found = _judge_data(open_data(source, reading, kind=Collection), scoring)
    elif data is None and reading.given():
        raise OptionError(f"The flags for reading files apply to data. Name it after {source}.")
    elif _is_squashed(stored):
        _refuse_scoring(scoring)
        found = squashed_page(stored, open_data(data, reading, stored) if data else None)
    else:
        found = _judge_model(stored, data, reading, scoring)
    fields = {}
    if isinstance(found, Evaluation):
        warn_of_neglected_classes(found)
        fields = found.summarize().as_json()
        found = evaluation_page(found)
    fields |= write_report(found, output) | {"path": output}
    return Result(fields, found.verdict or output)


def _is_squashed(stored: "Collection | Coreset | Model") -> bool:
    """Say whether a store holds what `kmedist squash` wrote."""
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset

    if isinstance(stored, Collection):
        return bool(stored.fidelity or stored.made_for)
    return isinstance(stored, Coreset)


def _refuse_scoring(scoring: dict[str, Any]) -> None:
    """Refuse the flags for scoring, where nothing is scored."""
    if scoring["positive"] is not None:
        raise OptionError(
            "--positive applies where classes are scored against labels. Leave it out."
        )
    if scoring["n_permutations"]:
        raise OptionError(
            "--n-permutations applies where an SMM is scored against labels. Leave it out."
        )


def _judge_data(bags: "Collection", scoring: dict[str, Any]) -> "Page | Evaluation":
    """Cross-validate the default model if the bags have labels, or else describe them."""
    import kmedist as km
    from kmedist.report.data_pages import data_page

    if bags.labels is None:
        _refuse_scoring(scoring)
        return data_page(bags)
    model, bags = estimator_and_data(bags, Modelling())
    return km.evaluate(model, bags, **scoring)


def _judge_model(
    model: "Model", data: str | None, reading: ReadOptions, scoring: dict[str, Any]
) -> "Page | Evaluation":
    """Score a stored model on the data if there is any, or else describe it."""
    import kmedist as km
    from kmedist.conditional.estimator import ConditionalEmbedding
    from kmedist.data import Collection
    from kmedist.learn.evaluation.cohorts import digests_of, with_labels_like
    from kmedist.learn.evaluation.words import FLATTERY
    from kmedist.learn.smm import SupportMeasureMachine
    from kmedist.learn.tasks import final_model
    from kmedist.read.open import open_data
    from kmedist.read.stored import is_store
    from kmedist.report.model_pages import model_page

    if data is None:
        _refuse_scoring(scoring)
        return model_page(model, "To see how well it predicts, name some labelled data after it.")
    if not isinstance(final_model(model), SupportMeasureMachine | ConditionalEmbedding):
        raise OptionError(
            f"A {type(model).__name__} does not predict, so it cannot be judged. "
            "Leave out the data."
        )
    recipe = model.recipe_ or {}
    # A store brings its own labels, unless a label table replaces them.
    if not reading.label and (reading.label_table or not is_store(data)):
        reading = replace(reading, label=recipe.get("label"))
    if isinstance(model, ConditionalEmbedding):
        _refuse_scoring(scoring)
        return _score_conditional(model, open_data(data, reading, model))
    bags = with_labels_like(open_data(data, reading, model, kind=Collection), model)
    order = recipe.get("order")
    if order and bags.labels is not None:
        bags = with_ordered_labels(bags, order)
    if digests_of(model) is None:
        logging.getLogger("kmedist").info(FLATTERY)
    return km.evaluate(model, bags, folds="prefit", **scoring)


def _score_conditional(model: "ConditionalEmbedding", examples: "Collection | Table") -> "Page":
    """Make the page of a fitted conditional model's scores on labelled data."""
    from kmedist.conditional.scoring import score_on_test
    from kmedist.learn.evaluation.words import FLATTERY
    from kmedist.report.model_pages import distributions_page

    page = distributions_page(model, examples, score_on_test(model, examples, 0))
    page.notes.insert(0, FLATTERY)
    return page
