"""`kmedist explain`: the points and columns behind a model's scores."""

from typing import TYPE_CHECKING, Annotated

from kmedist.cli.absent import absent_ids, with_absent_lines, with_row_numbers
from kmedist.cli.cohorts import open_cohort
from kmedist.cli.inputs import load_predictor, open_data
from kmedist.cli.options import Data, ModelStore, Overwrite, Reading, Running, flag
from kmedist.cli.outputs import Result
from kmedist.cli.tables import as_records, check_table_output, write_table
from kmedist.errors import OptionError

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_POINTS = 3
_PRINTED_ROWS = 20


def explain(
    model: ModelStore,
    data: Data,
    reading: Reading,
    running: Running,
    top: Annotated[
        int | None, flag("Points for each bag. [default: 3, or all with -o]", metavar="K")
    ] = None,
    target: Annotated[
        str | None,
        flag(
            "The class or output whose score to explain.", "--target", "--positive", metavar="NAME"
        ),
    ] = None,
    output: Annotated[
        str | None, flag("Write the points here.", "-o", "--output", metavar="CSV|PARQUET")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Show which points and which columns give each bag its score."""
    check_table_output(output, overwrite)
    fitted = load_predictor(model)
    if not hasattr(fitted, "explain"):
        raise OptionError(
            f"{model} is a conditional model, and only support measure machines can be explained."
        )
    n_points = _PRINTED_POINTS if top is None and output is None else top
    bags = with_row_numbers(open_cohort(data, reading, fitted, open_data))
    explanation = fitted.explain(bags, top=n_points, target=target)
    [by_bag] = with_absent_lines([explanation.bags], absent_ids(bags))
    tables = {"columns": explanation.columns, "bags": by_bag}
    fields = {
        "task": fitted.task,
        "n_bags": len(explanation.bags),
        "linearised": explanation.linearised,
    }
    if hasattr(fitted, "views_"):
        meaning = "The views are not linear, so a point's score comes from the tangent at its bag."
    elif explanation.linearised:
        meaning = "Level 2 is not linear, so a point's score comes from the tangent at its bag."
    else:
        meaning = "A point's score is the one that it would get as a bag of its own."
    paragraphs = [
        f"{meaning} All of a bag's contributions add up to its score.",
        _table_text("Columns", explanation.columns, _PRINTED_ROWS),
        _table_text("Bags", by_bag, _PRINTED_ROWS),
    ]
    if output is None:
        tables["points"] = explanation.points
        paragraphs.append(_table_text("Points", explanation.points, len(explanation.points)))
    else:
        write_table(explanation.points, output)
        fields["path"] = output
        paragraphs.append(f"Wrote {len(explanation.points):,} points to {output}")
    if running.json:
        fields |= {name: as_records(table) for name, table in tables.items()}
    return Result(fields, "\n\n".join(paragraphs))


def _table_text(title: str, table: "pd.DataFrame", most_rows: int) -> str:
    """A table's first rows under a title, and how many more there are."""
    shown = table.head(most_rows)
    shown = shown.fillna(dict.fromkeys(shown.select_dtypes("string"), ""))
    lines = [title, shown.to_string(index=False, na_rep="", float_format="{:.4g}".format)]
    if len(table) > most_rows:
        lines.append(f"... and {len(table) - most_rows:,} more, which --json lists")
    return "\n".join(lines)
