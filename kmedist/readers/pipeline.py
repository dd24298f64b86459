"""The one reader: list, open, plan, survey, group. The public readers put its result in their own form."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np

from kmedist.cluster.execution import active_client, compute, persist_all, require_visible
from kmedist.cluster.persist import ArraysForCluster
from kmedist.cluster.planning import Resources
from kmedist.data.bag_table import BagTable
from kmedist.data.points import Points
from kmedist.data.recipes import feature_names
from kmedist.errors import DataError, OptionError, listing
from kmedist.hashing import fingerprint
from kmedist.readers.batches import Encoding, NotNumbersError
from kmedist.readers.catalog import FILE, Catalog, open_files
from kmedist.readers.files import list_files
from kmedist.readers.formats import renamed
from kmedist.readers.formats.frames import is_frame, open_frame
from kmedist.readers.formats.text import CutInQuotesError
from kmedist.readers.group_by import LazyGrouping, in_this_process
from kmedist.readers.label_table import (
    ROLES,
    LabelTable,
    as_objects,
    bag_table,
    from_table,
    plan_roles,
    typed,
)
from kmedist.readers.layout import Layout, bag_column, plan_layout
from kmedist.readers.options import DIALECT, ReadOptions
from kmedist.readers.replicates import parts_replicates, with_label_keys
from kmedist.readers.revision import refuse_gaps, revise, settle_encoding
from kmedist.readers.summary import summarize
from kmedist.readers.survey import Survey, survey

# Sources up to this size are read here, so the workers need not see them.
_SMALL_BYTES = 32 * 2**20
# What a byte of source may take as arrays: a digit and a comma become eight bytes.
_GROWTH = 4


@dataclass
class ReadResult:
    """``own`` names the data's columns by role, and ``joined`` the label table's."""

    points: Points
    columns: tuple[str, ...]
    recipe: dict[str, Any]
    summary: dict[str, Any]
    options: ReadOptions
    layout: Layout
    found: Any
    per_row: dict[str, Any]
    table: LabelTable | None
    joined: dict[str, list[str]]
    key: str | None
    decimal: str | None

    def values_of(self, name: str) -> np.ndarray:
        """Of a column that has one for each bag, or for each row where rows stand alone."""
        return (
            as_objects(self.found.values[name]) if self.layout.bag else compute(self.per_row[name])
        )

    def bag_table(self, ids: np.ndarray) -> tuple[BagTable, np.ndarray]:
        """The table of the bags that lack nothing, and a mask of those."""
        own, source, meta = self.layout.roles, self.summary["source"], dict[str, Any]()
        values = {
            role: {name: (self.values_of(name), source, self.decimal) for name in own[role]}
            for role in ROLES
        }
        if self.table is not None:
            used = [name for names in self.joined.values() for name in names]
            keys = self.values_of(own["key"][0]) if own["key"] else ids
            key, meta = from_table(
                self.table, keys, self.key, used, self.layout.bag == FILE and not own["key"]
            )
            self.summary["notes"].append(f"The key of {self.table.name} is {key!r}.")
            for role, names in self.joined.items():
                values[role] |= {
                    name: (meta[name], self.table.name, self.table.decimal) for name in names
                }
            others = [name for name in meta if name not in (key, *used) and "Unnamed: " not in name]
            meta = {name: typed(meta[name], self.table.decimal) for name in others}
        table, complete = bag_table(ids, values, meta, self.options)
        self.summary["n_dropped_bags"] += int((~complete).sum())
        if self.joined["label"] and parts_replicates(keys[complete], table.groups):
            table = with_label_keys(table, keys[complete], self.recipe)
            self.summary["notes"].append(
                "Some bags share a row of it; --group keeps them in one fold."
            )
        label_paths = self.table.paths if self.table else ()
        return table.coming_from([*self.points.input_paths, *label_paths]), complete


def read(source: Any, options: ReadOptions, by_row: bool = False) -> ReadResult:
    """With ``by_row``, rows stand alone, and ``bag`` only names them."""
    files, several = ([], False) if is_frame(source) else list_files(source, options.label_files)
    table = None if options.label_table is None else LabelTable.read(options)
    stored = sum(file.size for file in files)
    is_small = stored <= _SMALL_BYTES and not hasattr(source, "dask")
    if files and not is_small:
        require_visible(files[0].url)
    for scan in (False, True):
        with _here() if is_small else nullcontext():
            catalog = Catalog(
                open_files(files, options, scan) if files else [_frame_sheet(source, options)],
                options,
            )
        n_bytes = sum(part.n_bytes for sheet in catalog.sheets for part in sheet.parts)
        stays_here = is_small and n_bytes <= 2 * _SMALL_BYTES
        try:
            with _here() if stays_here else nullcontext():
                stamps = [(file.url, file.member, file.stamp) for file in files]
                return _read(catalog, options, table, by_row, several, n_bytes, stamps)
        except CutInQuotesError:
            continue
    raise AssertionError("a file that was read through has no blind cuts")


@contextmanager
def _here() -> Iterator[None]:
    with dask.config.set(scheduler="threads") if active_client() else nullcontext():
        yield


def _frame_sheet(frame: Any, options: ReadOptions) -> Any:
    for name in ("entry", "delimiter", "header", "encoding", "name_pattern"):
        if getattr(options, name) not in (None, options.earlier.get(name)):
            raise OptionError(f"{name} applies to files, not to a frame. Leave it out.")
    return renamed(open_frame(frame), options)


def _read(
    catalog: Catalog,
    options: ReadOptions,
    table: LabelTable | None,
    by_row: bool,
    several: bool,
    n_bytes: int,
    stamps: Any,
) -> ReadResult:
    own, joined, key = plan_roles(catalog, table, options)
    bag = None if by_row else bag_column(catalog, options, several)
    own["id"] = [catalog.require(options.bag, "bag")] if by_row and options.bag else []
    if table is not None and bag is None and not own["id"] and not own["key"]:
        raise OptionError(
            f"Say which column names each row's bag, with bag= (--bag). "
            f"{catalog.name} has {listing(catalog.names.all, 20)}."
        )
    _check_unnamed_width(catalog, options)
    layout = plan_layout(catalog, options, bag, own)
    fits = Resources.current().can_hold(_GROWTH * n_bytes)
    surveyed = _surveyed(catalog, layout, options, fits)
    encoding = settle_encoding(layout, surveyed, catalog, options)
    arrays = _arrays(surveyed, encoding, fits)
    recipe = _recipe(catalog, encoding, options)
    identity = fingerprint(stamps, recipe, layout.kept) if stamps else None
    if layout.missing == "impute":
        recipe["imputed"] = _imputed_counts(surveyed, layout, recipe)
    files = tuple(zip((sheet.name for sheet in catalog.sheets), surveyed.sheet_sizes, strict=True))
    per_row = {name: arrays[encoding.array_of(name)] for name in layout.required}
    for name in layout.per_row.keys() - set(layout.kept):
        del arrays[encoding.array_of(name)]
    paths = tuple(dict.fromkeys(url for url, _, _ in stamps))
    points = Points(arrays, None, files, identity, tuple(layout.kept), paths)
    summary = summarize(catalog, surveyed, encoding)
    columns, found = feature_names(recipe), surveyed.found
    return ReadResult(
        points,
        columns,
        recipe,
        summary,
        options,
        layout,
        found,
        per_row,
        table,
        joined,
        key,
        catalog.decimal,
    )


def _imputed_counts(surveyed: Survey, layout: Layout, recipe: dict[str, Any]) -> dict[str, int]:
    gaps = surveyed.found.gaps.counts
    spelled = dict(zip(layout.features, recipe["columns"], strict=True))
    return {spelled[name]: gaps[name] for name in layout.numeric if gaps.get(name)}


def _check_unnamed_width(catalog: Catalog, options: ReadOptions) -> None:
    """Without names, a column more or less would shift the others unnoticed."""
    widths = {sheet.width: sheet.name for sheet in catalog.sheets if not sheet.has_header}
    if widths and options.earlier.get("width"):
        widths = {options.earlier["width"]: "the earlier data"} | widths
    if len(widths) > 1:
        (first, one), (second, other), *_ = widths.items()
        raise DataError(
            f"{one} has {first} columns and {other} has {second}, and no header says which is which. "
            "Give the same columns, or name them with names= (--names)."
        )


def _surveyed(catalog: Catalog, layout: Layout, options: ReadOptions, hold: bool) -> Survey:
    while True:
        if not layout.features:
            reasons = "".join(
                f" {name!r} was left out: {why}." for name, why in list(layout.left_out.items())[:5]
            )
            raise DataError(
                f"{catalog.name} has no column of measurements, only {listing(catalog.names.all)}.{reasons}"
            )
        try:
            surveyed = survey(catalog, layout, hold)
        except NotNumbersError as error:
            layout.per_row[error.args[0]] = False
            continue
        if not revise(layout, surveyed, catalog, options):
            refuse_gaps(layout, surveyed, catalog)
            return surveyed


def _arrays(surveyed: Survey, encoding: Encoding, is_held: bool) -> Any:
    """In memory where they fit, and otherwise read from the files whenever they are needed."""
    row_bytes = sum(
        int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in encoding.forms().values()
    )
    fits = Resources.current().can_hold(row_bytes * surveyed.n_rows)
    if fits and active_client() is None:
        arrays = in_this_process(surveyed, encoding)
        for array in arrays.values():
            # Their fingerprint is that of the files.
            array.flags.writeable = False
        return arrays
    grouping = LazyGrouping(surveyed, encoding)
    from_files = partial(grouping.arrays, surveyed.recipe)
    if not fits:
        return ArraysForCluster(from_files)
    ready = grouping.arrays(surveyed.graph) if is_held else from_files()
    return ArraysForCluster(
        from_files, dict(zip(ready, persist_all(list(ready.values()), "Grouping"), strict=True))
    )


def _recipe(catalog: Catalog, encoding: Encoding, options: ReadOptions) -> dict[str, Any]:
    layout = encoding.layout
    # Columns take the earlier data's spelling, so that the two can be compared.
    spelled = {catalog.names.find(name): name for name in options.earlier.get("columns") or ()}

    def respelled(mapping: dict[str, Any]) -> dict[str, Any]:
        return {spelled.get(name, name): value for name, value in mapping.items()}

    given = (
        "label",
        "label_key",
        "keep",
        "group",
        "bag_weight",
        "name_pattern",
        "missing",
        "na_values",
        "entry",
        *DIALECT,
    )
    first = catalog.sheets[0]
    return {name: getattr(options, name) for name in given} | {
        "layout": "rows" if layout.bag is None else "files" if layout.bag == FILE else "column",
        "bag": options.bag,
        "weight": layout.weight,
        "columns": [spelled.get(name, name) for name in layout.features],
        "errors": respelled(layout.errors) or None,
        "transform": respelled(layout.transform) or None,
        "categories": respelled(encoding.categories),
        "means": respelled(
            {name: encoding.means[name] for name in layout.features if name in encoding.means}
        ),
        "width": None if first.has_header else first.width,
        "decimal": options.decimal or options.earlier.get("decimal"),
        "label_files": options.label_files,
    }
