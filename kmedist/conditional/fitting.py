"""The steps of a conditional fit, which ``fit_conditional`` lists in order."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from kmedist.compute.execution import compute, one_blas_thread, run_jobs
from kmedist.conditional.basis import Basis
from kmedist.conditional.far_queries import Ranges, Support, clip_wild_values, find_strays
from kmedist.conditional.fit_options import FitOptions
from kmedist.conditional.machine import COVERAGES, ConditionalMachine
from kmedist.conditional.neighbours import Neighbours, blended_neighbours
from kmedist.conditional.readout import Readout
from kmedist.conditional.regression import (
    AtomTargets,
    InMemoryRegression,
    Regression,
    StreamedRegression,
)
from kmedist.conditional.tuning import (
    Hyperparameters,
    RowSplits,
    recalibrate_margins,
    screen_kernel,
    validate_kernel,
)
from kmedist.conditional.weights import TrainingRows
from kmedist.data.rows import ResponseSummary, Rows
from kmedist.embedding.space_fitting import lengthscale_problem, warn_of_poor_lengthscale
from kmedist.kernels import Kernel
from kmedist.kernels.features import Nystrom
from kmedist.kernels.lengthscale import column_spreads
from kmedist.learn.splits.folds import assign_folds
from kmedist.solvers.lengthscale_search import TunedKernel, fit_lengthscales

_SAMPLE_ROWS = 40_000
_SAMPLE_VALUES = 2**22
_MIN_SAMPLE_ROWS = 8192
_LENGTHSCALE_ROWS = 1000
_ROWS_PER_LENGTHSCALE = 50
_MIN_GROUPS = 50
_ORDINARY_ROWS = 256
# With fewer rows, none is held out, and whole numbers may be chance.
_MIN_ROWS = 10
_N_FOLDS = 5
_ENOUGH_HELD_OUT = 800
_ENOUGH_GROUPS = 20
_MAX_HELD_OUT = 4096
# The share of the responses that makes a value common.
_COMMON_SHARE = 0.1
# Kernels are compared on a smaller problem.
_SCREEN_ROWS = 8192
_SCREEN_HELD_OUT = 2048
_SCREEN_LANDMARKS = 512
_MAX_VALIDATION_LANDMARKS = 1024


@dataclass(frozen=True, eq=False)
class FitResult:
    """A fitted machine, with its ε and the relative error of its basis.

    ``training`` is what ``weights()`` needs. It is None on the exact kernel, whose machine holds
    the rows.
    """

    machine: ConditionalMachine
    regularization: float
    error: float
    training: TrainingRows | None


def fit_conditional(
    rows: Rows, summary: ResponseSummary, kernels: list[Kernel], options: FitOptions
) -> FitResult:
    """Fit a conditional embedding to the rows, under the best of ``kernels``.

    ``summary`` is ``rows.summary()``. Every choice is made on a sample in memory. A large table
    then takes one pass over all its rows, or two with detrending.
    """
    positions = _sample_positions(rows, summary, options)
    sample = rows.gather(positions)
    if options.detrend is None and (not options.normalize or _has_common_values(sample.y)):
        options = replace(options, detrend=False)
    splits = _split_sample(sample, options.seed)
    fits = _tune_kernels(kernels, sample, splits, options)
    finalists = _choose_finalists(fits, sample, splits, options, summary.count)
    kernel, choice = _choose_hyperparameters(finalists, sample, splits, options, summary.count)
    if options.calibrate:
        winner = next(fit for fit in fits if fit.kernel is kernel)
        choice = _recalibrate_if_few(choice, winner, sample, splits, options)
    else:
        choice = replace(choice, margins=_uncalibrated_margins(summary.count, sample.y.shape[1]))
    with one_blas_thread():
        basis = Basis.fitted(kernel, sample.x, sample.weights, options)
        regression: Regression
        if options.is_in_memory:
            regression = InMemoryRegression(sample, basis)
        else:
            regression = StreamedRegression(rows, basis, summary, sample, many_penalties=False)
        return _build_result(regression, choice, sample, positions, rows, options)


def _has_common_values(y: np.ndarray) -> bool:
    """Say whether any column of (n, k) responses has a common value, such as zero.

    Residuals from a trend would smear such a value out.
    """
    min_count = max(10, _COMMON_SHARE * len(y))
    return any(np.unique(column, return_counts=True)[1].max() >= min_count for column in y.T)


def _sample_positions(rows: Rows, summary: ResponseSummary, options: FitOptions) -> np.ndarray:
    """Draw rows that have weight, in random order: all of a small table, or else a sample."""
    count = summary.count
    if not options.is_in_memory:
        max_rows = max(_MIN_SAMPLE_ROWS, min(_SAMPLE_ROWS, _SAMPLE_VALUES // rows.x.shape[1]))
        if options.features is not None:
            max_rows = max(max_rows, 2 * options.features.n_components)
        count = min(count, max_rows)
    rng = np.random.default_rng([options.seed, 9])
    if summary.count == len(rows):
        return rng.choice(len(rows), count, replace=False)
    return rng.choice(np.flatnonzero(compute(rows.weights > 0)), count, replace=False)


def _split_sample(sample: Rows, seed: int) -> RowSplits:
    """Make as many folds as it takes to hold out enough rows, or none if the rows are too few."""
    folds = assign_folds(np.zeros(len(sample), np.int64), sample.groups, _N_FOLDS, seed)
    splits: RowSplits = []
    if len(sample) < _MIN_ROWS:
        return splits
    for fold in range(_N_FOLDS):
        held_out = np.flatnonzero(folds == fold)
        if 0 < len(held_out) < len(sample) - 1:
            splits.append((np.flatnonzero(folds != fold), held_out[:_MAX_HELD_OUT]))
        if splits and _are_enough(sample, np.concatenate([test for _, test in splits])):
            break
    return splits


def _are_enough(sample: Rows, held_out: np.ndarray) -> bool:
    """Say whether some held-out rows, and their groups, are enough to calibrate on."""
    if sample.groups is not None and len(np.unique(sample.groups[held_out])) < _ENOUGH_GROUPS:
        return False
    return len(held_out) >= _ENOUGH_HELD_OUT


def _tune_kernels(
    kernels: list[Kernel], sample: Rows, splits: RowSplits, options: FitOptions
) -> list[TunedKernel]:
    """Set the lengthscales of the kernels that are to be compared.

    An automatic lengthscale gives one kernel that is tuned for the cdf and, if y may be detrended,
    another for the mean. A lengthscale that the user gave leaves only one kernel.
    """
    isotropic = options.are_embeddings
    jobs = []
    settled = []
    for kernel in kernels:
        fit_kernel = kernel.fit_isotropic if isotropic else kernel.fit
        with one_blas_thread():
            fitted = fit_kernel(sample.x, sample.weights)
        if splits and kernel.has_automatic_lengthscale:
            jobs.append(partial(fit_lengthscales, fitted, for_mean=False, isotropic=isotropic))
            if options.detrend is not False:
                jobs.append(partial(fit_lengthscales, fitted, for_mean=True, isotropic=isotropic))
        else:
            warn_of_poor_lengthscale(fitted, lengthscale_problem(fitted, sample.x))
            settled.append(TunedKernel(fitted, False, np.inf))
    if settled:
        return settled[:1]
    return run_jobs(jobs, "Fitting lengthscales", _lengthscale_rows(sample, splits))


def _lengthscale_rows(sample: Rows, splits: RowSplits) -> Rows:
    """Take the few rows on which lengthscales are fitted. With one split, they all train."""
    rows = sample
    if len(splits) == 1:
        train, _ = splits[0]
        rows = sample.take(train)
    if rows.groups is not None:
        # Leaving one row out proves nothing while its replicates stay in.
        _, first_of_group = np.unique(rows.groups, return_index=True)
        if len(first_of_group) >= _MIN_GROUPS:
            rows = rows.take(np.sort(first_of_group))
    rows = rows.take(np.arange(min(len(rows), _LENGTHSCALE_ROWS)))
    return replace(rows, x=clip_wild_values(rows.x), y=clip_wild_values(rows.y))


def _choose_finalists(
    fits: list[TunedKernel], sample: Rows, splits: RowSplits, options: FitOptions, n_rows: int
) -> list[tuple[Kernel, Hyperparameters | None]]:
    """Pick the one or two kernels to validate in full, each with any rough penalties."""
    if len(fits) == 1 or options.is_in_memory:
        # Their leave-one-out errors come from most of the rows, and say enough.
        by_loss = sorted(fits, key=lambda fit: fit.loss, reverse=True)
        best_for = {fit.for_mean: fit.kernel for fit in by_loss}
        return [(kernel, None) for kernel in best_for.values()]
    splits = [(train[:_SCREEN_ROWS], test[:_SCREEN_HELD_OUT]) for train, test in splits]
    options = _limit_landmarks(_SCREEN_LANDMARKS, options)
    jobs = [
        partial(screen_kernel, fit.kernel, splits=splits, options=options, n_rows=n_rows)
        for fit in fits
    ]
    choices = run_jobs(jobs, "Comparing kernels", sample)
    count = 2 if len(sample) <= 2 * _SCREEN_ROWS else 1
    best = np.argsort([choice.loss for choice in choices], kind="stable")[:count]
    return [(fits[i].kernel, choices[i]) for i in best]


def _limit_landmarks(n_landmarks: int, options: FitOptions) -> FitOptions:
    """Give the options for a cheaper trial fit, with at most so many landmarks."""
    features = options.features
    if (
        options.is_in_memory
        or features is None
        or not features.uses_landmarks
        or features.is_fitted
    ):
        return options
    return replace(options, features=Nystrom(min(n_landmarks, features.n_components)))


def _choose_hyperparameters(
    finalists: list[tuple[Kernel, Hyperparameters | None]],
    sample: Rows,
    splits: RowSplits,
    options: FitOptions,
    n_rows: int,
) -> tuple[Kernel, Hyperparameters]:
    """Choose the kernel and the hyperparameters by validation, or by a rule of thumb without it."""
    has_choices = None in (options.regularization, options.detrend, options.bandwidths)
    if splits and (options.calibrate or has_choices or len(finalists) > 1):
        if options.are_features_automatic:
            options = _limit_landmarks(_MAX_VALIDATION_LANDMARKS, options)
        job = partial(validate_kernel, splits=splits, options=options, n_rows=n_rows)
        choices = run_jobs([partial(job, *each) for each in finalists], "Choosing settings", sample)
        best = int(np.argmin([choice.loss for choice in choices]))
        return finalists[best][0], choices[best]

    # With no rows to spare, ε is the one that makes the estimate consistent.
    penalty = n_rows * (options.regularization or n_rows**-0.25)
    trend_penalty = penalty if options.detrend else None
    margins = np.full((len(COVERAGES), sample.y.shape[1]), np.inf)
    return finalists[0][0], Hyperparameters(penalty, trend_penalty, margins=margins)


def _bandwidths(choice: Hyperparameters, sample: Rows, options: FitOptions) -> np.ndarray:
    """Give the (k,) bandwidths: the user's, or else validation's, or else by Scott's rule."""
    if options.bandwidths is not None:
        return np.full(sample.y.shape[1], options.bandwidths)
    if choice.bandwidths is not None:
        return choice.bandwidths
    return column_spreads(sample.y, sample.weights) * len(sample) ** -0.2


