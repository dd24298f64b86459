"""Keeping the number of points that were sampled from passing for a signal.

A small bag's embedding is noisier, and its extremes lie nearer, so a model can tell a bag's size
from any view of it. Thinning the bags to one size removes that, but discards points. So it is done
only where size predicts the label, and a pilot model shows that sampling earns it skill.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions, Embeddings, Gram
from kmedist.data.covariates import counts_points
from kmedist.data.sampling import choose_bags, thin
from kmedist.data.sampling_noise import (
    are_histograms,
    as_draws,
    fitted_sizes,
    holds_counts,
    keep_source_noise,
    noise_levels,
    with_fewer_draws,
)
from kmedist.embedding.embed import embed_bags
from kmedist.errors import DataError, warn, withholding_warnings
from kmedist.kernels.distances import squared_distances, squared_mmd
from kmedist.kernels.features import Views
from kmedist.learn.outcomes.outcome import Outcome

# The p-values of a link between size and label: below the first the pilot runs, and thinning goes
# on until the second is passed. Embeddings, which cannot be thinned, are refused below the third.
_SUSPECT_LEVEL = 0.1
_CLEAR_LEVEL = 0.2
_REFUSAL_LEVEL = 0.01
# In standard errors: the skill from sampling that calls for thinning, and the other skill that
# excuses it.
_MIN_SAMPLING_Z = 1.64
_MIN_OWN_Z = 3.0
_MAX_SAMPLING_SHARE = 1 / 3
_MIN_BAGS = 8
_MAX_TESTED_BAGS = 2**16
_MAX_PILOT_BAGS = 400
_MAX_CLASSES = 50
_N_CANDIDATE_SIZES = 41
_N_SIZE_BANDS = 8
_N_PILOT_FOLDS = 10
_PILOT_PENALTY = 0.3
# Added to the pilot's kernel, it stands for an intercept that is hardly penalised.
_INTERCEPT_VARIANCE = 10.0

# Gives some bags with at most these numbers of points.
_Resampler = Callable[[np.ndarray], Distributions]


class _Sample(NamedTuple):
    """Some bags' positions, sizes, centred (bags, targets) targets, and groups' codes."""

    rows: np.ndarray
    sizes: np.ndarray
    targets: np.ndarray
    groups: np.ndarray

    @classmethod
    def draw(cls, data: Collection, outcome: Outcome, count: int, seed: int) -> "_Sample":
        rows = choose_bags(data.bag_weights, len(data), count, np.random.default_rng([seed, 30]))
        groups = np.arange(len(rows)) if data.groups is None else pd.factorize(data.groups[rows])[0]
        are_classes = outcome.classes is not None
        labels = outcome.labels[rows] if are_classes else outcome.take(rows).expected_scores()
        targets = _targets(labels, are_classes)
        return cls(rows, data.sizes[rows], targets, groups)

    def z_scores(self, terms: np.ndarray) -> np.ndarray:
        """Count the standard errors from 0 to each column's mean, with groups as the units."""
        totals = pd.DataFrame(terms).groupby(self.groups).sum().to_numpy()
        errors = totals.std(axis=0) * len(totals) ** 0.5
        return totals.sum(axis=0) / np.maximum(errors, 1e-12)


def find_size_limit(
    bags: Collection, outcome: Outcome, covariates: Sequence[str], seed: int
) -> int | None:
    """Find how many points to thin the bags to, so that their sizes tell nothing of the labels.

    Return None if the bags can stay whole, as they do if size is one of the model's ``covariates``,
    or counts events. What would need thinning and cannot have it is refused: embeddings, Gram
    matrices, and bags whose sizes hide in weights or in fitted Gaussians.
    """
    if len(bags) < _MIN_BAGS or counts_points(covariates, bags) or "time" in (bags.recipe or {}):
        return None
    limit = _limit_of_rows(bags, outcome, seed)
    if limit is None and isinstance(bags, Distributions):
        _refuse_telling_draws(bags, outcome, seed)
    return limit


