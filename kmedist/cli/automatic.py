"""Choosing between the automatic SMM, which is the default, and an SMM on one kernel."""

import logging
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from kmedist.cli.command import GivenFlags, flag_of
from kmedist.cli.options import Modelling
from kmedist.errors import OptionError

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.models.base import Model
    from kmedist.tasks import Task

log = logging.getLogger("kmedist")

# The automatic SMM of each task that has one.
_ESTIMATORS = {"classification": "AutoSMMClassifier", "regression": "AutoSMMRegressor"}
# The fields of ``Modelling`` that it honours. Any other is for one kernel, a new one too.
_HONOURED = ("auto", "covariates", "task", "class_weight", "seed")
# Values of the other fields that say what the automatic SMM does anyway.
_ITS_OWN_VALUES = ("auto", "views", "float32")
# Views are weighed on held-out bags, within what a fold leaves for training.
_MIN_BAGS = 6
_MIN_GROUPS = 3


def settle_auto(modelling: Modelling, given: GivenFlags) -> Modelling:
    """Set ``auto`` to what the flags ask for, or to None if they leave it to the data.

    Flags that ask for both kinds of model are refused, before any data is read.
    """
    for_one_kernel = [
        field.name
        for field in fields(modelling)
        if field.name in given and field.name not in _HONOURED
    ]
    other_task = _flag_for_other_task(modelling, given)
    if "auto" in given and not modelling.auto:
        if modelling.covariates:
            raise OptionError(
                "--covariates needs the automatic SMM, so it does not go with --no-auto. "
                "Leave one of them out."
            )
        return modelling
    if modelling.auto or modelling.covariates or modelling.features == "views":
        _refuse_conflicts(modelling, for_one_kernel, other_task)
        return replace(modelling, auto=True)
    if for_one_kernel and other_task is None:
        flags = ", ".join(map(flag_of, for_one_kernel))
        log.info("The model is an SMM on one kernel, and not the automatic SMM, given %s.", flags)
    if for_one_kernel or other_task is not None:
        return replace(modelling, auto=False)
    return replace(modelling, auto=None)


def _flag_for_other_task(modelling: Modelling, given: GivenFlags) -> str | None:
    """Name a flag that asks for a task with no automatic SMM, if there is one."""
    if "pairs" in given:
        return "--pairs"
    if modelling.order is not None:
        return "--order"
    if modelling.task is not None and modelling.task not in _ESTIMATORS:
        return f"--task {modelling.task}"
    return None


def _refuse_conflicts(
    modelling: Modelling, for_one_kernel: list[str], other_task: str | None
) -> None:
    """Refuse what the automatic SMM cannot honour, when a flag has asked for it."""
    if modelling.covariates:
        cause = "--covariates"
    elif modelling.auto:
        cause = "--auto"
    else:
        cause = "--features views"
    if other_task is not None:
        raise OptionError(
            f"{cause} asks for the automatic SMM, which is for classification and regression. "
            f"Leave out {other_task}, or leave out {cause}."
        )
    refused = [name for name in for_one_kernel if getattr(modelling, name) not in _ITS_OWN_VALUES]
    if refused:
        flags = ", ".join(map(flag_of, refused))
        raise OptionError(
            f"{cause} asks for the automatic SMM, which chooses its own kernels, features and "
            f"machines. Leave out {flags}, or leave out {cause}."
        )


def suits_automatic(data: "Collection", task: "Task") -> bool:
    """Say whether the automatic SMM can take a job. If the data is why not, note it on stderr."""
    if task.name not in _ESTIMATORS:
        return False
    obstacle = _obstacle(data)
    if obstacle is not None:
        log.info("The model is an SMM on one kernel, and not the automatic SMM: %s.", obstacle)
    return obstacle is None


def _obstacle(data: "Collection") -> str | None:
    """Say what keeps the automatic SMM from this data, if anything does."""
    import pandas as pd

    from kmedist.data import Distributions

    if holds_views(data):
        return None
    if not isinstance(data, Distributions):
        return (
            "this store holds one kernel's results. The automatic SMM takes the bags themselves, "
            "or a store from `kmedist embed --features views`"
        )
    if len(data) < _MIN_BAGS:
        return f"weighing its views takes {_MIN_BAGS} bags"
    if data.groups is not None and len(pd.unique(data.groups)) < _MIN_GROUPS:
        return f"weighing its views takes {_MIN_GROUPS} groups"
    return None


def automatic_estimator(task: "Task") -> "type[Model]":
    """The class of the automatic SMM for classification or for regression."""
    import kmedist as km

    return getattr(km, _ESTIMATORS[task.name])


def holds_views(data: "Collection") -> bool:
    """Whether the data is the result of ``embed --features views``."""
    from kmedist.data import Embeddings
    from kmedist.kernels.features import Views

    return isinstance(data, Embeddings) and isinstance(data.features, Views)
