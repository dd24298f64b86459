"""Choosing the task and the estimator for `fit`, `evaluate` and `report`, from flags and data.

The automatic SMM is the default. Flags that set a kernel or its machine choose an SMM on one
kernel, and so does data that the automatic SMM cannot take.
"""

import logging
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from kmedist.cli.options import (
    GivenFlags,
    Modelling,
    flag_of,
    parse_class_weight,
    parse_level2,
    parse_number,
)
from kmedist.errors import OptionError, check_choice, listing

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.learn.model import Model
    from kmedist.learn.outcomes import Outcome

log = logging.getLogger("kmedist")

# The fields of ``Modelling`` that the automatic SMM takes. Any other is for an SMM on one kernel.
_AUTOMATIC_FLAGS = ("auto", "covariates", "task", "order", "class_weight", "contamination", "seed")
# Values of the other fields that say what the automatic SMM does anyway.
_AUTOMATIC_VALUES = ("auto", "views", "float32")
# Views are weighed on held-out bags, within what a fold leaves for training.
_MIN_BAGS = 6
_MIN_GROUPS = 3


def settle_auto(modelling: Modelling, given: GivenFlags) -> Modelling:
    """Set ``auto`` to what the flags ask for, or leave it at None if the data is to decide.

    Flags that ask for both kinds of model are refused, before any data is read.
    """
    if modelling.task is not None:
        _task_named(modelling.task)
    if modelling.auto is False:
        if modelling.covariates:
            raise OptionError(
                "--covariates needs the automatic SMM, so it does not go with --no-auto. "
                "Leave one of them out."
            )
        return modelling
    kernel_fields = [
        field.name
        for field in fields(modelling)
        if field.name in given and field.name not in _AUTOMATIC_FLAGS
    ]
    cause = _flag_for_automatic(modelling)
    if cause is None:
        if kernel_fields:
            _note_one_kernel(f", given {', '.join(map(flag_of, kernel_fields))}")
        return replace(modelling, auto=False) if kernel_fields else modelling
    refused = [name for name in kernel_fields if getattr(modelling, name) not in _AUTOMATIC_VALUES]
    if refused:
        raise OptionError(
            f"{cause} asks for the automatic SMM, which chooses its own kernels, features and "
            f"machines. Leave out {', '.join(map(flag_of, refused))}, or leave out {cause}."
        )
    return replace(modelling, auto=True)


def _flag_for_automatic(modelling: Modelling) -> str | None:
    """Name a flag that insists on the automatic SMM, if there is one."""
    if modelling.covariates:
        return "--covariates"
    if modelling.auto:
        return "--auto"
    if modelling.features == "views":
        return "--features views"
    return None


def _note_one_kernel(reason: str) -> None:
    log.info("The model is an SMM on one kernel, and not the automatic SMM%s.", reason)


def covariate_columns(modelling: Modelling) -> list[str]:
    """List the covariates that are to be looked for among the data's columns."""
    from kmedist.data.covariates import BAG_SIZE

    return [name for name in modelling.covariate_names if name != BAG_SIZE]


def estimator_and_data(data: "Collection", modelling: Modelling) -> "tuple[Model, Collection]":
    """Build the estimator for some data. Give it, and the data with any --order applied.

    ``modelling`` has been through ``settle_auto``.
    """
    from kmedist.data import Gaussians
    from kmedist.learn.outcomes import Ranks

    if modelling.order is not None:
        if not allows_task(modelling, Ranks) or data.labels is None:
            raise OptionError(
                "--order is for ranking by a --label. Leave it out, or name the label."
            )
        order = [name.strip() for name in modelling.order.split(",")]
        return estimator_for_data(data, modelling, Ranks), with_ordered_labels(data, order)
    if isinstance(data, Gaussians) and data.made_for is not None:
        task = _task_named(data.made_for["task"])
        if allows_task(modelling, task):
            if not modelling.auto:
                log.info(
                    "These Gaussians were squashed for %s, and bring their own kernel and C.",
                    task.task,
                )
            return build_estimator(modelling, task, data.model_params), data
    task = _infer_task(data) if modelling.task is None else _task_named(modelling.task)
    return estimator_for_data(data, modelling, task), data


def estimator_for_data(data: "Collection", modelling: Modelling, task: "type[Outcome]") -> "Model":
    """Build the task's estimator: the automatic one, unless flags or the data rule that out."""
    if modelling.auto is None and _has_smm(task, is_automatic=True):
        obstacle = _obstacle_to_automatic(data) if _has_smm(task, is_automatic=False) else None
        if obstacle is not None:
            _note_one_kernel(f": {obstacle}")
        modelling = replace(modelling, auto=obstacle is None)
    return build_estimator(modelling, task)


