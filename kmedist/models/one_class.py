"""The support measure machine for group anomalies."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import OutlierMixin, clone

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection
from kmedist.data.bag_table import Header
from kmedist.errors import DataError, OptionError, check_dtype, check_seed
from kmedist.inspection.explanation import ExplainedScore
from kmedist.kernels.level2 import as_level2
from kmedist.machines.routes import Machine, represent
from kmedist.model_selection.c_path import ChosenC
from kmedist.model_selection.calibration import lower_threshold
from kmedist.model_selection.cross_validation import Memo, SplitFit
from kmedist.model_selection.splits import Split, inner_groups, inner_splits
from kmedist.models.size_curve import SizeCurve
from kmedist.models.smm import SupportMeasureMachine
from kmedist.solvers.trainers import Trainer
from kmedist.store.generation import Generation
from kmedist.tasks.anomaly import ANOMALY, OrdinaryBags
from kmedist.tasks.targets import Label, drop_zero_weights, weights_of, with_targets
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed

_AUTO_NU = 0.5
_AUTO_CONTAMINATION = 0.1


class OneClassSMM(OutlierMixin, SupportMeasureMachine[OrdinaryBags]):
    """Finds bags that are unlike the rest, even if each of their points is ordinary.

    It minimises ½‖f‖² − ρ ν Σ s_i + Σ s_i max(0, ρ − f(μ_i)), as scikit-learn's ``OneClassSVM``
    does. ρ is then set from the scores of held-out training bags, keeping groups together, which
    takes up to five fits more. A small bag's score is adjusted by how ordinary bags score when they
    are thinned to its size. ``predict`` gives −1 for an anomaly and 1 otherwise.

    Parameters
    ----------
    nu : "auto" or float between 0 and 1
        The least share of the training bags that shape f. "auto" is 0.5: with a small ν, a cluster
        of anomalies among the training bags passes for ordinary.
    contamination : float between 0 and 1, optional
        The share of new bags, drawn as the training bags were, to call anomalies. By default it is
        ν, or 0.1 if ``nu`` is "auto". One-point bags with ``level2=None`` and only ``nu`` given
        keep ``OneClassSVM``'s own ρ.
    kernel, level2, features, level2_features, solver, tol, max_iter, random_state, dtype
        As for ``SMMClassifier``, whose fitted attributes this has too. With ``level2=None`` only
        bags whose points lie where few others do are found, and not an unusual mix.

    Attributes
    ----------
    offset_ : float
        ρ. For bags as large as the training bags, ``decision_function`` is ``score_samples`` − ρ.

    Examples
    --------
    Each bag mixes two clusters evenly, except the last:

    >>> rng = np.random.default_rng(0)
    >>> shares = [0.5] * 50 + [0.9]
    >>> X = [rng.normal(size=(200, 2)) + 4 * (rng.random((200, 1)) < share) for share in shares]
    >>> int(OneClassSMM().fit(X[:50]).decision_function(X).argmin())
    50
    """

    task = ANOMALY.name
    _is_centred = False
    _warns_of_shift = False
    C = 1.0
    loss = "hinge"
    calibrate = False
    nu: str | float
    contamination: float | None
    _size_curve: SizeCurve | None = None

    def __init__(
        self,
        kernel: KernelLike = "auto",
        *,
        level2: "KernelLike | None" = "rbf",
        nu: str | float = "auto",
        contamination: float | None = None,
        features: "FeaturesLike | None" = "auto",
        level2_features: FeaturesLike = "auto",
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int = 300,
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._keep_params(locals())

    @classmethod
    def _loss_names(cls) -> list[str]:
        return [cls.loss]

    def fit(  # type: ignore[override]
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to m bags, of which most are ordinary. Labels are not used."""
        return super().fit(X, None, sample_weight)

    def _validate_data(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[Collection, OrdinaryBags]:
        nu = _AUTO_NU if self.nu == "auto" else _check_share("nu", self.nu)
        if self.contamination is not None:
            _check_share("contamination", self.contamination)
        data = drop_zero_weights(with_targets(X, None, sample_weight, None, needs_labels=False))
        return data, OrdinaryBags(weights_of(data), nu, self._flagged_share(data.sizes))

    def _flagged_share(self, sizes: np.ndarray) -> float | None:
        """The share of new bags to call anomalies, or None where ρ stays as in ``OneClassSVM``."""
        if self.contamination is not None:
            return float(self.contamination)
        if self.nu == "auto":
            return _AUTO_CONTAMINATION
        is_svm = sizes.max() == 1 and as_level2(self.level2) is None
        return None if is_svm else float(self.nu)

    def _cross_fit(
        self,
        data: Collection,
        trains: Sequence[np.ndarray],
        advance: Callable[[], None],
        memo: Memo | None = None,
    ) -> Iterator[SplitFit]:
        """Fit a clone on each array of rows, with the points that allowing for size takes."""
        represented = represent(data, self._checked_options())
        for split, rows in enumerate(trains):
            model = clone(self)
            model._fit_machine(*model._validate_data(data[rows]), represented[rows])
            yield split, model, represented
            advance()

    def _choose_c(
        self, machine: Machine, trainer: Trainer, data: Collection, targets: OrdinaryBags
    ) -> ChosenC:
        """Give a C of 1 and the held-out bags' scores f(μ), after learning how size sways those."""
        c = np.ones(1)
        self._size_curve = None
        share = targets.flagged_share
        if share is None:
            return ChosenC.untested(c)
        splits = _held_out_splits(data, targets, check_seed(self.random_state))
        problems = [targets.problems(weights_of(data) * train)[0] for train, _ in splits]
        # Rough solutions would not do: the scores may differ by less than their errors.
        solutions = trainer.solve(problems, self.tol)
        held_out = np.concatenate([np.flatnonzero(test) for _, test in splits])
        folds = np.repeat(np.arange(len(splits)), [test.sum() for _, test in splits])
        scores = np.concatenate(
            [
                solution.scores[test] - solution.intercept
                for solution, (_, test) in zip(solutions, splits, strict=True)
            ]
        )
        sizes = data.sizes[held_out]
        if sizes.max() == 1:
            return ChosenC(c, held_out, scores[:, None])
        if isinstance(data, Bags):
            fold_machines = copy(machine)
            fold_machines.adopt(problems, solutions)
            score = partial(_fold_scores, fold_machines, folds)
            with progress.listening(None):
                curve = SizeCurve.from_thinning(data[held_out], score, share)
        else:
            curve = SizeCurve.from_bands(sizes, scores, share)
        self._size_curve = curve.scaled(targets.units.scale[0])
        return ChosenC(c, held_out, curve.adjust(scores, sizes)[:, None])

    def _finish_fit(
        self, targets: OrdinaryBags, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        self.C_ = None
        share = targets.flagged_share
        if share is None:
            return
        threshold = lower_threshold(choice.scores[:, 0], weights[choice.held_out], share)
        # Bags that tie with the threshold are ordinary, whichever way their scores are rounded.
        threshold -= 4 * np.finfo(check_dtype(self.dtype)).eps.item() * abs(threshold)
        self.intercept_ = -targets.units.scale * threshold

    def _completed(self, point_scores: np.ndarray, data: Collection) -> np.ndarray:
        if self._size_curve is not None:
            point_scores = self._size_curve.adjust(point_scores[:, 0], data.sizes)[:, None]
        return super()._completed(point_scores, data)

    def _fitted_header(self) -> Header:
        attributes, arrays = super()._fitted_header()
        if self._size_curve is not None:
            arrays["size_curve"] = (np.array(self._size_curve), None)
        return attributes, arrays

    def _restore(self, stored: Generation) -> None:
        super()._restore(stored)
        if "size_curve" in stored.arrays:
            self._size_curve = SizeCurve(*stored.arrays["size_curve"].read())

    @property
    def offset_(self) -> float:
        return -float(self.intercept_[0])

    def decision_function(self, X: DataLike) -> np.ndarray:
        """Scores of shape (m,), negative for anomalies. They allow for each bag's size."""
        return self._all_scores(X)[:, 0]

    def score_samples(self, X: DataLike) -> np.ndarray:
        """f(μ) of shape (m,): the lower, the more unusual. It does not allow for bags' sizes."""
        return self._point_scores(self._conformed(X))[:, 0]

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        return np.where(scores[:, 0] < 0, -1, 1)

    def _explained_score(
        self, data: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        signs = np.ones((len(data), 1))
        margins = np.zeros((len(data), 1))
        return ExplainedScore.only(
            len(data), "ordinary", target, (self._checked_loss(), signs, margins)
        )


def _held_out_splits(data: Collection, targets: OrdinaryBags, seed: int) -> list[Split]:
    """Hold out whole groups, or single bags if all are of one group."""
    splits = inner_splits(targets, inner_groups(data), seed) or inner_splits(targets, None, seed)
    if not splits:
        raise DataError(
            "The threshold for anomalies is set on held-out bags, so it takes at least two "
            f"(n_samples={len(data)}). Give more bags."
        )
    return splits


def _fold_scores(machines: Machine, folds: np.ndarray, bags: Bags, rows: np.ndarray) -> np.ndarray:
    """Score each bag by the machine of the fold that held it out. ``rows`` index ``folds``."""
    scores = compute(machines.lazy_scores(bags)[0])
    return scores[np.arange(len(rows)), folds[rows]]


def _check_share(name: str, share: str | float) -> float:
    if not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
        raise OptionError(f"{name} must lie between 0 and 1, not {share!r}.")
    return float(share)
