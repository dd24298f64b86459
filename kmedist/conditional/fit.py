"""The steps of a conditional fit.

It draws a sample; on that it fits lengthscales, compares kernels and settles the other
hyperparameters; and then it passes over all the rows.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from kmedist.compute.execution import compute, one_blas_thread, run_jobs
from kmedist.conditional.basis import Basis
from kmedist.conditional.designs import Design, LargeDesign, SmallDesign
from kmedist.conditional.machine import ConditionalMachine
from kmedist.conditional.neighbours import blended_neighbours
from kmedist.conditional.options import FitOptions
from kmedist.conditional.queries import TrainingRows
from kmedist.conditional.ranges import Ranges, drawn_in
from kmedist.conditional.readout import Readout
from kmedist.conditional.scores import COVERAGES
from kmedist.conditional.support import Support, are_strays
from kmedist.conditional.validation import (
    Hyperparameters,
    RowSplits,
    margins_under,
    screen,
    validate,
)
from kmedist.data.rows import ResponseSummary, Rows
from kmedist.embedding.space_fitting import lengthscale_problem, warn_of_poor_lengthscale
from kmedist.kernels import Kernel
from kmedist.kernels.features import Nystrom
from kmedist.kernels.lengthscale import column_spreads
from kmedist.model_selection.splits import assign_folds
from kmedist.solvers.lengthscale_search import TunedKernel, fit_lengthscales

_SAMPLE_ROWS = 40_000
_SAMPLE_VALUES = 2**22
_FEWEST_SAMPLE_ROWS = 8192
_LENGTHSCALE_ROWS = 1000
_ROWS_PER_LENGTHSCALE = 50
_FEWEST_GROUPS = 50
_ORDINARY_ROWS = 256
# With fewer rows, none is held out, and whole numbers may be chance.
_FEWEST_ROWS = 10
_FOLDS = 5
_ENOUGH_HELD_OUT = 800
_ENOUGH_GROUPS = 20
_MOST_HELD_OUT = 4096
# The share of the responses that makes a value common.
_COMMON = 0.1
# Kernels are compared on a smaller problem.
_SCREEN_ROWS = 8192
_SCREEN_HELD_OUT = 2048
_SCREEN_LANDMARKS = 512
_MOST_VALIDATION_LANDMARKS = 1024


@dataclass(frozen=True, eq=False)
class ConditionalFit:
    """A fitted machine, with its ε and the relative error of its basis.

    Unless it is exact, a model needs ``training`` for its rows' weights.
    """

    machine: ConditionalMachine
    regularization: float
    error: float
    training: TrainingRows | None


def fit_conditional(
    rows: Rows, summary: ResponseSummary, kernels: list[Kernel], options: FitOptions
) -> ConditionalFit:
    """Fit to the rows, under the best of ``kernels``."""
    positions = _sample_positions(rows, summary, options)
    sample = rows.gather(positions)
    if options.detrend is None and (not options.normalize or _has_common_values(sample.y)):
        options = replace(options, detrend=False)
    splits = _splits(sample, options.seed)
    fits = _with_lengthscales(kernels, sample, splits, options)
    finalists = _finalists(fits, sample, splits, options, summary.count)
    kernel, choice = _hyperparameters(finalists, sample, splits, options, summary.count)
    if options.calibrate:
        winner = next(fit for fit in fits if fit.kernel is kernel)
        choice = _with_unflattered_margins(choice, winner, sample, splits, options)
    with one_blas_thread():
        basis = Basis.fitted(kernel, sample.x, sample.weights, options)
        design: Design
        if options.is_small:
            design = SmallDesign(sample, basis)
        else:
            design = LargeDesign(rows, basis, summary, sample, many_penalties=False)
        return _solve(design, choice, sample, positions, rows, options)


def _has_common_values(y: np.ndarray) -> bool:
    """Whether a value, such as zero, is common in any column. Residuals would smear it."""
    least_count = max(10, _COMMON * len(y))
    return any(np.unique(column, return_counts=True)[1].max() >= least_count for column in y.T)


def _sample_positions(rows: Rows, summary: ResponseSummary, options: FitOptions) -> np.ndarray:
    """Rows that have any weight, in random order: all of a small table, or else a sample."""
    count = summary.count
    if not options.is_small:
        most = max(_FEWEST_SAMPLE_ROWS, min(_SAMPLE_ROWS, _SAMPLE_VALUES // rows.x.shape[1]))
        if options.features is not None:
            most = max(most, 2 * options.features.n_components)
        count = min(count, most)
    rng = np.random.default_rng([options.seed, 9])
    if summary.count == len(rows):
        return rng.choice(len(rows), count, replace=False)
    return rng.choice(np.flatnonzero(compute(rows.weights > 0)), count, replace=False)


def _splits(sample: Rows, seed: int) -> RowSplits:
    """As many folds as it takes to hold out enough rows, or none if the rows are too few."""
    folds = assign_folds(np.zeros(len(sample), np.int64), sample.groups, _FOLDS, seed)
    splits: RowSplits = []
    if len(sample) < _FEWEST_ROWS:
        return splits
    for fold in range(_FOLDS):
        held_out = np.flatnonzero(folds == fold)
        if 0 < len(held_out) < len(sample) - 1:
            splits.append((np.flatnonzero(folds != fold), held_out[:_MOST_HELD_OUT]))
        if splits and _are_enough(sample, np.concatenate([test for _, test in splits])):
            break
    return splits


def _are_enough(sample: Rows, held_out: np.ndarray) -> bool:
    """Say whether some held-out rows, and their groups, are enough to calibrate on."""
    if sample.groups is not None and len(np.unique(sample.groups[held_out])) < _ENOUGH_GROUPS:
        return False
    return len(held_out) >= _ENOUGH_HELD_OUT


def _with_lengthscales(
    kernels: list[Kernel], sample: Rows, splits: RowSplits, options: FitOptions
) -> list[TunedKernel]:
    """The kernels to compare, with their lengthscales set.

    An automatic lengthscale gives one kernel fitted for the cdf and, if y may be detrended, one
    for the mean.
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
    """The few rows on which lengthscales are fitted."""
    rows = sample
    if len(splits) == 1:
        train, _ = splits[0]
        rows = sample.take(train)
    if rows.groups is not None:
        # Leaving one row out proves nothing while its replicates stay in.
        _, first_of_group = np.unique(rows.groups, return_index=True)
        if len(first_of_group) >= _FEWEST_GROUPS:
            rows = rows.take(np.sort(first_of_group))
    rows = rows.take(np.arange(min(len(rows), _LENGTHSCALE_ROWS)))
    return replace(rows, x=drawn_in(rows.x), y=drawn_in(rows.y))


