"""What ``predict_distribution`` gives: the conditional distribution at each query."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask.utils import format_bytes

from kmedist.cluster.execution import compute, run
from kmedist.cluster.graphs import (
    add_task,
    add_value,
    array_of,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.cluster.planning import client_bytes
from kmedist.data.rows import Rows, check_finite, in_blocks, tiles
from kmedist.errors import OptionError, check_integer, check_seed, warn
from kmedist.kernels.weighted_sample import WeightedSample
from kmedist.model_selection.calibration import check_coverage
from kmedist.models.conditional.machine import Answers, ConditionalMachine
from kmedist.models.conditional.validation import COVERAGES, central_interval

_WEIGHTS_SIDE = 1024


class ConditionalDistributions:
    """The distribution of y at each of q queries. Each method is one pass over the queries, on the workers.

    Shapes are given for a y of one dimension. With k columns, a last axis of k is added to those marked *.
    ``outputs`` has the responses' names. Every method warns if some queries are far; ``diagnostics`` says which.
    """

    def __init__(
        self,
        machine: ConditionalMachine,
        x: Any,
        outputs: list[str],
        is_flat: bool,
        training: tuple[Rows, Any] | None,
    ) -> None:
        self._machine, self._x, self._is_flat, self._training = (
            machine,
            in_blocks(x),
            is_flat,
            training,
        )
        self.outputs, self._k = outputs, len(outputs)

    def _take(self, rows: np.ndarray) -> "ConditionalDistributions":
        return type(self)(
            self._machine, compute(self._x[rows]), self.outputs, self._is_flat, self._training
        )

    def __len__(self) -> int:
        return len(self._x)

    def __repr__(self) -> str:
        return f"ConditionalDistributions({len(self):,} queries, {self._k} response{'s' * (self._k > 1)})"

    def _over_queries(self, function: Callable[..., Answers], *arguments: np.ndarray) -> Answers:
        """``function(machine, x, *arguments)``. An argument has a row for each query, or one for all."""
        graph, name, bounds = graph_of(self._x), unique_name("queries"), row_bounds(self._x)
        shared, keys = add_value(graph, unique_name("machine"), self._machine), []
        for block, top in enumerate(bounds[:-1]):
            own = [each if len(each) == 1 else each[top : bounds[block + 1]] for each in arguments]
            if bounds[block + 1] > top:
                inputs = shared, row_key(self._x, block)
                keys.append(
                    add_task(
                        graph,
                        (name, block),
                        _in_tiles,
                        *inputs,
                        job=function,
                        arguments=own,
                        top=top,
                    )
                )
        return _joined(run(graph, keys, "Predicting"))

    def _apply(self, method: Callable[..., np.ndarray], *arguments: np.ndarray) -> np.ndarray:
        answers = self._over_queries(partial(_applied, method), *arguments)
        self._warn_of_far(answers)
        return answers.values

    def _warn_of_far(self, answers: Answers) -> None:
        n_far = answers.is_far.sum()
        n_unsupported = answers.is_unsupported.sum()
        if not n_far:
            return
        if not self._machine.readout.normalize:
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
        warn("far-query", f"{n_far:,} of the rows are far from the training data{outcome}.")

    @cached_property
    def _diagnosis(self) -> Answers:
        return self._over_queries(ConditionalMachine.diagnose)

    def _require_room(self, what: str, values_per_query: int, remedy: str) -> None:
        n_bytes = 8 * len(self) * values_per_query
        # The blocks and their concatenation exist side by side.
        if 2 * n_bytes > client_bytes():
            raise OptionError(
                f"{what} at {len(self):,} queries take {format_bytes(n_bytes)}, which does not fit in memory. {remedy}"
            )

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self._is_flat else values

    def _bounded(self, probabilities: np.ndarray) -> np.ndarray:
        return np.clip(probabilities, 0, 1) if self._machine.readout.normalize else probabilities

    def mean(self) -> np.ndarray:
        """(q,)*"""
        return self._shaped(self._apply(WeightedSample.mean))

    def cov(self) -> np.ndarray:
        """(q, k, k)"""
        remedy = "Use var(), or ask for fewer queries at a time."
        self._require_room(f"The covariances of {self._k:,} responses", self._k**2, remedy)
        return self._apply(WeightedSample.covariance)

    def var(self) -> np.ndarray:
        """(q,)*"""
        variances = self._apply(WeightedSample.variance)
        return self._shaped(
            np.maximum(variances, 0) if self._machine.readout.normalize else variances
        )

    def moment(self, k: int) -> np.ndarray:
        """E y^k, as (q,)*."""
        return self.expect(partial(_power, check_integer("A moment's order", k, 0)))

    def expect(self, f: Callable[[np.ndarray], Any]) -> np.ndarray:
        """E f(y), as (q, ...). ``f`` takes n responses, (n,)*, and gives (n, ...)."""
        return self._apply(
            partial(WeightedSample.expect, function=partial(_checked_call, f, self._is_flat))
        )

    def probability(self, low: Any = -np.inf, high: Any = np.inf) -> np.ndarray:
        """P(low ≤ y ≤ high), as (q,). Each end is a number*, or (q,)* for one at each query, and may be infinite."""
        low, high = np.broadcast_arrays(self._ends(low, "low"), self._ends(high, "high"))
        if (low > high).any():
            raise OptionError("low is above high. Swap them.")
        return self._bounded(
            self._apply(WeightedSample.probability, -self._widened(-low), self._widened(high))
        )

    def _widened(self, high: np.ndarray) -> np.ndarray:
        """A whole number owns all that rounds to it."""
        return np.where(self._machine.whole, np.floor(high) + 0.5 - 1e-9, high)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return self._shaped(np.where(self._machine.whole, values.round(), values))

    def _ends(self, given: Any, name: str) -> np.ndarray:
        values = _numbers(given, name)
        values = values[..., None] if self._k == 1 and values.ndim < 2 else values
        if (
            values.ndim > 2
            or values.shape[-1:] not in ((), (self._k,))
            or values.shape[:-1] not in ((), (1,), (len(self),))
        ):
            raise OptionError(
                f"{name} has shape {np.shape(given)}, for {len(self):,} queries and {self._k} response(s). "
                "Give one end for all the queries, or one for each."
            )
        return np.atleast_2d(values) * np.ones(self._k)

    def _at_points(
        self, method: Callable[..., np.ndarray], y: Any, adjusted: Any = np.asarray
    ) -> np.ndarray:
        values = _numbers(y, "y")
        values = values[..., None] if self._k == 1 and values.ndim < 3 else values
        if (
            not 0 < values.ndim <= 3
            or values.shape[-1] != self._k
            or values.shape[:-2] not in ((), (1,), (len(self),))
            or not values.size
        ):
            raise OptionError(
                f"y has shape {np.shape(y)}, for {len(self):,} queries and {self._k} response(s). "
                "Give one response, a list of them, or a list for each query."
            )
        found = self._apply(
            partial(_at_each, method), adjusted(values)[(None,) * (3 - values.ndim)]
        )
        return found[:, 0] if values.ndim == 1 else found

    def cdf(self, y: Any) -> np.ndarray:
        """P(response ≤ y): (q,) for one y*; (q, m) for (m,)*, or for (q, m)*, which gives each query its own."""
        return self._bounded(self._at_points(_below, y, self._widened))

    def pdf(self, y: Any) -> np.ndarray:
        """The density, smoothed by the model's ``bandwidth_``. Shapes are as for ``cdf``."""
        return self._at_points(
            partial(WeightedSample.density, bandwidths=self._machine.bandwidths), y
        )

    def quantile(self, qs: Any) -> np.ndarray:
        """(q, len(qs))*, or (q,)* for one number. Several responses each get their own."""
        levels = _numbers(qs, "qs")
        if levels.ndim > 1 or not levels.size or ((levels < 0) | (levels > 1)).any():
            raise OptionError(
                f"Quantiles are numbers from 0 to 1, as in [0.05, 0.5, 0.95], not {qs!r}."
            )
        found = self._rounded(self._apply(partial(WeightedSample.quantile, levels=levels.ravel())))
        return found if levels.ndim else found[:, 0]

    def interval(self, coverage: float = 0.9) -> np.ndarray:
        """Central intervals, as (q, 2) or (q, k, 2). A calibrated model widens or narrows them to cover that share."""
        margins, coverage = np.zeros(self._k), check_coverage(coverage)
        if self._machine.margins is not None:
            place = np.searchsorted(COVERAGES, coverage - 1e-12)
            margins = self._machine.margins[place] if place < len(COVERAGES) else margins + np.inf
            if np.isinf(margins).any():
                warn(
                    "few-bags",
                    f"Too few rows were held out to vouch for a coverage of {coverage:g}, so the intervals are "
                    "infinite. Ask for less, or use quantiles, which are not calibrated.",
                )
        found = self._apply(partial(_interval, coverage, margins))
        return found[:, 0] if self._is_flat else found

    def sample(self, n: int = 1, *, random_state: Any = 0) -> np.ndarray:
        """n draws for each query, as (q, n)*."""
        if not self._machine.readout.normalize:
            raise OptionError(
                "Raw weights are no distribution, so they cannot be sampled. Fit with normalize=True."
            )
        method = partial(_drawn, check_integer("n", n), check_seed(random_state))
        self._require_room(
            f"{n:,} draws", int(n) * self._k, "Draw fewer, or ask for fewer queries at a time."
        )
        return self._rounded(self._apply(method, np.arange(len(self))))

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """For each query, of the raw weights: ``weight_sum``; ``negative_mass``, as a share of their absolute sum;
        ``effective_size``, (Σw)² / Σw²; and ``far``, for a query that is far from the training data.
        """
        figures, far, _ = self._diagnosis
        return pd.DataFrame(
            figures, columns=["weight_sum", "negative_mass", "effective_size"]
        ).assign(far=far)

    def weights(self) -> da.Array:
        """The training rows' weights, as a lazy (q, n) array: divided by their sum if the model normalises, but
        with the negative ones left in. After detrending, they weigh the rows' residuals.
        """
        rows, inverse = self._training or (None, None)
        if self._machine.order is None and rows is None:
            raise OptionError(
                "A large model is stored without its training rows, which its weights need. Fit it again."
            )
        self._warn_of_far(self._diagnosis)
        x, name = in_row_blocks(self._x, _WEIGHTS_SIDE), unique_name("weights")
        others = (
            []
            if rows is None
            else [in_row_blocks(each, 4 * _WEIGHTS_SIDE) for each in (rows.x, rows.weights)]
        )
        graph, sizes = (
            graph_of(x, *others),
            others[0].chunks[0] if others else self._machine.shares.shape,
        )
        shared = add_value(graph, unique_name("machine"), (self._machine, inverse))
        for i, j in np.ndindex(x.numblocks[0], len(sizes)):
            add_task(
                graph,
                (name, i, j),
                _weights,
                shared,
                row_key(x, i),
                *(row_key(each, j) for each in others),
            )
        return array_of(graph, name, (x.chunks[0], sizes), np.float64)


