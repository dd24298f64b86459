"""The support measure machine for classification."""

import warnings
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.metaestimators import available_if

from kmedist.data import Collection
from kmedist.data.bag_table import scaled
from kmedist.data.rows import by_slices
from kmedist.errors import DataError, warn
from kmedist.inspection.explanation import ExplainedScore
from kmedist.model_selection.c_path import ChosenC
from kmedist.model_selection.calibration import (
    fit_calibration,
    is_fitted,
    probabilities,
    towards_shares,
)
from kmedist.models.smm import SupportMeasureMachine
from kmedist.read.open import as_collection
from kmedist.tasks.classification import (
    CLASSIFICATION,
    Classes,
    ClassWeight,
    class_position,
    winning_codes,
)
from kmedist.tasks.targets import Label, known_labels, single_output, weights_of, with_targets
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed


def _has_probabilities(model: "SMMClassifier") -> bool:
    # An unknown loss is for fit to refuse, not hasattr.
    return model.calibrate or (model.loss in model._loss_names() and model._gives_log_odds())


class SMMClassifier(ClassifierMixin, SupportMeasureMachine[Classes]):
    """A support vector machine whose examples are distributions.

    It minimises ½‖f‖² + C Σ s_i loss(y_i (f(μ_i) + b)), where μ_i is bag i's embedding, s_i
    its weight, and b is not penalised. More than two classes are handled one against the rest.

    Parameters
    ----------
    kernel : "auto", name or Kernel
        The kernel between points. "auto" is the one that X carries, or else ``RBF()``.
    level2 : name, Kernel or None
        The kernel between embeddings. None is the linear SMM.
    C : "auto" or float
        "auto" chooses by cross-validation on the training bags, keeping groups together.
    features : "auto", "exact", None, "random", "nystrom", "views", RandomFeatures or Nystrom
        The feature map for ``kernel``; see ``embed``. "exact" or None is the exact kernel, whose
        model holds training rows.
    level2_features : "auto", "random", "nystrom", RandomFeatures or Nystrom
        The feature map for ``level2``. "auto" is ``Nystrom(1024)``, which is exact up to 1,024
        bags of three or more rows. On the exact kernel, ``Nystrom(n)`` asks for a factor of the
        Gram matrix of rank n.
    solver : {"auto", "libsvm", "distributed"}
        Both solve the same problem. "auto" takes libsvm for few bags with many features.
    loss : {"hinge", "squared_hinge", "logistic"}
        libsvm has only the first.
    class_weight : None, "balanced" or {class: weight}
        Multiplies the bags' weights. Probabilities are then those of the reweighted classes.
    calibrate : bool
        Fit ``predict_proba`` on held-out training bags. That is free with ``C="auto"``, and
        otherwise takes up to five rough fits more. With two classes, the logistic loss gives its
        own probabilities.
    tol : float
        The relative duality gap to reach. A fit that stops short of it warns.
    max_iter : int
        The most Newton iterations; libsvm gets this many for each bag.
    random_state : int
    dtype : {"float32", "float64"}
        The least precision of the features.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
    C_ : float
    kernel_, level2_ : Kernel
        With their lengthscales fitted.
    features_ : RandomFeatures, Nystrom or None
    error_, level2_error_ : float
        The measured relative errors of the feature map, and of the second map or the low-rank
        factor.
    coef_ : array of shape (1, D), or (n_classes, D) for more than two classes
        On the level-2 features; with ``level2=None``, on the embeddings. On the exact kernel,
        on the kernel values against the D bags that the model keeps.
    intercept_ : array of shape (1,) or (n_classes,)
    objective_, duality_gap_, n_iter_ : float, float, int
        Over the classes: the objectives' sum, the largest relative gap and the most iterations.
    duality_gaps_ : array
        The largest gap before each iteration of the distributed solver, and at the end.
    solver_ : str

    Examples
    --------
    Bags with equal means, which differ in spread:

    >>> rng = np.random.default_rng(0)
    >>> y = np.array(["narrow", "wide"] * 20)
    >>> X = [rng.normal(scale=1 + (label == "wide"), size=(100, 2)) for label in y]
    >>> SMMClassifier().fit(X[:30], y[:30]).score(X[30:], y[30:])
    1.0
    """

    task = CLASSIFICATION.name
    _stored_arrays: ClassVar = {"classes_": ("class",), "_calibration": ("coefficient",)}
    class_weight: ClassWeight

    def __init__(
        self,
        kernel: KernelLike = "auto",
        *,
        level2: "KernelLike | None" = "rbf",
        C: str | float = "auto",
        features: "FeaturesLike | None" = "auto",
        level2_features: FeaturesLike = "auto",
        solver: str = "auto",
        loss: str = "hinge",
        class_weight: ClassWeight = None,
        calibrate: bool = True,
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._keep_params(locals())

    def _gives_log_odds(self) -> bool:
        return self._checked_loss().gives_log_odds

    def _targets(self, data: Collection) -> Classes:
        labels = known_labels(data)
        if labels.shape[1:] == (1,):
            warnings.warn(
                "A column-vector y was passed when a 1d array was expected.",
                DataConversionWarning,
                stacklevel=4,
            )
        return Classes(
            labels, data.table.lazy_ids, weights_of(data), self.class_weight, self._checked_loss()
        )

    def _classes_of(self, data: Collection, targets: Classes) -> tuple[np.ndarray, np.ndarray]:
        totals = np.bincount(targets.codes, scaled(weights_of(data), targets.class_weights))
        return targets.codes, totals / totals.sum()

    def _needs_held_out_scores(self, targets: Classes) -> bool:
        # The log odds of each class against the rest do not add up to one model of the classes.
        is_calibrated_already = self._gives_log_odds() and len(targets.names) == 2
        return self.calibrate and not is_calibrated_already

    def _finish_fit(
        self, targets: Classes, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        if not self._needs_held_out_scores(targets):
            # Any bags that were held out served only to choose C.
            choice = ChosenC.untested(choice.c)
        rows = choice.held_out
        self.classes_ = targets.names
        self._calibration = fit_calibration(
            choice.scores, targets.codes[rows], weights[rows] * targets.class_weights[rows]
        )

    def decision_function(self, X: DataLike) -> np.ndarray:
        """Scores: (m,), positive for ``classes_[1]``; or (m, n_classes), one for each class."""
        scores = self._all_scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        return self.classes_[winning_codes(scores)]

    @available_if(_has_probabilities)
    def predict_proba(self, X: DataLike) -> np.ndarray:
        """(m, n_classes). They rise with the scores, and the predicted class has the largest.

        As a bag strays from the training bags they move towards the classes' shares, and a far
        one gets just those.
        """
        scores, _, trust = self._scored(X)
        return self._probabilities_from(scores, trust)

    def _probabilities_from(self, scores: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """Turn scores into probabilities, which give way to the classes' shares as trust falls."""
        values = self._calibrated(scores)
        rows = np.flatnonzero(trust < 1)
        if len(rows):
            assert self._reference is not None
            assert self._reference.class_shares is not None
            values[rows] = towards_shares(values[rows], self._reference.class_shares, trust[rows])
        return values

    def _calibrated(self, scores: np.ndarray) -> np.ndarray:
        if is_fitted(self._calibration):
            return by_slices(partial(probabilities, calibration=self._calibration), scores)
        if not self._gives_log_odds():
            warn(
                "few-bags",
                "No training bag was held out, so the probabilities are not calibrated: only their "
                "order counts. Fit with calibrate=True, on at least two bags or groups of each "
                "class.",
            )
        elif scores.shape[1] > 1:
            return special.softmax(special.log_expit(scores), axis=1)
        return probabilities(scores, self._calibration)

    def score(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Accuracy, with each bag counted as its weight says. ``y`` defaults to ``X.labels``."""
        data = with_targets(as_collection(X, self), y, sample_weight, None)
        labels = single_output(known_labels(data))
        predicted = self.predict(data)
        if (labels.dtype == object) != (predicted.dtype == object):
            raise DataError(
                f"The classes are {self.classes_[:5].tolist()}, but these labels are like "
                f"{labels[:1].tolist()}: one is text and the other is not. Convert the labels."
            )
        return float(np.average(predicted == labels, weights=data.bag_weights))

    def _explained_score(
        self, data: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        predicted = winning_codes(scores)
        is_binary = len(self.classes_) == 2
        if target is not None:
            codes = np.full(len(data), class_position(self.classes_, target, "target"))
        elif is_binary:
            codes = np.ones_like(predicted)
        else:
            codes = predicted

        if is_binary:
            # The one machine scores the second class.
            machines = np.zeros_like(codes)
            factors = np.where(codes == 1, 1.0, -1.0)
        else:
            machines = codes
            factors = np.ones(len(data))

        loss = self._checked_loss()
        loss_terms = None
        if loss.is_lipschitz:
            signs = np.where(self._true_codes(data, predicted) == codes, 1.0, -1.0)
            loss_terms = (loss, signs[:, None], np.full((len(data), 1), loss.margin))
        return ExplainedScore(machines, factors, self.classes_[codes], 0.0, loss_terms)

    def _true_codes(self, data: Collection, predicted: np.ndarray) -> np.ndarray:
        """The code of each bag's label; or, where that is no known class, the predicted code."""
        if data.labels is None or data.labels.size != len(data):
            return predicted
        code_of = {name: code for code, name in enumerate(self.classes_.tolist())}
        labels = data.labels.ravel().tolist()
        return np.array(
            [code_of.get(label, code) for label, code in zip(labels, predicted, strict=True)]
        )
