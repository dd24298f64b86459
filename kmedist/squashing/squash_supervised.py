"""``squash_supervised``: labelled rows to a few weighted Gaussians that train a similar SMM."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from kmedist.compute import progress
from kmedist.compute.execution import compute, one_blas_thread
from kmedist.data import Gaussians
from kmedist.data.bag_table import whole_numbers
from kmedist.data.collection import inputs_of
from kmedist.data.rows import Rows
from kmedist.errors import (
    DataError,
    OptionError,
    check_choice,
    check_integer,
    check_seed,
    listing,
    warn,
    withholding_warnings,
)
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import Nystrom
from kmedist.learn.outcomes import infer_outcome
from kmedist.learn.outcomes.outcome import OUTCOMES
from kmedist.learn.search.estimator import SMMSearchCV
from kmedist.solvers.lengthscale_search import fit_lengthscales
from kmedist.squashing.fidelity import (
    FidelityMeter,
    FidelityReport,
    compression,
    warn_of_poor_summary,
)
from kmedist.squashing.held_out_scores import SummaryScore, ValidationSplit
from kmedist.squashing.margin_groups import (
    BANDINGS,
    NO_BANDS,
    Bands,
    GaussianGroups,
    Grouping,
    PilotClassifier,
)
from kmedist.squashing.source_table import (
    StratifiedRows,
    StratifiedSample,
    as_array,
    factorize,
    fit_kernel_on_sample,
    one_stratum,
    open_table_to_squash,
    source_identity,
    sum_long_pass,
    weighted_rows,
)
from kmedist.store.writer import StoreWriter
from kmedist.typing import DataLike, KernelLike, PathLike, Seed

# The task is inferred from the first so many labels.
_HEAD_ROWS = 100_000
_LENGTHSCALE_ROWS = 1000
_SEARCH_ROWS = 8192
_MIN_TEST_ROWS = 10
_PILOT_ROWS = 50_000
_MIN_PILOT_FEATURES = 256
_MAX_PILOT_FEATURES = 1024
# A random sample must score this much higher than the summary to be worth a warning.
_CLEAR_LEAD = 0.02


def squash_supervised(
    table: DataLike,
    y: ArrayLike | None = None,
    size: int | None = None,
    *,
    task: str = "auto",
    weights: ArrayLike | None = None,
    kernel: KernelLike = "auto",
    fidelity: bool = True,
    store: PathLike | None = None,
    overwrite: bool = False,
    random_state: Seed = 0,
) -> Gaussians:
    """Replace groups of labelled rows by Gaussians, to train an SMM that predicts raw rows.

    Each Gaussian's bag weight counts its rows. The kernel's lengthscale (if automatic), the
    grouping and C are chosen on raw rows that were held out.

    Parameters
    ----------
    table : (n, d) NumPy or Dask array, frame, or ``read_table`` result
    y : NumPy or Dask array of n classes or responses, default ``table.labels``
    size : int
        The most Gaussians to make.
    task : {"auto", "classification", "regression"}
        "auto" takes text, and a few different whole numbers, for classes.
    weights, kernel, fidelity, store, overwrite, random_state
        As for ``squash_rows``. The kernel needs a formula for Gaussians.

    Returns
    -------
    Gaussians
        With ``labels``, ``bag_weights``, ``fidelity``, and ``model_params`` for ``SMMClassifier``
        or ``SMMRegressor``.

    Examples
    --------
    >>> from kmedist import RBF, SMMClassifier
    >>> x = np.random.default_rng(0).normal(size=(800, 2))
    >>> y = (x**2).sum(axis=1) > 1.4
    >>> squashed = squash_supervised(x, y, 30, kernel=RBF(1.0))
    >>> SMMClassifier(**squashed.model_params).fit(squashed).score(x, y) > 0.95
    True
    """
    check_choice("task", task, ("auto", "classification", "regression"))
    if isinstance(y, str) or isinstance(weights, str):
        raise OptionError(
            "y and weights are arrays. To name columns, pass "
            "read_table(table, label=..., weight=...)."
        )
    source = open_table_to_squash(table)
    size = check_integer("size", size)
    seed = check_seed(random_state)
    if y is None:
        y = source.labels
    if y is None:
        raise DataError("The table has no labels. Pass y, or read it with label= (--label).")
    kernel = as_kernel(kernel)
    kernel.require_gaussian_formula()
    labels = as_array(y)
    if task == "auto":
        task = infer_outcome(compute(labels[:_HEAD_ROWS]))[0].task
    has_classes = OUTCOMES[task].predicts_classes
    if has_classes:
        classes, strata = factorize(labels, len(source), "y")
        rows = weighted_rows(source, strata, weights)
    else:
        classes = None
        strata = one_stratum(source.values)
        rows = weighted_rows(source, labels, weights)

    writer = None
    if store is not None:
        options = (size, kernel.to_json(), fidelity, seed)
        identity = fingerprint(source_identity(source, classes, rows), *options)
        inputs = inputs_of(source, labels, weights)
        writer = StoreWriter(store, Gaussians.kind, identity, overwrite, inputs=inputs)
    with writer or nullcontext():
        finished = None if writer is None else writer.finished()
        if finished is not None:
            return Gaussians.from_store(finished)
        n_strata = 1 if classes is None else len(classes)
        stratified = StratifiedRows(replace(rows, y=strata[:, None]), n_strata, seed)
        if classes is None:
            # This checks the responses, which the stratified rows do not hold.
            rows.summary()
        else:
            _check_classes(classes, stratified.counts, size)
        groups, params, report = _squash(
            rows, stratified, has_classes, size, kernel, fidelity, writer
        )

        if classes is None:
            group_labels = groups.y.reshape(-1, *labels.shape[1:])
        else:
            group_labels = whole_numbers(classes[groups.y[:, 0].round().astype(int)])
        squashed = Gaussians(
            groups.means,
            groups.variances,
            columns=source.columns,
            labels=group_labels,
            bag_weights=groups.weights,
        )
        squashed.recipe = source.recipe
        squashed.fidelity = report
        squashed.made_for = {"task": task, "params": params}
        squashed.table = squashed.table.with_input_paths(source.input_paths)
        if writer is not None:
            squashed.write_into(writer)
    return squashed


def _check_classes(classes: np.ndarray, counts: np.ndarray, size: int) -> None:
    if not counts.all():
        raise DataError(f"Class {listing(classes[counts == 0])} has no weight. Leave its rows out.")
    if len(classes) < 2:
        raise DataError(
            f"There is only one class, {listing(classes)}. Check the label, or use squash_rows."
        )
    if size < len(classes):
        raise OptionError(
            f"There are {len(classes):,} classes, and each needs a Gaussian. Raise the size."
        )


def _squash(
    rows: Rows,
    stratified: StratifiedRows,
    has_classes: bool,
    size: int,
    kernel: Kernel,
    fidelity: bool,
    writer: StoreWriter | None,
) -> tuple[GaussianGroups, dict[str, object], FidelityReport | None]:
    """Make the groups, the parameters of the SMM to train on them, and any fidelity report."""
    seed = stratified.seed
    sample = stratified.sample(size)
    x = sample.x.astype(np.float64)
    y = compute(rows.y[sample.positions]).astype(np.float64)
    split = ValidationSplit.from_sample(
        has_classes, Rows(x, y, sample.weights, is_local=True), sample.strata, seed
    )
    is_tuned = kernel.has_automatic_lengthscale and len(split.test) >= _MIN_TEST_ROWS
    kernel = fit_kernel_on_sample(kernel, sample, seed)
    if is_tuned:
        kernel = _tune_lengthscales(kernel, split, seed)

    if size >= stratified.counts.sum():
        warn(
            "nothing-to-squash",
            f"There are only {len(x):,} rows, so all of them are kept as they are.",
        )
        groups = GaussianGroups(x, np.zeros(x.shape), y, sample.weights)
        train = split.train
        score = split.score(
            kernel, GaussianGroups(train.x, np.zeros(len(train)), train.y, train.weights)
        )
    else:
        n_classes = len(stratified.counts) if has_classes else 0
        grouping, score = _best_grouping(split, kernel, size, n_classes, seed)
        sums = sum_long_pass(rows, Grouping.sums, grouping, grouping.identity, writer)
        groups = grouping.finish(sums)

    params: dict[str, object] = {
        "kernel": kernel.to_json(),
        "level2": None,
        "C": score.C,
        "features": None,
        "calibrate": False,
    }
    report = _measure(groups, score, stratified, sample, split, kernel) if fidelity else None
    return groups, params, report


def _tune_lengthscales(kernel: Kernel, split: ValidationSplit, seed: int) -> Kernel:
    """Fit a lengthscale for each column on a few rows, then their common factor on more."""
    train = split.train
    rows = train.take(np.arange(min(len(train), _SEARCH_ROWS)))
    few_rows = train.take(np.arange(min(len(rows), _LENGTHSCALE_ROWS)))
    if split.has_classes:
        indicators = few_rows.y == np.unique(few_rows.y)
        few_rows = replace(few_rows, y=indicators.astype(np.float64))
    with one_blas_thread():
        kernel = fit_lengthscales(kernel, few_rows, for_mean=True, isotropic=False).kernel
    estimator = split.estimator(kernel, features=Nystrom(256), tol=1e-2, random_state=seed)
    search = SMMSearchCV(estimator, {"kernel_scale": [1.0, 0.5, 0.25]}, cv=2, random_state=seed)
    with withholding_warnings():
        return search.fit(rows.x, split.labels(rows.y), rows.weights).kernel_


def _best_grouping(
    split: ValidationSplit, kernel: Kernel, size: int, n_classes: int, seed: int
) -> tuple[Grouping, SummaryScore]:
    """Try each banding that the size has room for, and take the one that validates best."""
    train = split.train
    bandings = [
        banding for banding in BANDINGS if 0 < 2 * n_classes * len(banding.priorities) <= size
    ]
    pilot = _fit_pilot(split, kernel, size, seed) if bandings else None
    with progress.stage("Grouping"), one_blas_thread():
        units = kernel.column_units(train.x)
        groupings = [
            Grouping.fitted(train, size, Bands(n_classes, pilot, banding), units, seed)
            for banding in bandings or [NO_BANDS]
        ]
    scores = []
    for grouping in groupings:
        [sums] = grouping.sums(train.x, train.y, train.weights)
        scores.append(split.score(kernel, grouping.finish(sums)))
    best = max(range(len(scores)), key=lambda i: scores[i].validation)
    return groupings[best], scores[best]


def _fit_pilot(split: ValidationSplit, kernel: Kernel, size: int, seed: int) -> PilotClassifier:
    """Fit the rough classifier whose margin divides the bands, on some of the training rows."""
    train = split.train
    # The first row of each class comes along, however rare the class is.
    _, first_of_class = np.unique(train.y, return_index=True)
    rows = train.take(np.union1d(np.arange(min(len(train), _PILOT_ROWS)), first_of_class))
    features = Nystrom(np.clip(2 * size, _MIN_PILOT_FEATURES, _MAX_PILOT_FEATURES))
    model = split.estimator(kernel, features=features, tol=1e-2, random_state=seed)
    with withholding_warnings():
        return PilotClassifier.from_model(model.fit(rows.x, split.labels(rows.y), rows.weights))


def _measure(
    groups: GaussianGroups,
    score: SummaryScore,
    stratified: StratifiedRows,
    sample: StratifiedSample,
    split: ValidationSplit,
    kernel: Kernel,
) -> FidelityReport:
    """Report the groups' errors and test score, beside random samples of as many rows and bytes."""
    seed = stratified.seed
    n_groups, n_columns = groups.means.shape
    n_responses = groups.y.shape[1]
    row_bytes = (n_columns + n_responses) * sample.x.itemsize
    group_bytes = 8 * (2 * n_columns + n_responses + 1)
    meter = FidelityMeter.from_rows(kernel, stratified.rows, sample, seed)
    report = meter.report(groups.means, groups.weights, seed, groups.variances)
    report |= compression(stratified.counts.sum(), n_groups, row_bytes, group_bytes)

    metric = split.metric
    at_random = split.score_random_rows(kernel, n_groups, seed)
    if score.test is not None and at_random is not None and score.test + _CLEAR_LEAD < at_random:
        warn_of_poor_summary(metric, score.test, at_random)
    of_equal_bytes = split.score_random_rows(kernel, n_groups * group_bytes // row_bytes, seed)
    report["random_sample"][metric] = at_random
    report[metric] = score.test
    report["random_sample_of_equal_bytes"] = {metric: of_equal_bytes}
    return report
