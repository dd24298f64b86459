"""Pairing a conditional model's rows of x with their responses, weights and groups."""

from dataclasses import replace

from numpy.typing import ArrayLike

from kmedist.data import Collection
from kmedist.data.bag_table import align_to_ids
from kmedist.data.checks import as_numbers
from kmedist.data.rows import Rows
from kmedist.data.table import Table
from kmedist.errors import DataError
from kmedist.read.inputs import as_collection, as_table
from kmedist.read.raw_frames import read_if_raw
from kmedist.typing import Array, DataLike


def as_examples(X: DataLike) -> Table | Collection:
    """X as a table if its examples are single points, and otherwise as a collection."""
    # A stream can be read only once.
    X = read_if_raw(X)
    table = as_table(X)
    return as_collection(X) if table is None else table


def labelled_rows(
    X: DataLike,
    examples: Table | Collection,
    x: Array,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> tuple[Rows, bool]:
    """The rows x with their responses, weights and groups; and whether y has one dimension.

    ``examples`` is ``as_examples(X)``, and x has a row for each. Labels and groups that are not
    passed are those of the examples, whose weights multiply ``sample_weight``.
    """
    if isinstance(X, Collection):
        # Its table, if it has one, would have flattened labels of shape (n, 1).
        examples = X
        y = align_to_ids(y, X.table.lazy_ids, "y")
        sample_weight = align_to_ids(sample_weight, X.table.lazy_ids, "sample_weight")
        groups = align_to_ids(groups, X.table.lazy_ids, "groups")
    responses = _as_responses(examples.labels if y is None else y)
    rows = Rows.from_arrays(
        x, responses, sample_weight, examples.groups if groups is None else groups
    )
    weights = examples.weights if isinstance(examples, Table) else examples.bag_weights
    if weights is not None:
        rows = replace(rows, weights=rows.weights * weights)
    return rows, responses.ndim == 1


def _as_responses(y: ArrayLike | None) -> Array:
    if y is None:
        raise DataError(
            "This requires y to be passed, but the target y is None. "
            "Pass y, or read it with --label."
        )
    try:
        return as_numbers(y, "y")
    except DataError as error:
        raise DataError(
            "The response must be numbers; for classes, use SMMClassifier or `kmedist fit`. "
            f"{error}"
        ) from None
