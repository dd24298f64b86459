"""The steps of a fit: sample, fit lengthscales, compare kernels, settle the rest, and pass over all the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kmedist.cluster.execution import compute, one_blas_thread, run_jobs
from kmedist.data.rows import Rows, Summary
from kmedist.embedding.feature_selection import lengthscale_problem, warn_of_poor_lengthscale
from kmedist.features import Nystrom
from kmedist.kernels import Kernel, Scaled
from kmedist.kernels.lengthscale import column_spreads
from kmedist.model_selection.splits import assign_folds
from kmedist.models.conditional.basis import Basis, Support
from kmedist.models.conditional.designs import Design, LargeDesign, SmallDesign
from kmedist.models.conditional.lengthscales import fit_lengthscales
from kmedist.models.conditional.machine import ConditionalMachine, Readout
from kmedist.models.conditional.ranges import Ranges
from kmedist.models.conditional.validation import COVERAGES, Hyperparameters, Options, validate

_SAMPLE_ROWS, _SAMPLE_VALUES, _FEWEST_SAMPLE_ROWS = 40_000, 2**22, 8192
_LENGTHSCALE_ROWS, _FEWEST_ROWS, _FEWEST_GROUPS = 1000, 10, 50
_FOLDS, _ENOUGH_HELD_OUT, _MOST_HELD_OUT = 5, 800, 4096
_COMMON = 0.1
# Kernels are compared on a smaller problem.
_SCREEN_ROWS, _SCREEN_HELD_OUT, _SCREEN_LANDMARKS = 8192, 2048, 768


@dataclass(frozen=True, eq=False)
class Fit:
    """``inverse`` turns a large model's basis values into the rows' weights."""

    machine: ConditionalMachine
    regularization: float
    error: float
    inverse: np.ndarray | None


def fit(
    rows: Rows,
    summary: Summary,
    kernels: Sequence[Kernel],
    isotropic: bool,
    options: Options,
    bandwidth: Any,
    calibrate: bool,
) -> Fit:
    positions = _positions(rows, summary, options)
    sample = rows.gather(positions)
    if options.detrend is None and (not options.normalize or _has_common_values(sample.y)):
        options = replace(options, detrend=False)
    splits, kernels = _splits(sample, options.seed), list(kernels)
    kernels = _with_lengthscales(kernels, sample, splits, isotropic, options)
    validating = partial(validate, splits=splits, options=options, n_rows=summary.count)
    if len(kernels) > 1:
        few = [(train[:_SCREEN_ROWS], test[:_SCREEN_HELD_OUT]) for train, test in splits]
        shrinks = (
            not options.is_small
            and isinstance(options.features, Nystrom)
            and options.features.n_components > _SCREEN_LANDMARKS
        )
        cheap = replace(options, features=Nystrom(_SCREEN_LANDMARKS)) if shrinks else options
        screen = partial(validating, splits=few, options=cheap, complete=False)
        losses = [
            each.loss
            for each in run_jobs(
                [partial(screen, each) for each in kernels], "Comparing kernels", sample
            )
        ]
        kernels = [kernels[int(np.argmin(losses))]]
    # With no rows to spare, ε is the one that makes the estimate consistent.
    penalty = summary.count * (options.regularization or summary.count**-0.25)
    choice = Hyperparameters(
        penalty,
        penalty if options.detrend else None,
        margins=np.full((len(COVERAGES), len(summary.mean)), np.inf),
    )
    if splits and (
        calibrate or bandwidth is None or None in (options.regularization, options.detrend)
    ):
        [choice] = run_jobs([partial(validating, kernels[0])], "Choosing settings", sample)
    if bandwidth is None:
        bandwidth = (
            column_spreads(sample.y, sample.weights) * len(sample) ** -0.2
            if choice.bandwidths is None
            else choice.bandwidths
        )
    choice = replace(
        choice,
        bandwidths=np.full(len(summary.mean), bandwidth),
        margins=choice.margins if calibrate else None,
    )
    with one_blas_thread():
        basis = Basis.fitted(
            kernels[0], options.features, sample.x, sample.weights, options.seed, options.dtype
        )
        design = (
            SmallDesign(sample, basis)
            if options.is_small
            else LargeDesign(rows, basis, summary, sample)
        )
        return _finished(design, choice, sample, positions, len(rows), options)


def _has_common_values(y: np.ndarray) -> bool:
    """Such as zero. Residuals would smear their probability."""
    return any(
        np.unique(column, return_counts=True)[1].max() >= max(10, _COMMON * len(y))
        for column in y.T
    )


def _positions(rows: Rows, summary: Summary, options: Options) -> np.ndarray:
    """Rows that have any weight, in random order: all of a small table, or else a sample."""
    most = max(_FEWEST_SAMPLE_ROWS, min(_SAMPLE_ROWS, _SAMPLE_VALUES // rows.x.shape[1]))
    most = max(most, 2 * options.features.n_components if options.features else 0)
    count = summary.count if options.is_small else min(summary.count, most)
    pool = len(rows) if summary.count == len(rows) else np.flatnonzero(compute(rows.weights > 0))
    return np.random.default_rng([options.seed, 9]).choice(pool, count, replace=False)


def _splits(sample: Rows, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    folds, splits = assign_folds(np.zeros(len(sample), np.int64), sample.groups, _FOLDS, seed), []
    for fold in range(_FOLDS if len(sample) >= _FEWEST_ROWS else 0):
        if 0 < (folds == fold).sum() < len(sample) - 1:
            splits.append(
                (np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)[:_MOST_HELD_OUT])
            )
        if sum(len(test) for _, test in splits) >= _ENOUGH_HELD_OUT:
            break
    return splits


def _with_lengthscales(
    kernels: list[Kernel], sample: Rows, splits: Any, isotropic: bool, options: Options
) -> list[Kernel]:
    """A kernel whose lengthscale is automatic gives two: one fitted for the cdf, and one for the mean."""
    some = sample.take(splits[0][0]) if len(splits) == 1 else sample
    # Leaving one row out proves nothing while its replicates stay in.
    if (
        some.groups is not None
        and len(firsts := np.unique(some.groups, return_index=True)[1]) >= _FEWEST_GROUPS
    ):
        some = some.take(np.sort(firsts))
    some, jobs, settled = some.take(np.arange(min(len(some), _LENGTHSCALE_ROWS))), [], []
    for kernel in kernels:
        with one_blas_thread():
            fitted = (kernel.fit_isotropic if isotropic else kernel.fit)(sample.x, sample.weights)
        if splits and isinstance(kernel, Scaled) and kernel.lengthscale == "auto":
            aims = [False] if options.detrend is False else [False, True]
            jobs += [
                partial(fit_lengthscales, fitted, for_mean=aim, isotropic=isotropic) for aim in aims
            ]
        else:
            warn_of_poor_lengthscale(fitted, lengthscale_problem(fitted, sample.x))
            settled.append(fitted)
    return settled[:1] or run_jobs(jobs, "Fitting lengthscales", some)


def _finished(
    design: Design,
    choice: Hyperparameters,
    sample: Rows,
    positions: np.ndarray,
    n_rows: int,
    options: Options,
) -> Fit:
    basis, unit, projection = (
        design.basis,
        design.summary.total / design.summary.count,
        design.projection,
    )
    penalty, trend = choice.penalty * unit, choice.trend_penalty and choice.trend_penalty * unit
    response, usual = design.response(trend), basis(sample.x[:256]) @ projection
    readout = Readout.of(design, response, penalty, trend, options.normalize, usual).projected(
        projection
    )
    order = shares = None
    if response.order is not None:
        order, shares = (
            positions[response.order],
            np.bincount(positions, sample.weights / design.summary.total, n_rows),
        )
    assert choice.bandwidths is not None
    whole = (sample.y % 1 == 0).all(axis=0).astype(np.int64) * (
        options.normalize and len(sample) >= _FEWEST_ROWS
    )
    territory = Support.of(basis.kernel, sample.x, options.are_bounded, sample.groups)
    ranges = (
        Ranges.of_embeddings(sample.x)
        if options.are_bounded
        else Ranges.of_columns(sample.x, territory.units)
    )
    machine = ConditionalMachine(
        basis, territory, readout, choice.bandwidths, choice.margins, order, shares, whole, ranges
    )
    inverse = None if options.is_small else projection @ design.solved(projection.T, penalty)
    return Fit(machine, penalty / design.summary.total, basis.error(projection, sample.x), inverse)
