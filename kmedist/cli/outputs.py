"""What a command gives back, and the table of metrics that several commands print."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

    from kmedist.model_selection.cross_validation import CVResult


class Result(NamedTuple):
    """What a command found: ``fields`` for --json, and ``text`` for people."""

    fields: dict[str, Any]
    text: str


def scores_result(fields: dict[str, Any], heading: str, scores: "CVResult") -> Result:
    """A heading, the metrics beside the baselines', and any views that carried the weight."""
    views = scores._record.views
    if views is None:
        return Result(fields, f"{heading}\n\n{metrics_text(scores.metrics, scores.baselines)}")
    table = metrics_text(scores.metrics, scores.baselines, "automatic SMM")
    return with_views(Result(fields, f"{heading}\n\n{table}"), views)


def with_views(result: Result, views: "pd.DataFrame") -> Result:
    """A result that also gives an automatic SMM's table of views."""
    from kmedist.cli.tables import as_records
    from kmedist.model_selection.view_weights import views_text

    fields = result.fields | {"views": as_records(views)}
    return Result(fields, f"{result.text}\n\n{views_text(views)}")


def metrics_text(
    metrics: dict[str, Any],
    baselines: dict[str, dict[str, Any]],
    model: str = "support measure machine",
) -> str:
    """A table with a column for each metric, and a row for the model and for each baseline."""
    from kmedist.data.description import as_figure, baseline_title

    rows = {model: metrics} | {baseline_title(name): row for name, row in baselines.items()}
    lines = [f"{'':24}" + "".join(f"{name:>19}" for name in metrics)]
    for name, row in rows.items():
        lines.append(f"{name:24}" + "".join(f"{as_figure(value):>19}" for value in row.values()))
    return "\n".join(lines)
