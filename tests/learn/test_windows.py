"""Windows of series are held out in runs of time, or as whole series."""

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsRegressor

import kmedist as km
from kmedist.learn.outcomes.outcome import OUTCOMES
from kmedist.learn.splits.design import StudyDesign
from kmedist.learn.splits.folds import inner_groups
from kmedist.learn.splits.repeats import Labelled

N_DAYS = 100


def windows(x, y, **options):
    """Bags of one row from (series, days, columns) values, named by their series and date."""
    days = pd.date_range("2024", periods=x.shape[1])
    ids = np.array([f"s{series}|{day:%Y-%m-%d}" for series in range(len(x)) for day in days])
    rows = x.reshape(len(ids), -1)
    return km.Bags(rows, np.arange(len(ids) + 1), ids=ids, labels=y.ravel(), **options)


def walks(rng, n_series, *shape):
    return np.cumsum(rng.normal(size=(n_series, N_DAYS, *shape)), axis=1)


def design_of(bags, task="regression", n_repeats=1):
    return StudyDesign.from_folds(
        5, None, n_repeats, Labelled(bags, OUTCOMES[task].from_bags(bags)), None, None, 0
    )


def splits_of(bags, task="regression"):
    [repeat] = design_of(bags, task).repeats
    return [(rows, np.flatnonzero(repeat.folds == i)) for i, rows in enumerate(repeat.trains)]


class Nearest(KNeighborsRegressor):
    """Recognises a window by its neighbours, as any flexible model does."""

    def fit(self, X, y):
        return super().fit(X.as_block().points, y)

    def predict(self, X):
        return super().predict(X.as_block().points)


@pytest.mark.parametrize("n_series", [1, 3, 8])
def test_unrelated_random_walks_score_as_noise_and_a_real_relation_is_found(n_series):
    rng = np.random.default_rng(0)
    null_scores = []
    for _ in range(4):
        bags = windows(walks(rng, n_series, 3), walks(rng, n_series))
        shuffled = bags[rng.permutation(len(bags))]
        null_scores.append(km.evaluate(Nearest(), shuffled, baselines=[]).metrics["r2"])
    assert np.mean(null_scores) < 0
    x = rng.normal(size=(n_series, N_DAYS, 1))
    assert km.evaluate(Nearest(), windows(x, x), baselines=[]).intervals["r2"][0] > 0.5


def test_a_label_with_a_long_memory_is_learned_on_one_side_of_a_gap():
    rng = np.random.default_rng(0)
    x = walks(rng, 1, 2)
    trains = [train.tolist() for train, _ in splits_of(windows(x, np.arange(N_DAYS)))]
    ends = [(25, 100), (45, 100), (0, 35), (0, 55), (0, 75)]
    assert trains == [list(range(*pair)) for pair in ends]
    for train, test in splits_of(windows(x, np.arange(N_DAYS) % 2)):
        assert (np.ptp(test), len(train)) == (19, 80)


def test_series_that_share_a_drift_share_their_runs():
    rng = np.random.default_rng(0)
    y = walks(rng, 1) + 10 * np.arange(6)[:, None]
    for train, test in splits_of(windows(walks(rng, 6, 2), y + 5 * walks(rng, 1))):
        assert not set(train // N_DAYS) & set(test // N_DAYS)
        assert not set(train % N_DAYS) & set(test % N_DAYS)


@pytest.mark.parametrize("n_groups", [1, 2, 6])
def test_groups_are_held_out_whole_however_few(n_groups):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(n_groups), N_DAYS)
    bags = windows(walks(rng, n_groups, 2), rng.normal(size=len(groups)), groups=groups)
    splits = splits_of(bags)
    assert sum(len(test) for _, test in splits) == len(bags)
    assert n_groups == 1 or not any(set(groups[a]) & set(groups[b]) for a, b in splits)


def test_groups_that_are_days_are_held_out_in_runs_by_inner_folds_too():
    rng = np.random.default_rng(0)
    days = np.tile(np.arange(N_DAYS), 2)
    bags = windows(walks(rng, 2, 2), rng.normal(size=N_DAYS)[days], groups=days)
    assert [np.ptp(days[test]) for _, test in splits_of(bags)] == [19] * 5
    assert np.count_nonzero(np.diff(inner_groups(bags)[:N_DAYS])) == 7


def test_repeats_move_the_cuts():
    rng = np.random.default_rng(0)
    bags = windows(walks(rng, 1, 2), rng.normal(size=N_DAYS))
    first, second = design_of(bags, n_repeats=2).repeats
    assert np.flatnonzero(np.diff(first.folds)).tolist() == [19, 39, 59, 79]
    assert np.flatnonzero(np.diff(second.folds)).tolist() == [9, 29, 49, 69, 89]


def test_a_class_of_one_run_is_refused():
    bags = windows(walks(np.random.default_rng(0), 1, 2), np.arange(N_DAYS) < 10)
    with pytest.raises(km.KmedistError, match="only one run.*--folds"):
        splits_of(bags, "classification")


def test_the_only_switch_of_a_label_is_tested():
    bags = windows(walks(np.random.default_rng(0), 1, 2), np.arange(N_DAYS) < 50)
    assert [len(test) for _, test in splits_of(bags, "classification")] == [20] * 5
