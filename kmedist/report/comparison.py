"""A result beside its baselines, as a sentence and a table."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kmedist.data.description import Facts, as_range, baseline_title, format_estimate, format_score

_BETTER = "better than"
_UNCLEAR = "which these data cannot tell from"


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
        if format_score(value) == format_score(other):
            return "the same as"
        if self.merit(value) > self.merit(other):
            return _BETTER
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
    "flagged": Metric("share flagged", 0, "of these bags, as anomalies"),
    "coverage_90": Metric("coverage", 0, "of the 90% intervals, so it should be near 0.9"),
    "width_90": Metric("width", 0, "of the 90% intervals"),
    "unbounded_90": Metric("share unbounded", 0, "of the 90% intervals: infinite for far rows"),
    "mmd": Metric("MMD", -1, "the kernel's distance from the full data"),
    "mean_error": Metric("error of the means", -1, "the largest, in standard deviations"),
    "covariance_error": Metric("error of the covariances", -1, "the largest, as a correlation"),
    "quantile_error": Metric("error of the quantiles", -1, "the largest, as a share of the rows"),
}


class Cell(NamedTuple):
    """A figure in a table, any interval beneath it, and whether it is marked."""

    figure: str
    interval: str
    is_marked: bool


@dataclass(frozen=True)
class Comparison:
    """The metrics of a model or summary, which is called ``name``, and of each baseline.

    An evaluation also has its ``intervals`` and ``differences``.
    """

    name: str
    metrics: Facts
    baselines: dict[str, Facts]
    intervals: Facts = field(default_factory=dict)
    differences: dict[str, Facts] | None = None

    @property
    def learners(self) -> list[str]:
        """The headings of the table's columns."""
        return [self.name, *map(baseline_title, self.baselines)]

    @property
    def _measured(self) -> list[str]:
        return [name for name in _METRICS if self.metrics.get(name) is not None]

    @property
    def rows(self) -> list[tuple[Metric, list[Cell]]]:
        """Each metric, with each learner's figure. The best is marked."""
        return [(_METRICS[name], self._cells(name)) for name in self._measured]

    def _cells(self, name: str) -> list[Cell]:
        metric = _METRICS[name]
        values = [scores.get(name) for scores in (self.metrics, *self.baselines.values())]
        best = max((value for value in values if value is not None), key=metric.merit)
        is_contest = metric.direction != 0 and len(values) > 1
        # Figures that read the same share the mark.
        cells = [
            Cell(figure, "", is_contest and figure == format_score(best))
            for figure in map(format_score, values)
        ]
        if interval := self.intervals.get(name):
            cells[0] = cells[0]._replace(interval=as_range(interval))
        return cells

    @property
    def difference_rows(self) -> list[tuple[Metric, list[Cell]]]:
        """Each metric, with the model's less each baseline's. Those clear of zero are marked."""
        rows = []
        for name in self._measured:
            gains = [differences[name] for differences in (self.differences or {}).values()]
            if any(gains) and _METRICS[name].direction:
                rows.append((_METRICS[name], [_difference_cell(gain) for gain in gains]))
        return rows

    @property
    def verdict(self) -> str:
        """A sentence that sets the leading metric against that of the best baseline."""
        if not self._measured:
            return "There were too few examples to measure the result."
        name = self._measured[0]
        metric = _METRICS[name]
        value = self.metrics[name]
        sentence = f"The {self.name}'s {metric.title} is {format_score(value)}"
        if interval := self.intervals.get(name):
            sentence += f" (95% interval {as_range(interval)})"
        rivals = [rival for rival, scores in self.baselines.items() if scores.get(name) is not None]
        if not rivals:
            return f"{sentence}."
        rivals.sort(key=lambda rival: -metric.merit(self.baselines[rival][name]))
        relations = [self._relation(rival, name) for rival in rivals]
        # To be called better, it must be so than every baseline.
        place = 0
        if relations[0] == _BETTER and _UNCLEAR in relations:
            place = relations.index(_UNCLEAR)
        whose = "the best baseline's" if place == 0 else "a baseline's"
        theirs = format_score(self.baselines[rivals[place]][name])
        return f"{sentence}, {relations[place]} {whose} {theirs} ({baseline_title(rivals[place])})."

    def _relation(self, baseline: str, name: str) -> str:
        """Words that compare the model with a baseline: by their interval, if this has those."""
        metric = _METRICS[name]
        if self.differences is None:
            return metric.relation(self.metrics[name], self.baselines[baseline][name])
        gain = self.differences[baseline][name]
        if not gain or gain[1] <= 0 <= gain[2]:
            return _UNCLEAR
        return _BETTER if metric.merit(gain[0]) > 0 else "worse than"


def _difference_cell(gain: tuple[float, float, float] | None) -> Cell:
    if gain is None:
        return Cell("-", "", False)
    _, low, high = gain
    return Cell(*format_estimate(*gain), not low <= 0 <= high)
