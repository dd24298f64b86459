"""New data that was imputed with its own means, where the earlier data's should have filled the gaps."""

from collections import Counter
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from kmedist.cluster.execution import run_each
from kmedist.errors import DataError, listing, warn

_REMEDY = (
    "Read it with like= (the model or the earlier data), so that its gaps get the earlier means."
)


def wrongly_imputed(recipe: dict[str, Any], earlier: dict[str, Any]) -> list[str]:
    """The columns whose gaps were filled with another value than the earlier data's mean."""
    if recipe.get("missing") != "impute":
        return []
    means = earlier.get("means") or {}
    differing = [name for name, mean in recipe["means"].items() if means.get(name, mean) != mean]
    if differing and "imputed" not in recipe:
        # Stores of version 0.1 do not say which columns had gaps.
        warn(
            "own-means",
            f"Any gaps in {listing(differing)} were filled with this data's own means. {_REMEDY}",
        )
    return [name for name in differing if name in recipe.get("imputed", ())]


def refusal(names: list[str]) -> DataError:
    return DataError(
        f"The gaps in {listing(names)} were filled with this data's own means. {_REMEDY}"
    )


def require_recognisable(
    samples: da.Array, columns: tuple[str, ...], recipe: dict[str, Any], names: list[str]
) -> None:
    """Filled gaps are found again by their value, which is sound only if no measurement has that value too."""
    positions = [columns.index(name) for name in names]
    means = np.array([recipe["means"][name] for name in names], samples.dtype)
    counts = np.sum(run_each(partial(_count_equal, positions, means), samples), axis=0)
    unclear = [
        name
        for name, count in zip(names, counts, strict=True)
        if count not in (0, recipe["imputed"][name])
    ]
    if unclear:
        raise refusal(unclear)


def _count_equal(positions: list[int], values: np.ndarray, block: np.ndarray) -> np.ndarray:
    return (block[:, positions] == values).sum(axis=0)


def without_counts(recipe: dict[str, Any] | None) -> dict[str, Any] | None:
    """For fingerprints. The counts follow from the data, and a job must recognise its result of version 0.1."""
    return recipe and {key: value for key, value in recipe.items() if key != "imputed"}


def with_all_counts(recipes: list[dict[str, Any] | None]) -> dict[str, Any] | None:
    """The recipe of a store's first part, counting the gaps of the appended parts too."""
    first = recipes[0]
    if first is None or "imputed" not in first:
        return first
    counts = sum((Counter(recipe.get("imputed")) for recipe in recipes if recipe), Counter[str]())
    return first | {"imputed": dict(counts)}
