"""Forward folds, each of which tests later cut-offs than any that it trains on."""

import numpy as np
import pandas as pd

from kmedist.data.collection import Collection
from kmedist.data.timeline import BagTimes, Timeline, bag_times
from kmedist.data.timing import parse_span
from kmedist.errors import DataError, OptionError
from kmedist.learn.splits.repeats import UNTESTED, Labelled, Repeat

FORWARD = "forward"
# Of more cut-offs than this, neighbours are tested together. The first run only trains.
_MAX_RUNS = 6


def has_several_cutoffs(data: Collection) -> bool:
    times = bag_times(data) if "cutoff" in (data.recipe or {}) else None
    return times is not None and bool(np.ptp(times.values))


def forward_repeat(labelled: Labelled, gap: object) -> Repeat:
    """Test each run of cut-offs, by a model of those that lie at least ``gap`` before it."""
    times = bag_times(labelled.bags)
    if times is None or not np.ptp(times.values):
        raise OptionError(
            "Forward folds need bags at several times. Read them with a label table that has a "
            "column of cut-offs (--cutoff), or with window= (--window)."
        )
    values = times.values
    width = 0.0 if gap is None else parse_span("gap", gap, times.are_dates)
    steps = pd.factorize(values, sort=True)[0]
    runs = steps if steps.max() < _MAX_RUNS else Timeline(0 * steps, steps).runs(_MAX_RUNS)
    folds = np.full(len(values), UNTESTED)
    trains: list[np.ndarray] = []
    firsts = []
    for run in range(1, runs.max() + 1):
        tested = np.flatnonzero(runs == run)
        first = tested[values[tested].argmin()]
        train = np.flatnonzero((runs < run) & (_waits(times, first) >= width))
        if labelled.outcome.can_learn_from(train):
            folds[tested] = len(trains)
            trains.append(train)
            firsts.append(first)
    if not trains:
        labelled.outcome.check_training(np.flatnonzero(runs < runs.max()), times.names[first])
        raise DataError(
            "No cut-off has enough bags, of every class, that lie early enough to train on. Give a "
            "shorter gap (--gap) or more cut-offs; or a number of folds, which mix the times."
        )
    return Repeat(folds, trains, times.names[firsts])


def _waits(times: BagTimes, bag: int) -> np.ndarray:
    """Measure how long before one bag each of them lies, without the error of rounding."""
    waits = times.values[bag] - times.values
    return waits + 1e-12 * np.abs(times.values).max()


def goes_forward(data: Collection, repeats: list[Repeat]) -> bool:
    """Say whether every split tests only bags that are later than all that it trains on."""
    times = bag_times(data)
    return times is not None and all(
        len(train) > 0 and times.values[train].max() < times.values[test].min()
        for repeat in repeats
        for train, test in zip(repeat.trains, repeat.tests, strict=True)
    )
