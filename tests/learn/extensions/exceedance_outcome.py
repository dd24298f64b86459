"""A new outcome in one file: whether a number lies above the training bags' median."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kmedist.learn.auto_smm import AutoSMM
from kmedist.learn.outcomes.metrics import auroc, two_class_mean
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.summary import Metric, Plot


def draw_scores(evaluation, ax):
    ax.hist(evaluation.predictions["score_higher"])


@dataclass(frozen=True, eq=False)
class Exceedance(Outcome, task="exceedance"):
    title = "Exceedance"
    metrics: ClassVar = {"upper_half_area": Metric("area for the upper half", 1, "0.5 is chance")}
    tested_metric = "upper_half_area"
    plots = (Plot("scores", "Spread of the scores", "A histogram.", draw=draw_scores),)
    targets_follow_training = True

    def targets(self, train):
        return np.sign(self.label_matrix - np.median(self.labels[train]))

    def estimates(self, outputs, folds):
        is_high = self.labels > np.median(self.labels)
        area = two_class_mean(auroc, is_high, outputs["scores"][:, 0], self.weights, folds)
        return {"upper_half_area": area}


class AutoSMMExceedance(AutoSMM):
    outcome_type = Exceedance
