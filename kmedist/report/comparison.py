"""A result beside its baselines, as a sentence and a table."""

from dataclasses import dataclass
from typing import NamedTuple

from kmedist.data.description import Facts, as_figure, baseline_title


class Metric(NamedTuple):
    """``direction`` is 1 if higher is better, −1 if lower is, and 0 if neither."""

    title: str
    direction: int
    meaning: str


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
    name: str
    metrics: Facts
    baselines: dict[str, Facts]

    @property
    def learners(self) -> list[str]:
        return [self.name, *map(baseline_title, self.baselines)]

    @property
    def _shown(self) -> list[str]:
        return [name for name in _METRICS if self.metrics.get(name) is not None]

    @property
    def rows(self) -> list[tuple[Metric, list[tuple[str, bool]]]]:
        """For each metric, each learner's figure and whether it is the best."""
        rows = []
        for name in self._shown:
            metric, values = (
                _METRICS[name],
                [each.get(name) for each in (self.metrics, *self.baselines.values())],
            )
            best = as_figure(
                metric.direction
                * max(metric.direction * each for each in values if each is not None)
            )
            rows.append(
                (
                    metric,
                    [
                        (text, text == best and metric.direction != 0)
                        for text in map(as_figure, values)
                    ],
                )
            )
        return rows

    @property
    def verdict(self) -> str:
        if not self._shown:
            return "There were too few examples to measure the result."
        metric, own = _METRICS[name := self._shown[0]], self.metrics[name]
        rivals = {
            rival: each[name]
            for rival, each in self.baselines.items()
            if each.get(name) is not None
        }
        sentence = f"The {self.name}'s {metric.title} is {as_figure(own)}"
        if not rivals:
            return f"{sentence}."
        best = max(rivals, key=lambda rival: metric.direction * rivals[rival])
        lead = (
            0
            if as_figure(own) == as_figure(rivals[best])
            else metric.direction * (own - rivals[best])
        )
        relation = "better than" if lead > 0 else "worse than" if lead < 0 else "the same as"
        return f"{sentence}, {relation} the best baseline's {as_figure(rivals[best])} ({baseline_title(best)})."
