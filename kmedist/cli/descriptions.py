"""What the commands say about data and models."""

from typing import Any

from kmedist.cli.command import Result
from kmedist.cli.outputs import metrics_text


def describe(thing: Any, path: str | None) -> Result:
    from kmedist.data.description import as_text, data_facts
    from kmedist.models.description import model_facts

    fields = {"path": path, "kind": thing.kind} | (
        model_facts if thing.kind == "model" else data_facts
    )(thing)
    if report := getattr(thing, "fidelity", None):
        fields["model_params"] = getattr(thing, "made_for", None) and thing.made_for["params"]
    width = max(map(len, fields))
    lines = [
        f"{name:{width}}  {as_text(value)}" for name, value in fields.items() if value is not None
    ]
    if report:
        return Result(
            fields | {"fidelity": report}, "\n".join([*lines, "", _fidelity_text(report)])
        )
    return Result(fields, "\n".join(lines))


def _fidelity_text(report: dict[str, Any]) -> str:
    from kmedist.data.description import fidelity_metrics

    heading = (
        f"{report['n_rows']:,} rows became {report['n_kept']:,}: {report['compression_rows']:,.1f}× fewer, in "
        f"{report['compression_bytes']:,.1f}× fewer bytes. The MMD is {report['mmd_kind'].replace('bound', 'a bound')}."
    )
    return f"{heading}\n{metrics_text(*fidelity_metrics(report), 'squashed')}"
