"""Which question the labels ask."""

import logging
from dataclasses import replace
from typing import Any

from kmedist.cli.options import Modelling
from kmedist.errors import OptionError, check_choice, listing

log = logging.getLogger("kmedist")

_MOST_NUMBERED_CLASSES = 20


def posed(data: Any, modelling: Modelling) -> tuple[Any, Any]:
    """The estimator, and the data with any ordered labels as numbers."""
    if modelling.order is None:
        return modelling.estimator(_task_for(data, modelling.task)), data
    if modelling.task not in (None, "ranking") or data.labels is None:
        raise OptionError("--order is for ranking by a --label. Leave it out, or name the label.")
    import numpy as np

    levels, labels = {name.strip(): i for i, name in enumerate(modelling.order.split(","))}, data.labels.astype(str)
    if unknown := sorted(set(labels.ravel().tolist()) - set(levels)):
        raise OptionError(f"--order lacks the label {listing(unknown)}. List every label, lowest first.")
    return modelling.estimator("ranking"), data.with_table(replace(data.table, labels=np.vectorize(levels.get)(labels)))


def _task_for(data: Any, asked: str | None) -> str:
    import numpy as np

    from kmedist.models.parameters import TASKS

    if asked is not None:
        check_choice("--task", asked, list(TASKS))
        return asked
    if (labels := data.labels) is None:
        raise OptionError(
            "The bags have no labels. Name them with --label, or look for unusual bags with --task anomaly."
        )
    count = len(np.unique(labels))
    if labels.dtype.kind in "Ob":
        task, reason = "classification", f"has {count:,} values that are not numbers"
    elif labels.ndim > 1 or (labels != np.round(labels)).any():
        task, reason = "regression", "has several columns" if labels.ndim > 1 else "has fractions"
    else:
        are_few = count <= max(2, min(_MOST_NUMBERED_CLASSES, len(labels) // 3))
        task, reason = "classification" if are_few else "regression", f"has {count:,} different whole numbers"
    log.info("The task is %s, since the label %s. --task chooses another.", task, reason)
    return task
