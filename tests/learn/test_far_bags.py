"""A bag far from the training bags keeps its score, but gets no confident answer."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km

Y = (np.arange(80) % 4 == 0).astype(int)


def cells(seed, offset=0.0, size=100):
    points = np.random.default_rng(seed).normal(size=(80, size, 2))
    points[:, :, 0] += 0.6 * Y[:, None] + offset
    return points


def shift():
    return pytest.warns(km.KmedistWarning, match="unlike the training bags|far outside")


@pytest.mark.parametrize("sentinel", [None, -9999, 1e12])
@pytest.mark.parametrize("kind", [km.AutoSMMClassifier, km.SMMClassifier])
def test_probabilities_move_to_the_shares_despite_a_sentinel(kind, sentinel, tmp_path):
    train = cells(0)
    if sentinel is not None:
        train[3, 7, 0] = sentinel
    kind().fit(train, Y).save(tmp_path / "model")
    model = km.load(tmp_path / "model")
    assert np.mean(model.predict_proba(cells(1))[np.arange(80), Y] > 0.9) > 0.8
    with shift():
        far = model.predict_proba(cells(1, offset=2.0))
    np.testing.assert_allclose(far, np.tile([0.75, 0.25], (80, 1)))


@pytest.mark.parametrize("kind", [km.AutoSMMRegressor, km.SMMRegressor])
def test_intervals_still_cover(kind):
    rng = np.random.default_rng(0)

    def draw(low, high, size=100):
        means = rng.uniform(low, high, 100)
        return rng.normal(means[:, None, None], 1, (100, size, 2)), means

    model = kind().fit(*draw(0, 1))
    assert np.isfinite(model.predict_interval(draw(0, 1)[0])).all()
    bags, truth = draw(1.3, 2.5)
    with shift():
        low, high = model.predict_interval(bags).T
    assert np.mean((low <= truth) & (truth <= high)) > 0.8


def test_a_small_ordinary_bag_is_not_novel_but_is_trusted_less():
    model = km.AutoSMMClassifier().fit(cells(0, size=400), Y)
    small = cells(1, size=40)
    assert np.mean(model.novelty(small) <= 0.05) < 0.15
    assert model.predict_proba(small).max() < 0.95


def test_a_far_covariate_earns_no_trust_and_is_explained():
    age = 50 + 10 * Y + np.random.default_rng(0).normal(size=80)
    points = np.random.default_rng(1).normal(size=(80, 5, 2))
    bags = km.Bags.from_arrays(points, labels=Y, meta=pd.DataFrame({"age": age}))
    model = km.AutoSMMClassifier(covariates="age").fit(bags)
    columns = model.explain(bags, top=1).columns
    assert columns["column"][0] == "age"
    assert columns["importance"][0] > 5 * columns["importance"][1]
    in_months = km.Bags.from_arrays(points, meta=pd.DataFrame({"age": 12 * age}))
    with shift():
        np.testing.assert_allclose(model.predict_proba(in_months)[:, 1], 0.25)