def _limit_of_rows(data: Collection, outcome: Outcome, seed: int) -> int | None:
    if not np.ptp(data.sizes):
        return None
    tested = _Sample.draw(data, outcome, _MAX_TESTED_BAGS, seed)
    pvalue = _link_pvalue(tested, tested.sizes)
    has_points = isinstance(data, Bags)
    if pvalue > (_SUSPECT_LEVEL if has_points else _REFUSAL_LEVEL):
        return None
    limit = _largest_harmless_size(tested)
    pilot = _Sample.draw(data, outcome, _MAX_PILOT_BAGS, seed)
    bags = data[pilot.rows]
    resample = partial(thin, bags, seed=seed) if isinstance(bags, Bags) else None
    if not _skill_rests_on_sampling(bags, resample, pilot, seed):
        return None
    if not has_points:
        raise DataError(
            "The bags' sizes predict the label, and these embeddings show nothing beyond the "
            "sampling noise that follows size. Give the bags themselves, or embed them thinned: "
            f"bags.thin({limit}), or --thin {limit}. If the count of points is a measurement, give "
            "the automatic SMM covariates='size' (--covariates size)."
        )
    warn(
        "size-predicts-label",
        "The bags' sizes predict the label, and a model would tell them from sampling noise. So "
        f"each bag counts by at most {limit:,} random points. If the count of points is a "
        "measurement, give the automatic SMM covariates='size' (--covariates size).",
    )
    return limit


def _refuse_telling_draws(data: Distributions, outcome: Outcome, seed: int) -> None:
    """Refuse weighted, squashed or fitted bags whose numbers of draws would pass for a signal."""
    if not data.points.has("weights") and fitted_sizes(data) is None:
        return
    pilot = _Sample.draw(data, outcome, _MAX_PILOT_BAGS, seed)
    bags = data[pilot.rows]
    resample = None
    if data.fidelity is not None:
        if not keep_source_noise(bags.sizes, bags.weight_totals):
            return
        sizes = bags.weight_totals
    elif are_histograms(bags) and not holds_counts(bags):
        return
    else:
        sizes = 1 / noise_levels(bags)
        resample = partial(_with_draws, bags, seed=seed)
    pilot = pilot._replace(sizes=np.rint(sizes).astype(np.int64))
    if _link_pvalue(pilot, pilot.sizes) > _REFUSAL_LEVEL:
        return
    if _skill_rests_on_sampling(bags, resample, pilot, seed):
        raise DataError(
            "The bags' effective sizes predict the label, and a model would tell them from "
            "sampling noise. Thin the bags to one size before you weigh, squash or fit them. If "
            "size is a measurement, give the automatic SMM covariates='size' (--covariates size)."
        )


def _with_draws(bags: Distributions, sizes: np.ndarray, seed: int) -> Distributions:
    """Make each bag as noisy as one of at most so many plain points."""
    ordered, restore = bags.in_source_order()
    ordered_sizes = np.empty(len(ordered), np.int64)
    ordered_sizes[slice(None) if restore is None else restore] = sizes
    draws, counts = as_draws(ordered, seed)
    fewer = with_fewer_draws(draws, np.minimum(counts, ordered_sizes), seed)
    return fewer if restore is None else fewer.take(restore)


def _targets(labels: np.ndarray, are_classes: bool) -> np.ndarray:
    """Code labels as centred columns: one for each common class, or each response's ranks."""
    if are_classes:
        codes = pd.factorize(labels.ravel())[0]
        commonest = np.argsort(-np.bincount(codes), kind="stable")[:_MAX_CLASSES]
        columns = codes[:, None] == commonest[: 1 if len(commonest) == 2 else None]
    else:
        columns = stats.rankdata(labels.reshape(len(labels), -1), axis=0) / len(labels)
    return columns - columns.mean(axis=0)


def _link_pvalue(sample: _Sample, sizes: np.ndarray) -> float:
    """Test that no target rises, falls or bends with the ranks of these sizes."""
    ranks = stats.rankdata(sizes) / len(sizes)
    ranks -= ranks.mean()
    bends = ranks**2 - np.mean(ranks**2)
    products = np.hstack([sample.targets * ranks[:, None], sample.targets * bends[:, None]])
    largest = np.abs(sample.z_scores(products)).max()
    return 2 * stats.norm.sf(largest) * products.shape[1]


def _largest_harmless_size(sample: _Sample) -> int:
    """Find the largest limit under which the sizes are plainly unrelated to the targets."""
    levels = np.linspace(0, 1, _N_CANDIDATE_SIZES)
    candidates = np.unique(np.quantile(sample.sizes, levels, method="lower"))
    for limit in candidates[:0:-1]:
        if _link_pvalue(sample, np.minimum(sample.sizes, limit)) > _CLEAR_LEVEL:
            return int(limit)
    return int(candidates[0])