def _uncalibrated_margins(n_rows: int, n_responses: int) -> np.ndarray:
    """Make margins of zero, or of infinity for the coverages that so few rows cannot reach."""
    # Even the range of n rows covers a new one only n − 1 times in n + 1.
    is_attainable = (n_rows - 1) / (n_rows + 1) >= COVERAGES
    return np.where(is_attainable[:, None], np.zeros(n_responses), np.inf)


def _recalibrate_if_few(
    choice: Hyperparameters, fit: TunedKernel, sample: Rows, splits: RowSplits, options: FitOptions
) -> Hyperparameters:
    """If the rows are few, calibrate again with lengthscales that never saw the held-out ones.

    Lengthscales that were fitted to a few rows make those rows' errors look too small.
    """
    isotropic = options.are_embeddings
    n_lengthscales = 1 if isotropic else sample.x.shape[1]
    enough = min(_ROWS_PER_LENGTHSCALE * (n_lengthscales + 1), _LENGTHSCALE_ROWS)
    if fit.start is None or len(sample) >= enough:
        return choice
    with one_blas_thread():
        kernels = [
            fit_lengthscales(
                fit.start, _lengthscale_rows(sample, [split]), fit.for_mean, isotropic
            ).kernel
            for split in splits
        ]
        return replace(
            choice, margins=recalibrate_margins(kernels, choice, sample, splits, options)
        )


