"""What a command gives back, and the table of metrics that several commands print."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    """What a command found: ``fields`` for --json, and ``text`` for people."""

    fields: dict[str, Any]
    text: str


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
