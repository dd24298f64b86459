"""The one reader: list the files, open them, plan a layout, survey the rows, and group them.

The public readers put its result in their own form.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import dask

from kmedist.compute.execution import active_client, require_visible
from kmedist.compute.planning import Resources
from kmedist.data.points import Points
from kmedist.data.recipes import without_counts
from kmedist.errors import DataError, OptionError, listing
from kmedist.hashing import fingerprint
from kmedist.read.bag_keys import bag_column, bag_fields
from kmedist.read.catalog import FILE, Catalog
from kmedist.read.column_kinds import UNUSABLE, feature_kind
from kmedist.read.date_forms import date_forms
from kmedist.read.encoder import BatchEncoder
from kmedist.read.files import UNVERSIONED, File
from kmedist.read.formats.anndata import IN_OBS, is_anndata
from kmedist.read.formats.frames import TableSource, is_frame
from kmedist.read.group_by import grouped_arrays
from kmedist.read.label_table import LabelTable, ListedFiles
from kmedist.read.layout_plan import plan_layout
from kmedist.read.listing import list_files
from kmedist.read.open_sheets import CutInQuotesError, sheet_in_memory, sheets_of_files
from kmedist.read.options import ReadOptions
from kmedist.read.recipe import make_recipe
from kmedist.read.result import ReadResult
from kmedist.read.revision import survey_and_revise
from kmedist.read.roles import plan_catalog_roles
from kmedist.read.summary import summarize

# Sources up to this size are read here, so the workers need not see them.
_SMALL_BYTES = 32 * 2**20
# What a byte of source may take as arrays: a digit and a comma become eight bytes.
_GROWTH = 4


@dataclass(frozen=True)
class _ListedSource:
    """Data in memory, or else files; and whether those are of a list, folder, glob or archive."""

    in_memory: Any
    files: list[File]
    holds_many_files: bool

    @property
    def is_small(self) -> bool:
        is_lazy = hasattr(self.in_memory, "dask")
        return not is_lazy and sum(file.size for file in self.files) <= _SMALL_BYTES


def read(source: TableSource, options: ReadOptions, by_row: bool = False) -> ReadResult:
    """Read a source. With ``by_row``, rows stand alone, and ``options.bag`` only names them."""
    label_table = None if options.label_table is None else LabelTable.read(options)
    if is_frame(source) or is_anndata(source):
        listed = _ListedSource(source, [], False)
    else:
        labelled = ListedFiles(label_table, options) if label_table else ()
        listed = _ListedSource(None, *list_files(source, options.label_files, labelled))
    if listed.files and not listed.is_small:
        require_visible(listed.files[0].url)
    try:
        return _open_and_read(listed, options, label_table, by_row)
    except CutInQuotesError:
        options = replace(options, scan_text=True)
    return _open_and_read(listed, options, label_table, by_row)


def _open_and_read(
    source: _ListedSource, options: ReadOptions, label_table: LabelTable | None, by_row: bool
) -> ReadResult:
    with _in_this_process_if(source.is_small):
        if source.in_memory is None:
            sheets = sheets_of_files(source.files, options)
        else:
            sheets = [sheet_in_memory(source.in_memory, options)]
    catalog = Catalog(sheets, options)
    # Only now is the size of a frame, or of a compressed file's content, known.
    with _in_this_process_if(source.is_small and catalog.n_bytes <= 2 * _SMALL_BYTES):
        return _read_catalog(catalog, source, options, label_table, by_row)


def _in_this_process_if(condition: bool) -> AbstractContextManager[object]:
    """Run tasks on threads here, even though a cluster is connected."""
    if condition and active_client():
        return dask.config.set(scheduler="threads")
    return nullcontext()


def _read_catalog(
    catalog: Catalog,
    source: _ListedSource,
    options: ReadOptions,
    label_table: LabelTable | None,
    by_row: bool,
) -> ReadResult:
    catalog.spread_vectors()
    catalog.date_forms = date_forms(catalog, options)
    bag = None if by_row else bag_column(catalog, options, source.holds_many_files)
    if by_row and options.window:
        raise OptionError("Rows that stand alone have no windows. Use read_bags.")
    if bag and is_anndata(source.in_memory):
        options = _with_cell_columns(options, catalog, bag)
    roles = plan_catalog_roles(catalog, label_table, options)
    roles.in_data["carried"] = list(
        dict.fromkeys([*bag_fields(catalog, bag), *roles.in_data["carried"]])
    )
    if by_row and options.bag:
        roles.in_data["id"] = [catalog.require(options.bag, "bag")]
    has_keys = bag is not None or roles.in_data["id"] or roles.in_data["key"]
    if label_table is not None and not has_keys:
        raise OptionError(
            f"Say which column names each row's bag, with bag= (--bag). "
            f"{catalog.name} has {listing(catalog.names.all, 20)}."
        )
    _check_unnamed_width(catalog, options)

    layout = plan_layout(catalog, options, bag, roles.in_data)
    batches_fit = Resources.current().can_hold(_GROWTH * catalog.n_bytes)
    survey = survey_and_revise(catalog, layout, options, hold=batches_fit)
    encoder = BatchEncoder.fit(layout, survey, catalog, options)
    arrays = grouped_arrays(survey, encoder, is_held=batches_fit)
    recipe = make_recipe(catalog, survey, encoder, options)

    with_roles = (
        layout.aggregated if bag else [*layout.required, *layout.optional, *layout.roles["group"]]
    )
    per_row = {name: arrays[encoder.array_name(name)] for name in with_roles}
    for name in layout.per_row.keys() - set(layout.kept):
        del arrays[encoder.array_name(name)]
    stamps = [(file.url, file.member, file.stamp) for file in source.files]
    is_versioned = stamps and not any(file.stamp.endswith(UNVERSIONED) for file in source.files)
    sheet_names = [sheet.name for sheet in catalog.sheets]
    stamps_by_path = {file.url: file.stamp for file in source.files}
    points = Points(
        arrays,
        files=tuple(zip(sheet_names, survey.sheet_sizes, strict=True)),
        identity=fingerprint(stamps, without_counts(recipe), layout.kept) if is_versioned else None,
        kept=tuple(layout.kept),
        input_paths=tuple(stamps_by_path),
        input_stamps=tuple(stamps_by_path.values()),
    )
    absent = dict.fromkeys(survey.emptied_bags, "all its rows have gaps")
    if bag == FILE:
        absent |= dict.fromkeys(catalog.empty_bags, "its file has no rows")
    return ReadResult(
        points=points,
        recipe=recipe,
        summary=summarize(catalog, survey, encoder),
        options=options,
        catalog=catalog,
        layout=layout,
        roles=roles,
        bags=survey.statistics.bags,
        per_row=per_row,
        label_table=label_table,
        decimal=catalog.decimal,
        absent=absent,
    )


def _with_cell_columns(options: ReadOptions, catalog: Catalog, bag: str) -> ReadOptions:
    """Keep an AnnData's names of cells, for ``to_anndata``, and carry the rest of its ``obs``."""
    *obs, cell_names = (name for name, reason in catalog.passive.items() if reason == IN_OBS)
    unwanted = [bag, *catalog.select(options.exclude, "exclude"), *catalog.date_forms]
    sample = catalog.sample([name for name in obs if name not in unwanted])
    carried = [name for name, cells in sample.items() if feature_kind(cells) != UNUSABLE]
    return replace(options.carrying(carried), keep=[*(options.keep or ()), cell_names])


def _check_unnamed_width(catalog: Catalog, options: ReadOptions) -> None:
    """Refuse headerless sheets of different widths, whose columns would shift unnoticed."""
    widths = {sheet.width: sheet.name for sheet in catalog.sheets if not sheet.has_header}
    earlier_width = options.earlier.get("width")
    if widths and earlier_width:
        widths = {earlier_width: "the earlier data"} | widths
    if len(widths) > 1:
        first, second, *_ = widths
        raise DataError(
            f"{widths[first]} has {first} columns and {widths[second]} has {second}, and no header "
            "says which is which. Give the same columns, or name them with names= (--names)."
        )
