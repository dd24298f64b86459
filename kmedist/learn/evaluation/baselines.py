"""The built-in baselines, which see no distributions: only means, summaries or drawn points."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.compute.execution import compute
from kmedist.compute.persist import Persisted
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.bag_table import BagTable
from kmedist.data.covariates import Covariates
from kmedist.data.events import Events
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.sampling import sample_bags
from kmedist.errors import OptionError, check_choice
from kmedist.kernels import Block
from kmedist.kernels.gaussians import draw_points
from kmedist.kernels.lengthscale import sentinel_threshold
from kmedist.learn.auto_smm import AutoSMM
from kmedist.learn.evaluation.cox_baselines import CoxOnCovariates, CoxOnSummaries
from kmedist.learn.evaluation.tree_baselines import BoostedTreesOnAggregates, ForestOnSummaries
from kmedist.learn.fit import Represented, TrainedSMM
from kmedist.learn.learner import Learner, Trained
from kmedist.learn.outcomes.calibration import Objective
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.outcomes.survival import Survival
from kmedist.learn.search.estimator import SMMSearchCV
from kmedist.learn.smm import Predictor, SupportMeasureMachine
from kmedist.learn.splits.folds import all_rows
from kmedist.learn.tasks import estimator_for, is_search, outcome_type_of

log = logging.getLogger("kmedist")

# A built-in baseline's name, or a user's estimator.
Baseline: TypeAlias = "str | BaseEstimator"
BaselinesLike: TypeAlias = "str | Mapping[str, Baseline] | Sequence[str | Mapping[str, Baseline]]"

FOREST = "forest_on_summaries"
BOOSTED_TREES = "boosted_trees_on_aggregates"
_TREES = {FOREST: ForestOnSummaries, BOOSTED_TREES: BoostedTreesOnAggregates}
COX = "cox_on_summaries"
COX_ON_COVARIATES = "cox_on_covariates"
_COX = {COX: CoxOnSummaries, COX_ON_COVARIATES: CoxOnCovariates}
# The baseline that comes with a model that has covariates.
COVARIATES_ALONE = "covariates_alone"

_DRAWS_PER_BAG = 10
_SAMPLED_BAGS = 1024
_SAMPLED_VALUES = 2**19
# Sentinels lie well beyond this multiple of the farthest ordinary value in a sample.
_SENTINEL_MARGIN = 10
# Means are rounded to this share of their column's spread.
_ROUNDING = 1e-7
# The parameters that a baseline takes over from the SMM that it is compared with.
_SHARED_PARAMS = ("loss", "class_weight", "epsilon", "nu", "contamination")


@dataclass(frozen=True, eq=False)
class SVMOnMeans(Learner[Any]):
    """A machine on single points, which is given each bag's mean."""

    svm: Learner[Any]
    seed: int

    def represent(self, bags: Collection) -> Any:
        assert isinstance(bags, Distributions)
        return self.svm.represent(bag_means(bags, self.seed))

    def fit_many(
        self, features: Any, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[Trained]:
        return self.svm.fit_many(features, outcome, trains)


@dataclass(frozen=True, eq=False)
class AugmentedSVM(Learner[Bags]):
    """A machine on points that are drawn from the bags, each with its bag's label.

    A bag's score is the mean of its drawn points' scores.
    """

    svm: Learner[Any]
    seed: int

    def represent(self, bags: Collection) -> Bags:
        assert isinstance(bags, Distributions)
        points = _drawn_points(bags, self.seed).reshape(-1, bags.n_columns)
        return Bags(points, _DRAWS_PER_BAG * np.arange(len(bags) + 1), groups=bags.groups)

    def fit_many(
        self, features: Bags, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[Trained]:
        for rows in trains:
            owners = np.repeat(rows, _DRAWS_PER_BAG)
            of_points = outcome.take(owners)
            of_points = replace(of_points, weights=of_points.weights / _DRAWS_PER_BAG)
            points = Bags(
                compute(features[rows].samples),
                np.arange(len(owners) + 1),
                # A bag's points stay together in the inner folds too.
                groups=owners if features.groups is None else features.groups[owners],
                bag_weights=of_points.weights,
            )
            everything = [all_rows(len(points))]
            [trained] = self.svm.fit_many(self.svm.represent(points), of_points, everything)
            assert isinstance(trained, TrainedSMM)
            yield TrainedSMM(trained.fit, Represented(features, features))


def built_in_baseline(
    name: str, estimator: BaseEstimator, covariates: Covariates | None, seed: int
) -> Learner[Any]:
    """Make the baseline of this name, with the options that it shares with an estimator."""
    untuned = estimator.estimator if is_search(estimator) else estimator
    is_smm = isinstance(untuned, SupportMeasureMachine)
    if name in _TREES | _COX:
        objective = untuned.objective() if is_smm else Objective()
        return (_TREES | _COX)[name](replace(objective, seed=seed), covariates)
    # Another library's parameters may mean something else.
    params = untuned.get_params(deep=False) if is_smm else {}
    shared = {key: params[key] for key in _SHARED_PARAMS if key in params}
    outcome_type = outcome_type_of(estimator)
    svm = cast(Any, estimator_for(outcome_type))(level2=None, random_state=seed, **shared)
    if is_search(estimator) and outcome_type.is_supervised:
        svm = SMMSearchCV(svm, random_state=seed)
    return _SVMS[name](svm.learner(), seed)


_SVMS: dict[str, Callable[[Learner[Any], int], Learner[Any]]] = {
    "svm_on_means": SVMOnMeans,
    "augmented_svm": AugmentedSVM,
}


def named_baselines(
    requested: "BaselinesLike | None", bags: Collection, estimator: BaseEstimator
) -> dict[str, Baseline]:
    """Check the baselines to run, and name them. The default is the estimator's, given points."""
    outcome_type = outcome_type_of(estimator)
    if requested is None:
        requested = _default_baselines(estimator, bags)
    is_list = isinstance(requested, list | tuple | set | np.ndarray)
    baselines: dict[str, Baseline] = {}
    for entry in requested if is_list else [requested]:
        if not isinstance(entry, str | Mapping):
            raise OptionError(f"Give the baseline {entry!r} a name: baselines={{name: estimator}}.")
        baselines |= {entry: entry} if isinstance(entry, str) else entry
    if isinstance(estimator, Predictor) and estimator.covariate_names:
        # That one comes with the model.
        baselines = {name: each for name, each in baselines.items() if each != COVARIATES_ALONE}
    reserved = ("model", COVARIATES_ALONE, outcome_type.trivial_name)
    for name, baseline in baselines.items():
        if not isinstance(name, str) or name in reserved:
            raise OptionError(f"{name!r} cannot name a baseline here. Choose another name.")
        if isinstance(baseline, str):
            _check_built_in(baseline, bags, estimator)
        elif outcome_type_of(baseline) is not outcome_type:
            raise OptionError(
                f"The baseline {name!r} is for {outcome_type_of(baseline).task}, and the model for "
                f"{outcome_type.task}. Choose another baseline."
            )
    return baselines


def _check_built_in(name: str, bags: Collection, estimator: BaseEstimator) -> None:
    check_choice("A baseline", name, [*_SVMS, *_TREES, *_COX])
    outcome_type = outcome_type_of(estimator)
    if not isinstance(bags, Distributions):
        raise OptionError(
            "Embeddings and Gram matrices do not hold the points that baselines need. "
            "Give the bags."
        )
    if name == BOOSTED_TREES and not isinstance(bags, Events):
        raise OptionError(
            f"{name} is for events. Read the bags with time= (--time), or choose {FOREST}."
        )
    if name in _TREES:
        applies = outcome_type.is_supervised
    elif name in _COX:
        applies = outcome_type is Survival
    else:
        applies = estimator_for(outcome_type) is not None
    if not applies:
        raise OptionError(f"{name} is not for {outcome_type.task}. Choose another baseline.")
    if name == COX_ON_COVARIATES and not estimator.covariate_names:
        raise OptionError(f"{name} needs a model with covariates. Give some, or leave it out.")


def _default_baselines(estimator: BaseEstimator, bags: Collection) -> list[str]:
    is_automatic = isinstance(estimator, AutoSMM)
    outcome_type = outcome_type_of(estimator)
    if outcome_type is Survival:
        names = [COX, COX_ON_COVARIATES] if estimator.covariate_names else [COX]
    elif not outcome_type.is_supervised:
        names = ["svm_on_means"]
    elif isinstance(bags, Events):
        names = [BOOSTED_TREES]
    else:
        names = [FOREST if is_automatic else "svm_on_means"]
    if isinstance(bags, Distributions):
        return names
    if is_automatic:
        log.info(
            "The baseline %s is left out, since embeddings do not hold the points. "
            "Give the bags to see it.",
            names[0],
        )
    return []


def bag_means(bags: Distributions, seed: int) -> Bags:
    """Give each bag as the one point at its mean, up to an offset that all share.

    A sentinel would swamp a mean, so it counts as its column's median. The share of such values is
    a further column.
    """
    rng = np.random.default_rng([seed, 9])
    sample, _ = sample_bags(bags, _SAMPLED_BAGS, max(1, _SAMPLED_VALUES // bags.n_columns), rng)
    sample = sample.expand_words()
    medians = np.median(sample.points, axis=0)
    distances = np.abs(sample.points - medians)
    limits = np.array([sentinel_threshold(each, sample.weights, False) for each in distances.T])
    limits *= _SENTINEL_MARGIN
    ordinary = np.where(distances > limits, 0, distances)
    # Sums vary with the order of the rows, and a kernel would scale that up to a signal.
    steps = _ROUNDING * ordinary.mean(axis=0)
    steps = np.r_[np.where(steps > 0, steps, np.nan), np.full(np.isfinite(limits).sum(), _ROUNDING)]
    reduction = BagReduction(
        partial=partial(_ordinary_sums, medians=medians, limits=limits),
        finish=partial(_rounded, steps=steps),
        width=len(steps),
    )
    means = Persisted(reduce_bags(bags, reduction).values)
    return Bags(means.array, np.arange(len(bags) + 1)).with_table(bags.table)


def _ordinary_sums(block: Block, medians: np.ndarray, limits: np.ndarray) -> np.ndarray:
    def of_points(points: Block) -> np.ndarray:
        deviations = points.points - medians
        is_sentinel = np.abs(deviations) > limits
        deviations[is_sentinel] = 0
        return points.reduce(np.hstack([deviations, is_sentinel[:, np.isfinite(limits)]]))

    return block.through_words(of_points)


def _rounded(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Round each column to its step, unless that is NaN."""
    return np.where(np.isnan(steps), rows, np.rint(rows / steps) * steps)


def _drawn_points(data: Distributions, seed: int) -> np.ndarray:
    """Draw ten points from each bag or Gaussian, as (bags, 10, d)."""
    rng = np.random.default_rng([seed, 8])
    ordered, restore = data.in_source_order()
    unweighted = ordered.with_table(BagTable.from_ids(ordered.ids))
    block, _ = sample_bags(unweighted, len(data), 4 * _DRAWS_PER_BAG * len(data), rng)
    if block.covariances is not None:
        points = draw_points(block, _DRAWS_PER_BAG, rng)
    else:
        # Each bag's weights sum to 1, so one draw falls in each tenth of each bag.
        n_draws = block.n_bags * _DRAWS_PER_BAG
        draws = (np.arange(n_draws) + rng.random(n_draws)) / _DRAWS_PER_BAG
        rows = np.searchsorted(np.cumsum(block.weights), draws).reshape(-1, _DRAWS_PER_BAG)
        points = block.points[np.clip(rows, block.offsets[:-1, None], block.offsets[1:, None] - 1)]
    return points if restore is None else points[restore]
