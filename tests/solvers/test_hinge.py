import dask.array as da
import numpy as np
import pytest
from sklearn.svm import SVC

from kmedist.solvers import matrix as matrix_module
from kmedist.solvers import terms
from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import Problem
from kmedist.solvers.trainers import trainer_for


@pytest.fixture(autouse=True)
def real_rounds(monkeypatch):
    monkeypatch.setattr(matrix_module, "_ONE_TASK_BYTES", 0)


def make(seed, m, d):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(m, d)) / np.sqrt(d)
    signs = np.where(x[:, 0] * np.sqrt(d) + rng.normal(scale=0.5, size=m) > 0.6, 1.0, -1.0)
    return x, signs, rng.uniform(0.2, 3, m)


def objective(x, problem, coef, intercept):
    return coef @ coef / 2 + problem.costs @ np.maximum(
        0, 1 - problem.signs * (x @ coef + intercept)
    )


def solve(x, problems, solver="distributed", resident=True, max_iter=300):
    return trainer_for(BlockMatrix(da.from_array(x, (70, -1)), resident), solver, max_iter).solve(
        problems, 1e-4
    )


@pytest.mark.parametrize("solver", ["distributed", "auto"])
@pytest.mark.parametrize(("m", "d"), [(400, 10), (150, 300)])
def test_objective_is_libsvms(m, d, solver):
    x, signs, weights = make(m, m, d)
    values = [0.01, 0.1, 1, 10, 100]
    problems = [Problem(signs, c * weights) for c in values]
    for c, problem, found in zip(values, problems, solve(x, problems, solver), strict=True):
        theirs = SVC(kernel="linear", C=c, tol=1e-7).fit(x, signs, sample_weight=weights)
        ours, best = (
            objective(x, problem, *each)
            for each in ((found.coef, found.intercept), (theirs.coef_[0], theirs.intercept_[0]))
        )
        assert found.objective == pytest.approx(ours, rel=1e-8)
        assert (ours - best) / best <= found.gap + 1e-9 <= 1e-4


def test_the_bias_is_not_penalised():
    x, signs, weights = make(0, 300, 5)
    near, far = (solve(x + shift, [Problem(signs, weights)])[0] for shift in (0, 1e6))
    assert far.gap <= 1e-4
    assert far.objective == pytest.approx(near.objective, rel=1e-4)


def test_streaming_and_sampled_curvature_reach_the_same_optimum(monkeypatch):
    x, signs, weights = make(0, 900, 5)
    [held] = solve(x, [Problem(signs, weights)])
    monkeypatch.setattr(terms, "_CURVED_ROWS_PER_FEATURE", 0.5)
    [streamed] = solve(x, [Problem(signs, weights)], resident=False)
    assert streamed.objective == pytest.approx(held.objective, rel=1e-4)
    np.testing.assert_allclose(streamed.scores, x @ streamed.coef + streamed.intercept, atol=1e-9)


def test_an_early_stop_reports_a_gap_that_is_a_true_bound():
    x, signs, weights = make(0, 300, 5)
    early, done = (solve(x, [Problem(signs, 10 * weights)], max_iter=each)[0] for each in (3, 300))
    assert 1e-4 < early.objective / done.objective - 1 <= early.gap


def test_rows_that_are_all_equal():
    [found] = solve(np.ones((10, 3)), [Problem(np.r_[[1.0] * 7, [-1.0] * 3], np.ones(10))])
    assert found.objective == pytest.approx(6, rel=1e-4)
