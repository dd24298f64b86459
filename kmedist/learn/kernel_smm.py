"""The SMMs on one kernel, whose learner is a kernel machine."""

import numbers
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from kmedist.embedding.space_fitting import refuse_views
from kmedist.errors import (
    OptionError,
    check_choice,
    check_dtype,
    check_integer,
    check_positive,
    check_seed,
)
from kmedist.kernels.features.feature_map import as_feature_map, is_exact
from kmedist.kernels.kernel import Kernel
from kmedist.kernels.level2 import as_level2
from kmedist.learn.kernel_machine.c_path import CLike
from kmedist.learn.kernel_machine.learner import KernelMachine
from kmedist.learn.kernel_machine.one_class import OneClassMachine
from kmedist.learn.kernel_machine.routes import read_solved_machine
from kmedist.learn.kernel_machine.training import KernelOptions, SolvedMachine
from kmedist.learn.outcomes.calibration import ClassWeight, Objective
from kmedist.learn.smm import (
    DEFAULT_CONTAMINATION,
    Classifier,
    OneClass,
    Ranker,
    Regressor,
    SupportMeasureMachine,
    check_share,
)
from kmedist.solvers.losses import loss_named, margin_losses, regression_losses
from kmedist.solvers.trainers import SOLVERS
from kmedist.store.generation import Generation
from kmedist.summary import Facts
from kmedist.typing import FeaturesLike, KernelLike, Seed

_AUTO_NU = 0.5


class KernelSMM(SupportMeasureMachine[SolvedMachine]):
    """An SMM with a kernel, a loss and a C."""

    kernel: KernelLike
    level2: "KernelLike | None"
    features: "FeaturesLike | None"
    level2_features: FeaturesLike
    tol: float
    max_iter: int
    dtype: DTypeLike
    # A subclass that has no such parameter keeps these values.
    C: CLike = 1.0
    loss: str = "hinge"
    solver: str = "auto"
    calibrate: bool = False

    def _keep_params(self, arguments: Mapping[str, object]) -> None:
        """Set each parameter of the constructor as an attribute, given its ``locals()``."""
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    @classmethod
    def loss_names(cls) -> list[str]:
        """List the values that ``loss`` may take."""
        return margin_losses()

    def objective(self) -> Objective:
        check_choice("loss", self.loss, self.loss_names())
        if not isinstance(self.calibrate, bool | np.bool_):
            raise OptionError(f"calibrate must be True or False, not {self.calibrate!r}.")
        seed = check_seed(self.random_state)
        return Objective(loss_named(self.loss), calibrate=bool(self.calibrate), seed=seed)

    def learner(self) -> KernelMachine:
        if not (isinstance(self.C, str) and self.C == "auto"):
            for c in self._c_values():
                check_positive("C, unless it is 'auto',", c)
        objective = self.objective()
        return KernelMachine(self._kernel_options(objective), objective, self.C)

    def _c_values(self) -> list[CLike]:
        """List the values in a ``C`` that is not "auto"."""
        return [self.C]

    def _kernel_options(self, objective: Objective) -> KernelOptions:
        check_choice("solver", self.solver, SOLVERS)
        # libsvm's terms are bags, never pairs of them.
        suits_libsvm = objective.loss.is_hinge and not self.outcome_type.is_pairwise
        if self.solver == "libsvm" and not suits_libsvm:
            raise OptionError(
                f"libsvm has no {self.loss!r} loss for {self.task}. "
                "Use solver='auto' or 'distributed'."
            )
        refuse_views(self.level2_features, "Level 2", "Leave level2_features at 'auto'.")
        return KernelOptions(
            kernel=self.kernel,
            features=None if is_exact(self.features) else self.features,
            level2=as_level2(self.level2),
            level2_features=as_feature_map(self.level2_features),
            solver=self.solver if suits_libsvm else "distributed",
            tol=check_positive("tol", self.tol),
            max_iter=check_integer("max_iter", self.max_iter),
            seed=objective.seed,
            dtype=check_dtype(self.dtype),
        )

    def _read_machine(self, stored: Generation) -> SolvedMachine:
        return read_solved_machine(stored)

    def _warn_of_shortfalls(self) -> None:
        self.fit_.machine.warn_of_shortfalls(self.tol)

    def facts(self) -> Facts:
        return super().facts() | {"loss": self.loss}

    @property
    def _approximation_error(self) -> float:
        return self.error_

    @property
    def coef_(self) -> np.ndarray:
        return self.fit_.machine.coef

    @property
    def level2_(self) -> Kernel | None:
        return self.fit_.machine.level2

    @property
    def error_(self) -> float:
        return self.fit_.machine.error

    @property
    def level2_error_(self) -> float:
        return self.fit_.machine.level2_error

    @property
    def C_(self) -> float | list[float] | None:
        return self.fit_.machine.report.c

    @property
    def solver_(self) -> str:
        return self.fit_.machine.report.solver

    @property
    def objective_(self) -> float:
        return self.fit_.machine.report.objective

    @property
    def n_iter_(self) -> int:
        return self.fit_.machine.report.n_iter

    @property
    def duality_gap_(self) -> float:
        return self.fit_.machine.report.duality_gap

    @property
    def duality_gaps_(self) -> np.ndarray:
        return self.fit_.machine.report.duality_gaps