def allows_task(modelling: Modelling, task: "type[Outcome]") -> bool:
    """Say whether --task names this task, or was left out."""
    return modelling.task in (None, task.task)


def _task_named(name: str) -> "type[Outcome]":
    from kmedist.learn.outcomes import OUTCOMES

    check_choice("--task", name, list(OUTCOMES))
    return OUTCOMES[name]


def _infer_task(data: "Collection") -> "type[Outcome]":
    """Choose the task that suits the labels, and say why on stderr."""
    from kmedist.learn.outcomes import infer_outcome

    if data.labels is None:
        raise OptionError(
            "The bags have no labels. Name them with --label, or look for unusual bags with "
            "--task anomaly."
        )
    task, reason = infer_outcome(data.labels)
    log.info("The task is %s, since the label %s. --task chooses another.", task.task, reason)
    return task


def _has_smm(task: "type[Outcome]", is_automatic: bool) -> bool:
    from kmedist.learn.tasks import estimator_for

    return estimator_for(task, is_automatic) is not None


def _obstacle_to_automatic(data: "Collection") -> str | None:
    """Say what keeps the automatic SMM from this data, if anything does."""
    import pandas as pd

    from kmedist.data import Distributions, Embeddings
    from kmedist.kernels.features import Views

    if isinstance(data, Embeddings) and isinstance(data.features, Views):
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


def with_ordered_labels(data: "Collection", order: list[str]) -> "Collection":
    """Replace each label by its place in ``order``, which the recipe keeps for later data."""
    import numpy as np

    from kmedist.data.survival import is_survival
    from kmedist.learn.labels import known_labels

    if is_survival(data.labels):
        raise OptionError("--order is for ordered classes, and --event for times. Leave out one.")
    places = {name: place for place, name in enumerate(order)}
    labels = known_labels(data).astype(str)
    unknown = sorted(set(labels.ravel().tolist()) - set(places))
    if unknown:
        raise OptionError(
            f"--order lacks the label {listing(unknown)}. List every label, lowest first."
        )
    ordered = data.with_table(replace(data.table, labels=np.vectorize(places.get)(labels)))
    if data.recipe:
        ordered.recipe = data.recipe | {"order": order}
    return ordered


def build_estimator(
    modelling: Modelling, task: "type[Outcome]", defaults: dict[str, Any] | None = None
) -> "Model":
    """Build the task's estimator, or for --tune its search.

    ``defaults`` are parameters of an SMM on one kernel, which hold where no flag is given.
    """
    from kmedist import SMMSearchCV
    from kmedist.learn.tasks import estimator_for

    estimator_class = estimator_for(task, bool(modelling.auto))
    if estimator_class is None:
        if modelling.auto:
            raise OptionError(f"There is no automatic SMM for {task.task}. Give --no-auto.")
        raise OptionError(
            f"There is no SMM on one kernel for {task.task}. Give --auto, and leave out any flags "
            "that set a kernel or its machine."
        )
    accepted = estimator_class().get_params()
    parameters = _task_parameters(modelling)
    for name in parameters:
        if name not in accepted:
            raise OptionError(
                f"{flag_of(name.lower())} does not apply to {task.task}. "
                "Leave it out, or change --task."
            )
    if modelling.auto:
        covariates = modelling.covariate_names or None
        return estimator_class(covariates=covariates, **parameters, random_state=modelling.seed)
    for name, value in modelling.arguments().items():
        if value != "auto":
            parameters[name] = value
    if modelling.level2 is not None:
        parameters["level2"] = parse_level2(modelling.level2)
    model = estimator_class(**((defaults or {}) | parameters), max_iter=modelling.max_iter)
    if modelling.tune:
        return SMMSearchCV(model, random_state=modelling.seed)
    return model


def _task_parameters(modelling: Modelling) -> dict[str, Any]:
    """Give the parameters that flags have set, among those that only some estimators take."""
    parameters: dict[str, Any] = {}
    if modelling.class_weight is not None:
        parameters["class_weight"] = parse_class_weight(modelling.class_weight)
    if modelling.c != "auto":
        parameters["C"] = parse_number("-C", modelling.c)
    for name in ("solver", "tol", "loss", "epsilon", "nu", "contamination"):
        value = getattr(modelling, name)
        if value not in (None, "auto"):
            parameters[name] = value
    return parameters
