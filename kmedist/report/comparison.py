"""A result beside its baselines, as a sentence and a table."""

from dataclasses import dataclass
from typing import NamedTuple

from kmedist.data.description import Facts, as_figure, baseline_title


class Metric(NamedTuple):
    """How a page presents a metric.

    ``direction`` is 1 if higher is better, −1 if lower is, and 0 if neither.
    """

    title: str
    direction: int
    meaning: str

    def merit(self, value: float) -> float:
        """The value, signed so that higher is better."""
        return self.direction * value

    def relation(self, value: float, other: float) -> str:
        """Words that compare two values, to the digits that a page shows."""
        if as_figure(value) == as_figure(other):
            return "the same as"
        if self.merit(value) > self.merit(other):
            return "better than"
        if self.merit(value) < self.merit(other):
            return "worse than"
        return "the same as"


# The first of these that a result has leads its page.
_METRICS = {
    "roc_auc": Metric("AUROC", 1, "1 is perfect, and 0.5 is chance"),
    "accuracy": Metric("accuracy", 1, "the share of predictions that are right"),
    "balanced_accuracy": Metric("balanced accuracy", 1, "with each class counted equally"),
    "average_precision": Metric("average precision", 1, "higher is better"),
    "pairwise_accuracy": Metric("pairwise accuracy", 1, "the share of pairs in the right order"),
    "r2": Metric("R²", 1, "the share of the variance explained"),
    "pinball_loss": Metric("pinball loss", -1, "the error of 19 quantiles; lower is better"),
    "rmse": Metric("RMSE", -1, "root mean square error"),
    "mae": Metric("MAE", -1, "mean absolute error"),
    "coverage_90": Metric("coverage", 0, "of the 90% intervals, so it should be near 0.9"),
    "width_90": Metric("width", 0, "of the 90% intervals"),
    "mmd": Metric("MMD", -1, "the kernel's distance from the full data"),
    "mean_error": Metric("error of the means", -1, "the largest, in standard deviations"),
    "covariance_error": Metric("error of the covariances", -1, "the largest, as a correlation"),
    "quantile_error": Metric("error of the quantiles", -1, "the largest, as a share of the rows"),
}


@dataclass(frozen=True)
class Comparison:
    """The metrics of a model or summary, which is called ``name``, and of each baseline."""

    name: str
    metrics: Facts
    baselines: dict[str, Facts]

    @property
    def learners(self) -> list[str]:
        """The headings of the table's columns."""
        return [self.name, *map(baseline_title, self.baselines)]

    @property
    def _measured(self) -> list[str]:
        return [name for name in _METRICS if self.metrics.get(name) is not None]

    @property
    def rows(self) -> list[tuple[Metric, list[tuple[str, bool]]]]:
        """Each metric, with each learner's figure and whether that is the best."""
        return [(_METRICS[name], self._cells(name)) for name in self._measured]

    def _cells(self, name: str) -> list[tuple[str, bool]]:
        metric = _METRICS[name]
        values = [scores.get(name) for scores in (self.metrics, *self.baselines.values())]
        figures = [as_figure(value) for value in values]
        if metric.direction == 0:
            return [(figure, False) for figure in figures]
        best = max((value for value in values if value is not None), key=metric.merit)
        # Figures that read the same share the mark.
        return [(figure, figure == as_figure(best)) for figure in figures]

    @property
    def verdict(self) -> str:
        """A sentence that sets the leading metric against that of the best baseline."""
        if not self._measured:
            return "There were too few examples to measure the result."
        name = self._measured[0]
        metric = _METRICS[name]
        value = self.metrics[name]
        sentence = f"The {self.name}'s {metric.title} is {as_figure(value)}"
        rivals = {
            baseline: scores[name]
            for baseline, scores in self.baselines.items()
            if scores.get(name) is not None
        }
        if not rivals:
            return f"{sentence}."
        best = max(rivals, key=lambda baseline: metric.merit(rivals[baseline]))
        return (
            f"{sentence}, {metric.relation(value, rivals[best])} the best baseline's "
            f"{as_figure(rivals[best])} ({baseline_title(best)})."
        )
