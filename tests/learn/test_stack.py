import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

import kmedist as km
from kmedist.learn.stack import members, ridge_members
from kmedist.learn.stack.members import Examples, StackJob
from kmedist.learn.stack.ridge_members import plan_passes
from kmedist.learn.stack.weighing import stack_weights
from kmedist.solvers.ridge import RidgePath, RidgeSums

PENALTIES = np.array([1e-3, 1.0, 30.0])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1, (30, 5))
    y = x[:, :2] + rng.normal(size=(30, 2))
    return x, y, rng.uniform(0.2, 3, 30)


def test_the_path_from_sums_of_blocks_is_scikit_learns_ridge(table):
    x, y, weights = table
    blocks = [
        RidgeSums.from_rows(x[rows], y[rows], weights[rows]) for rows in (slice(7), slice(7, 30))
    ]
    coef, intercepts = RidgePath(blocks[0] + blocks[1], PENALTIES).solution(np.array([2, 0]))
    expected = Ridge(PENALTIES[[2, 0]]).fit(x, y, weights)
    np.testing.assert_allclose(coef, expected.coef_)
    np.testing.assert_allclose(intercepts, expected.intercept_)


@pytest.mark.parametrize("copies", [1, 20], ids=["few targets", "more targets than rows"])
def test_held_out_residuals_are_those_of_refits_without_the_group(table, copies):
    x, y, weights = table
    y = np.tile(y, copies) * np.arange(1, 2 * copies + 1)
    groups = np.random.default_rng(1).integers(0, 15, 30)
    assert {1, 2, 3} <= set(np.bincount(groups))
    path = RidgePath(RidgeSums.from_rows(x, y, weights), PENALTIES)
    residuals = path.held_out_residuals(x, y, weights, groups)
    for penalty, actual in zip(PENALTIES, residuals, strict=True):
        for group in np.unique(groups):
            out = groups == group
            refit = Ridge(penalty).fit(x[~out], y[~out], weights[~out])
            np.testing.assert_allclose(actual[out], y[out] - refit.predict(x[out]))


def test_weights_go_to_the_views_that_err_least_together():
    rng = np.random.default_rng(0)
    error = rng.normal(size=(4000, 1))
    residuals = np.array([error, -error, 0.8 * rng.normal(size=(4000, 1)) + 3])
    [weights] = stack_weights(residuals[None], np.ones(4000), np.arange(4000), 0)
    np.testing.assert_allclose(weights, [0.5, 0.5, 0])


def test_each_set_of_targets_is_weighed_as_it_would_be_alone():
    residuals = np.random.default_rng(0).normal(size=(3, 4, 50, 2))
    shared = (np.ones(50), np.arange(50) // 2, 0)
    alone = [stack_weights(own[None], *shared)[0] for own in residuals]
    np.testing.assert_allclose(stack_weights(residuals, *shared), alone)


def test_few_groups_keep_the_weights_near_equal_however_many_bags_they_have():
    residuals = np.random.default_rng(0).normal(size=(2, 1000, 1)) * [[[0.01]], [[1]]]
    [weights] = stack_weights(residuals[None], np.ones(1000), np.arange(1000) % 5, 0)
    np.testing.assert_allclose(weights, [0.6, 0.4])


def job_of(groups, strata, trains):
    return StackJob.from_examples(
        Examples(None, np.ones(len(groups)), groups, strata, 1), trains, 0
    )


@pytest.mark.parametrize("group_size", [1, 100])
def test_each_fit_trains_on_exactly_its_rows(group_size):
    groups = np.arange(1000) // group_size
    trains = [np.flatnonzero(groups % n != fold) for n in (5, 2) for fold in range(n)]
    passes = list(plan_passes(job_of(groups, 0 * groups, trains)))
    trained = [np.isin(plan.parts, parts) for plan in passes for parts in plan.fits]
    assert [np.flatnonzero(mask).tolist() for mask in trained] == [x.tolist() for x in trains]
    assert len(passes) == (2 if group_size == 1 else 7)


def test_the_validation_sample_keeps_a_rare_class_and_whole_groups_and_stands_for_all():
    groups = np.arange(60_000) // 3
    strata = (groups < 20).astype(int)
    job = job_of(groups, strata, [])
    rows = job.sample
    assert len(rows) < 4096
    assert strata[rows].sum() == 60
    assert set(np.bincount(groups[rows])) == {0, 3}
    assert job.sample_weights.sum() == pytest.approx(60_000, rel=0.1)


@pytest.fixture(scope="module")
def views():
    rng = np.random.default_rng(0)
    spreads = rng.uniform(1, 3, 240)
    points = rng.normal(size=(240, 40, 2)) * spreads[:, None, None]
    return km.embed(km.Bags.from_arrays(points, labels=spreads), features="views")


def test_a_stack_predicts_the_sum_of_its_kernel_machines(views):
    model = km.AutoSMMRegressor().fit(views[:40])
    machine = model.fit_.machine
    embeddings = np.asarray(views[40:60].values, np.float64)

    def values(basis):
        x = np.hstack([embeddings[:, views.features.columns[name]] for name in basis.view_names])
        if basis.kind == "landmarks":
            return rbf_kernel(x, basis.landmarks, gamma=0.5 / basis.lengthscale**2)
        x = basis.gains * np.tanh((x[:, basis.columns] - basis.center) / basis.scales)
        return rbf_kernel(x, basis.landmarks, gamma=0.5)

    assert {basis.kind for basis in machine.bases} == {"landmarks", "relevant_features"}
    expected = (
        np.hstack([values(basis) for basis in machine.bases]) @ machine.coef[0] + model.intercept_
    )
    np.testing.assert_allclose(model.predict(views[40:60]), expected, rtol=1e-4)


@pytest.mark.parametrize("n_groups", [240, 3])
def test_the_route_for_many_bags_learns_as_well(views, monkeypatch, n_groups):
    monkeypatch.setattr(ridge_members, "_MAX_LANDMARKS", 32)
    monkeypatch.setattr(ridge_members, "_MIN_LANDMARKS", 32)
    monkeypatch.setattr(ridge_members, "_MAX_FLOAT64_BAGS", 50)
    monkeypatch.setattr(members, "MAX_VALIDATION_BAGS", 50)
    model = km.AutoSMMRegressor().fit(views[:200], groups=np.arange(200) % n_groups)
    bases = model.fit_.machine.bases
    assert {basis.width for basis in bases if basis.kind == "landmarks"} == {32}
    # A bag's own standard deviation, the best estimate there is, scores about 0.9.
    assert model.score(views[200:]) > 0.8
