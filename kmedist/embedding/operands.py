"""The two collections that ``gram`` and ``mmd`` compare, brought into one space.

The second is None where a collection is compared with itself.
"""

from dataclasses import replace

from kmedist.data import Collection, Embeddings, Gram
from kmedist.data.conform import conform, preprocessed_as
from kmedist.data.space import Space
from kmedist.embedding.space import fit_space
from kmedist.errors import DataError
from kmedist.read.inputs import as_collection
from kmedist.typing import DataLike, FeaturesLike, KernelLike


def as_operands(
    a: DataLike, b: "DataLike | None", like: object
) -> tuple[Collection, Collection | None]:
    """The user's arguments as collections that are not Gram matrices."""
    second = None if b is None or b is a else as_collection(b, like)
    first = as_collection(a, like)
    if isinstance(first, Gram) or isinstance(second, Gram):
        raise DataError("This is a Gram matrix already. Give bags, Gaussians or embeddings.")
    if like is None and second is not None:
        second = _without_set_aside(second, first)
    return first, second


def _without_set_aside(data: Collection, other: Collection) -> Collection:
    """Drop the columns that the other data showed to be no measurements, as one bag cannot."""
    own = data.preprocessor
    theirs = other.preprocessor
    if own is None or theirs is None or not data.is_convertible:
        return data
    idle = theirs.set_aside.intersection(own.columns)
    if not idle or idle.issuperset(own.columns):
        return data
    return preprocessed_as(data, own.without(idle))


def shared_space(
    a: Collection,
    b: Collection | None,
    kernel: KernelLike,
    features: "FeaturesLike | None",
    like: object,
    seed: int,
    dtype: str,
) -> Space:
    """The space that ``like`` or an embedded operand has fixed.

    What is left open is fitted on ``b``, so that the result agrees with that of ``b`` alone.
    """
    if like is None:
        like = next((data for data in (b, a) if isinstance(data, Embeddings)), None)
    fitted = fit_space(
        b or a, kernel, features, seed=seed, dtype=dtype, like=like, exact="if_cheap"
    )
    return fitted.space


def in_space(
    a: Collection, b: Collection | None, space: Space, like: object
) -> tuple[Collection, Collection | None]:
    """The operands with the columns, transforms and categories of ``like``, or else of ``b``."""
    if like is not None:
        preprocessor = Space.from_result(like).preprocessor
    else:
        preprocessor = None if b is None else b.preprocessor
    target = replace(space, preprocessor=preprocessor)
    return conform(a, target), None if b is None else conform(b, target)