def _numbers(given: Any, name: str) -> np.ndarray:
    try:
        values = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if np.isnan(values).any():
        raise OptionError(f"{name} must be numbers, without NaN, not {given!r}.")
    return values


def _in_tiles(
    machine: ConditionalMachine, x: np.ndarray, job: Any, arguments: list[np.ndarray], top: int
) -> Answers:
    check_finite(x, "X", top)
    arguments = [np.broadcast_to(each, (len(x), *each.shape[1:])) for each in arguments]
    return _joined(
        [
            job(machine, x[rows], *(each[rows] for each in arguments))
            for rows in tiles(len(x), machine.width)
        ]
    )


def _joined(parts: list[Answers]) -> Answers:
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))


def _applied(
    method: Any, machine: ConditionalMachine, x: np.ndarray, *arguments: np.ndarray
) -> Answers:
    return machine.apply(x, method, *arguments)


def _power(k: int, y: np.ndarray) -> np.ndarray:
    return y**k


def _checked_call(f: Any, is_flat: bool, y: np.ndarray) -> np.ndarray:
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


def _at_each(method: Any, sample: WeightedSample, points: np.ndarray) -> np.ndarray:
    return np.stack([method(sample, points[:, j]) for j in range(points.shape[1])], axis=1)


def _below(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
    return sample.probability(np.full(y.shape, -np.inf), y)


def _interval(coverage: float, margins: np.ndarray, sample: WeightedSample) -> np.ndarray:
    low, high = (each[:, 0] for each in central_interval(sample, np.array([coverage])))
    margins = np.maximum(margins, (low - high) / 2)
    return np.stack([low - margins, np.maximum(high + margins, low - margins)], axis=-1)


def _drawn(n: int, seed: int, sample: WeightedSample, positions: np.ndarray) -> np.ndarray:
    """A query's draws depend on its position alone."""
    rng = np.random.Generator(np.random.PCG64(seed).advance(int(positions[0]) * n))
    return sample.sample(
        rng.random((positions[-1] - positions[0] + 1, n))[positions - positions[0]]
    )


def _weights(shared: Any, x: np.ndarray, *training: np.ndarray) -> np.ndarray:
    machine, inverse = shared
    check_finite(x, "a block of X", 0)
    values, readout = machine.basis(x), machine.readout
    if training:
        weights, marginal = (
            values @ inverse[0] @ (machine.basis(training[0]).T * training[1]),
            training[1] / inverse[1],
        )
    else:
        weights, marginal = np.zeros((len(x), len(machine.shares))), machine.shares
        weights[:, machine.order] = values @ readout.coef
    if not readout.normalize:
        return weights
    figures, _, far = machine.diagnose(x)
    sums = figures[:, 0]
    return np.where(far[:, None], marginal, weights / np.where(far, 1, sums)[:, None])
