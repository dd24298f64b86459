"""``ConditionalEmbedding``: how y is distributed, given x."""

from dataclasses import replace
from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from kmedist.cluster.execution import compute
from kmedist.cluster.planning import client_bytes
from kmedist.data import Collection, Embeddings, as_collection
from kmedist.data.arrays import as_numbers
from kmedist.data.bag_table import Header, aligned
from kmedist.data.plain_input import Plain
from kmedist.data.provenance import inputs_of
from kmedist.data.rows import Rows, in_blocks
from kmedist.data.space import Space
from kmedist.embedding.feature_selection import warn_of_poor_features
from kmedist.errors import DataError, OptionError, check_dtype, check_positive, check_seed
from kmedist.features import FeatureMap, Nystrom, RandomFeatures, as_feature_map
from kmedist.kernels import RBF, Kernel, Laplacian, LaplacianL1, Linear, Scaled, as_kernel
from kmedist.model_selection.confounders import warn_of_parted_replicates
from kmedist.models.base import Model
from kmedist.models.conditional.distributions import ConditionalDistributions
from kmedist.models.conditional.fit import fit
from kmedist.models.conditional.machine import ConditionalMachine
from kmedist.models.conditional.validation import Options
from kmedist.models.mean_embedding import MeanEmbedding
from kmedist.store.generation import Generation
from kmedist.store.scratch import materialize
from kmedist.tasks.targets import label_names

_MOST_EXACT, _MOST_ATOMS = 2048, 4096
# Landmarks are as many as keep rows × landmarks² within this, between two bounds.
_WORK, _FEWEST_LANDMARKS, _MOST_LANDMARKS = 2.5e11, 512, 2048
_MOST_L1_COLUMNS = 32
# Diagonalising holds about this many square matrices at once.
_SQUARES_HELD = 6
_REPORTED = ("regularization_", "error_", "level2_error_", "recipe_", "outputs_", "_is_flat")


