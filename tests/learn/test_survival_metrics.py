"""The formulas of survival, judged by lifelines.

It needs an older pandas, so only `make test-lowest` installs it.
"""

import numpy as np
import pandas as pd
import pytest

from kmedist.data.survival import log_rank_scores, survival_labels
from kmedist.learn.outcomes.survival_metrics import brier_score, concordance
from kmedist.solvers.cox import RiskSets
from tests.learn.test_survival import cohort

lifelines = pytest.importorskip("lifelines")


@pytest.fixture
def tied():
    """Times, events and risks with many ties, and whole weights."""
    rng = np.random.default_rng(1)
    times = rng.integers(1, 12, 150).astype(float)
    return times, rng.random(150) < 0.6, (rng.normal(size=150) - times / 4).round(), 1 + times % 3


def test_concordance_is_that_of_lifelines(tied):
    times, events, risks, weights = tied
    found = concordance(times, events, risks, weights)
    copies = np.repeat(np.arange(150), weights.astype(int))
    assert found.value == pytest.approx(
        lifelines.utils.concordance_index(times[copies], -risks[copies], events[copies])
    )
    nudged = concordance(times, events, risks, weights * np.exp(1e-6 * (np.arange(150) == 7)))
    assert found.influences[7] == pytest.approx((nudged.value - found.value) / 1e-6, rel=1e-3)
    assert concordance(times, np.zeros(150, bool), risks, weights) is None


def test_curves_and_log_rank_scores_are_those_of_lifelines(tied):
    times, events, risks, _ = tied
    sets = RiskSets(times, events, np.ones(150))
    theirs = lifelines.KaplanMeierFitter().fit(times, events, timeline=sets.times)
    np.testing.assert_allclose(sets.kaplan_meier(), theirs.survival_function_.iloc[:, 0])
    np.testing.assert_allclose(sets.kaplan_meier_band(), theirs.confidence_interval_.T, atol=1e-6)
    side = risks > -1.5
    scores = log_rank_scores(survival_labels(events, times))
    variance = 0
    for time in np.unique(times[events]):
        n, d, share = (times >= time).sum(), events[times == time].sum(), side[times >= time].mean()
        variance += d * share * (1 - share) * (n - d) / (n - 1)
    test = lifelines.statistics.logrank_test(times[side], times[~side], events[side], events[~side])
    assert scores[side].sum() ** 2 / variance == pytest.approx(test.test_statistic)


def test_cox_regression_is_that_of_lifelines():
    bags, _ = cohort(100)
    table = pd.DataFrame(bags.labels).assign(age=bags.meta["age"], noise=np.sin(np.arange(100)))
    x = table[["age", "noise"]].to_numpy()
    coef = RiskSets(table["time"], bags.labels["event"], np.ones(100)).fit(x, penalty=0)
    np.testing.assert_allclose(
        coef, lifelines.CoxPHFitter().fit(table, "time", "event").params_, atol=1e-4
    )


def test_the_brier_score_allows_for_censoring(tied):
    times, events, risks, _ = tied
    chances = 1 / (1 + np.exp(risks))
    # Censorings come just after the events of their time.
    uncensored = lifelines.KaplanMeierFitter().fit(times + 0.5 * ~events, ~events).predict
    died = (events & (times <= 6)) * chances**2 / uncensored(times).to_numpy()
    lived = (times > 6) * (1 - chances) ** 2 / uncensored(6.5)
    found = brier_score(times, events, np.c_[chances, chances], np.array([6, 11]), np.ones(150))
    assert found.value == pytest.approx(np.mean(died + lived))
