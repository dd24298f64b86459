"""What `predict` writes for a conditional model, and the flags that choose it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from kmedist.cli.options import flag
from kmedist.cli.parsing import parse_number, parse_numbers
from kmedist.errors import OptionError

if TYPE_CHECKING:
    import numpy as np

    from kmedist.conditional.distributions import ConditionalDistributions

_DEFAULT_QUANTILES = "0.05,0.5,0.95"
_DEFAULT_COVERAGE = 0.9


@dataclass(frozen=True)
class QuantileFlags:
    """The flags that ask a conditional model for quantiles and probabilities."""

    quantiles: Annotated[
        str | None, flag(f"Of a conditional model. [default: {_DEFAULT_QUANTILES}]", metavar="Q,Q")
    ] = None
    probability: Annotated[
        list[str] | None,
        flag(
            "Of lying in this range; an end may be left out. Repeat it for more.",
            metavar="LOW:HIGH",
        ),
    ] = None


def distribution_columns(
    distributions: "ConditionalDistributions", flags: QuantileFlags, coverage: float | None
) -> "dict[str, np.ndarray]":
    """Each response's mean, interval and quantiles; then the probabilities, and ``far``."""
    outputs = distributions.outputs
    n_queries = len(distributions)
    if coverage is None:
        coverage = _DEFAULT_COVERAGE
    levels = parse_numbers("--quantiles", flags.quantiles or _DEFAULT_QUANTILES)
    ranges = {text: _parse_range(text, len(outputs)) for text in flags.probability or ()}
    quantiles = distributions.quantile(levels).reshape(n_queries, len(levels), -1)
    means = distributions.mean().reshape(n_queries, -1)
    intervals = distributions.interval(coverage).reshape(n_queries, -1, 2)
    columns = {}
    for output, name in enumerate(outputs):
        suffix = f"_{name}" if len(outputs) > 1 else ""
        columns[f"prediction{suffix}"] = means[:, output]
        columns[f"lower{suffix}"] = intervals[:, output, 0]
        columns[f"upper{suffix}"] = intervals[:, output, 1]
        for position, level in enumerate(levels):
            columns[f"quantile_{level:g}{suffix}"] = quantiles[:, position, output]
    for text, (lows, highs) in ranges.items():
        columns[f"probability_{text}"] = distributions.probability(lows, highs)
    columns["far"] = distributions.diagnostics.far.to_numpy()
    return columns


def _parse_range(text: str, n_outputs: int) -> tuple[list[float], list[float]]:
    """The lower ends and the upper ends of a range such as ``1:2,:5``, one for each response."""
    sides = [side.split(":") for side in text.split(",")]
    if len(sides) != n_outputs or any(len(ends) != 2 for ends in sides):
        raise OptionError(
            f"--probability takes LOW:HIGH for each of {n_outputs} response(s), "
            f"with commas between, not {text!r}."
        )
    lows = [parse_number("--probability", low or "-inf") for low, _ in sides]
    highs = [parse_number("--probability", high or "inf") for _, high in sides]
    return lows, highs