def _build_result(
    regression: Regression,
    choice: Hyperparameters,
    sample: Rows,
    positions: np.ndarray,
    rows: Rows,
    options: FitOptions,
) -> FitResult:
    """Solve the final regression at the chosen penalties, and assemble the machine.

    ``positions`` are those of the sample's rows among all the ``rows``.
    """
    basis = regression.basis
    projection = regression.projection
    total_weight = regression.summary.total
    penalty, trend_penalty = choice.penalties(total_weight / regression.summary.count)
    targets = regression.targets(trend_penalty)
    usual_features = basis(sample.x[:_ORDINARY_ROWS]) @ projection
    readout = Readout.from_regression(
        regression, targets, penalty, trend_penalty, options.normalize, usual_features
    )

    order = None
    shares = None
    if targets.order is not None:
        order = positions[targets.order]
        shares = np.bincount(positions, sample.weights / total_weight, len(rows))
    is_integer = np.zeros(sample.y.shape[1], np.int64)
    if options.normalize and len(sample) >= _MIN_ROWS:
        is_integer[:] = (sample.y % 1 == 0).all(axis=0)
    support, ranges = _fit_far_tests(basis.kernel, sample, options)
    neighbours, blend_shares = _fit_neighbours(choice, targets, sample, positions, len(rows))

    machine = ConditionalMachine(
        basis=basis,
        support=support,
        ranges=ranges,
        readout=readout.projected(projection).with_probes_mixed(),
        bandwidths=_bandwidths(choice, sample, options),
        margins=choice.margins,
        order=order,
        shares=shares,
        is_integer=is_integer,
        neighbours=neighbours,
    )
    training = None
    if not basis.is_exact:
        system = regression.system
        training = TrainingRows(rows, projection, system, penalty, total_weight, blend_shares)
    return FitResult(machine, penalty / total_weight, basis.error(projection, sample.x), training)


