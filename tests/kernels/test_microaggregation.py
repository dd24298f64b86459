import numpy as np
import pytest
from scipy.spatial.distance import cdist

from kmedist.kernels.microaggregation import microaggregate

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(90, 6))
TABLES = {
    "plain": ROWS,
    "four rows": ROWS[:4],
    "copies": np.repeat(ROWS[:12], 5, axis=0),
    "near copies": np.repeat(ROWS[:12], 5, axis=0) + 1e-5 * RNG.normal(size=(60, 6)),
    "outliers": np.vstack([ROWS, 1e4 * ROWS[:2]]),
    "grid": np.indices((5, 5, 5)).reshape(3, -1).T * 10.0,
    "one-hot": np.eye(7),
}


@pytest.mark.parametrize("name", TABLES)
def test_no_landmark_is_a_row_though_every_row_asks_for_one(name):
    rows = TABLES[name]
    landmarks = microaggregate(rows, rows, 200, np.ones(rows.shape[1]), 0)
    assert landmarks.shape == (200, rows.shape[1])
    assert cdist(landmarks, rows).min() > 0.01
    assert (landmarks >= rows.min(axis=0)).all()
    assert (landmarks <= rows.max(axis=0)).all()


def test_means_share_no_row():
    # Each row has a column of its own, so a landmark shows how much of each row it holds.
    rows = np.eye(30)
    holds = microaggregate(rows, rows, 10, np.ones(30), 0) > 0.2
    assert (holds.sum(axis=0) == 1).all()
    assert (holds.sum(axis=1) == 3).all()


def test_a_thin_region_gets_its_landmark():
    rows = np.vstack([np.random.default_rng(1).normal(size=(1000, 4)), 8 + 0.1 * ROWS[:3, :4]])
    landmarks = microaggregate(rows, rows[::-1], 5, np.ones(4), 0)
    np.testing.assert_allclose(landmarks[0], 8, atol=0.3)
