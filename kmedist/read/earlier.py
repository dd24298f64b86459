"""What a reader takes from ``like=``: earlier data, a result or a fitted model."""

from collections.abc import Callable
from typing import Protocol, cast, runtime_checkable

import numpy as np

from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.events import Events
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import HasFittedRecipe, HasRecipe, Recipe, preprocessor_of, recipe_of
from kmedist.data.stored_events import log_recipe
from kmedist.data.survival import is_survival
from kmedist.errors import OptionError
from kmedist.read.names import folded

# Estimators lie in a higher layer, so they are recognised by what they have.


@runtime_checkable
class _HasColumns(Protocol):
    columns: tuple[str, ...] | None


@runtime_checkable
class _HasSpace(Protocol):
    space_: _HasColumns


@runtime_checkable
class _HasClasses(Protocol):
    classes_: np.ndarray


@runtime_checkable
class _HasCovariates(Protocol):
    covariate_columns_: list[str]


@runtime_checkable
class _SupportMeasureMachine(Protocol):
    novelty: Callable[..., object]


def earlier_recipe(like: object) -> Recipe:
    """Return a copy of the recipe of ``like``, or just its columns if it was made from arrays."""
    if like is None:
        return {}
    space = like.space_ if isinstance(like, _HasSpace) else like
    if not isinstance(space, _HasColumns) or not isinstance(like, HasRecipe | HasFittedRecipe):
        raise OptionError(
            f"like= takes data, a result or a fitted model, not {like!r:.60}. Open a store with "
            "load."
        )
    recipe = recipe_of(like)
    if isinstance(like, Events):
        # New rows may be appended, so they need every column of the log.
        return log_recipe(like)
    if recipe:
        return recipe.copy()
    return cast(Recipe, {"columns": None if space.columns is None else list(space.columns)})


def earlier_events(like: object) -> Preprocessor | None:
    """Return the preprocessor of ``like``, if it makes points of events."""
    preprocessor = preprocessor_of(recipe_of(like))
    return preprocessor if preprocessor and preprocessor.timing else None


def carried_for(like: object) -> tuple[str, ...]:
    """Name the columns that a fitted SMM needs of new bags, or can be judged by.

    They are its covariates, label, group, batch and key. A reader puts them into ``meta`` if it
    finds them.
    """
    if not isinstance(like, _SupportMeasureMachine):
        return ()
    recipe = recipe_of(like) or {}
    covariates = like.covariate_columns_ if isinstance(like, _HasCovariates) else []
    labels = [name for listed in recipe.get("label") or () for name in (listed, *listed.split(","))]
    key_field = (recipe.get("label_key") or "").partition("=")[0]
    names = [*covariates, *labels, recipe.get("group"), recipe.get("batch"), key_field]
    return tuple(dict.fromkeys(name for name in names if name))


def kept_for(like: object) -> tuple[str, ...]:
    """Give the names and patterns of the columns that a fitted SMM's training points kept."""
    if not isinstance(like, _SupportMeasureMachine):
        return ()
    return tuple((recipe_of(like) or {}).get("keep") or ())


def earlier_kinds(like: object, label_names: list[str]) -> dict[str, str]:
    """Give NumPy's kind of the labels, kept columns and ``meta`` of ``like``, by folded name."""
    kinds = {}
    if isinstance(like, Distributions):
        points = like.log.points if isinstance(like, Events) else like.points
        for i, name in enumerate(points.kept):
            kinds[name] = points.arrays[f"kept_{i}"].dtype.kind
    if isinstance(like, Collection):
        kinds |= {name: values.dtype.kind for name, values in like.meta.items()}
    labels = _labels(like)
    if labels is not None and not is_survival(labels):
        kinds |= dict.fromkeys(label_names, labels.dtype.kind)
    return {folded(name): kind for name, kind in kinds.items()}


def earlier_classes(like: object) -> tuple[str, ...]:
    """List the classes of ``like`` that are text, whose spelling new labels take."""
    labels = _labels(like)
    if labels is None or labels.dtype.kind not in "OU":
        return ()
    distinct = dict.fromkeys(labels.ravel().tolist())
    return tuple(label for label in distinct if isinstance(label, str))


def _labels(like: object) -> np.ndarray | None:
    if isinstance(like, Collection):
        return like.labels
    return like.classes_ if isinstance(like, _HasClasses) else None
