"""The warning that new bags, together or singly, are unlike those that a model learned from."""

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from kmedist.data import Collection
from kmedist.errors import listing, warn
from kmedist.learn.novelty import MIN_NOVELTY_GROUPS, Nonconformity, NoveltyModel, ordinary_limit

# The chance of a false alarm from the count of novel bags, and from the columns' means and spreads.
_COUNT_LEVEL = 0.001
_MOVE_LEVEL = 0.002
# A mean that moved by so many of the points' deviations would do harm, and needs less proof.
_LARGE_MOVE = 0.5
_LARGE_MOVE_LEVEL = 0.04
# However many bags there are, less than these is no cause for alarm: the share that is novel, and
# the move of a mean, in deviations between bags.
_MIN_NOVEL_SHARE = 0.25
_MIN_MOVE = 0.5
# A far bag has at least this many times the largest held-out score, and at least this reach.
_FAR_FACTOR = 3.0
_FAR_REACH = 2.0
_HEAVY = 1e3
# A larger offset, in deviations between bags, would drag the classes' shares with it.
_MAX_EXPLAINED = 10.0
_MAX_NAMED = 5


def warn_of_shift(
    model: NoveltyModel,
    data: Collection,
    found: Nonconformity,
    pvalues: np.ndarray,
    trust: np.ndarray,
) -> None:
    """Warn if too many bags are novel, a column's mean has moved, or any bag lies far outside."""
    if model.n_groups < 2:
        return
    names = data.columns or [f"column {i}" for i in range(data.n_columns)]
    n_groups = _count_groups(model, data.groups, len(data))
    moves, is_moved = _moves(model, found, data)
    is_far = _is_far(model, found)
    level = model.novel_level
    is_novel = model.are_novel(pvalues)
    are_many_novel = _exceeds_chance(is_novel.mean(), n_groups, level, model.n_groups)

    findings = []
    if are_many_novel:
        findings.append(
            f"{is_novel.sum():,} of {len(data):,} are novel, where {level:.0%} would be by chance."
        )
    if are_many_novel and not is_moved.any():
        moves = _offsets(model, found)
        is_moved = np.abs(moves) >= 1
    if is_moved.any():
        findings.append(_moves_text(model, moves, is_moved, list(names)))
    if is_far.any():
        findings.append(_far_text(data, found, is_far, list(names)))
    if not findings:
        return
    if found.deviations is None:
        findings.append("To name the columns, fit and predict from the bags themselves.")
    n_distrusted = np.count_nonzero(trust < 1)
    if n_distrusted:
        findings.append(
            f"For {n_distrusted:,} of the {len(data):,} bags, any probabilities have moved to the "
            "classes' shares, and any intervals are wider."
        )
    warn(
        "shift",
        f"The new bags are unlike the training bags. {' '.join(findings)} Check units, transforms "
        "and batches; novelty has a p-value for each bag.",
    )


def _count_groups(model: NoveltyModel, groups: np.ndarray | None, n_bags: int) -> float:
    """Count the independent ones among new bags. Without groups, assume training's share."""
    if groups is not None:
        return len(pd.unique(groups))
    return max(1.0, n_bags * model.n_groups / len(model.groups))


def _exceeds_chance(share: float, n_groups: float, level: float, n_known: int) -> bool:
    """Test whether too large a share is novel.

    The p-values share their training bags and so vary together, which makes the count beta-
    binomial.
    """
    if share < _MIN_NOVEL_SHARE:
        return False
    n_trials = round(min(n_groups, 1000))
    n_beyond = int(level * (n_known + 1) + 1e-9)
    n_novel = round(share * n_trials)
    tail = stats.betabinom.sf(n_novel - 1, n_trials, n_beyond, n_known + 1 - n_beyond)
    return bool(tail < _COUNT_LEVEL)


def _offsets(model: NoveltyModel, found: Nonconformity) -> np.ndarray:
    """Measure each moment's mean less the training bags', in deviations between bags."""
    if found.sample is None or model.scales is None:
        return np.zeros(0)
    means = found.sample.mean(axis=0, dtype=np.float64)
    return (means - model.scales.center) / model.scales.between


