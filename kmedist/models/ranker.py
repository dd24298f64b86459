"""The support measure machine for preferences."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kmedist.data import Collection
from kmedist.errors import OptionError, check_seed
from kmedist.inspection.explanation import ExplainedScore
from kmedist.model_selection.bag_sizes import size_limit
from kmedist.model_selection.c_path import ChosenC
from kmedist.models.smm import SupportMeasureMachine
from kmedist.read.open import as_collection
from kmedist.solvers.losses import Loss
from kmedist.tasks.ranking import RANKING, Preferences, pairwise_accuracy
from kmedist.tasks.targets import Label, drop_zero_weights, weights_of, with_targets
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed


class SMMRanker(SupportMeasureMachine[Preferences]):
    """Learns a score that puts bags in order, from ordered labels or from pairs.

    It minimises ½‖f‖² + C Σ s_i s_j loss(f(μ_i) − f(μ_j)) over the pairs in which i ranks above j.
    Labels give every such pair, up to 100,000 or ten for each bag; beyond that, a seeded sample
    stands for them. ``predict`` gives the score, whose mean over the training bags is 0.

    Parameters
    ----------
    loss : {"hinge", "squared_hinge", "logistic"}
    kernel, level2, C, features, level2_features, tol, max_iter, random_state, dtype
        As for ``SMMClassifier``, whose fitted attributes this has too.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = [rng.normal(scale=spread, size=(200, 2)) for spread in (1, 2, 3, 4)]
    >>> SMMRanker().fit(X, pairs=[(1, 0), (2, 1), (3, 2)]).predict(X).argsort().tolist()
    [0, 1, 2, 3]
    """

    task = RANKING.name
    solver = "auto"
    calibrate = False

    def __init__(
        self,
        kernel: KernelLike = "auto",
        *,
        level2: "KernelLike | None" = "rbf",
        C: str | float = "auto",
        features: "FeaturesLike | None" = "auto",
        level2_features: FeaturesLike = "auto",
        loss: str = "hinge",
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._keep_params(locals())

    def _suits_libsvm(self, loss: Loss) -> bool:
        # libsvm's terms are bags, never pairs of them.
        return False

    def fit(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        pairs: ArrayLike | None = None,
    ) -> Self:
        """Fit to m bags, as ``SMMClassifier`` does.

        Parameters
        ----------
        y : m numbers, or an ordered pandas Categorical; default ``X.labels``
            A larger label ranks higher.
        pairs : array of shape (p, 2), optional
            In place of labels: the higher bag and then the lower, as positions in X or as ids that
            are text.
        """
        self._checked_options()
        data, targets = self._validate_data(X, y, sample_weight, groups, pairs)
        return self._fit_and_digest(data, targets)

    def _find_size_limit(self, data: Collection, targets: Preferences) -> int | None:
        net_wins = targets.pairs.to_rows(np.ones(len(targets.pairs.winners)))
        return size_limit(data, net_wins, False, check_seed(self.random_state))

    def _validate_data(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        pairs: ArrayLike | None = None,
    ) -> tuple[Collection, Preferences]:
        if pairs is None:
            return super()._validate_data(X, RANKING.as_labels(y), sample_weight, groups)
        if y is not None:
            raise OptionError("Give either ordered labels or pairs, not both.")
        data = with_targets(X, None, sample_weight, groups, needs_labels=False)
        return drop_zero_weights(data), Preferences.from_pairs(pairs, data, self._checked_loss())

    def _targets(self, data: Collection) -> Preferences:
        return Preferences.from_labels(data, self._checked_loss(), check_seed(self.random_state))

    def _finish_fit(
        self, targets: Preferences, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        self.intercept_ = self.intercept_ - np.average(scores, axis=0, weights=weights)

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0]

    def score(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        pairs: ArrayLike | None = None,
    ) -> float:
        """The share of pairs that are put in the right order. ``y`` defaults to ``X.labels``."""
        data, targets = self._validate_data(as_collection(X, self), y, sample_weight, None, pairs)
        return pairwise_accuracy(targets.pairs, self.predict(data), weights_of(data)).value

    def _explained_score(
        self, data: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        return ExplainedScore.only(len(data), "higher", target, None)
