"""The flag --auto: its estimators, the flags that go with it, and the note that recommends it."""

import logging
from dataclasses import fields
from typing import TYPE_CHECKING

from kmedist.cli.options import Modelling
from kmedist.errors import OptionError

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.models.base import Model
    from kmedist.tasks import Task

log = logging.getLogger("kmedist")

# The automatic SMM of each task that has one.
_ESTIMATORS = {"classification": "AutoSMMClassifier", "regression": "AutoSMMRegressor"}
# The fields of ``Modelling`` that it honours. Any other is refused, a new one too.
_HONOURED = ("auto", "covariates", "task", "class_weight", "seed")


def check_auto_flags(modelling: Modelling, pairs: str | None = None) -> None:
    """With --auto, refuse the flags that it cannot honour, before any data is read."""
    if not modelling.auto:
        return
    if pairs is not None:
        raise _other_task("--pairs")
    if modelling.order is not None:
        raise _other_task("--order")
    if modelling.task is not None and modelling.task not in _ESTIMATORS:
        raise _other_task(f"--task {modelling.task}")
    refused = [
        "-C" if field.name == "c" else f"--{field.name.replace('_', '-')}"
        for field in fields(modelling)
        if field.name not in _HONOURED and getattr(modelling, field.name) != field.default
    ]
    if modelling.features in ("auto", "views"):
        refused.remove("--features")
    if refused:
        flags = ", ".join(refused)
        cause = "--covariates implies --auto, which" if modelling.covariates else "--auto"
        raise OptionError(
            f"{cause} chooses its own kernels, features and machines, so it cannot honour {flags}. "
            f"Leave out {flags}, or leave out {cause.split()[0]}."
        )


def _other_task(flag: str) -> OptionError:
    return OptionError(
        f"--auto is for classification and regression, so it does not go with {flag}. "
        "Leave one of them out."
    )


def automatic_estimator(task: "Task") -> "type[Model]":
    """The class of the automatic SMM for classification or for regression."""
    import kmedist as km

    return getattr(km, _ESTIMATORS[task.name])


def holds_views(data: "Collection") -> bool:
    """Whether the data is the result of ``embed --features views``."""
    from kmedist.data import Embeddings
    from kmedist.features import Views

    return isinstance(data, Embeddings) and isinstance(data.features, Views)


def mention_auto(modelling: Modelling, model: "Model", data: "Collection") -> None:
    """Note on stderr that --auto exists, if it was left out and could take this job."""
    from kmedist.data import Distributions
    from kmedist.tasks import task_of

    suits_data = isinstance(data, Distributions) or holds_views(data)
    if not modelling.auto and suits_data and task_of(model).name in _ESTIMATORS:
        log.info("Try --auto too: it weighs several views of each bag, and needs no tuning.")
