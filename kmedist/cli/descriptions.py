"""What the commands say about data and models."""

from typing import TYPE_CHECKING

from kmedist.cli.outputs import Result, metrics_text, with_views

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.description import Facts
    from kmedist.models.base import Model


def describe(stored: "Collection | Coreset | Model", path: str | None) -> Result:
    """List the facts about what is stored at a path, and how faithful it is if it was squashed."""
    from kmedist.data.description import data_facts, format_fact
    from kmedist.models.base import Model
    from kmedist.models.description import model_facts

    facts = model_facts(stored) if isinstance(stored, Model) else data_facts(stored)
    fields = {"path": path, "kind": stored.kind} | facts
    fidelity = getattr(stored, "fidelity", None)
    if fidelity:
        made_for = getattr(stored, "made_for", None)
        fields["model_params"] = made_for["params"] if made_for else None
    width = max(map(len, fields))
    lines = [
        f"{name:{width}}  {format_fact(value)}"
        for name, value in fields.items()
        if value is not None
    ]
    if fidelity:
        fields["fidelity"] = fidelity
        lines += ["", _fidelity_text(fidelity)]
    result = Result(fields, "\n".join(lines))
    return with_views(result, stored.views_) if hasattr(stored, "views_") else result


def _fidelity_text(fidelity: "Facts") -> str:
    """How much smaller a squashed set is, and a table of its errors beside a random sample's."""
    from kmedist.data.description import fidelity_metrics

    mmd_kind = fidelity["mmd_kind"].replace("bound", "a bound")
    heading = (
        f"{fidelity['n_rows']:,} rows became {fidelity['n_kept']:,}: "
        f"{fidelity['compression_rows']:,.1f}× fewer, "
        f"in {fidelity['compression_bytes']:,.1f}× fewer bytes. The MMD is {mmd_kind}."
    )
    metrics, baselines = fidelity_metrics(fidelity)
    return f"{heading}\n{metrics_text(metrics, baselines, 'squashed')}"
