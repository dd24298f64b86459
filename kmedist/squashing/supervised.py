"""``squash_supervised``: a labelled table to counted Gaussians that train nearly the same machine."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from kmedist.cluster import progress
from kmedist.cluster.execution import compute, one_blas_thread
from kmedist.data import Gaussians
from kmedist.data.arrays import content_fingerprint
from kmedist.data.bag_table import whole_numbers
from kmedist.data.provenance import inputs_of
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
from kmedist.features import Nystrom
from kmedist.hashing import as_stored_labels, fingerprint
from kmedist.kernels import Kernel, Scaled, as_kernel
from kmedist.models.conditional.lengthscales import fit_lengthscales
from kmedist.models.search import SMMSearchCV
from kmedist.squashing.coreset_job import CoresetJob, resumable_total
from kmedist.squashing.fidelity import Reference, compression, warn_of_poor_summary
from kmedist.squashing.margin_groups import BANDINGS, NO_BANDS, Grouping, Pilot
from kmedist.squashing.sources import as_source, coded, fitted_kernel, zeros_beside
from kmedist.squashing.validation import ValidationSplit
from kmedist.store.writer import StoreWriter
from kmedist.tasks.targets import inferred_task

_PILOT_ROWS, _PILOT_FEATURES, _SEARCH_ROWS = 50_000, (256, 1024), 8192
_HEAD_ROWS, _LENGTHSCALE_ROWS = 100_000, 1000
_CLEAR_LEAD = 0.02


def squash_supervised(
    table: Any,
    y: Any = None,
    size: int | None = None,
    *,
    task: str = "auto",
    weights: Any = None,
    kernel: Any = "auto",
    fidelity: bool = True,
    store: Any = None,
    overwrite: bool = False,
    random_state: Any = 0,
) -> Gaussians:
    """Replace groups of rows by Gaussians, whose bag weights count the rows, for a machine that predicts raw rows.

    The kernel's lengthscale (if automatic), the grouping and C are chosen on raw rows that were held out.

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
        With ``labels``, ``bag_weights``, ``fidelity``, and ``model_params`` for ``SMMClassifier`` or ``SMMRegressor``.

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> x = np.random.default_rng(0).normal(size=(3000, 2))
    >>> y = (x**2).sum(axis=1) > 1.4
    >>> squashed = squash_supervised(x, y, 40, kernel="rbf")
    >>> SMMClassifier(**squashed.model_params).fit(squashed).score(x, y) > 0.95
    True
    """
    check_choice("task", task, ("auto", "classification", "regression"))
    if isinstance(y, str) or isinstance(weights, str):
        raise OptionError(
            "y and weights are arrays. To name columns, pass read_table(table, label=..., weight=...)."
        )
    source, size, seed = as_source(table), check_integer("size", size), check_seed(random_state)
    if y is None and (y := source.labels) is None:
        raise DataError("The table has no labels. Pass y, or read it with label= (--label).")
    (kernel := as_kernel(kernel)).require_gaussian_formula()
    y = (
        y.to_dask_array(lengths=True)
        if hasattr(y, "to_dask_array")
        else y
        if hasattr(y, "dask")
        else np.asarray(y)
    )
    task = inferred_task(compute(y[:_HEAD_ROWS]))[0] if task == "auto" else task
    names, codes = (
        coded(y, len(source), "y")
        if task == "classification"
        else (None, zeros_beside(source.values))
    )
    rows = Rows.checked(source.values, y if names is None else codes, weights, None)
    rows = rows if source.weights is None else replace(rows, weights=rows.weights * source.weights)
    writer = None
    if store is not None:
        inputs = (
            source.fingerprint(),
            as_stored_labels(names),
            list(map(content_fingerprint, (rows.y, rows.weights))),
        )
        writer = StoreWriter(
            store,
            Gaussians.kind,
            fingerprint(inputs, size, kernel.to_json(), fidelity, seed),
            overwrite,
            inputs=inputs_of(source, y, weights),
        )
    with writer or nullcontext():
        if writer and (finished := writer.finished()):
            return Gaussians.from_store(finished)
        job = CoresetJob(replace(rows, y=codes[:, None]), 1 if names is None else len(names), seed)
        if names is None:
            rows.summary()
        else:
            _check_classes(names, job.counts, size)
        (means, variances, labels, counts), params, report = _squashed(
            rows, job, task, size, kernel, fidelity, writer
        )
        labels = (
            labels.reshape(-1, *y.shape[1:])
            if names is None
            else whole_numbers(names[labels[:, 0].round().astype(int)])
        )
        squashed = Gaussians(
            means, variances, columns=source.columns, labels=labels, bag_weights=counts
        )
        squashed.recipe, squashed.fidelity, squashed.made_for = (
            source.recipe,
            report,
            {"task": task, "params": params},
        )
        squashed.table = squashed.table.coming_from(source.input_paths)
        if writer:
            squashed.write_into(writer)
    return squashed


def _check_classes(names: np.ndarray, counts: np.ndarray, size: int) -> None:
    if not counts.all():
        raise DataError(f"Class {listing(names[counts == 0])} has no weight. Leave its rows out.")
    if len(names) < 2:
        raise DataError(
            f"There is only one class, {listing(names)}. Check the label, or use squash_rows."
        )
    if size < len(names):
        raise OptionError(
            f"There are {len(names):,} classes, and each needs a Gaussian. Raise the size."
        )


def _squashed(
    rows: Rows,
    job: CoresetJob,
    task: str,
    size: int,
    kernel: Kernel,
    fidelity: bool,
    writer: StoreWriter | None,
) -> tuple[tuple[np.ndarray, ...], dict[str, Any], dict[str, Any] | None]:
    drawn, seed, d = job.drawn(size), job.seed, rows.x.shape[1]
    x, y = drawn.x.astype(np.float64), compute(rows.y[drawn.positions]).astype(np.float64)
    trials = ValidationSplit.of(task, Rows(x, y, drawn.weights, None, True), drawn.strata, seed)
    kernel = _tuned(kernel, fitted_kernel(kernel, None, drawn, seed), trials, seed)
    if size >= job.counts.sum():
        warn(
            "nothing-to-squash",
            f"There are only {len(x):,} rows, so all of them are kept as they are.",
        )
        groups = (x, np.zeros(x.shape), y, drawn.weights)
        train = trials.train
        _, c, tested = trials.best(kernel, (train.x, np.zeros(len(train)), train.y, train.weights))
    else:
        tried = [
            (trials.best(kernel, each.finish(*trials.train.total(Grouping.sums, each, ""))), each)
            for each in _groupings(trials, kernel, size, len(job.counts), seed)
        ]
        (_, c, tested), grouping = max(tried, key=lambda each: each[0][0])
        width = len(grouping.centres) * (1 + 2 * d + y.shape[1])
        identity = grouping.centres, grouping.pilot and grouping.pilot.vectors
        groups = grouping.finish(
            resumable_total(rows, Grouping.sums, grouping, width, identity, writer)
        )  # type: ignore[assignment]
    params = {
        "kernel": kernel.to_json(),
        "level2": None,
        "C": c,
        "features": None,
        "calibrate": False,
    }
    if not fidelity:
        return groups, params, None
    count, row_bytes, kept_bytes = (
        len(groups[0]),
        (d + y.shape[1]) * drawn.x.itemsize,
        8 * (2 * d + y.shape[1] + 1),
    )
    report = Reference.of(kernel, job.rows, drawn, seed).report(
        groups[0], groups[3], seed, groups[1]
    )
    report |= compression(job.counts.sum(), count, row_bytes, kept_bytes)
    score = "accuracy" if task == "classification" else "r2"
    report["random_sample"][score] = trials.of_random_rows(kernel, count, seed)
    if tested is not None and tested + _CLEAR_LEAD < report["random_sample"][score]:
        warn_of_poor_summary(score, tested, report["random_sample"][score])
    equal_bytes = {score: trials.of_random_rows(kernel, count * kept_bytes // row_bytes, seed)}
    return groups, params, report | {score: tested, "random_sample_of_equal_bytes": equal_bytes}


def _tuned(asked: Kernel, fitted: Kernel, trials: ValidationSplit, seed: int) -> Kernel:
    if not isinstance(asked, Scaled) or asked.lengthscale != "auto" or len(trials.test) < 10:
        return fitted
    some, grid = (
        trials.train.take(np.arange(min(len(trials.train), _SEARCH_ROWS))),
        {"kernel_scale": [1.0, 0.5, 0.25]},
    )
    few = some.take(np.arange(min(len(some), _LENGTHSCALE_ROWS)))
    targets = few.y if trials.task == "regression" else 1.0 * (few.y == np.unique(few.y))
    with one_blas_thread():
        fitted = fit_lengthscales(fitted, replace(few, y=targets), for_mean=True, isotropic=False)
    search = SMMSearchCV(
        trials.machine(fitted, features=Nystrom(256), tol=1e-2, random_state=seed),
        grid,
        cv=2,
        random_state=seed,
    )
    with withholding_warnings():
        return search.fit(some.x, trials.labels(some.y), some.weights).kernel_


def _groupings(
    trials: ValidationSplit, kernel: Kernel, size: int, n_strata: int, seed: int
) -> list[Grouping]:
    train, n_classes = trials.train, n_strata * (trials.task == "classification")
    bandings, pilot = (
        [each for each in BANDINGS if n_classes and size >= 2 * n_classes * len(each[1])],
        None,
    )
    if bandings:
        # The first of each class comes along, however rare.
        some = train.take(
            np.union1d(
                np.arange(min(len(train), _PILOT_ROWS)), np.unique(train.y, return_index=True)[1]
            )
        )
        model = trials.machine(
            kernel,
            features=Nystrom(np.clip(2 * size, *_PILOT_FEATURES)),
            tol=1e-2,
            random_state=seed,
        )
        with withholding_warnings():
            pilot = Pilot.of(model.fit(some.x, trials.labels(some.y), some.weights))
    with progress.stage("Grouping"), one_blas_thread():
        units = kernel.column_units(train.x)
        return [
            Grouping.fitted(train, size, n_classes, pilot, each, units, seed)
            for each in bandings or [NO_BANDS]
        ]
