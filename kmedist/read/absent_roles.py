"""Finding which of a store's label, group and bag weight the files to be appended lack."""

from typing import Any

from kmedist.data import Collection
from kmedist.errors import withholding_warnings
from kmedist.read.formats.anndata import is_anndata
from kmedist.read.formats.frames import is_frame
from kmedist.read.listing import list_files
from kmedist.read.options import ReadOptions
from kmedist.read.sniff import open_files, open_in_memory
from kmedist.read.source import Source
from kmedist.read.stored import is_store


def absent_roles(data: Any, options: ReadOptions, earlier: Collection) -> list[str]:
    """Name the earlier recipe's options whose columns some file lacks. Only headers are read."""
    recipe = earlier.recipe or {}
    columns = {
        "label": recipe.get("label") or [],
        "group": [recipe.get("group") or ""],
        "bag_weight": [recipe.get("bag_weight") or ""],
    }
    wanted = {role: names for role, names in columns.items() if any(names)}
    if not wanted or isinstance(data, Collection) or is_store(data):
        return []
    options = options.following(earlier)
    # Reading the files will give the same warnings.
    with withholding_warnings():
        if is_frame(data) or is_anndata(data):
            tables = [open_in_memory(data, options.for_files())]
        else:
            tables = open_files(list_files(data, options.label_files)[0], options.for_files())
        source = Source(tables, options)
    return [
        role
        for role, names in wanted.items()
        if not all(map(source.is_in_every_table, _spelled(source, names)))
    ]


def _spelled(source: Source, names: list[str]) -> list[str]:
    return [source.names.find(name) or name for name in source.names.split(names)]