def _finalists(
    fits: list[TunedKernel], sample: Rows, splits: RowSplits, options: FitOptions, n_rows: int
) -> list[tuple[Kernel, Hyperparameters | None]]:
    """The kernels that are worth validating in full, each with any rough choice of penalties."""
    if len(fits) == 1 or options.is_small:
        # Their leave-one-out errors come from most of the rows, and say enough.
        by_loss = sorted(fits, key=lambda fit: fit.loss, reverse=True)
        best_for = {fit.for_mean: fit.kernel for fit in by_loss}
        return [(kernel, None) for kernel in best_for.values()]
    splits = [(train[:_SCREEN_ROWS], test[:_SCREEN_HELD_OUT]) for train, test in splits]
    options = _with_at_most(_SCREEN_LANDMARKS, options)
    jobs = [
        partial(screen, fit.kernel, splits=splits, options=options, n_rows=n_rows) for fit in fits
    ]
    choices = run_jobs(jobs, "Comparing kernels", sample)
    count = 2 if len(sample) <= 2 * _SCREEN_ROWS else 1
    best = np.argsort([choice.loss for choice in choices], kind="stable")[:count]
    return [(fits[i].kernel, choices[i]) for i in best]


def _with_at_most(n_landmarks: int, options: FitOptions) -> FitOptions:
    features = options.features
    if options.is_small or features is None or not features.uses_landmarks or features.is_fitted:
        return options
    return replace(options, features=Nystrom(min(n_landmarks, features.n_components)))


