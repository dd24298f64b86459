"""The warning that new bags, together or singly, are unlike those that a model learned from."""

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from kmedist.data import Collection
from kmedist.errors import listing, warn
from kmedist.inspection.novelty import MIN_GROUPS, Oddities, Reference, ordinary_limit

# The chance of a false alarm from the count of novel bags, and from the columns' means and spreads.
_COUNT_LEVEL = 0.001
_MOVE_LEVEL = 0.002
# A mean that moved by so many of the points' deviations would do harm, and needs less proof.
_LARGE_MOVE = 0.5
_LARGE_MOVE_LEVEL = 0.04
# However many bags there are, less than these is no cause for alarm: the share that is novel, and
# the move of a mean, in deviations between bags.
_LEAST_NOVEL_SHARE = 0.25
_LEAST_MOVE = 0.5
# A far bag has at least this many times the largest held-out oddity, and at least this reach.
_FAR_FACTOR = 3.0
_FAR_REACH = 2.0
_HEAVY = 1e3
# A larger offset, in deviations between bags, would drag the classes' shares with it.
_MOST_EXPLAINED = 10.0
_MOST_NAMED = 5


def warn_of_shift(
    reference: Reference,
    data: Collection,
    oddities: Oddities,
    pvalues: np.ndarray,
    trust: np.ndarray,
) -> None:
    """Warn if too many bags are novel, a column's mean has moved, or any bag lies far outside."""
    if reference.n_groups < 2:
        return
    names = data.columns or [f"column {i}" for i in range(data.n_columns)]
    n_groups = _count_groups(reference, data.groups, len(data))
    moves, is_moved = _moves(reference, oddities, data)
    is_far = _is_far(reference, oddities)
    level = reference.novel_level
    is_novel = reference.are_novel(pvalues)
    are_many_novel = _exceeds_chance(is_novel.mean(), n_groups, level, reference.n_groups)

    findings = []
    if are_many_novel:
        findings.append(
            f"{is_novel.sum():,} of {len(data):,} are novel, where {level:.0%} would be by chance."
        )
    if are_many_novel and not is_moved.any():
        moves = _offsets(reference, oddities)
        is_moved = np.abs(moves) >= 1
    if is_moved.any():
        findings.append(_moves_text(reference, moves, is_moved, list(names)))
    if is_far.any():
        findings.append(_far_text(data, oddities, is_far, list(names)))
    if not findings:
        return
    if oddities.columns is None:
        findings.append("To name the columns, fit and predict from the bags themselves.")
    if n_doubted := np.count_nonzero(trust < 1):
        findings.append(
            f"For {n_doubted:,} of them, any probabilities have moved to the classes' shares, and "
            "any intervals are wider."
        )
    warn(
        "shift",
        f"The new bags are unlike the training bags. {' '.join(findings)} Check units, transforms "
        "and batches; novelty has a p-value for each bag.",
    )


def _count_groups(reference: Reference, groups: np.ndarray | None, n_bags: int) -> float:
    """How many of some new bags are independent. Without groups, as many as in training."""
    if groups is not None:
        return len(pd.unique(groups))
    return max(1.0, n_bags * reference.n_groups / len(reference.groups))


def _exceeds_chance(share: float, n_groups: float, level: float, n_known: int) -> bool:
    """Whether too large a share is novel. The p-values share a reference, so vary together."""
    if share < _LEAST_NOVEL_SHARE:
        return False
    n_trials = round(min(n_groups, 1000))
    n_beyond = int(level * (n_known + 1) + 1e-9)
    count = stats.betabinom(n_trials, n_beyond, n_known + 1 - n_beyond)
    return bool(count.sf(round(share * n_trials) - 1) < _COUNT_LEVEL)


def _offsets(reference: Reference, oddities: Oddities) -> np.ndarray:
    """How far each descriptor's mean lies from the training bags', in deviations between bags."""
    if oddities.sample is None or reference.scales is None:
        return np.zeros(0)
    means = oddities.sample.mean(axis=0, dtype=np.float64)
    return (means - reference.scales.center) / reference.scales.between


