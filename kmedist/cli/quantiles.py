"""What `predict` writes for a conditional model."""

from dataclasses import dataclass
from typing import Annotated, Any

from kmedist.cli.options import flag, number
from kmedist.errors import OptionError


@dataclass(frozen=True)
class QuantileFlags:
    quantiles: Annotated[
        str | None, flag("Of a conditional model. [default: 0.05,0.5,0.95]", metavar="Q,Q")
    ] = None
    probability: Annotated[
        list[str] | None,
        flag(
            "Of lying in this range; an end may be left out. Repeat it for more.",
            metavar="LOW:HIGH",
        ),
    ] = None

    def columns(self, model: Any, data: Any, coverage: float | None) -> dict[str, Any]:
        found, names = model.predict_distribution(data), model.outputs_
        levels = [
            number("--quantiles", each) for each in (self.quantiles or "0.05,0.5,0.95").split(",")
        ]
        ranges = {text: _ends(text, len(names)) for text in self.probability or ()}
        quantiles = found.quantile(levels).reshape(len(found), len(levels), -1)
        means = found.mean().reshape(len(found), -1)
        intervals = found.interval(0.9 if coverage is None else coverage).reshape(len(found), -1, 2)
        columns: dict[str, Any] = {}
        for j, name in enumerate(names):
            own = {
                "prediction": means[:, j],
                "lower": intervals[:, j, 0],
                "upper": intervals[:, j, 1],
            }
            own |= {f"quantile_{level:g}": quantiles[:, i, j] for i, level in enumerate(levels)}
            columns |= {key + f"_{name}" * (len(names) > 1): values for key, values in own.items()}
        columns |= {
            f"probability_{text}": found.probability(*ends) for text, ends in ranges.items()
        }
        return columns | {"far": found.diagnostics.far.to_numpy()}


def _ends(text: str, n_outputs: int) -> tuple[list[float], list[float]]:
    sides = [each.split(":") for each in text.split(",")]
    if len(sides) != n_outputs or any(len(side) != 2 for side in sides):
        raise OptionError(
            f"--probability takes LOW:HIGH for each of {n_outputs} response(s), with commas between, not {text!r}."
        )
    return (
        [number("--probability", low or "-inf") for low, _ in sides],
        [number("--probability", high or "inf") for _, high in sides],
    )
