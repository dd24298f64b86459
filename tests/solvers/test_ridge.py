import numpy as np
import pytest

from kmedist.solvers.ridge import CholeskySystem, DiagonalSystem, RidgeSums


@pytest.mark.parametrize("penalty", [0.01, 3.0])
def test_both_systems_solve_the_normal_equations(penalty):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 4))
    y = rng.normal(size=(20, 2))
    weights = rng.uniform(size=20)
    sums = RidgeSums.from_rows(x[:7], y[:7], weights[:7]) + RidgeSums.from_rows(
        x[7:], y[7:], weights[7:]
    )
    inverse = np.linalg.inv(x.T * weights @ x + penalty * np.eye(4))
    expected = inverse @ (x.T * weights @ y)
    trace = np.trace(x @ inverse @ (x.T * weights))

    cholesky = CholeskySystem(sums.xx)
    np.testing.assert_allclose(cholesky.solve(sums.xy, penalty), expected)
    assert cholesky.degrees_of_freedom(penalty) == pytest.approx(trace)
    eigenvalues, axes = np.linalg.eigh(sums.xx)
    diagonal = DiagonalSystem(eigenvalues)
    np.testing.assert_allclose(axes @ diagonal.solve(axes.T @ sums.xy, penalty), expected)
    assert diagonal.degrees_of_freedom(penalty) == pytest.approx(trace)