def _fit_far_tests(kernel: Kernel, sample: Rows, options: FitOptions) -> tuple[Support, Ranges]:
    """Fit the two tests by which the model tells far queries."""
    if not options.are_bounded:
        support = Support.from_rows(kernel, sample.x, False, sample.groups, options.seed)
        return support, Ranges.from_columns(sample.x, support.units)
    usual = sample.take(np.flatnonzero(~find_strays(sample.x)))
    support = Support.from_rows(kernel, usual.x, True, usual.groups, options.seed)
    return support, Ranges.from_embeddings(usual.x)


def _fit_neighbours(
    choice: Hyperparameters, targets: AtomTargets, sample: Rows, positions: np.ndarray, n_rows: int
) -> tuple[Neighbours | None, sparse.csr_array | None]:
    """Blend the sample into neighbours, if they were chosen and enough of its rows differ.

    Also return the share of each of the table's rows in each, as a sparse (blends, n_rows).
    """
    if choice.neighbour_metric is None:
        return None, None
    blended = blended_neighbours(replace(sample, y=targets.sample_values), choice.neighbour_metric)
    if blended is None:
        return None, None
    neighbours, in_sample = blended
    entries = (in_sample.data, positions[in_sample.indices], in_sample.indptr)
    return neighbours, sparse.csr_array(entries, (len(neighbours.x), n_rows))
