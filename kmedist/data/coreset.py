"""A few weighted rows that stand for many."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable, Header
from kmedist.data.description import data_facts, facts_html
from kmedist.data.pieces import offsets_of
from kmedist.data.points import Points
from kmedist.data.recipes import Recipe
from kmedist.data.space import Space
from kmedist.data.table import Table
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter


@dataclass(eq=False, repr=False)
class Coreset:
    """Real rows of a table, with weights. ``squash_rows`` and ``merge_coresets`` make these.

    Wherever a table is taken, a coreset counts as its rows with their weights.

    Attributes
    ----------
    points : array of shape (size, d)
    indices : array of shape (size,)
        Their positions in the source, from 0, rising. Rows that were dropped in reading keep their places.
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
    def _n_source_rows(self) -> int:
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
        arrays = {"samples": self.points, "source_rows": self.indices}
        return Table.of_points(
            Points(arrays, input_paths=self.input_paths),
            self.columns,
            labels=self.labels,
            groups=self.groups,
            weights=self.weights,
            recipe=self.recipe,
            is_subset=True,
        )

    def to_frame(self) -> pd.DataFrame:
        """The rows with all their columns; then ``weight``, ``index``, and ``file`` and ``row`` (from 1).

        Those four get a leading underscore where the rows have a column of the same name.
        """
        names, recipe = self.columns or [f"x{j}" for j in range(self.shape[1])], self.recipe or {}
        encoded = {
            f"{name}={value}"
            for name, values in recipe.get("categories", {}).items()
            if name in self.kept
            for value in values
        }
        frame = pd.DataFrame(
            {
                name: values
                for name, values in zip(names, self.points.T, strict=True)
                if name not in encoded
            }
        )
        frame, own = frame.assign(**self.kept), dict[str, Any]()
        for role, values in (("label", self.labels), ("group", self.groups)):
            columns = [] if values is None else list(values.reshape(len(self), -1).T)
            given = ",".join(np.atleast_1d(recipe.get(role) or role)).split(",")
            given = (
                given if len(given) == len(columns) else [f"{role}{j}" for j in range(len(columns))]
            )
            own |= {
                name: column
                for name, column in zip(given, columns, strict=True)
                if name not in frame
            }
        own |= {"weight": self.weights, "index": self.indices}
        if self.files:
            own["file"], own["row"] = file_and_row(self.files, self.indices)
        for name, values in own.items():
            while name in frame:
                name = f"_{name}"
            frame[name] = values
        return frame

    def header(self) -> Header:
        (attributes, arrays), (described, _) = self.table.header(), self.space.header()
        own = {name: getattr(self, name) for name in ("files", "recipe", "fidelity")}
        # Every release that merges this store shifts the next one's indices by its "n_rows".
        own = {"n_rows": self._n_source_rows} | own
        if self.n_rows != self._n_source_rows:
            own["n_rows_used"] = self.n_rows
        arrays["points"] = self.points, ("bag", "column")
        return attributes | described | own, arrays | (
            {} if self.strata is None else {"strata": (self.strata, ("bag",))}
        )

    def fingerprint(self) -> str:
        return fingerprint(self.header())

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens. For Parquet or CSV, use ``to_frame``."""
        with StoreWriter(
            path, self.kind, self.fingerprint(), overwrite, inputs=self.input_paths
        ) as writer:
            writer.write_header(*self.header())
            writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        own, strata = (
            stored.attributes,
            stored.arrays["strata"].read() if "strata" in stored.arrays else None,
        )
        files, points = (
            tuple((name, count) for name, count in own["files"]),
            stored.arrays["points"].read(),
        )
        table, space = BagTable.from_store(stored), Space.from_store(stored)
        n_rows = own.get("n_rows_used", own["n_rows"])
        return cls(points, table, strata, space, n_rows, files, own["recipe"], own["fidelity"])


def file_and_row(
    files: tuple[tuple[str, int], ...], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For rows that count through some files: each one's file, and its place there, from 1."""
    names, bounds = (
        np.array([name for name, _ in files], object),
        offsets_of(np.array([count for _, count in files])),
    )
    within = np.searchsorted(bounds, rows, side="right") - 1
    return names[within], rows - bounds[within] + 1