def _hyperparameters(
    finalists: list[tuple[Kernel, Hyperparameters | None]],
    sample: Rows,
    splits: RowSplits,
    options: FitOptions,
    n_rows: int,
) -> tuple[Kernel, Hyperparameters]:
    """The kernel and all else: as it was given, or by validation, or by a rule of thumb."""
    n_responses = sample.y.shape[1]
    has_choices = None in (options.regularization, options.detrend, options.bandwidths)
    if splits and (options.calibrate or has_choices or len(finalists) > 1):
        if options.are_features_automatic:
            options = _with_at_most(_MOST_VALIDATION_LANDMARKS, options)
        job = partial(validate, splits=splits, options=options, n_rows=n_rows)
        choices = run_jobs([partial(job, *each) for each in finalists], "Choosing settings", sample)
        best = int(np.argmin([choice.loss for choice in choices]))
        kernel, _ = finalists[best]
        choice = choices[best]
    else:
        kernel, _ = finalists[0]
        # With no rows to spare, ε is the one that makes the estimate consistent.
        penalty = n_rows * (options.regularization or n_rows**-0.25)
        choice = Hyperparameters(
            penalty,
            trend_penalty=penalty if options.detrend else None,
            margins=np.full((len(COVERAGES), n_responses), np.inf),
        )

    if options.bandwidths is not None:
        bandwidths = np.full(n_responses, options.bandwidths)
    elif choice.bandwidths is not None:
        bandwidths = choice.bandwidths
    else:
        bandwidths = column_spreads(sample.y, sample.weights) * len(sample) ** -0.2
    margins = choice.margins
    if not options.calibrate:
        # Even the range of n rows covers a new one only n − 1 times in n + 1.
        is_attainable = (n_rows - 1) / (n_rows + 1) >= COVERAGES
        margins = np.where(is_attainable[:, None], np.zeros(n_responses), np.inf)
    return kernel, replace(choice, bandwidths=bandwidths, margins=margins)


def _with_unflattered_margins(
    choice: Hyperparameters, fit: TunedKernel, sample: Rows, splits: RowSplits, options: FitOptions
) -> Hyperparameters:
    """Calibrate again, with lengthscales that never saw the held-out rows, if the rows are few.

    Lengthscales that were fitted to a few rows make their errors look too small.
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
        return replace(choice, margins=margins_under(kernels, choice, sample, splits, options))


def _solve(
    design: Design,
    choice: Hyperparameters,
    sample: Rows,
    positions: np.ndarray,
    rows: Rows,
    options: FitOptions,
) -> ConditionalFit:
    """The fit of a design at the chosen penalties. ``positions`` are those of the sample's rows."""
    basis = design.basis
    projection = design.projection
    total_weight = design.summary.total
    penalty, trend_penalty = choice.penalties(total_weight / design.summary.count)
    response = design.response(trend_penalty)
    usual_features = basis(sample.x[:_ORDINARY_ROWS]) @ projection
    readout = Readout.of(
        design, response, penalty, trend_penalty, options.normalize, usual_features
    )

    order = None
    shares = None
    if response.order is not None:
        order = positions[response.order]
        shares = np.bincount(positions, sample.weights / total_weight, len(rows))
    is_integer = np.zeros(sample.y.shape[1], np.int64)
    if options.normalize and len(sample) >= _FEWEST_ROWS:
        is_integer[:] = (sample.y % 1 == 0).all(axis=0)
    usual = sample.take(np.flatnonzero(~are_strays(sample.x))) if options.are_bounded else sample
    support = Support.of(basis.kernel, usual.x, options.are_bounded, usual.groups, options.seed)
    if options.are_bounded:
        ranges = Ranges.of_embeddings(usual.x)
    else:
        ranges = Ranges.of_columns(sample.x, support.units)

    neighbours = None
    blend_shares = None
    if choice.neighbour_metric is not None:
        assert response.sample_values is not None
        known = replace(sample, y=response.sample_values)
        made = blended_neighbours(known, choice.neighbour_metric)
        if made is not None:
            neighbours, in_sample = made
            entries = (in_sample.data, positions[in_sample.indices], in_sample.indptr)
            blend_shares = sparse.csr_array(entries, (len(neighbours.x), len(rows)))

    assert choice.bandwidths is not None
    machine = ConditionalMachine(
        basis=basis,
        support=support,
        ranges=ranges,
        readout=readout.projected(projection).with_probes_mixed(),
        bandwidths=choice.bandwidths,
        margins=choice.margins,
        order=order,
        shares=shares,
        is_integer=is_integer,
        neighbours=neighbours,
    )
    training = None
    if not basis.is_exact:
        solve = partial(design.second_moments.solved, penalty=penalty)
        training = TrainingRows(rows, projection, solve, total_weight, blend_shares)
    error = basis.error(projection, sample.x)
    return ConditionalFit(machine, penalty / total_weight, error, training)