def _moves(
    model: NoveltyModel, found: Nonconformity, data: Collection
) -> tuple[np.ndarray, np.ndarray]:
    """Measure each moment's move, in deviations between bags, and mark those beyond chance.

    A move is from the nearest mix of the training classes, so other shares of them are no shift.
    """
    if found.sample is None or model.scales is None:
        return np.zeros(0), np.zeros(0, bool)
    sample = found.sample.astype(np.float64)
    _, between, points, class_offsets = model.scales
    moves = _beyond_mixes(_offsets(model, found), class_offsets)
    excess = moves * between
    groups = None if data.groups is None else data.groups[found.sampled_rows]
    n_new = _count_groups(model, groups, len(sample))
    n_known = model.n_groups
    if min(n_new, n_known) < MIN_NOVELTY_GROUPS:
        return moves, np.zeros(len(moves), bool)
    # A few outliers widen the new bags' own spread, and so do not pass for a move of all.
    new_spread = np.maximum(sample.std(axis=0), between / 2)
    errors = np.sqrt(between**2 / (n_known - 1) + new_spread**2 / (n_new - 1))
    pvalues = 2 * special.stdtr(n_known + n_new - 2, -np.abs(excess) / errors)
    n_columns = len(moves) // 2
    is_large = (np.arange(len(moves)) < n_columns) & (np.abs(excess) >= _LARGE_MOVE * points)
    levels = np.where(is_large, _LARGE_MOVE_LEVEL / n_columns, _MOVE_LEVEL / len(moves))
    return moves, (pvalues < levels) & (np.abs(moves) >= _MIN_MOVE)


def _beyond_mixes(offset: np.ndarray, class_offsets: np.ndarray) -> np.ndarray:
    """Return what is left of a cohort's offset once the classes' shares best explain it."""
    # A heavy last row makes the shares sum to 1.
    matrix = np.vstack([class_offsets.T, np.full(len(class_offsets), _HEAVY)])
    bounded = np.clip(offset, -_MAX_EXPLAINED, _MAX_EXPLAINED)
    shares, _ = optimize.nnls(matrix, np.r_[bounded, _HEAVY], maxiter=100 * len(class_offsets))
    return offset - shares @ class_offsets


def _is_far(model: NoveltyModel, found: Nonconformity) -> np.ndarray:
    if model.n_groups < MIN_NOVELTY_GROUPS:
        return np.zeros(len(found.distances), bool)
    if found.deviations is None:
        return found.distances > _far_limit(model.held_out[:, 0])
    return found.deviations[:, 1] > max(_FAR_REACH, _far_limit(model.held_out[:, 2]))


def _far_limit(held_out: np.ndarray) -> float:
    """Set a limit at a multiple of the largest ordinary score, higher if their tail is heavy."""
    largest = ordinary_limit(held_out)
    typical = np.median(held_out)
    return largest * max(_FAR_FACTOR, largest / typical if typical else 0)


def _moves_text(
    model: NoveltyModel, moves: np.ndarray, is_moved: np.ndarray, names: list[str]
) -> str:
    """Name the columns that moved most, each by its mean or else by its spread."""
    scales = model.scales
    assert scales is not None
    in_points = moves * scales.between / scales.points
    phrases: dict[str, str] = {}
    for position in np.argsort(-np.abs(in_points) * is_moved, kind="stable")[: is_moved.sum()]:
        is_spread, column = divmod(position, len(names))
        words = ("narrower", "wider") if is_spread else ("lower", "higher")
        amount = f"{abs(in_points[position]):.2g}" if abs(in_points[position]) < 100 else "over 100"
        phrase = f"{names[column]!r} is {words[int(moves[position] > 0)]} by {amount}"
        phrases.setdefault(names[column], phrase)
    shown = list(phrases.values())[:_MAX_NAMED]
    if len(phrases) > _MAX_NAMED:
        shown.append(f"and {len(phrases) - _MAX_NAMED:,} more columns moved")
    return f"In the points' standard deviations, {', '.join(shown)}."


def _far_text(data: Collection, found: Nonconformity, is_far: np.ndarray, names: list[str]) -> str:
    subject = "Bag {} lies" if is_far.sum() == 1 else "Bags {} lie"
    text = f"{subject.format(listing(data.table.lazy_ids[is_far], 3))} far outside everything seen"
    if found.deviations is None:
        return f"{text}."
    positions = pd.unique(found.deviations[is_far, 2].astype(np.int64) % len(names))
    return f"{text}, in {listing([names[position] for position in positions], _MAX_NAMED)}."
