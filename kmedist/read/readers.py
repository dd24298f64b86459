"""The public readers: ``read_bags``, ``read_gaussians`` and ``read_table``."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any, TypeAlias

from kmedist.data import Bags, Gaussians
from kmedist.data.table import Table
from kmedist.read.formats.frames import TableSource
from kmedist.read.open import Kind, open_data
from kmedist.read.options import ReadOptions

ColumnNames: TypeAlias = str | Sequence[str] | None


def read_bags(
    source: "TableSource | Mapping[str, TableSource] | Bags",
    *,
    bag: ColumnNames = None,
    window: str | None = None,
    time: ColumnNames = None,
    cutoff: str | float | date | None = None,
    lookback: str | float | timedelta | None = None,
    label: ColumnNames = None,
    event: str | None = None,
    label_from: str | None = None,
    label_table: "TableSource | None" = None,
    label_key: str | None = None,
    group: str | None = None,
    batch: str | None = None,
    weight: str | None = None,
    bag_weight: str | None = None,
    name_pattern: str | None = None,
    columns: ColumnNames = None,
    exclude: ColumnNames = None,
    keep: ColumnNames = None,
    categorical: ColumnNames = None,
    dates: ColumnNames | Mapping[str, str] = None,
    missing: str | None = None,
    na_values: ColumnNames = None,
    transform: ColumnNames | Mapping[str, str] = None,
    compensate: bool | None = None,
    entry: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: int | None = None,
    names: ColumnNames = None,
    row_names: bool = False,
    like: object = None,
) -> Bags:
    """Read a table with a row for each point, in any order, or a file for each bag.

    Parameters
    ----------
    source : path, folder, glob or fsspec URL; a list of those; a frame; or an AnnData
        Delimited text (also compressed), Parquet, Excel, .npy, .npz, HDF5, FCS, AnnData or Zarr.
        A frame is from pandas, Dask, Polars or Arrow. ``{name: source}`` gives several tables for
        the same bags, each with its own columns. Events, or their store, are cut into bags again.
    bag : str or several, optional
        The columns, or fields of ``name_pattern``, that say which bag a row is in. Ids are text, in
        order of first appearance; those of several columns are joined by "|", and their parts go
        into ``meta``. Without it each of several files is a bag, and each row of a single table.
    window : str, optional
        Divide the bags by a column of times, as "time:1D" does by days. The units are s, min, h, D,
        W, M and Y. A bare width divides a column of numbers.
    time : str, optional
        A column of dates or numbers, which makes the rows events: they enter by their ages, and
        their counts and totals matter. Where tables name it differently, list each name.
    cutoff : date, number, column of ``label_table``, or "none", optional
        A bag has only the rows strictly before it. A column gives a bag for each of the table's
        rows. "none" passes over the dates in a label table, and uses every row.
    lookback : str, number or timedelta, optional
        The greatest age of a row that counts, such as "180D".
    label, group, bag_weight : str, optional
        Columns with one value for each bag, in ``label_table`` or in the source. ``label`` may be
        several. Without ``group``, bags that are found to be one subject's are a group, unless it
        is "none".
    event : str, optional
        For survival, with ``label`` as the time: the column that says whether the event came then
        (1, true, yes, dead) or the follow-up ended (0, false, no, alive).
    label_from : {"mean", "median", "sum", "min", "max", "first", "last", "mode"}, optional
        How a bag gets its label from one that varies among its rows.
    label_table : path, URL or frame, optional
        A table with a row for each bag. Its other columns become ``meta``.
    label_key : str, optional
        The data's field to look up in it, its own column of ids, or both as "field=column".
    batch : str, optional
        A column with each bag's run or site. Each batch's numbers are scaled and shifted to a
        common reference, without labels, and tests compare bags only within batches.
    weight : str, optional
        The column of points' weights within their bag.
    name_pattern : str, optional
        Fields in the files' names, such as "{person}_{replicate}".
    columns, exclude, keep, categorical : names or patterns such as "CD*", optional
        The measurements (by default, every column with no other role); those to leave out; those to
        carry along as ``kept``; and those to one-hot encode even if they hold numbers. Unless
        ``columns`` names them, a column with one value in each bag goes into ``meta``, and row
        numbers, clocks and copies of the label are left out.
    dates : names, or {name: format}, optional
        Columns to take as a trend and as the time of day, week and year.
    missing : {"refuse", "drop", "impute", "indicate"}, optional
        By default the gaps in measurements are marked, and no row is lost. Marking ("indicate")
        imputes the mean, and adds a column that shows where the gaps were.
    na_values : sequence of str, optional
        Further ways in which a missing value is written, such as "-999".
    transform : "log1p", "arcsinh:<cofactor>" or "lognorm", or {columns: transform}, optional
    compensate : bool, optional
        Whether to apply each FCS file's spillover matrix, before any transform. By default it is
        applied, unless the file is compensated already.
    entry : str, optional
        The worksheet, array, FCS data set, or AnnData layer or ``obsm`` entry to read. "raw" is an
        AnnData's ``.raw``, and "*" is all worksheets.
    delimiter, decimal, encoding : str, optional
        For text files, where these cannot be told from the content.
    header : int, optional
        The header's line, counted from 1; or 0 if there is none.
    names : sequence of str, optional
        Every column's name, in place of the header.
    row_names : bool
        The first field of each row has no name in the header, as R writes it.
    like : data, result or fitted model, optional
        Read as its files were read, with the same columns, categories, transforms, imputed
        values and thinning. An SMM's covariates, label and group go into ``meta``, if found.

    Returns
    -------
    Bags
        Their ``summary`` says what was used, encoded and left out. Its entry "absent" has each id
        that gave no bag, with the reason.

    Examples
    --------
    >>> import pandas as pd
    >>> cells = pd.DataFrame(
    ...     {"person": ["a", "b", "a"], "size": [1.0, 2.0, 3.0], "ill": [0, 1, 0]}
    ... )
    >>> bags = read_bags(cells, bag="person", label="ill")
    >>> bags.ids.tolist(), bags.labels.tolist(), bags[0].ravel().tolist()
    (['a', 'b'], [0, 1], [1.0, 3.0])
    """
    return _read_as(Bags, **locals())


def read_gaussians(
    source: TableSource, *, errors: Mapping[str, str] | None = None, **options: Any
) -> Gaussians:
    """Read a table with a row for each uncertain point, as Gaussians with diagonal covariances.

    Parameters
    ----------
    errors : {value column: column of standard deviations}
        A measurement that has no error column is taken as exact. With ``like``, it may be left out.
    source, **options
        As for ``read_bags``. ``bag`` names a column of ids, which must all differ.

    Examples
    --------
    >>> import pandas as pd
    >>> stars = pd.DataFrame({"u": [19.0], "sig_u": [0.5]})
    >>> read_gaussians(stars, errors={"u": "sig_u"}).covariances
    array([[0.25]])
    """
    return _read_as(Gaussians, source, errors=errors, **options)


def read_table(source: TableSource, *, weight: str | None = None, **options: Any) -> Table:
    """Read rows that stand alone. A table too large for memory stays in its files, with nothing
    held for each row.

    Parameters
    ----------
    weight : str, optional
        The column of the rows' weights.
    source, **options
        As for ``read_bags``, without those that concern bags and label tables.

    Returns
    -------
    Table
        With ``values`` of shape (n, d), ``columns``, ``labels``, ``groups``, ``weights``,
        ``kept`` and ``summary``.

    Examples
    --------
    >>> import pandas as pd
    >>> people = pd.DataFrame({"sex": ["f", "m", "f"], "age": [30, 41, 52], "y": [0.5, 1, 2]})
    >>> table = read_table(people, label="y")
    >>> table.columns, table.labels.tolist()
    (('sex=f', 'sex=m', 'age'), [0.5, 1.0, 2.0])
    """
    return _read_as(Table, source, weight=weight, **options)


def _read_as(kind: type[Kind], source: TableSource, like: object = None, **arguments: Any) -> Kind:
    """Check a reader's keyword arguments, and read the source as ``kind``."""
    return open_data(source, ReadOptions.from_arguments(**arguments), like, kind=kind)
