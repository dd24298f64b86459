"""``Collection``, the base of everything that holds one row for each bag."""

import copy
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable
from kmedist.data.conversion import Conversion
from kmedist.data.description import data_facts, facts_html
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe, preprocessor_of
from kmedist.errors import BagIndexError, DataError
from kmedist.store.stored_array import stores_read_by
from kmedist.typing import PathLike


class Collection:
    """Bags, Gaussians, embeddings or a Gram matrix: examples with a ``BagTable`` and columns.

    ``X[i]`` is one bag. An integer array, a mask or a slice gives a lazy subset.
    """

    kind: ClassVar[str]
    table: BagTable
    columns: tuple[str, ...] | None
    # How the files were read, so that a model can read new files in the same way.
    recipe: Recipe | None = None
    # Set if the labels were replaced, so that the recipe does not name them.
    label_names: list[str] | None = None
    # Set on what squashing made: how faithful it is, and the model that it was made for.
    fidelity: dict[str, Any] | None = None
    made_for: dict[str, Any] | None = None
    # What the reader used, encoded and left out. It is not stored.
    summary: dict[str, Any] | None = None

    @property
    def ids(self) -> np.ndarray:
        return self.table.ids

    @property
    def labels(self) -> np.ndarray | None:
        return self.table.labels

    @property
    def groups(self) -> np.ndarray | None:
        return self.table.groups

    @property
    def bag_weights(self) -> np.ndarray | None:
        return self.table.bag_weights

    @property
    def meta(self) -> pd.DataFrame:
        return self.table.meta

    @property
    def input_paths(self) -> tuple[str, ...]:
        return self.table.input_paths

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def sizes(self) -> np.ndarray:
        """The number of points in each bag."""
        raise NotImplementedError

    @property
    def counts(self) -> np.ndarray:
        """The same, without the point that pads an empty bag."""
        return self.sizes

    @property
    def n_columns(self) -> int:
        """The number of columns that the points have, or had before they were embedded."""
        return self.shape[1]

    def __len__(self) -> int:
        return len(self.table)

    def _repr_html_(self) -> str:
        facts = data_facts(self) if len(self) else {"n_bags": 0}
        return facts_html(type(self).__name__, facts)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):
            if len(key) != 2 or not _takes_everything(key[1]):
                raise BagIndexError(
                    f"{type(self).__name__} are indexed by bag alone, as X[rows] or X[rows, ...]."
                )
            key = key[0]
        try:
            rows = _positions(key, len(self))
        except IndexError as error:
            raise BagIndexError(
                f"Cannot pick from {len(self):,} bags by position: {error}."
            ) from None
        if np.ndim(rows) > 1:
            raise BagIndexError(
                "Pick bags with a one-dimensional array of positions, a mask or a slice."
            )
        return self._get_bag(int(rows)) if np.ndim(rows) == 0 else self.take(rows)

    def take(self, rows: np.ndarray) -> Self:
        """Return the bags at these positions, which may repeat, lazily."""
        subset = self.with_table(self.table.take(rows))
        subset._narrow_to(rows, self)
        return subset

    def with_table(self, table: BagTable) -> Self:
        """Return the same bags with other ids, labels or weights."""
        changed = copy.copy(self)
        changed.table = table
        return changed

    def _narrow_to(self, rows: np.ndarray, parent: Self) -> None:
        """Narrow this fresh copy of ``parent`` to some rows. Its table is narrowed already."""
        raise NotImplementedError

    def _get_bag(self, row: int) -> Any:
        """Compute what ``X[row]`` gives."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Hash the content, so that a job can recognise its own stored result."""
        raise NotImplementedError

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        raise NotImplementedError

    @property
    def preprocessor(self) -> Preprocessor | None:
        """The steps that made its columns from those of the files, if it was read from files."""
        return preprocessor_of(self.recipe)

    @property
    def is_convertible(self) -> bool:
        """Whether it has plain points, which can still be preprocessed in another way."""
        return False

    def preprocessed_anew(self, wanted: Preprocessor) -> Self | None:
        """Return the same bags under another preprocessor, if their raw rows are at hand."""
        return None

    def padded(self) -> Self:
        """Return the bags as jobs take them, with at least one point in each."""
        return self

    def reading_order(self) -> np.ndarray:
        """Give the order of the bags in which a long job should take them."""
        return np.arange(len(self))

    def with_own_columns(self) -> Self:
        """Return the bags with a preprocessing that no other bags have shaped, if that can be."""
        return self

    def converted(self, conversion: Conversion) -> Self:
        """Return the same bags as another preprocessor makes them. ``conform`` calls this."""
        raise NotImplementedError

    def reordered(self, order: list[int]) -> Self:
        """Return the same bags with the columns at these positions. ``conform`` calls this."""
        raise DataError(
            "The columns were in another order when this was computed. Compute it again with like=."
        )

    def require_bags(self) -> None:
        if not len(self):
            raise DataError("There are no bags. Give at least one.")


def _positions(key: Any, count: int) -> Any:
    """Compute ``np.arange(count)[key]``, without that range if the key is a few positions."""
    is_few = isinstance(key, np.ndarray) and key.dtype.kind == "i" and 0 < key.size < count // 2
    if is_few and key.min() >= 0 and key.max() < count:
        return key.astype(np.int64)
    return np.arange(count)[key]


def _takes_everything(index: object) -> bool:
    """Tell whether an index is ``...`` or ``:``."""
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


@runtime_checkable
class _HasInputPaths(Protocol):
    """Data, a result or a loaded model."""

    input_paths: tuple[str, ...]


def inputs_of(*arguments: object) -> tuple[str, ...]:
    """List the files and stores behind data, results, loaded models and Dask arrays."""
    paths: list[str] = []
    for argument in arguments:
        if isinstance(argument, da.Array):
            paths += stores_read_by(argument)
        elif isinstance(argument, _HasInputPaths):
            paths += argument.input_paths
    return tuple(dict.fromkeys(paths))