def _skill_rests_on_sampling(
    bags: Collection, resample: _Resampler | None, sample: _Sample, seed: int
) -> bool:
    """Whether a pilot's skill owes much, or all that is clear, to the bags' sampling noise.

    Skill is the covariance of held-out scores with the targets. To find the part from sampling,
    each tested bag is thinned to the size of a random smaller one: its score should not move as the
    targets of those two sizes differ. If the sample's bags cannot be thinned by ``resample``,
    whatever follows size may be sampling.
    """
    told_by_size = _mean_targets_at(sample.sizes, sample)
    ranks = stats.rankdata(sample.sizes, method="max")
    smaller = np.sort(sample.sizes)[np.random.default_rng([seed, 31]).integers(ranks)]
    with withholding_warnings(), progress.listening(None):
        if isinstance(bags, Distributions):
            bags = embed_bags(bags, features="views", seed=seed)
        thinned = []
        if resample is not None:
            assert isinstance(bags, Embeddings)
            thinned.append(
                embed_bags(resample(smaller), kernel=bags.kernel, features=bags.features)
            )
        scores, *thinned_scores = _pilot_scores(_mean_kernels(_distances(bags, *thinned)), sample)
    if thinned_scores:
        moves = told_by_size - _mean_targets_at(smaller, sample)
        # The slope of the scores' moves on the targets', times the variance that size explains.
        factor = np.sum(told_by_size**2) / max(np.sum(moves**2), 1e-12)
        from_sampling = factor * np.sum((scores - thinned_scores[0]) * moves, axis=1)
    else:
        from_sampling = np.sum(scores * told_by_size, axis=1)

    own = np.sum(scores * sample.targets, axis=1) - from_sampling
    sampling_z, own_z = sample.z_scores(np.c_[from_sampling, own])
    if sampling_z < _MIN_SAMPLING_Z:
        return False
    is_large = from_sampling.sum() > _MAX_SAMPLING_SHARE * (from_sampling.sum() + own.sum())
    return bool(own_z < _MIN_OWN_Z or (is_large and resample is not None))


def _mean_targets_at(sizes: np.ndarray, sample: _Sample) -> np.ndarray:
    """Give the mean targets of the sample's bags that are about as large as each of these."""
    edges = np.quantile(sample.sizes, np.arange(1, _N_SIZE_BANDS) / _N_SIZE_BANDS)
    means = pd.DataFrame(sample.targets).groupby(np.searchsorted(edges, sample.sizes)).mean()
    return means.loc[np.searchsorted(edges, sizes)].to_numpy()


def _distances(whole: Collection, *thinned: Embeddings) -> Iterator[np.ndarray]:
    """For each view, the squared distances from the whole and any thinned bags to the whole ones.

    Each has the shape (versions, bags, bags).
    """
    if isinstance(whole, Gram):
        columns = whole.column_side.find(whole.row_side, "training bags")
        products = compute(whole.values[:, columns])
        yield squared_mmd(products, whole.self_kernels, whole.self_kernels)[None]
        return
    assert isinstance(whole, Embeddings)
    versions = [compute(each.values) for each in (whole, *thinned)]
    views = whole.features.columns.values() if isinstance(whole.features, Views) else [slice(None)]
    for view in views:
        parts = [values[:, view].astype(np.float64) for values in versions]
        yield np.array([squared_distances(part, parts[0]) for part in parts])


def _mean_kernels(distances: Iterator[np.ndarray]) -> np.ndarray:
    """Average the views' RBF kernels, each at the median distance between whole bags."""
    kernels = []
    for squared in distances:
        squared = np.maximum(squared, 0)
        scale = np.median(squared[0]) or squared[0].max() or 1.0
        kernels.append(np.exp(-0.5 * squared / scale))
    return np.mean(kernels, axis=0)


def _pilot_scores(kernels: np.ndarray, sample: _Sample) -> np.ndarray:
    """Cross-validate kernel ridge regression on the whole bags, and score each version of them."""
    kernels = kernels + _INTERCEPT_VARIANCE
    folds = np.random.default_rng(0).permutation(sample.groups.max() + 1)[sample.groups]
    folds %= _N_PILOT_FOLDS
    scores = np.zeros((len(kernels), *sample.targets.shape))
    for fold in np.unique(folds) if folds.any() else ():
        test = folds == fold
        targets = sample.targets[~test] - sample.targets[~test].mean(axis=0)
        penalised = kernels[0][np.ix_(~test, ~test)] + _PILOT_PENALTY * np.eye(len(targets))
        scores[:, test] = kernels[:, test][:, :, ~test] @ linalg.solve(penalised, targets)
    return scores - scores[0].mean(axis=0)
