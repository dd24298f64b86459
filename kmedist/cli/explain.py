from typing import Annotated, Any

from kmedist.cli.command import Result
from kmedist.cli.inputs import load_predictor, open_data
from kmedist.cli.options import Data, ModelStore, Overwrite, Reading, Running, flag
from kmedist.cli.outputs import check_table_output, records, write_table
from kmedist.errors import OptionError

_PRINTED_POINTS, _PRINTED_ROWS = 3, 20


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
    top = _PRINTED_POINTS if top is None and output is None else top
    found = fitted.explain(open_data(data, reading, fitted), top=top, target=target)
    tables = {
        "columns": found.columns,
        "bags": found.bags,
        **({} if output else {"points": found.points}),
    }
    fields: dict[str, Any] = {
        "task": fitted.task,
        "n_bags": len(found.bags),
        "linearised": found.linearised,
    }
    meaning = (
        "Level 2 is not linear, so a point's score comes from the tangent at its bag."
        if found.linearised
        else "A point's score is the one that it would get as a bag of its own."
    )
    text = [f"{meaning} All of a bag's contributions add up to its score."]
    for name, table in tables.items():
        shown = table if name == "points" else table.head(_PRINTED_ROWS)
        more = f"\n... and {len(table) - len(shown):,} more, which --json lists" * (
            len(shown) < len(table)
        )
        text.append(
            f"{name.capitalize()}\n{shown.to_string(index=False, float_format='{:.4g}'.format)}{more}"
        )
    if output is not None:
        write_table(found.points, output)
        fields["path"] = output
        text.append(f"Wrote {len(found.points):,} points to {output}")
    return Result(
        fields | {name: records(table) for name, table in tables.items() if running.json},
        "\n\n".join(text),
    )
