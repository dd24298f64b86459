"""Printing results, and writing tables."""

import re
from typing import TYPE_CHECKING, Any

from kmedist.errors import OptionError

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet would take these for formulas. Some skip blanks and control characters first.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\x7f-\x9f\ufeff]*([=@]|[-+](?![\d.]+([eE][-+]?\d+)?\Z))")
# Python's csv module would leave most of these bare, though some readers end a cell or a row at them.
_NEEDS_QUOTES = re.compile(r'[";\x00-\x1f\x7f-\x9f\u2028\u2029]')


def check_table_output(path: str | None, overwrite: bool) -> None:
    from kmedist.store.files import check_unused

    if path is None:
        return
    if not path.lower().endswith((".csv", ".tsv", ".parquet")):
        raise OptionError(f"The output must end in .csv, .tsv or .parquet, and {path} does not.")
    check_unused(path, overwrite)


def write_table(table: Any, path: str) -> None:
    from kmedist.store.files import write_file

    if path.lower().endswith(".parquet"):
        content = table.to_parquet(index=False)
    else:
        content = as_csv(table, "\t" if path.lower().endswith(".tsv") else ",").encode(
            errors="backslashreplace"
        )
    write_file(path, content)


def as_csv(table: "pd.DataFrame", separator: str = ",") -> str:
    """A table as delimited text, in which each text stays one cell and none is a formula."""
    header = [_text_cell(name, separator) for name in table.columns]
    columns = [_cells(column, separator) for _, column in table.items()]
    # A row of one empty cell would pass for a blank line.
    lines = [separator.join(row) or '""' for row in (header, *zip(*columns, strict=True))]
    return "\n".join(lines) + "\n"


def _cells(column: "pd.Series", separator: str) -> list[str]:
    values = column.tolist()
    if column.dtype.kind == "f":
        cells = [f"{value:.9g}" if isinstance(value, float) else "" for value in values]
    elif column.dtype.kind in "biu":
        cells = [str(value) for value in values]
    else:
        cells = [_text_cell(value, separator) for value in values]
    return [
        "" if is_missing else cell
        for cell, is_missing in zip(cells, column.isna().tolist(), strict=True)
    ]


def _text_cell(value: object, separator: str) -> str:
    text = str(value)
    if isinstance(value, str) and _FORMULA.match(text):
        text = f"'{text}"
    if separator in text or _NEEDS_QUOTES.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text


def metrics_text(
    metrics: dict[str, Any],
    baselines: dict[str, dict[str, Any]],
    model: str = "support measure machine",
) -> str:
    from kmedist.data.description import as_figure, baseline_title

    rows = {model: metrics} | {baseline_title(name): row for name, row in baselines.items()}
    lines = [" " * 24 + "".join(f"{name:>19}" for name in metrics)]
    for name, row in rows.items():
        lines.append(f"{name:24}" + "".join(f"{as_figure(value):>19}" for value in row.values()))
    return "\n".join(lines)


def records(table: Any) -> list[dict[str, Any]]:
    """JSON has no NaN or infinity, so those become null."""
    table = table.replace([float("inf"), -float("inf")], float("nan"))
    return table.astype(object).where(table.notna(), None).to_dict("records")