class SMMClassifier(Classifier[SolvedMachine], KernelSMM):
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

    def objective(self) -> Objective:
        return replace(super().objective(), class_weight=self.class_weight)

    def _has_probabilities(self) -> bool:
        # An unknown loss is for ``fit`` to refuse.
        is_known = self.loss in self.loss_names()
        return self.calibrate or (is_known and loss_named(self.loss).gives_log_odds)


class SMMRegressor(Regressor[SolvedMachine], KernelSMM):
    """A kernel regression whose examples are distributions, for one output or several.

    It minimises ½‖f‖² + C Σ s_i loss(y_i − f(μ_i) − b) for each output.

    Parameters
    ----------
    loss : {"ridge", "epsilon_insensitive"}
        r², which is scikit-learn's ``Ridge`` with alpha = 1 / 2C; or max(0, |r| − ε), which is
        its ``SVR``.
    epsilon : "auto" or float
        ε, in the response's units. "auto" is a tenth of its standard deviation.
    C : "auto", float, or one float for each output
    calibrate : bool
        Fit ``predict_interval`` on held-out training bags.
    kernel, level2, features, level2_features, solver, tol, max_iter, random_state, dtype
        As for ``SMMClassifier``, whose fitted attributes this has too.

    Attributes
    ----------
    outputs_ : array of str
        The label columns' names, or else "y0", "y1" and so on.
    C_ : float, or a list with one for each output

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> spreads = rng.uniform(1, 3, 80)
    >>> X = [rng.normal(scale=spread, size=(200, 2)) for spread in spreads]
    >>> model = SMMRegressor().fit(X[:60], spreads[:60])
    >>> model.score(X[60:], spreads[60:]) > 0.95, model.predict_interval(X[60:]).shape
    (True, (20, 2))
    """

    epsilon: str | float

    def __init__(
        self,
        kernel: KernelLike = "auto",
        *,
        level2: "KernelLike | None" = "rbf",
        C: CLike = "auto",
        features: "FeaturesLike | None" = "auto",
        level2_features: FeaturesLike = "auto",
        solver: str = "auto",
        loss: str = "ridge",
        epsilon: str | float = "auto",
        calibrate: bool = True,
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._keep_params(locals())

    @classmethod
    def loss_names(cls) -> list[str]:
        return regression_losses()

    def _c_values(self) -> list[CLike]:
        if isinstance(self.C, str | float) or np.ndim(self.C) != 1:
            return [self.C]
        return list(self.C)

    def objective(self) -> Objective:
        objective = super().objective()
        if isinstance(self.epsilon, str) and self.epsilon == "auto":
            return objective
        if not isinstance(self.epsilon, numbers.Real) or not 0 <= float(self.epsilon) < np.inf:
            raise OptionError(
                f"epsilon must be 'auto' or a number of at least 0, not {self.epsilon!r}."
            )
        if not objective.loss.uses_epsilon:
            raise OptionError(
                f"The {self.loss} loss has no epsilon. "
                "Pass loss='epsilon_insensitive', or leave it out."
            )
        return replace(objective, epsilon=float(self.epsilon))

    def _has_intervals(self) -> bool:
        return self.calibrate


class SMMRanker(Ranker[SolvedMachine], KernelSMM):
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


class OneClassSMM(OneClass[SolvedMachine], KernelSMM):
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

    nu: str | float
    contamination: float | None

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
    def loss_names(cls) -> list[str]:
        return [cls.loss]

    def objective(self) -> Objective:
        nu = _AUTO_NU if self.nu == "auto" else check_share("nu", self.nu)
        if self.contamination is not None:
            contamination = check_share("contamination", self.contamination)
        else:
            contamination = DEFAULT_CONTAMINATION if self.nu == "auto" else nu
        return replace(super().objective(), nu=nu, contamination=contamination)

    def learner(self) -> OneClassMachine:
        objective = self.objective()
        options = replace(self._kernel_options(objective), centred=False)
        is_svm = self.nu != "auto" and self.contamination is None and options.level2 is None
        return OneClassMachine(options, objective, self.C, is_svm)
