import numpy as np
import pytest

import kmedist as km
from kmedist.learn.kernel_machine import c_path
from kmedist.solvers import working_set

N = 30_000
LINEAR = {"kernel": "linear", "level2": None, "solver": "distributed"}


def draw(n=N, seed=0):
    rng = np.random.default_rng(seed)
    x = 1 + rng.normal(size=(n, 6))
    return x, x @ np.arange(6) / 5 + rng.normal(size=n)


@pytest.fixture
def working_sets(monkeypatch):
    """Call it to make small problems take working sets. It gives the list of their sizes."""

    def switch_on(band_factor):
        sizes = []
        original = working_set._WorkingSet.solve
        monkeypatch.setattr(working_set, "_MIN_ROWS", 1000)
        monkeypatch.setattr(working_set, "_BAND_FACTOR", band_factor)
        monkeypatch.setattr(
            working_set._WorkingSet,
            "solve",
            lambda self, *rest: sizes.append(len(self._rows)) or original(self, *rest),
        )
        return sizes

    return switch_on


CASES = {
    "classes": (km.SMMClassifier(C=1, calibrate=False, **LINEAR), lambda y: np.digitize(y, [2, 4])),
    "rare": (km.SMMClassifier(C=1, calibrate=False, **LINEAR), lambda y: y > 8),
    "regression": (
        km.SMMRegressor(C=1, loss="epsilon_insensitive", calibrate=False, **LINEAR),
        lambda y: y,
    ),
    "anomaly": (
        km.OneClassSMM(features=km.RandomFeatures(16), level2=None, solver="distributed"),
        lambda y: None,
    ),
}


@pytest.mark.filterwarnings("ignore:.*off the exact kernel")
@pytest.mark.parametrize("band_factor", [3.0, 0.03])
@pytest.mark.parametrize("case", CASES)
def test_a_working_set_reaches_the_whole_problems_optimum(case, band_factor, working_sets):
    model, label = CASES[case]
    x, y = draw()
    weights = np.random.default_rng(1).uniform(0.2, 2, N)
    whole = model.fit(x, label(y), weights).objective_
    sizes = working_sets(band_factor)
    model.fit(x, label(y), weights)
    assert 0 < min(sizes) < N / 3
    assert model.duality_gap_ <= 1e-4
    assert model.objective_ == pytest.approx(whole, rel=1e-4)


def test_a_working_set_that_stops_short_says_so(working_sets):
    working_sets(3.0)
    x, y = draw()
    with pytest.warns(km.KmedistWarning, match="short of tol"):
        km.SMMClassifier(C=1, calibrate=False, max_iter=1, **LINEAR).fit(x, y > 3)


def test_c_and_calibration_may_come_from_a_sample(monkeypatch):
    x, y = draw()
    new_x, new_y = draw(4000, 1)
    whole = km.SMMClassifier(**LINEAR).fit(x, y > 3).predict_proba(new_x)
    monkeypatch.setattr(c_path, "_SAMPLE_BAGS", 6000)
    monkeypatch.setattr(c_path, "_SAMPLE_OF_RAREST", 100)
    sampled = km.SMMClassifier(**LINEAR).fit(x, y > 3).predict_proba(new_x)
    assert 0 < np.abs(sampled - whole).mean() < 0.02
    low, high = km.SMMRegressor(**LINEAR).fit(x, y).predict_interval(new_x).T
    assert np.mean((low < new_y) & (new_y < high)) == pytest.approx(0.9, abs=0.025)
