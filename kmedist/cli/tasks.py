"""Which question the labels ask."""

import logging
from dataclasses import replace
from typing import Any

from kmedist.cli.options import Modelling
from kmedist.errors import OptionError, check_choice, listing

log = logging.getLogger("kmedist")


def estimator_and_data(data: Any, modelling: Modelling) -> tuple[Any, Any]:
    """The estimator, and the data with any ordered labels as numbers."""
    if (
        data.made_for is not None
        and modelling.task in (None, data.made_for["task"])
        and modelling.order is None
    ):
        log.info(
            "These Gaussians were squashed for %s, and bring their own kernel and C.",
            data.made_for["task"],
        )
        return modelling.estimator(data.made_for["task"], data.model_params), data
    if modelling.order is None:
        return modelling.estimator(_task_for(data, modelling.task)), data
    if modelling.task not in (None, "ranking") or data.labels is None:
        raise OptionError("--order is for ranking by a --label. Leave it out, or name the label.")
    return modelling.estimator("ranking"), in_order(
        data, [name.strip() for name in modelling.order.split(",")]
    )


def in_order(data: Any, order: list[str]) -> Any:
    """With each label's place as its label. The recipe keeps the order for later data."""
    import numpy as np

    levels, labels = {name: i for i, name in enumerate(order)}, data.labels.astype(str)
    if unknown := sorted(set(labels.ravel().tolist()) - set(levels)):
        raise OptionError(
            f"--order lacks the label {listing(unknown)}. List every label, lowest first."
        )
    ordered = data.with_table(replace(data.table, labels=np.vectorize(levels.get)(labels)))
    ordered.recipe = data.recipe and data.recipe | {"order": order}
    return ordered


def _task_for(data: Any, asked: str | None) -> str:

    from kmedist.models.parameters import TASKS
    from kmedist.tasks.targets import inferred_task

    if asked is not None:
        check_choice("--task", asked, list(TASKS))
        return asked
    if (labels := data.labels) is None:
        raise OptionError(
            "The bags have no labels. Name them with --label, or look for unusual bags with --task anomaly."
        )
    task, reason = inferred_task(labels)
    log.info("The task is %s, since the label %s. --task chooses another.", task, reason)
    return task
