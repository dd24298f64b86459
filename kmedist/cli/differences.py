"""The test of `kmedist compare`: the columns and regions that differ."""

from typing import TYPE_CHECKING

from kmedist.cli.inputs import open_compared
from kmedist.cli.options import Reading

if TYPE_CHECKING:
    from kmedist.comparison.differences import Differences


def find_differences(
    source: str,
    other: str | None,
    reading: Reading,
    covariates: list[str],
    n_permutations: int,
    seed: int,
) -> "Differences":
    """Open one input or two, and compare. Files are read as a store on the other side was."""
    import kmedist as km
    from kmedist.store.location import Location

    if other is None:
        sides = [open_compared(source, reading, None, covariates)]
    elif Location.from_path(other).is_store():
        second = open_compared(other, reading, None, covariates)
        sides = [open_compared(source, reading, second, covariates), second]
    else:
        first = open_compared(source, reading, None, covariates)
        sides = [first, open_compared(other, reading, first, covariates)]
    return km.compare(
        *sides, covariates=covariates, n_permutations=n_permutations, random_state=seed
    )
