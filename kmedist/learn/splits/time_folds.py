"""Folds for windows of series: runs of time with a gap beside each, whole series, or both."""

from collections.abc import Iterator

import numpy as np

from kmedist.data.timeline import Timeline, timeline_of
from kmedist.errors import DataError, warn
from kmedist.learn.outcomes.metrics import are_pooled
from kmedist.learn.splits.dependence import Dependence, label_memory
from kmedist.learn.splits.folds import assign_folds
from kmedist.learn.splits.repeats import UNTESTED, Labelled, Repeat

# The gap on each side of a run is as long as the label's memory, up to this share of the time.
MAX_GAP_SHARE = 0.05
# One side of a run is enough to train on if it has this share of the bags on both sides.
MIN_SIDE_SHARE = 0.25


def repeat_in_time(
    labelled: Labelled, dependence: Dependence, n_folds: int, turn: float, seed: int
) -> Repeat:
    """Hold out windows as their ``dependence`` asks, with the cuts moved by ``turn`` of a run."""
    for repeat in _candidates(labelled, dependence, n_folds, turn, seed):
        if not all(map(labelled.outcome.can_learn_from, repeat.trains)):
            continue
        if 2 * len(repeat.tested) < len(labelled.bags) or not labelled.outcome.can_learn_from(
            repeat.tested
        ):
            continue
        if len(repeat.trains) < n_folds and len(repeat.tested) == len(labelled.bags):
            count = len(repeat.trains)
            warn("fewer-folds", f"There are few windows or series, so there are {count} folds.")
        return repeat
    raise DataError(
        "These bags are windows of time, which are held out in runs, and by whole groups. That "
        "leaves too few to train on, or none of some class: what happens in only one run cannot "
        "be told from the passing of time. Give more folds, or a column of folds (--folds)."
    )


def _candidates(
    labelled: Labelled, dependence: Dependence, n_folds: int, turn: float, seed: int
) -> Iterator[Repeat]:
    """Give the strictest splits first, and then those that leave more to train on."""
    timeline = dependence.timeline or timeline_of(labelled.bags)
    assert timeline is not None
    nothing = np.zeros(len(labelled.bags), np.int64)
    series_blocks = []
    if dependence.series is not None:
        blocks = assign_folds(labelled.outcome.strata, dependence.series, n_folds, seed)
        if dependence.timeline is None:
            yield _crossed(timeline, nothing, blocks, 0)
        else:
            series_blocks.append(blocks)
    # A user's groups are never divided, but a class that only one series has can still be learned.
    if dependence.series is None or labelled.bags.groups is None:
        series_blocks.append(nothing)

    shift = int(turn * timeline.n_steps / n_folds)
    runs = Timeline(timeline.series, (timeline.steps + shift) % timeline.n_steps).runs(n_folds)
    memory = label_memory(timeline, labelled.outcome.labels)
    gap = min(memory, int(MAX_GAP_SHARE * timeline.n_steps))
    for blocks in series_blocks:
        repeat = _crossed(timeline, runs, blocks, gap)
        if memory > gap > 0:
            one_sided = _one_sided(repeat, timeline, labelled)
            # With the label's only switch untested, all that is left to tell is early from late.
            if len(one_sided.trains) == len(repeat.trains) or _has_mixed_folds(one_sided, labelled):
                yield one_sided
        yield repeat
        yield _crossed(timeline, runs, blocks, 0)


def _crossed(timeline: Timeline, runs: np.ndarray, blocks: np.ndarray, gap: int) -> Repeat:
    """Test each run of time in each block of series, and train on the other runs of the others.

    If there is only one run, or one block, it is not held out.
    """
    crossings = runs * (blocks.max() + 1) + blocks
    _, firsts, folds = np.unique(crossings, return_index=True, return_inverse=True)
    trains = []
    for fold, bag in enumerate(firsts):
        is_trained = folds != fold
        if np.ptp(runs):
            is_trained &= _steps_from(timeline, runs == runs[bag]) > gap
        if np.ptp(blocks):
            is_trained &= blocks != blocks[bag]
        trains.append(np.flatnonzero(is_trained))
    return Repeat(folds, trains, np.arange(len(trains)))


def _steps_from(timeline: Timeline, is_tested: np.ndarray) -> np.ndarray:
    """Give each bag's distance in steps from the nearest of some bags."""
    tested = np.r_[-np.inf, np.unique(timeline.steps[is_tested]), np.inf]
    after = np.searchsorted(tested, timeline.steps)
    return np.minimum(tested[after] - timeline.steps, timeline.steps - tested[after - 1])


def _has_mixed_folds(repeat: Repeat, labelled: Labelled) -> bool:
    rows = repeat.tested
    return len(rows) > 0 and not are_pooled(labelled.outcome.labels[rows], repeat.folds[rows])


def _one_sided(repeat: Repeat, timeline: Timeline, labelled: Labelled) -> Repeat:
    """Train each fold only on the bags before it, or only on those after it, whichever are more.

    A model that sees both sides of a run can bridge it, with any column that drifts. A fold is left
    untested if neither side can be learned from.
    """
    folds = np.full(len(repeat.folds), UNTESTED)
    trains: list[np.ndarray] = []
    for fold, rows in enumerate(repeat.trains):
        is_tested = repeat.folds == fold
        is_before = timeline.steps[rows] < timeline.steps[is_tested].min()
        sides = [
            side
            for side in (rows[is_before], rows[~is_before])
            if len(side) >= MIN_SIDE_SHARE * len(rows) and labelled.outcome.can_learn_from(side)
        ]
        if sides:
            folds[is_tested] = len(trains)
            trains.append(max(sides, key=len))
    return Repeat(folds, trains, np.arange(len(trains)))
