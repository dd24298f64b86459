"""Preparing a new cohort on which to judge a model that was fitted beforehand."""

from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import per_bag, whole_numbers
from kmedist.data.events import Events
from kmedist.data.kept_columns import bag_column
from kmedist.data.recipes import NO_GROUP, recipe_of
from kmedist.data.sampling import limit_sizes
from kmedist.data.space import conform
from kmedist.data.survival import from_columns
from kmedist.embedding.embed import embed_bags
from kmedist.errors import DataError, listing, warn, withholding_warnings
from kmedist.learn.labels import known_labels, weights_of
from kmedist.learn.model import Model
from kmedist.learn.tasks import final_model
from kmedist.learn.training_digests import TrainingDigests


def _lacking_group(data: Collection, model: BaseEstimator) -> str | None:
    """Name the model's column of groups, if the bags have none and the user did not say so."""
    if data.groups is not None or (data.recipe or {}).get("subject") == NO_GROUP:
        return None
    return (recipe_of(model) or {}).get("group")


def with_groups_like(data: Collection, model: BaseEstimator) -> Collection:
    """Give bags that have no groups those of the model's column of groups, if all have one."""
    name = _lacking_group(data, model)
    column = bag_column(data, name) if name else None
    if column is None or column.hasnans:
        return data
    return data.with_table(replace(data.table, groups=column.astype(str).to_numpy(object)))


def with_labels_like(data: Collection, model: BaseEstimator) -> Collection:
    """Give bags that have no labels those in the model's label columns, if they carry them."""
    names = (recipe_of(model) or {}).get("label")
    if data.labels is not None or not names:
        return data
    if bag_column(data, names[0]) is None:
        names = [name for listed in names for name in listed.split(",")]
    found = [bag_column(data, name) for name in names]
    columns = [column for column in found if column is not None]
    if len(columns) < len(names):
        return data
    values = [per_bag(column.to_numpy(), "labels", data.ids) for column in columns]
    if event := (recipe_of(model) or {}).get("event"):
        labels = from_columns(dict(zip(names, values, strict=True)), event, data.ids)
    else:
        labels = whole_numbers(values[0] if len(names) == 1 else np.stack(values, axis=1))
    labelled = data.with_table(replace(data.table, labels=labels))
    labelled.label_names = names
    return labelled


def digests_of(model: BaseEstimator) -> TrainingDigests | None:
    """Give a fitted model's digests of its training bags, if it keeps any."""
    model = final_model(model)
    return model.training_digests_ if isinstance(model, Model) else None


def _are_later_than_training(data: Collection, model: BaseEstimator) -> np.ndarray:
    """Mark the bags whose cut-off follows all of a model's. Their entities may have been in it."""
    origin = (recipe_of(final_model(model)) or {}).get("origin")
    if origin is None or not isinstance(data, Events) or data.cutoffs is None:
        return np.zeros(len(data), bool)
    return data.cutoffs > origin


def without_training_bags(data: Collection, model: BaseEstimator) -> Collection:
    """Give no weight to the bags that a model was fitted on, or whose subjects it was.

    A warning names them. If no bag remains, the cohort is refused.
    """
    digests = digests_of(model)
    is_later = _are_later_than_training(data, model)
    if digests is None or is_later.all():
        return data
    with withholding_warnings():
        cohort = conform(data, final_model(model).space_, type(model).__name__)
        if digests.kind == Embeddings.kind and isinstance(cohort, Distributions):
            space = final_model(model).space_
            thinned = limit_sizes(cohort, final_model(model).size_limit_)
            cohort = embed_bags(thinned, kernel=space.kernel, features=space.features)
    weights = weights_of(data)
    is_seen = digests.find(cohort, known_labels(data)) & (weights > 0) & ~is_later
    if not is_seen.any():
        return data
    remedy = ""
    if data.groups is not None:
        remedy = " If groups only share their names with training's, use group='none' (--group)."
    if is_seen[weights > 0].all():
        raise DataError(
            "The model was fitted on all these bags, or on others of their subjects, so its scores "
            "here would flatter it. Give new bags; or cross-validate, with a number of folds "
            f"(`kmedist evaluate`).{remedy}"
        )
    warn(
        "bags-left-out",
        f"{is_seen.sum():,} of the {len(data):,} bags are left out, since they or their subjects "
        f"were in training: {listing(data.table.lazy_ids[np.flatnonzero(is_seen)], 3)}.{remedy}",
    )
    return data.with_table(replace(data.table, bag_weights=weights * ~is_seen))


def unnamed_replicates(data: Collection, model: BaseEstimator, is_tested: bool) -> float:
    """Give the bags that a subject had in training, if the cohort lacks the model's groups.

    Intervals can allow for as many here. A p-value cannot, so one that ``is_tested`` is refused.
    """
    group = _lacking_group(data, model)
    digests = digests_of(model)
    if not group:
        return 1.0
    if digests is not None and digests.n_groups in (None, digests.n_bags):
        return 1.0
    cause = f"The training bags were grouped by {group!r}, which these lack"
    if is_tested:
        raise DataError(
            f"{cause}, and a p-value must know which bags are replicates. Name the column of their "
            "groups with group= (--group), or give 'none' if each stands alone."
        )
    if digests is None or digests.n_groups is None:
        warn(
            "replicates-split",
            f"{cause}. The intervals take each bag as independent: if some are replicates, give "
            "group= (--group).",
        )
        return 1.0
    replicates = digests.n_bags / digests.n_groups
    warn(
        "replicates-split",
        f"{cause}. The intervals are widened as if every {replicates:.2g} were one subject's, as "
        "in training. For narrower ones, give group= (--group).",
    )
    return replicates
