"""``read_bags``: files or a frame to ``Bags``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.data import Bags
from kmedist.data.checks import check_weight_summary
from kmedist.data.pieces import offsets_of
from kmedist.errors import OptionError, listing, warn
from kmedist.readers.numbers import MISSING_WORDS
from kmedist.readers.options import ReadOptions
from kmedist.readers.pipeline import ReadResult, read
from kmedist.readers.summary import report

ColumnNames = str | Sequence[str] | None


def read_bags(
    source: Any,
    *,
    bag: str | None = None,
    label: ColumnNames = None,
    label_table: Any = None,
    label_key: str | None = None,
    group: str | None = None,
    weight: str | None = None,
    bag_weight: str | None = None,
    name_pattern: str | None = None,
    columns: ColumnNames = None,
    exclude: ColumnNames = None,
    keep: ColumnNames = None,
    categorical: ColumnNames = None,
    missing: str | None = None,
    na_values: ColumnNames = None,
    transform: ColumnNames | Mapping[str, str] = None,
    entry: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: int | None = None,
    names: ColumnNames = None,
    row_names: bool = False,
    like: Any = None,
) -> Bags:
    """Read a table with a row for each point, in any order, or a file for each bag.

    Parameters
    ----------
    source : path, folder, glob or fsspec URL; a list of those; or a pandas or Dask frame
        Delimited text (also compressed), Parquet, xlsx, .npy, .npz, HDF5, FCS, AnnData or Zarr.
    bag : str, optional
        The column, or field of ``name_pattern``, that says which bag a row is in. Ids are text, in order of first
        appearance. Without it each of several files is a bag, and each row of a single table.
    label, group, bag_weight : str, optional
        Columns with one value for each bag, in ``label_table`` or in the source. ``label`` may be several.
    label_table : path, URL or frame, optional
        A table with a row for each bag. Its other columns become ``meta``.
    label_key : str, optional
        The data's field to look up in it, its own column of ids, or both as "field=column".
    weight : str, optional
        The column of points' weights within their bag.
    name_pattern : str, optional
        Fields in the files' names, such as "{person}_{replicate}".
    columns, exclude, keep, categorical : names or patterns such as "CD*", optional
        The measurements (by default, every column with no other role); those to leave out; those to carry along
        as ``kept``; and those to one-hot encode even if they hold numbers.
    missing : {"refuse", "drop", "impute"}, default "refuse"
    na_values : sequence of str, optional
        Further ways in which a missing value is written, such as "-999".
    transform : "log1p" or "arcsinh:<cofactor>", or {columns: transform}, optional
    entry : str, optional
        The worksheet, array, or AnnData layer or ``obsm`` entry to read.
    delimiter, decimal, encoding : str, optional
        For text files, where these cannot be told from the content.
    header : int, optional
        The header's line, counted from 1; or 0 if there is none.
    names : sequence of str, optional
        Every column's name, in place of the header.
    row_names : bool
        The first field of each row has no name in the header, as R writes it.
    like : data, result or fitted model, optional
        Read as its files were read, with the same columns, categories, transforms and imputed values.

    Examples
    --------
    >>> import pandas as pd
    >>> cells = pd.DataFrame({"person": ["a", "b", "a"], "size": [1.0, 2.0, 3.0], "ill": [0, 1, 0]})
    >>> bags = read_bags(cells, bag="person", label="ill")
    >>> bags.ids.tolist(), bags.labels.tolist(), bags[0].ravel().tolist()
    (['a', 'b'], [0, 1], [1.0, 3.0])
    """
    arguments = {name: value for name, value in locals().items() if name != "source"}
    return bags_from(source, ReadOptions.of(**arguments))


def bags_from(source: Any, options: ReadOptions, expects_rows: bool = False) -> Bags:
    if options.errors:
        raise OptionError("The earlier data had error columns. Read this with read_gaussians too.")
    reading = read(source, options)
    found, layout = reading.found, reading.layout
    if layout.bag is None:
        ids = np.arange(reading.summary["n_rows"])
        sizes, totals = np.ones(len(ids), np.int64), np.ones(len(ids))
        _check_rows_as_bags(reading, expects_rows)
    else:
        ids, sizes = found.ids.to_numpy(zero_copy_only=False), found.sizes
        totals = (
            check_weight_summary(found.weights.T, ids, False)
            if layout.weight
            else sizes.astype(np.float64)
        )
        if (
            options.na_values is None
            and (gaps := np.flatnonzero(pc.is_in(found.ids, pa.array(MISSING_WORDS)))).size
        ):
            reading.summary["notes"].append(
                f"The id {listing(ids[gaps])} names a bag ({sizes[gaps].sum():,} rows); if it means a missing id, "
                "list it in --na-values."
            )
        if commented := sorted(
            {each[1:] for each in ids[:100_000] if each.startswith("#")}.intersection(ids[:100_000])
        ):
            warn(
                "commented-rows",
                f"Rows of {listing(commented)} that begin with # were read as bags of their own.",
            )
    return assembled(Bags, reading, ids, sizes, totals)


def _check_rows_as_bags(reading: ReadResult, expected: bool) -> None:
    layout = reading.layout
    if layout.weight:
        raise OptionError(
            "Each row is an example here, so give its weight as bag_weight (--bag-weight), or give --bag."
        )
    words = [
        *layout.text,
        *(name for name, reason in layout.left_out.items() if reason.startswith("text with more")),
    ]
    if words and not expected and not reading.options.earlier and not layout.roles["group"]:
        warn(
            "rows-as-bags",
            f"Each row is taken as an example of its own. If a column such as {listing(words, 3)} says which bag a "
            "row is in, name it with bag= (--bag).",
        )


def assembled(
    kind: Any, reading: ReadResult, ids: np.ndarray, sizes: np.ndarray, totals: np.ndarray
) -> Any:
    """Bags or Gaussians, without those that lack a label."""
    table, complete = reading.bag_table(ids)
    made = kind.of_parts(
        reading.points, offsets_of(sizes), table.of_ids(ids), reading.columns, totals
    )
    made = (made if complete.all() else made[complete]).with_table(table)
    made.recipe, made.summary = reading.recipe, reading.summary
    report(reading.summary)
    return made