def _moves(
    reference: Reference, oddities: Oddities, data: Collection
) -> tuple[np.ndarray, np.ndarray]:
    """How far each descriptor's mean lies from that of the nearest mix of the training classes, in
    deviations between bags; and whether that is more than chance.
    """
    if oddities.sample is None or reference.scales is None:
        return np.zeros(0), np.zeros(0, bool)
    sample = oddities.sample.astype(np.float64)
    _, between, points, class_offsets = reference.scales
    moves = _beyond_mixes(_offsets(reference, oddities), class_offsets)
    excess = moves * between
    groups = None if data.groups is None else data.groups[oddities.sampled_rows]
    n_new = _count_groups(reference, groups, len(sample))
    n_known = reference.n_groups
    if min(n_new, n_known) < MIN_GROUPS:
        return moves, np.zeros(len(moves), bool)
    # A few outliers widen the new bags' own spread, and so do not pass for a move of all.
    new_spread = np.maximum(sample.std(axis=0), between / 2)
    errors = np.sqrt(between**2 / (n_known - 1) + new_spread**2 / (n_new - 1))
    pvalues = 2 * special.stdtr(n_known + n_new - 2, -np.abs(excess) / errors)
    n_columns = len(moves) // 2
    is_large = (np.arange(len(moves)) < n_columns) & (np.abs(excess) >= _LARGE_MOVE * points)
    levels = np.where(is_large, _LARGE_MOVE_LEVEL / n_columns, _MOVE_LEVEL / len(moves))
    return moves, (pvalues < levels) & (np.abs(moves) >= _LEAST_MOVE)


def _beyond_mixes(offset: np.ndarray, class_offsets: np.ndarray) -> np.ndarray:
    """What is left of a cohort's offset once the classes' shares are chosen to explain it."""
    # A heavy last row makes the shares sum to 1.
    matrix = np.vstack([class_offsets.T, np.full(len(class_offsets), _HEAVY)])
    bounded = np.clip(offset, -_MOST_EXPLAINED, _MOST_EXPLAINED)
    shares, _ = optimize.nnls(matrix, np.r_[bounded, _HEAVY], maxiter=100 * len(class_offsets))
    return offset - shares @ class_offsets


def _is_far(reference: Reference, oddities: Oddities) -> np.ndarray:
    if reference.n_groups < MIN_GROUPS:
        return np.zeros(len(oddities.distances), bool)
    if oddities.columns is None:
        return oddities.distances > _far_limit(reference.held_out[:, 0])
    return oddities.columns[:, 1] > max(_FAR_REACH, _far_limit(reference.held_out[:, 2]))


def _far_limit(held_out: np.ndarray) -> float:
    """A multiple of the largest ordinary oddity, which grows with the weight of their tail."""
    largest = ordinary_limit(held_out)
    typical = np.median(held_out)
    return largest * max(_FAR_FACTOR, largest / typical if typical else 0)


def _moves_text(
    reference: Reference, moves: np.ndarray, is_moved: np.ndarray, names: list[str]
) -> str:
    """The columns that moved most, each by its mean or else by its spread."""
    scales = reference.scales
    assert scales is not None
    in_points = moves * scales.between / scales.points
    phrases: dict[str, str] = {}
    for position in np.argsort(-np.abs(in_points) * is_moved, kind="stable")[: is_moved.sum()]:
        is_spread, column = divmod(position, len(names))
        words = ("narrower", "wider") if is_spread else ("lower", "higher")
        amount = f"{abs(in_points[position]):.2g}" if abs(in_points[position]) < 100 else "over 100"
        phrase = f"{names[column]!r} is {words[int(moves[position] > 0)]} by {amount}"
        phrases.setdefault(names[column], phrase)
    shown = list(phrases.values())[:_MOST_NAMED]
    if len(phrases) > _MOST_NAMED:
        shown.append(f"and {len(phrases) - _MOST_NAMED:,} more columns moved")
    return f"In the points' standard deviations, {', '.join(shown)}."


def _far_text(data: Collection, oddities: Oddities, is_far: np.ndarray, names: list[str]) -> str:
    subject = "Bag {} lies" if is_far.sum() == 1 else "Bags {} lie"
    text = f"{subject.format(listing(data.table.lazy_ids[is_far], 3))} far outside everything seen"
    if oddities.columns is None:
        return f"{text}."
    positions = pd.unique(oddities.columns[is_far, 2].astype(np.int64) % len(names))
    return f"{text}, in {listing([names[position] for position in positions], _MOST_NAMED)}."
