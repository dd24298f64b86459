"""The SMM's rivals, which see no distributions: only bags' means, summaries or drawn points."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, clone

from kmedist.compute.persist import Persisted
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.bag_table import BagTable
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.sampling import sample_bags
from kmedist.errors import OptionError, check_choice
from kmedist.evaluation.forest_baseline import ForestOnSummaries
from kmedist.kernels import Block
from kmedist.kernels.gaussians import draw_points
from kmedist.kernels.lengthscale import sentinel_threshold
from kmedist.model_selection.cross_validation import BaselineSetting, CrossFitter, SplitFit
from kmedist.model_selection.result_text import COVARIATES_ALONE
from kmedist.models.parameters import estimator_for
from kmedist.models.search import SMMSearchCV
from kmedist.models.smm import SupportMeasureMachine
from kmedist.tasks import Task, task_of
from kmedist.tasks.targets import weights_of

log = logging.getLogger("kmedist")

# A built-in baseline's name, or a user's estimator.
Baseline: TypeAlias = "str | BaseEstimator"
BaselinesLike: TypeAlias = "str | Mapping[str, Baseline] | Sequence[str | Mapping[str, Baseline]]"

_DRAWS_PER_BAG = 10
_SAMPLED_BAGS = 1024
_SAMPLED_VALUES = 2**19
# Sentinels lie well beyond this multiple of the farthest ordinary value in a sample.
_SENTINEL_MARGIN = 10
# Means are rounded to this share of their column's spread.
_ROUNDING = 1e-7
# The parameters that a baseline takes over from the SMM that it is compared with.
_SHARED_PARAMS = ("loss", "class_weight", "epsilon", "nu", "contamination")


class SVMOnMeans:
    """A machine that trains and predicts on the means of these bags."""

    def __init__(self, setting: BaselineSetting) -> None:
        self._means = bag_means(setting.bags, setting.seed)
        self._machine = setting.machine

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        return self._machine._cross_fit(self._means, trains, advance)


class AugmentedSVM:
    """A machine that trains on points drawn from these bags, each with its bag's label.

    A bag's score is the mean of its drawn points' scores.
    """

    def __init__(self, setting: BaselineSetting) -> None:
        self._bags = setting.bags
        self._machine = setting.machine
        self._seed = setting.seed

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        points = _drawn_points(self._bags, self._seed).reshape(-1, data.n_columns)
        bag_of_point = np.repeat(np.arange(len(data)), _DRAWS_PER_BAG)
        table = data.table.take(bag_of_point)
        table = replace(
            table.with_ids(np.arange(len(points))),
            # A bag's points stay together in the inner folds too.
            groups=bag_of_point if data.groups is None else table.groups,
            bag_weights=weights_of(data)[bag_of_point] / _DRAWS_PER_BAG,
        )
        single_points = Bags(points, np.arange(len(points) + 1)).with_table(table)
        drawn_bags = Bags(points, _DRAWS_PER_BAG * np.arange(len(data) + 1))
        for split, rows in enumerate(trains):
            model = clone(self._machine).fit(single_points[np.isin(bag_of_point, rows)])
            yield split, model, drawn_bags
            advance()


BASELINES: dict[str, Callable[[BaselineSetting], CrossFitter]] = {
    "svm_on_means": SVMOnMeans,
    "augmented_svm": AugmentedSVM,
    "forest_on_summaries": ForestOnSummaries,
}


def named_baselines(
    requested: "BaselinesLike | None", data: Collection, estimator: BaseEstimator, task: Task
) -> dict[str, Baseline]:
    """The checked baselines to run, by name: by default the estimator's, given any points."""
    has_points = isinstance(data, Distributions)
    if requested is None:
        requested = _default_baselines(estimator, has_points)
    is_list = isinstance(requested, list | tuple | set | np.ndarray)
    baselines: dict[str, Baseline] = {}
    for entry in requested if is_list else [requested]:
        if not isinstance(entry, str | Mapping):
            raise OptionError(f"Give the baseline {entry!r} a name: baselines={{name: estimator}}.")
        baselines |= {entry: entry} if isinstance(entry, str) else entry
    if getattr(estimator, "covariates", None) is not None:
        # That one comes with the model.
        baselines = {name: rival for name, rival in baselines.items() if rival != COVARIATES_ALONE}
    for name, baseline in baselines.items():
        if not isinstance(name, str) or name in (
            "model",
            COVARIATES_ALONE,
            task.scorer.trivial_name,
        ):
            raise OptionError(f"{name!r} cannot name a baseline here. Choose another name.")
        if isinstance(baseline, str):
            _check_built_in(baseline, has_points, task)
        elif task_of(baseline) is not task:
            raise OptionError(
                f"The baseline {name!r} is for {task_of(baseline).name}, and the model for "
                f"{task.name}. Choose another baseline."
            )
    return baselines


def _check_built_in(name: str, has_points: bool, task: Task) -> None:
    check_choice("A baseline", name, list(BASELINES))
    if not has_points:
        raise OptionError(
            "Embeddings and Gram matrices do not hold the points that baselines need. "
            "Give the bags."
        )
    if name == "forest_on_summaries" and task.sklearn_type not in ("classifier", "regressor"):
        raise OptionError(
            f"forest_on_summaries is for classification and regression, and not for {task.name}. "
            "Choose another baseline."
        )


def _default_baselines(estimator: BaseEstimator, has_points: bool) -> list[str]:
    declared = getattr(estimator, "default_baselines", None)
    if has_points:
        return list(declared or ["svm_on_means"])
    if declared:
        log.info(
            "The baseline %s is left out, since embeddings do not hold the points. "
            "Give the bags to see it.",
            ", ".join(declared),
        )
    return []


def point_machine(estimator: BaseEstimator, task: Task, seed: int) -> CrossFitter:
    """An RBF machine with the estimator's loss, which is tuned if the estimator is."""
    is_tuned = hasattr(estimator, "param_grid")
    untuned = estimator.estimator if is_tuned else estimator
    shared = {}
    # Another estimator's parameters may mean something else.
    if isinstance(untuned, SupportMeasureMachine):
        params = untuned.get_params(deep=False)
        shared = {name: params[name] for name in _SHARED_PARAMS if name in params}
    machine = estimator_for(task)(level2=None, random_state=seed, **shared)
    if is_tuned and task.is_supervised:
        return SMMSearchCV(machine, random_state=seed)
    return machine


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
    """Ten points from each bag or Gaussian, as (bags, 10, d)."""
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
