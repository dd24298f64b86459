"""Judging a model that was fitted beforehand, on a new cohort."""

from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.data.bag_columns import bag_column
from kmedist.data.bag_table import per_bag, whole_numbers
from kmedist.data.recipes import recipe_of
from kmedist.errors import emit, warn, withholding_warnings
from kmedist.model_selection.cross_validation import trivial_outputs
from kmedist.model_selection.folds import Repeat
from kmedist.model_selection.result_text import COVARIATES_ALONE
from kmedist.model_selection.results import HeldOut
from kmedist.model_selection.splits import assign_folds
from kmedist.tasks.base import Scorer
from kmedist.tasks.outputs import Outputs, final_model, outputs_of
from kmedist.typing import DataLike

_TRIVIAL_FOLDS = 5


def with_groups_like(data: Collection, model: BaseEstimator) -> Collection:
    """Bags without groups, with those of the model's column of groups, if they all have one."""
    name = (recipe_of(model) or {}).get("group")
    column = bag_column(data, name) if name and data.groups is None else None
    if column is None or column.hasnans:
        return data
    return data.with_table(replace(data.table, groups=column.astype(str).to_numpy(object)))


def with_labels_like(data: Collection, model: BaseEstimator) -> Collection:
    """Bags without labels, with those of the model's columns of labels, if they carry them."""
    names = (recipe_of(model) or {}).get("label")
    if data.labels is not None or not names:
        return data
    if bag_column(data, names[0]) is None:
        names = [name for listed in names for name in listed.split(",")]
    columns = [column for name in names if (column := bag_column(data, name)) is not None]
    if len(columns) < len(names):
        return data
    labels = np.stack([per_bag(column.to_numpy(), "labels", data.ids) for column in columns], 1)
    labels = whole_numbers(labels[:, 0] if len(names) == 1 else labels)
    labelled = data.with_table(replace(data.table, labels=labels))
    labelled.label_names = names
    return labelled


def predict_cohort(
    model: BaseEstimator, inputs: DataLike, scorer: Scorer, baselines: dict[str, Outputs]
) -> HeldOut:
    """A fitted model's outputs for the scorer's bags, which it reads as ``inputs``.

    ``baselines`` are other models' outputs for the same bags.
    """
    machine = final_model(model)
    with withholding_warnings() as withheld:
        outputs = outputs_of(model, inputs)
    # Too few bags for intervals are no fault here: their coverage is then not reported.
    for warning in withheld:
        if warning.code != "few-bags":
            emit(warning)
    group = (recipe_of(model) or {}).get("group")
    if group and scorer.data.groups is None:
        warn(
            "replicates-split",
            f"The training bags were grouped by {group!r}, which these lack. If some are "
            "replicates, the intervals and the p-value are too sure: give group= (--group).",
        )
    n_bags = len(scorer.data)
    if getattr(machine, "_covariates", None):
        with withholding_warnings():
            baselines = baselines | {COVARIATES_ALONE: machine._outputs_without_points(scorer.data)}
    # The trivial baseline has no training bags, so it learns from folds of these. With one label,
    # it could not be wrong.
    if (scorer.labels != scorer.labels[0]).any():
        folds = assign_folds(scorer.strata, None, min(_TRIVIAL_FOLDS, n_bags), 0)
        baselines = baselines | {
            scorer.trivial_name: trivial_outputs(scorer, Repeat.of_folds(folds))
        }
    return HeldOut(
        repeats=[Repeat.of_folds(np.zeros(n_bags, np.int64))],
        outputs=[outputs],
        baselines={name: [theirs] for name, theirs in baselines.items()},
        model=model,
        views=getattr(machine, "views_", None),
    )