class ConditionalEmbedding(RegressorMixin, Model):
    """The whole distribution of y at any x, as the training responses weighted by w(x) = (G + nεI)⁻¹ k(x).

    An x may be a row, a bag or a Gaussian. Whatever is "auto" is chosen by the pinball loss on held-out training rows.

    Parameters
    ----------
    kernel : "auto", name or Kernel
        Between rows: "auto" tries ``RBF``, ``Laplacian`` and ``LaplacianL1``, and an automatic lengthscale is fitted
        for each column. For bags and Gaussians it is the kernel between their points, as in ``embed``.
    regularization : "auto" or float
        ε. With weights, n is their sum.
    features : "auto", None, "random", "nystrom", RandomFeatures or Nystrom
        None is exact, and so is "auto" up to 2,048 rows. For bags and Gaussians it is as in ``embed``.
    level2, level2_features
        For bags and Gaussians, these do for their embeddings what ``kernel`` and ``features`` do for rows.
        ``level2=None`` is linear.
    normalize : bool
        Make the weights a valid distribution. False leaves them raw.
    detrend : "auto" or bool
        Embed the residuals from a kernel ridge mean, in place of y.
    bandwidth : "auto", float, or one float for each response
        The width of the Gaussians that smooth the density.
    calibrate : bool
        Adjust intervals, on held-out rows, to cover what they promise.
    random_state, dtype
        As for ``embed``. The exact kernel is always computed in float64.

    Attributes
    ----------
    kernel_, features_, level2_, regularization_, detrend_, bandwidth_
        As chosen. ``features_`` is None on the exact kernel, and ``level2_`` for rows.
    error_, level2_error_ : float
        The measured relative errors of ``features_``, and for bags of the map on their embeddings.
    outputs_ : list of str

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(size=(400, 1))
    >>> y = rng.normal(x[:, 0], 0.1 + x[:, 0])
    >>> found = ConditionalEmbedding().fit(x, y).predict_distribution([[0.1], [0.9]])
    >>> found.quantile([0.05, 0.5, 0.95]).shape, (found.probability(-0.5, 0.5) > 0.6).tolist()
    ((2, 3), [True, False])
    """

    def __init__(
        self,
        kernel: Any = "auto",
        *,
        regularization: Any = "auto",
        features: Any = "auto",
        level2: Any = "auto",
        level2_features: Any = "auto",
        normalize: bool = True,
        detrend: Any = "auto",
        bandwidth: Any = "auto",
        calibrate: bool = True,
        random_state: Any = 0,
        dtype: Any = "float32",
    ) -> None:
        self.kernel, self.regularization, self.features = kernel, regularization, features
        self.level2, self.level2_features, self.normalize, self.detrend = (
            level2,
            level2_features,
            normalize,
            detrend,
        )
        self.bandwidth, self.calibrate, self.random_state, self.dtype = (
            bandwidth,
            calibrate,
            random_state,
            dtype,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit to n examples.

        Parameters
        ----------
        X : (n, d) NumPy or Dask array, frame or ``read_table`` result; Bags, Gaussians, Embeddings or list of arrays
        y : NumPy or Dask array of shape (n,) or (n, k), default ``X.labels``
        sample_weight : array of shape (n,), optional
            Multiplies X's own weights.
        groups : array of shape (n,), default ``X.groups``
            Rows that stay together when some are held out.
        """
        return self._fit_rows(self._validate_data(X, y, sample_weight, groups))

    def _validate_data(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Rows:
        """Settle how X is read, and give its rows."""
        for name in ("normalize", "calibrate", "detrend"):
            value = getattr(self, name)
            if not isinstance(value, bool | np.bool_) and not (
                name == "detrend" and _is_auto(value)
            ):
                raise OptionError(f"{name} must be True or False, not {value!r}.")
        data: Any = Plain.of(X) or as_collection(X)
        if isinstance(data, Plain):
            if not _is_auto(self.level2) or not _is_auto(self.level2_features):
                raise OptionError(
                    "Rows have no level 2. Leave level2 and level2_features at 'auto'."
                )
            self._embedding, self._table, x = (
                None,
                (data.columns, data.values.shape[1]),
                data.values,
            )
        else:
            if self.features is None:
                raise OptionError(
                    "Bags and Gaussians go through a feature map here. Leave features at 'auto'."
                )
            if groups is None:
                warn_of_parted_replicates(data)
            self._embedding = MeanEmbedding(
                self.kernel, self.features, random_state=self.random_state, dtype=self.dtype
            )
            x = self._embedding.fit(data)._lazily(data)
        rows, self._is_flat = labelled(X, data, x, y, sample_weight, groups)
        self.recipe_, self.outputs_ = data.recipe, label_names(data, y, rows.y.shape[1])
        self._training_paths = inputs_of(X, y, sample_weight)
        is_cheap = self._embedding is None or (
            isinstance(data, Embeddings) and data.is_cheap_to_read
        )
        self._reading = is_cheap, getattr(data, "location", None)
        return rows

    def _fit_rows(self, rows: Rows) -> Self:
        if not isinstance(rows.x, da.Array):
            return self._fit(rows, rows)
        with materialize(in_blocks(rows.x), *self._reading, "Loading") as (values, _):
            return self._fit(replace(rows, x=values), rows)

    def _fit(self, rows: Rows, lasting: Rows) -> Self:
        """``lasting`` are the same rows, in a form that outlives the fit."""
        summary, on_bags = rows.summary(), self._embedding is not None
        kernel, features = (
            (self.level2, self.level2_features) if on_bags else (self.kernel, self.features)
        )
        options = self._options(features, summary.count)
        bandwidth = (
            None
            if _is_auto(self.bandwidth)
            else [check_positive("bandwidth", h) for h in np.ravel(self.bandwidth)]
        )
        if bandwidth is not None and len(bandwidth) not in (1, len(summary.mean)):
            raise OptionError(
                f"bandwidth has {len(bandwidth)} values for {len(summary.mean)} responses. Give one, or one each."
            )
        kernels = _kernels(kernel, options.features, on_bags, rows.x.shape[1])
        if self.normalize and not on_bags and isinstance(kernels[0], Linear):
            raise OptionError(
                "A linear kernel's weights need not sum to anything. Use Polynomial(degree=1), which has a constant."
            )
        found = fit(rows, summary, kernels, on_bags, options, bandwidth, self.calibrate)
        warn_of_poor_features(found.machine.basis.settings, found.error)
        self.regularization_ = float(found.regularization)
        self.error_, self.level2_error_ = (
            (self._embedding.error_, found.error) if self._embedding else (found.error, 0.0)
        )
        self._training = (
            None if found.inverse is None else (lasting, (found.inverse, summary.total))
        )
        self._adopt(found.machine)
        return self

    def _options(self, features: Any, n_rows: int) -> Options:
        if features is None and _SQUARES_HELD * 8 * n_rows**2 > client_bytes():
            raise OptionError(
                f"The exact kernel on {n_rows:,} rows does not fit in memory. Leave the features at 'auto'."
            )
        is_small = features is None or n_rows <= (
            _MOST_EXACT if _is_auto(features) else _MOST_ATOMS
        )
        if _is_auto(features):
            count = np.clip(
                int((_WORK / n_rows) ** 0.5) // 64 * 64, _FEWEST_LANDMARKS, _MOST_LANDMARKS
            )
            features = None if is_small else Nystrom(count)
        feature_map = None if features is None else as_feature_map(features)
        if feature_map is not None:
            _require_room(feature_map, n_rows)
        return Options(
            feature_map,
            is_small,
            None
            if _is_auto(self.regularization)
            else check_positive("regularization", self.regularization),
            None if _is_auto(self.detrend) else bool(self.detrend),
            bool(self.normalize),
            check_seed(self.random_state),
            check_dtype(self.dtype),
            self._embedding is not None and isinstance(self._embedding.kernel_, Scaled),
        )

    def _adopt(self, machine: ConditionalMachine) -> None:
        basis, self._machine, self.detrend_ = (
            machine.basis,
            machine,
            machine.readout.trend is not None,
        )
        self.bandwidth_ = float(machine.bandwidths[0]) if self._is_flat else machine.bandwidths
        if self._embedding is None:
            self._adopt_space(Space(basis.kernel, None, *self._table))
            self.features_, self.level2_ = basis.settings, None
        else:
            self._adopt_space(self._embedding.space_)
            self.level2_ = basis.kernel

    def predict_distribution(self, X: Any) -> ConditionalDistributions:
        """One object for all the queries, with ``mean``, ``var``, ``cov``, ``moment``, ``expect``, ``probability``,
        ``cdf``, ``pdf``, ``quantile``, ``interval``, ``sample``, ``weights`` and ``diagnostics``.

        It is lazy. A query that is far from the training data gets the distribution of all the responses, and
        the methods warn of it. Under a kernel without a lengthscale, one that is only beyond the
        training range keeps its extrapolated answer.
        """
        return self._distributions_at(self._rows_of(X))

    def _rows_of(self, X: Any) -> Any:
        self._require_fitted()
        if self._embedding is not None:
            return self._embedding._lazily(X)
        if (table := Plain.of(X)) is None:
            raise DataError(
                "This model was fitted on single rows, so it cannot take bags. Give a table, or fit on bags."
            )
        return table.conformed(*self._table, self.recipe_, type(self).__name__)

    def _distributions_at(self, rows: Any) -> ConditionalDistributions:
        return ConditionalDistributions(
            self._machine, rows, self.outputs_, self._is_flat, self._training
        )

    def predict(self, X: Any) -> np.ndarray:
        """The conditional means, as (q,) or (q, k)."""
        return self.predict_distribution(X).mean()

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R² of the means. ``y`` defaults to ``X.labels``."""
        rows, _ = labelled(X, Plain.of(X) or as_collection(X), self.predict(X), y, sample_weight)
        return float(r2_score(compute(rows.y), rows.x, sample_weight=compute(rows.weights)))

    def _fitted_header(self) -> Header:
        (attributes, arrays), own = (
            self._machine.header(),
            {name.strip("_"): getattr(self, name) for name in _REPORTED},
        )
        described, fitted = self.space_.header()
        return attributes | described | own | {
            "on_bags": self._embedding is not None
        }, arrays | fitted

    def _restore(self, stored: Generation) -> None:
        for name in _REPORTED:
            setattr(self, name, stored.attributes[name.strip("_")])
        space, self._embedding, self._training = Space.from_store(stored), None, None
        self._table = space.columns, space.n_columns
        if stored.attributes["on_bags"]:
            self._embedding = MeanEmbedding()
            self._embedding._restore(stored)
        self._adopt(ConditionalMachine.from_store(stored))


def labelled(
    X: Any, data: Any, x: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
) -> tuple[Rows, bool]:
    """The rows x with what was given, or else with what the data carries; and whether y has one dimension."""
    if isinstance(X, Collection):
        y = aligned(y, X.ids, "y")
        sample_weight = aligned(sample_weight, X.ids, "sample_weight")
        groups = aligned(groups, X.ids, "groups")
    if y is None and (y := data.labels) is None:
        raise DataError(
            "This requires y to be passed, but the target y is None. Pass y, or read it with --label."
        )
    try:
        y = as_numbers(y, "y")
    except DataError as error:
        raise DataError(
            f"The response must be numbers; for classes, use SMMClassifier or `kmedist fit`. {error}"
        ) from None
    rows = Rows.checked(x, y, sample_weight, data.groups if groups is None else groups)
    return (
        rows if data.bag_weights is None else replace(rows, weights=rows.weights * data.bag_weights)
    ), y.ndim == 1


def _require_room(features: FeatureMap, n_rows: int) -> None:
    width = features.n_components
    if isinstance(features, Nystrom) and not features.is_fitted:
        width = min(width, n_rows)
    if _SQUARES_HELD * 8 * width**2 > client_bytes():
        raise OptionError(
            f"A fit on {width:,} features needs {width:,} × {width:,} matrices, which do not fit in memory. "
            "Ask for fewer features, or leave them at 'auto'."
        )


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _kernels(given: Any, features: Any, on_bags: bool, n_columns: int) -> list[Kernel]:
    if features is not None and features.is_fitted:
        return [as_kernel(given, features.kernel)]
    if not _is_auto(given):
        return [Linear() if given is None and on_bags else as_kernel(given)]
    suits_l1 = (
        not on_bags
        and 1 < n_columns <= _MOST_L1_COLUMNS
        and not isinstance(features, RandomFeatures)
    )
    return [RBF(), Laplacian(), *[LaplacianL1()] * suits_l1]
