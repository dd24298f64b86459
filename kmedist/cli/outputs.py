"""What a command gives back, and the table of metrics that several commands print."""

from typing import TYPE_CHECKING, Any, NamedTuple

from kmedist.errors import emit

if TYPE_CHECKING:
    import pandas as pd

    from kmedist.model_selection.results import CVResult

# The attributes of an evaluation that --json gives.
_EVALUATION_FIELDS = (
    *("task", "n_bags", "n_samples", "n_folds", "n_repeats", "classes", "positive"),
    *("metrics", "baselines", "intervals", "differences", "pvalue"),
    *("group_metrics", "group_intervals"),
)


class Result(NamedTuple):
    """What a command found: ``fields`` for --json, and ``text`` for people."""

    fields: dict[str, Any]
    text: str


def evaluation_fields(evaluation: "CVResult") -> dict[str, Any]:
    return {name: getattr(evaluation, name) for name in _EVALUATION_FIELDS}


def warn_of_neglected_classes(evaluation: "CVResult") -> None:
    from kmedist.model_selection.result_text import neglected_classes

    if warning := neglected_classes(evaluation):
        emit(warning)


def scores_result(fields: dict[str, Any], heading: str, scores: "CVResult") -> Result:
    """A heading, the metrics beside the baselines', the evidence, and any views' weights."""
    from kmedist.model_selection.result_text import evidence_text

    views = scores._record.views
    name = "support measure machine" if views is None else "automatic SMM"
    table = metrics_text(scores.metrics, scores.baselines, name, scores.intervals)
    result = Result(fields, f"{heading}\n\n{table}\n\n{evidence_text(scores)}")
    return result if views is None else with_views(result, views)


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
    intervals: dict[str, Any] | None = None,
) -> str:
    """A table with a column for each metric, and a row for the model and for each baseline."""
    from kmedist.data.description import as_range, baseline_title, format_score

    rows = {model: metrics} | {baseline_title(name): row for name, row in baselines.items()}
    lines = [f"{'':24}" + "".join(f"{name:>19}" for name in metrics)]
    for name, row in rows.items():
        lines.append(f"{name:24}" + "".join(f"{format_score(value):>19}" for value in row.values()))
    if intervals is not None:
        ranges = [as_range(ends) if ends else "-" for ends in intervals.values()]
        lines.insert(2, f"{'  its 95% interval':24}" + "".join(f" {text:>18}" for text in ranges))
    return "\n".join(lines)
