"""Which question the labels ask."""

import logging
from typing import Any

from kmedist.errors import OptionError, check_choice

log = logging.getLogger("kmedist")

_MOST_NUMBERED_CLASSES = 20


def task_for(data: Any, asked: str | None) -> str:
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
