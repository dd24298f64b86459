"""The support measure machine for classification."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, clone

from kmedist.data import Collection, as_collection
from kmedist.data.table import Header, per_bag
from kmedist.embedding.fitting import warn_of_poor_features
from kmedist.errors import DataError, check_choice, check_dtype, check_integer, check_positive, check_seed
from kmedist.kernels import as_feature_map
from kmedist.kernels.finishing import as_level2
from kmedist.models.base import ConvergenceWarning, Model
from kmedist.models.choosing_c import choose_c
from kmedist.models.options import RouteOptions
from kmedist.models.routes import Machine, machine_from_store, represent, training
from kmedist.models.targets import Classes, labels_of, weights_of
from kmedist.solvers.trainers import SOLVERS
from kmedist.store.reading import Generation

_REPORTED = ("C_", "solver_", "objective_", "duality_gap_", "n_iter_", "recipe_")


class SMMClassifier(ClassifierMixin, Model):
    """A support vector machine whose examples are distributions.

    It minimises ½‖f‖² + C Σ s_i max(0, 1 − y_i (f(μ_i) + b)), where μ_i is bag i's embedding, s_i
    its weight, and b is not penalised. More than two classes are handled one against the rest.

    Parameters
    ----------
    kernel : "auto", name or Kernel
        The kernel between points. "auto" is the one that X carries, or else ``RBF()``.
    level2 : name, Kernel or None
        The kernel between embeddings. None is the linear SMM.
    C : "auto" or float
        "auto" chooses by cross-validation on the training bags, keeping groups together.
    features : "auto", None, "random", "nystrom", RandomFeatures or Nystrom
        The feature map for ``kernel``; see ``embed``. None is the exact kernel. "auto" takes that
        where no feature map is accurate and it is cheap.
    level2_features : "auto", "random", "nystrom", RandomFeatures or Nystrom
        The feature map for ``level2``. "auto" is ``Nystrom(1024)``, which is exact up to 1,024 bags.
        On the exact kernel, ``Nystrom(n)`` asks for a factor of the Gram matrix of rank n.
    solver : {"auto", "libsvm", "distributed"}
        Both solve the same problem. "auto" takes libsvm for few bags with many features.
    loss : {"hinge"}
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
        The measured relative errors of the feature map, and of the second map or the low-rank factor.
    coef_ : array of shape (1, D), or (n_classes, D) for more than two classes
        On the level-2 features; with ``level2=None``, on the embeddings. On the exact kernel,
        on the kernel values against the D bags that the model keeps.
    intercept_ : array of shape (1,) or (n_classes,)
    objective_, duality_gap_, n_iter_ : float, float, int
        Over the classes: the objectives' sum, the largest relative gap and the most iterations.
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

    def __init__(
        self,
        kernel: Any = "auto",
        *,
        level2: Any = "rbf",
        C: Any = "auto",
        features: Any = "auto",
        level2_features: Any = "auto",
        solver: str = "auto",
        loss: str = "hinge",
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Any = 0,
        dtype: Any = "float32",
    ) -> None:
        self.kernel = kernel
        self.level2 = level2
        self.C = C
        self.features = features
        self.level2_features = level2_features
        self.solver = solver
        self.loss = loss
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.dtype = dtype

    def _checked_options(self) -> RouteOptions:
        if not (isinstance(self.C, str) and self.C == "auto"):
            check_positive("C, unless it is 'auto',", self.C)
        check_choice("solver", self.solver, SOLVERS)
        check_choice("loss", self.loss, ("hinge",))
        check_positive("tol", self.tol)
        return RouteOptions(
            self.kernel,
            self.features,
            as_level2(self.level2),
            as_feature_map(self.level2_features),
            self.solver,
            check_integer("max_iter", self.max_iter),
            check_seed(self.random_state),
            check_dtype(self.dtype),
        )

    def represent(self, data: Collection) -> tuple[Self, Collection]:
        """Do the part of fitting that uses no labels, so that folds can share it; and give the model that takes it."""
        represented = represent(data, self._checked_options())
        return (self if represented is data else clone(self).set_params(kernel="auto")), represented

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit to m bags.

        Parameters
        ----------
        X : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
        y : array of shape (m,), default ``X.labels``
        sample_weight : array of shape (m,), optional
            Multiplies ``X.bag_weights``. A weight of 0 leaves a bag out.
        groups : array of shape (m,), default ``X.groups``
        """
        options, data = self._checked_options(), as_collection(X)
        labels, weights = labels_of(data, y), weights_of(data, sample_weight)
        groups = data.groups if groups is None else per_bag(groups, "groups", data.ids)
        data = data.with_table(replace(data.table, labels=labels, groups=groups, bag_weights=weights))
        data = data if weights.all() else data[weights > 0]
        labels, weights = labels[weights > 0], weights[weights > 0]
        classes = Classes.of(labels, data.ids)
        with training(data, weights, options) as (machine, trainer):
            c = choose_c(trainer, classes, weights, data.groups, options.seed) if self.C == "auto" else float(self.C)
            problems = classes.problems(c * weights)
            solutions = trainer.solve(problems, self.tol)
            machine.adopt(problems, solutions)
        self._adopt(machine)
        self.classes_, self.C_, self.solver_ = classes.names, c, trainer.name
        self.intercept_ = np.array([solution.intercept for solution in solutions])
        self.objective_ = sum(solution.objective for solution in solutions)
        self.duality_gap_ = max(solution.gap for solution in solutions)
        self.n_iter_ = max(solution.n_iter for solution in solutions)
        self.recipe_ = data.recipe
        self.warn_of_shortfalls()
        return self

    def warn_of_shortfalls(self) -> None:
        warn_of_poor_features("The level-2 feature map or low-rank factor", self.level2_error_)
        if self.duality_gap_ > self.tol:
            message = (
                f"The solver stopped after {self.n_iter_:,} iterations at a relative duality gap of "
                f"{self.duality_gap_:.1e}, short of tol={self.tol:g}. Raise max_iter or tol, or lower C."
            )
            warnings.warn(ConvergenceWarning(message, "not-converged"), stacklevel=3)

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores: (m,), positive for ``classes_[1]``; or (m, n_classes), a column for each class."""
        self._require_fitted()
        scores = self._machine.scores(as_collection(X).read_as(self.recipe_)) + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class of each bag, as (m,)."""
        scores = self.decision_function(X)
        return classes_from_scores(self.classes_, scores)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy, with each bag counted as its weight says. ``y`` defaults to ``X.labels``."""
        data = as_collection(X)
        labels, weights = labels_of(data, y), weights_of(data, sample_weight)
        predicted = self.predict(data)
        if (labels.dtype == object) != (predicted.dtype == object):
            raise DataError(
                f"The classes are {self.classes_[:5].tolist()}, but these labels are like {labels[:1].tolist()}: "
                "one is text and the other is not. Convert the labels."
            )
        return float(np.average(predicted == labels, weights=weights))

    def _adopt(self, machine: Machine) -> None:
        self._machine, self.space_, self.coef_ = machine, machine.space, machine.coef
        self.kernel_, self.features_, self.error_ = (machine.space.kernel, machine.space.features, machine.error)
        self.level2_, self.level2_error_ = machine.level2, machine.level2_error
        self.n_features_in_ = machine.space.n_columns

    def _fitted_header(self) -> Header:
        attributes, arrays = self._machine.header()
        own = {"classes": (self.classes_, ("class",)), "intercept": (self.intercept_, ("machine",))}
        return attributes | {name.rstrip("_"): getattr(self, name) for name in _REPORTED}, arrays | own

    def _restore(self, stored: Generation) -> None:
        self._adopt(machine_from_store(stored))
        self.classes_, self.intercept_ = stored.arrays["classes"].read(), stored.arrays["intercept"].read()
        for name in _REPORTED:
            setattr(self, name, stored.attributes[name.rstrip("_")])


def classes_from_scores(classes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return classes[(scores > 0).astype(np.int64) if scores.ndim == 1 else scores.argmax(axis=1)]
