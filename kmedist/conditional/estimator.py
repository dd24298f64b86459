"""``ConditionalEmbedding``: how y is distributed, given x."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from kmedist.compute.execution import compute
from kmedist.conditional.distributions import ConditionalDistributions
from kmedist.conditional.examples import Examples, TrainingSet
from kmedist.conditional.fit_options import (
    MAX_NARROW_COLUMNS,
    FitOptions,
    candidate_kernels,
    choose_features,
    is_auto,
)
from kmedist.conditional.fitting import fit_conditional
from kmedist.conditional.machine import ConditionalMachine
from kmedist.conditional.weights import TrainingRows
from kmedist.data import Collection
from kmedist.data.bag_table import Header
from kmedist.data.collection import inputs_of
from kmedist.data.description import settings_of
from kmedist.data.recipes import preprocessor_of
from kmedist.data.space import Space, conform
from kmedist.embedding.space_fitting import refuse_views, warn_of_poor_features
from kmedist.errors import DataError, OptionError, check_dtype, check_positive, check_seed
from kmedist.kernels import Kernel
from kmedist.kernels.features.feature_map import is_exact
from kmedist.learn.kernel_machine.exact import HOLDS_TRAINING_ROWS
from kmedist.learn.labels import label_names
from kmedist.learn.mean_embedding import MeanEmbedding, embed_lazily
from kmedist.learn.model import Model
from kmedist.learn.splits.folds import inner_groups
from kmedist.learn.training_digests import TrainingDigests
from kmedist.store.generation import Generation
from kmedist.summary import Facts
from kmedist.typing import Array, DataLike, FeaturesLike, KernelLike, Seed

# These attributes are stored as they are, under their names without the outer underscores.
_STORED = ("regularization_", "error_", "level2_error_", "recipe_", "outputs_", "_is_flat")


class ConditionalEmbedding(RegressorMixin, Model):
    """Predict the whole distribution of y at any x, by a conditional mean embedding.

    The distribution at x is the training responses, weighted by w(x) = (G + nεI)⁻¹ k(x), where G is
    the inputs' Gram matrix. An x may be a row, a bag or a Gaussian. Whatever is "auto" is chosen by
    the pinball loss on held-out training rows.

    Parameters
    ----------
    kernel : "auto", name or Kernel
        Between rows: "auto" tries ``RBF``, ``Laplacian`` and ``LaplacianL1``, and an automatic
        lengthscale is fitted for each column. For bags and Gaussians it is the kernel between
        their points, as in ``embed``.
    regularization : "auto" or float
        ε. With weights, n is their sum.
    features : "auto", "exact", "random", "nystrom", "views", RandomFeatures or Nystrom
        "exact", or None, is the exact kernel, and only such a model holds its training rows. For
        bags and Gaussians it is as in ``embed``, and only they have views.
    level2, level2_features
        For bags and Gaussians, these do for their embeddings what ``kernel`` and ``features`` do
        for rows. ``level2=None`` is linear.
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
    >>> answers = ConditionalEmbedding().fit(x, y).predict_distribution([[0.1], [0.9]])
    >>> answers.quantile([0.05, 0.5, 0.95]).shape, (answers.probability(-0.5, 0.5) > 0.6).tolist()
    ((2, 3), [True, False])
    """

    # Whether the machine's rows are embeddings of bags or Gaussians, and not a table's own.
    _takes_bags: bool
    level2_: Kernel | None
    _training: TrainingRows | None
    # Hashes by which training rows are kept out of a test. A stored model may have none.
    training_digests_: TrainingDigests | None

    def __init__(
        self,
        kernel: KernelLike = "auto",
        *,
        regularization: str | float = "auto",
        features: "FeaturesLike | None" = "auto",
        level2: "KernelLike | None" = "auto",
        level2_features: "FeaturesLike | None" = "auto",
        normalize: bool = True,
        detrend: str | bool = "auto",
        bandwidth: str | float | Sequence[float] = "auto",
        calibrate: bool = True,
        random_state: Seed = 0,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.kernel = kernel
        self.regularization = regularization
        self.features = features
        self.level2 = level2
        self.level2_features = level2_features
        self.normalize = normalize
        self.detrend = detrend
        self.bandwidth = bandwidth
        self.calibrate = calibrate
        self.random_state = random_state
        self.dtype = dtype

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit to n examples.

        Parameters
        ----------
        X : (n, d) NumPy or Dask array, frame or ``read_table`` result
            Or Bags, Gaussians, Embeddings or a list of arrays.
        y : NumPy or Dask array of shape (n,) or (n, k), default ``X.labels``
        sample_weight : array of shape (n,), optional
            Multiplies X's own weights.
        groups : array of shape (n,), default ``X.groups``
            Rows that stay together when some are held out. For windows of a series, the default
            is runs of time.
        """
        return self._fit_prepared(self._prepare(X, y, sample_weight, groups))

    def predict_distribution(self, X: DataLike) -> ConditionalDistributions:
        """Predict the distribution of y at each query, as one lazy object.

        It has ``mean``, ``var``, ``cov``, ``moment``, ``expect``, ``probability``, ``cdf``,
        ``pdf``, ``quantile``, ``interval``, ``sample``, ``weights`` and ``diagnostics``.

        A query that is far from the training data gets the distribution of all the responses and an
        infinite interval, and the methods warn of it. Under a kernel without a lengthscale, a query
        that is only beyond the training range keeps its extrapolated trend.
        """
        return self._distributions_at(self._rows_of(self._open(X)))

    def predict(self, X: DataLike) -> np.ndarray:
        """Predict the conditional means, as (q,) or (q, k)."""
        return self.predict_distribution(X).mean()

    def score(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the R² of the predicted means. ``y`` defaults to ``X.labels``."""
        examples = self._open(X)
        means = self._distributions_at(self._rows_of(examples)).mean()
        rows = examples.labelled_rows(means, y, sample_weight)
        return float(r2_score(compute(rows.y), means, sample_weight=compute(rows.weights)))

    def _prepare(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> TrainingSet:
        """Do the first half of ``fit``: open the input, and turn its examples into rows."""
        self._check_switches()
        examples = Examples.from_input(X)
        embedding = None
        if examples.table is not None:
            self._check_options_for_rows()
            x = examples.table.values
        else:
            embedding = self._fit_embedding(examples.as_bags())
            x = embed_lazily(examples.as_bags(), embedding.space_)
        if groups is None and isinstance(examples.data, Collection):
            groups = inner_groups(examples.data)
        responses = examples.responses(y)
        rows = examples.labelled_rows(x, responses, sample_weight, groups)
        return TrainingSet(
            examples=examples,
            rows=rows,
            embedding=embedding,
            outputs=label_names(examples.data, y, rows.y.shape[1]),
            is_flat=responses.ndim == 1,
            input_paths=inputs_of(X, y, sample_weight),
        )

    def _check_options_for_rows(self) -> None:
        if not is_auto(self.level2) or not is_auto(self.level2_features):
            raise OptionError("Rows have no level 2. Leave level2 and level2_features at 'auto'.")
        refuse_views(self.features, "A model of single rows", "Leave features at 'auto'.")

    def _fit_embedding(self, bags: Collection) -> MeanEmbedding:
        """Check the options for bags, and fit the embedding that turns them into rows."""
        if self.features is None or is_exact(self.features):
            raise OptionError(
                "Bags and Gaussians go through a feature map here. Leave features at 'auto'."
            )
        refuse_views(self.level2_features, "Level 2", "Leave level2_features at 'auto'.")
        embedding = MeanEmbedding(
            self.kernel, self.features, random_state=self.random_state, dtype=self.dtype
        )
        return embedding.fit(bags)

    def _check_switches(self) -> None:
        switches: dict[str, object] = {"normalize": self.normalize, "calibrate": self.calibrate}
        if not is_auto(self.detrend):
            switches["detrend"] = self.detrend
        for name, value in switches.items():
            if not isinstance(value, bool | np.bool_):
                raise OptionError(f"{name} must be True or False, not {value!r}.")

    def _fit_prepared(self, training: TrainingSet) -> Self:
        """Do the second half of ``fit``. Scoring reweights the rows between the halves."""
        with training.loaded_rows() as rows:
            summary = rows.summary()
            options = self._options(training, summary.count)
            fit = fit_conditional(rows, summary, self._kernels(options, rows.x.shape[1]), options)
            self.training_digests_ = TrainingDigests.from_rows(rows)
        basis = fit.machine.basis
        # A small table's automatic basis is already as large as helps, so the advice would not.
        if not (options.is_in_memory and options.are_features_automatic):
            warn_of_poor_features(basis.settings, fit.error)

        self.regularization_ = float(fit.regularization)
        self.recipe_ = training.examples.data.recipe
        self.outputs_ = training.outputs
        self._is_flat = training.is_flat
        self._training_paths = training.input_paths
        # The loaded rows are gone once the fit ends, so ``weights()`` reads the given ones again.
        self._training = None if fit.training is None else replace(fit.training, rows=training.rows)
        self._takes_bags = training.embedding is not None
        if training.embedding is None:
            self.error_ = fit.error
            self.level2_error_ = 0.0
            columns = training.examples.data.columns
            preprocessor = preprocessor_of(self.recipe_)
            space = Space(basis.kernel, None, columns, rows.x.shape[1], preprocessor=preprocessor)
        else:
            self.error_ = training.embedding.error_
            self.level2_error_ = fit.error
            space = training.embedding.space_
        self._set_fitted(fit.machine, space)
        return self

    def _kernels(self, options: FitOptions, n_columns: int) -> list[Kernel]:
        """List the kernels between rows that the fit compares."""
        if options.are_embeddings:
            return candidate_kernels(self.level2, options, n_columns)
        kernels = candidate_kernels(self.kernel, options, n_columns)
        if self.normalize and kernels[0].embeds_as_mean:
            raise OptionError(
                "A linear kernel's weights need not sum to anything. "
                "Use Polynomial(degree=1), which has a constant."
            )
        return kernels

    def _options(self, training: TrainingSet, n_rows: int) -> FitOptions:
        """Check the parameters, and settle them for ``n_rows`` rows that have any weight."""
        embedding = training.embedding
        n_columns = training.rows.x.shape[1]
        n_responses = training.rows.y.shape[1]
        asked_features = self.features if embedding is None else self.level2_features
        features, is_in_memory = choose_features(asked_features, n_rows)
        is_automatic = all(map(is_auto, (self.kernel, self.features, self.regularization)))
        is_narrow_table = embedding is None and n_columns <= MAX_NARROW_COLUMNS
        dtype = check_dtype(self.dtype)
        regularization = None
        if not is_auto(self.regularization):
            regularization = check_positive("regularization", self.regularization)
        return FitOptions(
            features=features,
            is_in_memory=is_in_memory,
            are_features_automatic=is_auto(asked_features),
            tries_neighbours=is_automatic and is_narrow_table and bool(self.normalize),
            regularization=regularization,
            detrend=None if is_auto(self.detrend) else bool(self.detrend),
            normalize=bool(self.normalize),
            calibrate=bool(self.calibrate),
            seed=check_seed(self.random_state),
            dtype="float64" if is_in_memory and is_auto(asked_features) else dtype,
            bandwidths=self._checked_bandwidths(n_responses),
            are_embeddings=embedding is not None,
            are_bounded=embedding is not None and embedding.kernel_.has_lengthscale,
        )

    def _checked_bandwidths(self, n_responses: int) -> list[float] | None:
        if is_auto(self.bandwidth):
            return None
        bandwidths = [check_positive("bandwidth", width) for width in np.ravel(self.bandwidth)]
        if len(bandwidths) not in (1, n_responses):
            raise OptionError(
                f"bandwidth has {len(bandwidths)} values for {n_responses} responses. "
                "Give one, or one each."
            )
        return bandwidths

    @property
    def _approximation_error(self) -> float:
        return self.error_

    def facts(self) -> Facts:
        facts = super().facts() | {"task": "conditional", "outputs": list(self.outputs_)}
        if self._machine.basis.is_exact:
            facts["holds"] = HOLDS_TRAINING_ROWS
        return facts | {
            "level2": settings_of(self.level2_),
            "level2_error": self.level2_error_,
            "regularization": self.regularization_,
            "detrend": self.detrend_,
            "bandwidth": np.atleast_1d(self.bandwidth_).tolist(),
        }

    def __getstate__(self) -> dict[str, object]:
        """Leave the training rows out of a pickle, which is handed on as a store is."""
        state = dict(super().__getstate__())
        if "_training" in state:
            state["_training"] = None
        return state

    def _set_fitted(self, machine: ConditionalMachine, space: Space) -> None:
        """Set the attributes that follow from a machine, whether it was fitted or loaded."""
        self._machine = machine
        self._adopt_space(space)
        self.detrend_ = machine.readout.trend is not None
        self.bandwidth_ = float(machine.bandwidths[0]) if self._is_flat else machine.bandwidths
        if self._takes_bags:
            self.level2_ = machine.basis.kernel
        else:
            self.features_ = machine.basis.settings
            self.level2_ = None

    def _open(self, X: DataLike) -> Examples:
        """Open new examples, reading a raw frame as the training data was read."""
        self._require_fitted()
        return Examples.from_input(X, like=self)

    def _rows_of(self, examples: Examples) -> Array:
        """Give the lazy rows that the machine takes: a table's values, or bags' embeddings."""
        name = type(self).__name__
        if self._takes_bags:
            return embed_lazily(conform(examples.as_bags(), self.space_, name), self.space_)
        if examples.table is None:
            raise DataError(
                "This model was fitted on single rows, so it cannot take bags. "
                "Give a table, or fit on bags."
            )
        return conform(examples.table, self.space_, name).values

    def _distributions_at(self, x: Array) -> ConditionalDistributions:
        return ConditionalDistributions(
            self._machine, x, self.outputs_, self._is_flat, self._training
        )

    def _fitted_header(self) -> Header:
        attributes, arrays = self._machine.header()
        space_attributes, space_arrays = self.space_.header()
        attributes |= space_attributes
        attributes |= {name.strip("_"): getattr(self, name) for name in _STORED}
        attributes["on_bags"] = self._takes_bags
        if self.training_digests_ is not None:
            digest_attributes, digest_arrays = self.training_digests_.header()
            attributes |= digest_attributes
            arrays |= digest_arrays
        return attributes, arrays | space_arrays

    def _restore(self, stored: Generation) -> None:
        for name in _STORED:
            setattr(self, name, stored.attributes[name.strip("_")])
        self._training = None
        self.training_digests_ = TrainingDigests.from_store(stored)
        self._takes_bags = stored.attributes["on_bags"]
        self._set_fitted(ConditionalMachine.from_store(stored), Space.from_store(stored))
