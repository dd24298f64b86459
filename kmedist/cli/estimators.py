"""Choosing a task from the flags or the labels, and building its estimator."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kmedist.cli.automatic import automatic_estimator, suits_automatic
from kmedist.cli.command import flag_of
from kmedist.cli.kernel_arguments import embedding_arguments
from kmedist.cli.options import Modelling
from kmedist.cli.parsing import parse_class_weight, parse_level2, parse_number
from kmedist.errors import OptionError, check_choice, listing

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.models.base import Model
    from kmedist.tasks import Task

log = logging.getLogger("kmedist")


def estimator_and_data(data: "Collection", modelling: Modelling) -> "tuple[Model, Collection]":
    """The estimator for some data, and the data with any ordered labels as numbers."""
    from kmedist.data import Gaussians
    from kmedist.tasks import RANKING, TASKS

    if modelling.order is not None:
        if not allows_task(modelling, RANKING) or data.labels is None:
            raise OptionError(
                "--order is for ranking by a --label. Leave it out, or name the label."
            )
        order = [name.strip() for name in modelling.order.split(",")]
        return build_estimator(modelling, RANKING), with_ordered_labels(data, order)
    if isinstance(data, Gaussians) and data.made_for is not None:
        task = TASKS[data.made_for["task"]]
        if allows_task(modelling, task) and modelling.auto:
            return build_estimator(modelling, task), data
        if allows_task(modelling, task):
            log.info(
                "These Gaussians were squashed for %s, and bring their own kernel and C.", task.name
            )
            return build_estimator(modelling, task, data.model_params), data
    task = _choose_task(data, modelling.task)
    if modelling.auto is None:
        modelling = replace(modelling, auto=suits_automatic(data, task))
    return build_estimator(modelling, task), data


def covariate_columns(modelling: Modelling) -> list[str]:
    """The covariates that are to be looked for among the data's columns."""
    from kmedist.data.covariates import BAG_SIZE

    return [name for name in modelling.covariate_names if name != BAG_SIZE]


def allows_task(modelling: Modelling, task: "Task") -> bool:
    """Whether --task names this task, or was left out."""
    return modelling.task in (None, task.name)


def _choose_task(data: "Collection", name: str | None) -> "Task":
    """The task that --task names, or else the one that suits the labels."""
    from kmedist.tasks import TASKS, infer_task

    if name is not None:
        check_choice("--task", name, list(TASKS))
        return TASKS[name]
    if data.labels is None:
        raise OptionError(
            "The bags have no labels. Name them with --label, or look for unusual bags with "
            "--task anomaly."
        )
    task, reason = infer_task(data.labels)
    log.info("The task is %s, since the label %s. --task chooses another.", task.name, reason)
    return task


def with_ordered_labels(data: "Collection", order: list[str]) -> "Collection":
    """Replace each label by its place in ``order``, which the recipe keeps for later data."""
    import numpy as np

    from kmedist.tasks.targets import known_labels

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
    modelling: Modelling, task: "Task", defaults: dict[str, Any] | None = None
) -> "Model":
    """The task's estimator, or for --tune its search. ``defaults`` hold where no flag is given."""
    from kmedist import SMMSearchCV
    from kmedist.models.parameters import estimator_for

    estimator_class = automatic_estimator(task) if modelling.auto else estimator_for(task)
    accepted = estimator_class().get_params()
    parameters = _task_parameters(modelling)
    for name in parameters:
        if name not in accepted:
            raise OptionError(
                f"{flag_of(name.lower())} does not apply to {task.name}. "
                "Leave it out, or change --task."
            )
    if modelling.auto:
        covariates = modelling.covariate_names or None
        return estimator_class(covariates=covariates, **parameters, random_state=modelling.seed)
    for name, value in embedding_arguments(modelling).items():
        if value != "auto":
            parameters[name] = value
    if modelling.level2 is not None:
        parameters["level2"] = parse_level2(modelling.level2)
    model = estimator_class(**((defaults or {}) | parameters), max_iter=modelling.max_iter)
    if modelling.tune:
        return SMMSearchCV(model, random_state=modelling.seed)
    return model


def _task_parameters(modelling: Modelling) -> dict[str, Any]:
    """The parameters that flags have set, among those that only some estimators take."""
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
