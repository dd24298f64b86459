"""A few weighted rows that stand for many."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable, Header
from kmedist.data.description import data_facts, facts_html
from kmedist.data.points import Points, file_and_row
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe
from kmedist.data.space import Space
from kmedist.data.table import Table
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter
from kmedist.typing import PathLike


@dataclass(eq=False, repr=False)
class Coreset:
    """Real rows of a table, with weights. ``squash_rows`` and ``merge_coresets`` make these.

    Wherever a table is taken, a coreset counts as its rows with their weights.

    Attributes
    ----------
    points : array of shape (size, d)
    indices : array of shape (size,)
        Their positions in the source, from 0, rising. Rows that were dropped in reading keep their
        places.
    n_rows : int
        The rows that it stands for, without those that were dropped.
    weights : array of shape (size,)
        They sum to the number of rows that they stand for, or to those rows' total weight.
    labels, groups, strata : arrays with a row for each point, or None
    kept : DataFrame
        The rows' other columns.
    kernel : Kernel
    fidelity : dict
        How close it is to the full data, beside a random sample.

    Examples
    --------
    >>> from kmedist import squash_rows
    >>> x = np.random.default_rng(0).normal(size=(1000, 2))
    >>> coreset = squash_rows(x, 20)
    >>> np.array_equal(coreset.points, x[coreset.indices]), coreset.to_frame().columns.tolist()
    (True, ['x0', 'x1', 'weight', 'index'])
    """

    kind: ClassVar[str] = "coreset"

    points: np.ndarray
    table: BagTable
    strata: np.ndarray | None
    space: Space
    n_rows: int
    files: tuple[tuple[str, int], ...]
    recipe: Recipe | None
    fidelity: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.space = self.space.with_recipe(self.recipe)

    def __repr__(self) -> str:
        return f"Coreset({len(self):,} rows for {self.n_rows:,}, {self.kernel})"

    def _repr_html_(self) -> str:
        return facts_html(f"Coreset of {self.n_rows:,} rows", data_facts(self))

    def __len__(self) -> int:
        return len(self.points)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.points.shape

    @property
    def indices(self) -> np.ndarray:
        return self.table.ids

    @property
    def n_source_rows(self) -> int:
        """The rows that ``indices`` count through, dropped ones included."""
        return sum(count for _, count in self.files) or self.n_rows

    @property
    def weights(self) -> Any:
        return self.table.bag_weights

    @property
    def labels(self) -> Any:
        return self.table.labels

    @property
    def groups(self) -> Any:
        return self.table.groups

    @property
    def kept(self) -> pd.DataFrame:
        return self.table.meta

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.space.columns

    @property
    def input_paths(self) -> tuple[str, ...]:
        return self.table.input_paths

    @property
    def kernel(self) -> Kernel:
        return self.space.kernel

    def as_table(self) -> Table:
        """Make a table of the rows, with their weights, labels and groups."""
        arrays = {"samples": self.points, "source_rows": self.indices}
        return Table.from_points(
            Points(arrays, input_paths=self.input_paths),
            self.columns,
            labels=self.labels,
            groups=self.groups,
            weights=self.weights,
            recipe=self.recipe,
            is_subset=True,
        )

    def to_frame(self) -> pd.DataFrame:
        """Return the rows with all their columns, and then their weights and origins.

        The added columns are ``weight``, ``index``, and for files ``file`` and ``row`` (from 1).
        They get a leading underscore where the rows have a column of the same name.
        """
        frame = self._measured_columns().assign(**self.kept)
        extra = {name: values for name, values in self._role_columns().items() if name not in frame}
        extra |= {"weight": self.weights, "index": self.indices}
        if self.files:
            extra["file"], extra["row"] = file_and_row(self.files, self.indices)
        for name, values in extra.items():
            while name in frame:
                name = f"_{name}"
            frame[name] = values
        return frame

    def _measured_columns(self) -> pd.DataFrame:
        """Make a frame of the points, less the one-hot columns of text that is kept as written."""
        preprocessor = self.space.preprocessor or Preprocessor(())
        encoded: set[str] = set()
        for column in preprocessor.categories:
            if column in self.kept:
                encoded.update(preprocessor.outputs_of(column))
        names = self.columns or [f"x{j}" for j in range(self.shape[1])]
        columns = zip(names, self.points.T, strict=True)
        return pd.DataFrame({name: values for name, values in columns if name not in encoded})

    def _role_columns(self) -> dict[str, np.ndarray]:
        """Name the labels and groups after the columns that they came from, if known."""
        recipe = self.recipe or Recipe()
        roles = [
            ("label", self.labels, ",".join(recipe.get("label") or ())),
            ("group", self.groups, recipe.get("group")),
        ]
        named: dict[str, np.ndarray] = {}
        for role, values, listed_names in roles:
            if values is None:
                continue
            columns = values.reshape(len(self), -1).T
            names = (listed_names or role).split(",")
            if len(names) != len(columns):
                names = [f"{role}{j}" for j in range(len(columns))]
            named.update(zip(names, columns, strict=True))
        return named

    def header(self) -> Header:
        """Collect all that is stored. A coreset has no large arrays."""
        attributes, arrays = self.table.header()
        space_attributes, _ = self.space.header()
        attributes |= space_attributes | {
            # Merging shifts the next coreset's indices by this.
            "n_rows": self.n_source_rows,
            "files": self.files,
            "recipe": self.recipe,
            "fidelity": self.fidelity,
        }
        if self.n_rows != self.n_source_rows:
            attributes["n_rows_used"] = self.n_rows
        arrays["points"] = (self.points, ("bag", "column"))
        if self.strata is not None:
            arrays["strata"] = (self.strata, ("bag",))
        return attributes, arrays

    def fingerprint(self) -> str:
        return fingerprint(self.header())

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens. For Parquet or CSV, use
        ``to_frame``.
        """
        job = self.fingerprint()
        with StoreWriter(path, self.kind, job, overwrite, inputs=self.input_paths) as writer:
            writer.write_header(*self.header())
            writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        attributes = stored.attributes
        return cls(
            points=stored.arrays["points"].read(),
            table=BagTable.from_store(stored).in_memory(),
            strata=stored.arrays["strata"].read() if "strata" in stored.arrays else None,
            space=Space.from_store(stored),
            n_rows=attributes["n_rows_used"],
            files=tuple((name, count) for name, count in attributes["files"]),
            recipe=attributes["recipe"],
            fidelity=attributes["fidelity"],
        )
