"""The result of ``predict_distribution``, and the pass over the queries behind its methods."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.compute.execution import compute
from kmedist.compute.graphs import add_task, add_value, graph_of, row_bounds, row_key, unique_name
from kmedist.compute.progress import Stage
from kmedist.conditional.machine import COVERAGES, Answers, ConditionalMachine
from kmedist.conditional.readout import Statistic, central_interval
from kmedist.conditional.weights import TrainingRows, lazy_weights
from kmedist.data.checks import check_finite
from kmedist.data.rows import in_blocks, tiles
from kmedist.errors import OptionError, check_integer, check_seed, warn
from kmedist.kernels.memory import require_memory
from kmedist.kernels.weighted_sample import WeightedSample
from kmedist.learn.outcomes.conformal import check_coverage
from kmedist.store.checkpoints import resumable_rows
from kmedist.typing import Array, Seed

_PREDICTING = Stage("Predicting", is_long=True)


class ConditionalDistributions:
    """The distribution of y at each of q queries.

    Each method is one pass over the queries, on the workers. Every method warns if some queries are
    far from the training data, and ``diagnostics`` says which.

    Shapes are given for a y of one dimension. If y has k columns, those marked * gain a last axis
    of k.

    Attributes
    ----------
    outputs : list of str
        The responses' names.
    """

    def __init__(
        self,
        machine: ConditionalMachine,
        x: Array,
        outputs: list[str],
        is_flat: bool,
        training: TrainingRows | None,
    ) -> None:
        self.outputs = outputs
        self._machine = machine
        self._x = in_blocks(x)
        self._is_flat = is_flat
        self._training = training
        self._n_responses = len(outputs)
        self._is_normalized = machine.readout.normalize

    def __len__(self) -> int:
        return len(self._x)

    def __repr__(self) -> str:
        noun = "responses" if self._n_responses > 1 else "response"
        return f"ConditionalDistributions({len(self):,} queries, {self._n_responses} {noun})"

    @property
    def bandwidths(self) -> np.ndarray:
        """The width of the Gaussians that smooth each response's density, as (k,)."""
        return self._machine.bandwidths

    def mean(self) -> np.ndarray:
        """Compute the means, as (q,)*."""
        return self._drop_response_axis(self._apply(WeightedSample.mean))

    def cov(self) -> np.ndarray:
        """Compute the responses' covariance matrices, as (q, k, k)."""
        k = self._n_responses
        remedy = "Use var(), or ask for fewer queries at a time."
        self._require_memory(f"The covariances of {k:,} responses", k**2, remedy)
        return self._apply(WeightedSample.covariance)

    def var(self) -> np.ndarray:
        """Compute the variances, as (q,)*."""
        variances = self._apply(WeightedSample.variance)
        if self._is_normalized:
            variances = np.maximum(variances, 0)
        return self._drop_response_axis(variances)

    def moment(self, k: int) -> np.ndarray:
        """Compute the raw moments E y^k, as (q,)*."""
        return self.expect(partial(_power, check_integer("A moment's order", k, 0)))

    def expect(self, f: Callable[[np.ndarray], ArrayLike]) -> np.ndarray:
        """Compute E f(y), as (q, ...). ``f`` takes n responses, (n,)*, and gives (n, ...)."""
        function = partial(_checked_call, f, self._is_flat)
        return self._apply(partial(WeightedSample.expect, function=function))

    def probability(self, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> np.ndarray:
        """Compute P(low ≤ y ≤ high), as (q,).

        Each end is a number*, or (q,)* to give each query its own. Ends may be infinite.
        """
        lows, highs = np.broadcast_arrays(self._as_ends(low, "low"), self._as_ends(high, "high"))
        if (lows > highs).any():
            raise OptionError("low is above high. Swap them.")
        lows = -self._widen_upper_ends(-lows)
        highs = self._widen_upper_ends(highs)
        return self._clip_probabilities(self._apply(WeightedSample.probability, lows, highs))

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Compute P(response ≤ y).

        One y* gives (q,). A list of m, as (m,)*, gives (q, m). So does (q, m)*, which gives each
        query its own list.
        """
        points = self._widen_upper_ends(self._as_points(y))
        return self._clip_probabilities(self._apply_at(points, _probability_below))

    def pdf(self, y: ArrayLike) -> np.ndarray:
        """Compute the density, smoothed by ``bandwidths``. Shapes are as for ``cdf``."""
        density = partial(WeightedSample.density, bandwidths=self._machine.bandwidths)
        return self._apply_at(self._as_points(y), density)

    def quantile(self, qs: ArrayLike) -> np.ndarray:
        """Compute the quantiles at levels ``qs``, as (q, len(qs))*, or as (q,)* for one level.

        With several responses, each gets its own quantiles.
        """
        levels = _as_floats(qs, "qs")
        if levels.ndim > 1 or not levels.size or ((levels < 0) | (levels > 1)).any():
            raise OptionError(
                f"Quantiles are numbers from 0 to 1, as in [0.05, 0.5, 0.95], not {qs!r}."
            )
        quantiles = self._apply(partial(WeightedSample.quantile, levels=levels.ravel()))
        quantiles = self._drop_response_axis(self._round_integers(quantiles))
        return quantiles if levels.ndim else quantiles[:, 0]

    def interval(self, coverage: float = 0.9) -> np.ndarray:
        """Compute central intervals, as (q, 2), or as (q, k, 2) for k responses.

        A calibrated model widens or narrows them to cover the share ``coverage``. They run from −∞
        to ∞ at a far query, and at every query if the training rows were too few to vouch for the
        coverage.
        """
        coverage = check_coverage(coverage)
        margins = self._margins(coverage)
        if np.isinf(margins).any():
            warn(
                "few-bags",
                f"Too few rows or groups can vouch for a coverage of {coverage:g}, so the "
                "intervals are infinite. Ask for less, or use quantiles, which are not calibrated.",
            )
        intervals, is_far, _ = self._answer(partial(_interval, coverage, margins))
        if self._machine.guards_far_queries:
            # No held-out row was like these, so calibration says nothing of them.
            intervals = np.where(is_far[:, None, None], [-np.inf, np.inf], intervals)
        return intervals[:, 0] if self._is_flat else intervals

    def sample(self, n: int = 1, *, random_state: Seed = 0) -> np.ndarray:
        """Draw n responses at each query, as (q, n)*."""
        if not self._is_normalized:
            raise OptionError(
                "Raw weights are no distribution, so they cannot be sampled. "
                "Fit with normalize=True."
            )
        n = check_integer("n", n)
        draws = partial(_draws, n, check_seed(random_state))
        remedy = "Draw fewer, or ask for fewer queries at a time."
        self._require_memory(f"{n:,} draws", n * self._n_responses, remedy)
        return self._drop_response_axis(
            self._round_integers(self._apply(draws, np.arange(len(self))))
        )

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """A table that describes each query's raw weights.

        Its columns are ``weight_sum``; ``negative_mass``, as a share of the weights' absolute sum;
        ``effective_size``, (Σw)² / Σw²; and ``far``, which marks a query that is far from the
        training data.
        """
        columns = ["weight_sum", "negative_mass", "effective_size"]
        figures = pd.DataFrame(self._diagnosis.values, columns=columns)
        return figures.assign(far=self._diagnosis.is_far)

    def weights(self) -> da.Array:
        """Give the training rows' weights, as a lazy (q, n) array.

        They are divided by their sum if the model normalises, but the negative ones are left in.
        After detrending, they weigh the rows' residuals. A model that was loaded has them only on
        the exact kernel.
        """
        if self._machine.order is None and self._training is None:
            raise OptionError(
                "A model is stored without its training rows, which its weights need. "
                "Fit it again; with features='exact', its store keeps them."
            )
        self._warn_of_far(self._diagnosis)
        return lazy_weights(self._machine, self._x, self._training)

    def take(self, rows: np.ndarray) -> "ConditionalDistributions":
        """Give the distributions at the queries whose positions are ``rows``."""
        x = compute(self._x[rows])
        return type(self)(self._machine, x, self.outputs, self._is_flat, self._training)

    @cached_property
    def _diagnosis(self) -> Answers:
        return _answer_queries(self._machine, self._x, ConditionalMachine.diagnose)

    def _apply(self, statistic: Statistic, *arguments: np.ndarray) -> np.ndarray:
        """Compute a statistic at each query. An argument has a row for each, or one for all."""
        return self._answer(statistic, *arguments).values

    def _answer(self, statistic: Statistic, *arguments: np.ndarray) -> Answers:
        """Compute a statistic as ``_apply`` does, along with which queries are far."""
        answer = partial(ConditionalMachine.apply, statistic=statistic)
        answers = _answer_queries(self._machine, self._x, answer, arguments)
        self._warn_of_far(answers)
        return answers

    def _apply_at(self, points: np.ndarray, statistic: Statistic) -> np.ndarray:
        """Compute ``statistic(sample, point)`` at every query, for each of ``_as_points``."""
        answers = self._apply(partial(_at_each_point, statistic), np.array(points, ndmin=3))
        return answers[:, 0] if points.ndim == 1 else answers

    def _warn_of_far(self, answers: Answers) -> None:
        n_far = answers.is_far.sum()
        n_unsupported = answers.is_unsupported.sum()
        if not n_far:
            return
        if not self._is_normalized:
            outcome = ", and their answers may be wrong"
        elif n_unsupported == n_far:
            outcome = ", and get its marginal distribution"
        elif not n_unsupported:
            outcome = ", and their answers are extrapolated, so may be wrong"
        else:
            outcome = (
                f": {n_unsupported:,} get its marginal distribution, "
                "and the others' answers are extrapolated, so may be wrong"
            )
        message = f"{n_far:,} of the rows are far from the training data{outcome}."
        if self._machine.guards_far_queries:
            message += " Their intervals are infinite."
        warn("far-query", message)

    def _require_memory(self, what: str, values_per_query: int, remedy: str) -> None:
        # The blocks and their concatenation exist side by side.
        n_bytes = 2 * 8 * len(self) * values_per_query
        require_memory(n_bytes, f"{what} at {len(self):,} queries", remedy)

    def _margins(self, coverage: float) -> np.ndarray:
        """Look up what calibration adds to both ends of each response's interval, as (k,)."""
        if self._machine.margins is None:
            return np.zeros(self._n_responses)
        place = np.searchsorted(COVERAGES, coverage - 1e-12)
        if place == len(COVERAGES):
            return np.full(self._n_responses, np.inf)
        return self._machine.margins[place]

    def _drop_response_axis(self, values: np.ndarray) -> np.ndarray:
        """Remove the last axis, that of the responses, if y had one dimension."""
        return values[..., 0] if self._is_flat else values

    def _clip_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        return np.clip(probabilities, 0, 1) if self._is_normalized else probabilities

    def _round_integers(self, values: np.ndarray) -> np.ndarray:
        return np.where(self._machine.is_integer, values.round(), values)

    def _widen_upper_ends(self, highs: np.ndarray) -> np.ndarray:
        """Move upper ends so that an integer response's values own all that rounds to them."""
        return np.where(self._machine.is_integer, np.floor(highs) + 0.5 - 1e-9, highs)

    def _as_ends(self, ends: ArrayLike, name: str) -> np.ndarray:
        """Check one end of a range of responses, and shape it as (1, k) or (q, k)."""
        k = self._n_responses
        values = _as_floats(ends, name)
        if k == 1 and values.ndim < 2:
            values = values[..., None]
        if values.shape not in ((), (k,), (1, k), (len(self), k)):
            raise OptionError(
                f"{name} has shape {np.shape(ends)}, for {len(self):,} queries and {k} "
                "response(s). Give one end for all the queries, or one for each."
            )
        return np.atleast_2d(values) * np.ones(k)

    def _as_points(self, y: ArrayLike) -> np.ndarray:
        """Check values of the responses, and shape them as (k,), (m, k), (1, m, k) or (q, m, k)."""
        k = self._n_responses
        values = _as_floats(y, "y")
        if k == 1 and values.ndim < 3:
            values = values[..., None]
        suits_responses = values.shape[-1:] == (k,)
        suits_queries = values.shape[:-2] in ((), (1,), (len(self),))
        if not (values.size and suits_responses and suits_queries):
            raise OptionError(
                f"y has shape {np.shape(y)}, for {len(self):,} queries and {k} response(s). "
                "Give one response, a list of them, or a list for each query."
            )
        return values


def _as_floats(numbers: ArrayLike, name: str) -> np.ndarray:
    try:
        values = np.asarray(numbers, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if np.isnan(values).any():
        raise OptionError(f"{name} must be numbers, without NaN, not {numbers!r}.")
    return values


def _power(k: int, y: np.ndarray) -> np.ndarray:
    return y**k


def _checked_call(f: Callable[[np.ndarray], ArrayLike], is_flat: bool, y: np.ndarray) -> np.ndarray:
    """Call a user's function on a copy of (n, k) responses, in the shape that y had."""
    try:
        values = np.asarray(f(np.array(y[:, 0] if is_flat else y)), np.float64)
    except TypeError as error:
        raise OptionError(
            f"f must take an array of responses, as NumPy's functions do: {error}"
        ) from error
    if values.shape[:1] != (len(y),):
        raise OptionError(
            f"f gave shape {values.shape} for {len(y):,} responses. It must give a value for each."
        )
    return values


def _at_each_point(statistic: Statistic, sample: WeightedSample, points: np.ndarray) -> np.ndarray:
    return np.stack([statistic(sample, points[:, j]) for j in range(points.shape[1])], axis=1)


def _probability_below(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
    return sample.probability(np.full(y.shape, -np.inf), y)


def _interval(coverage: float, margins: np.ndarray, sample: WeightedSample) -> np.ndarray:
    """Compute central intervals, as (q, k, 2), with the (k,) margins added at both ends.

    A negative margin narrows an interval to a point at most.
    """
    low, high = (ends[:, 0] for ends in central_interval(sample, np.array([coverage])))
    margins = np.maximum(margins, (low - high) / 2)
    return np.stack([low - margins, np.maximum(high + margins, low - margins)], axis=-1)


def _draws(n: int, seed: int, sample: WeightedSample, positions: np.ndarray) -> np.ndarray:
    """Draw n responses for each query, from random numbers that depend only on its position.

    ``positions`` must rise. The draws are then the same however the queries are cut into blocks.
    """
    first = int(positions[0])
    rng = np.random.Generator(np.random.PCG64(seed).advance(first * n))
    uniforms = rng.random((positions[-1] - first + 1, n))
    return sample.sample(uniforms[positions - first])


def _answer_queries(
    machine: ConditionalMachine,
    x: da.Array,
    answer: Callable[..., Answers],
    arguments: Sequence[np.ndarray] = (),
) -> Answers:
    """Compute ``answer(machine, queries, *arguments)`` for the (q, d) queries, block by block.

    An argument has a row for each query, or one row for all. A job that keeps checkpoints resumes.
    """
    graph = graph_of(x)
    name = unique_name("queries")
    shared = add_value(graph, unique_name("machine"), machine)
    keys = []
    for block, (start, stop) in enumerate(pairwise(row_bounds(x))):
        if stop == start:
            continue
        sliced = [values if len(values) == 1 else values[start:stop] for values in arguments]
        key = add_task(
            graph,
            (name, block),
            _answer_block,
            shared,
            row_key(x, block),
            answer=answer,
            arguments=sliced,
            first_row=start,
        )
        keys.append(key)
    job = (answer, arguments, x.chunks)
    runs = resumable_rows(graph, keys, _PREDICTING, lambda: (machine.header(), job))
    return _joined([Answers(*arrays) for arrays in runs])


def _answer_block(
    machine: ConditionalMachine,
    x: np.ndarray,
    answer: Callable[..., Answers],
    arguments: list[np.ndarray],
    first_row: int,
) -> Answers:
    """Answer one block of queries, in tiles that bound the memory."""
    check_finite(x, "X", first_row)
    arguments = [np.broadcast_to(values, (len(x), *values.shape[1:])) for values in arguments]
    parts = [
        answer(machine, x[rows], *(values[rows] for values in arguments))
        for rows in tiles(len(x), machine.width)
    ]
    return _joined(parts)


def _joined(parts: list[Answers]) -> Answers:
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))
