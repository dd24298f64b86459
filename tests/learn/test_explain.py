import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import kmedist as km
from kmedist.learn.explain import attribution, column_shares

rng = np.random.default_rng(0)
Y = np.arange(24) % 3
ARRAYS = [rng.normal(scale=[1 + label, 1], size=(rng.integers(5, 30), 2)) for label in Y]
WEIGHTS = [rng.uniform(0.5, 2, len(each)) for each in ARRAYS]
BAGS = km.Bags.from_arrays(ARRAYS, weights=WEIGHTS, labels=Y, columns=["signal", "noise"])
CHUNKED = km.Bags(
    da.from_array(BAGS.samples, (11, 2)), BAGS.offsets, weights=BAGS.weights, labels=Y
)


@pytest.mark.parametrize("features", [None, "nystrom", "random"])
def test_with_a_linear_level_2_a_point_scores_as_its_own_bag(features, monkeypatch):
    monkeypatch.setattr(attribution, "_BAGS_AT_ONCE", 10)
    model = km.SMMClassifier(level2=None, C=10, features=features, dtype="float64").fit(BAGS)
    found = model.explain(CHUNKED, target=2)
    np.testing.assert_allclose(
        found.points.score, model.decision_function(BAGS.samples)[:, 2], atol=1e-6
    )
    np.testing.assert_allclose(
        found.points.groupby("id").contribution.sum(), model.decision_function(BAGS)[:, 2]
    )
    own = found.points[found.points.id == 5]
    hinge = np.maximum(0, 1 - own.score) @ own.weight - max(0, 1 - own.contribution.sum())
    assert found.bags.risk_deviation[5] == pytest.approx(hinge)
    assert (found.bags.risk_deviation <= found.bags.risk_bound).all()
    assert not found.linearised


def test_the_bound_is_the_formula():
    model = km.SMMClassifier(km.RBF(2.0), level2=None, C=10, features="nystrom").fit(ARRAYS, Y > 0)
    sigma = np.sqrt(ARRAYS[0].var(axis=0).sum()) / 2
    assert model.explain(ARRAYS).bags.risk_bound[0] == pytest.approx(
        2 * np.linalg.norm(model.coef_) * sigma, 1e-3
    )


@pytest.mark.parametrize(
    "options",
    [
        {"features": None},
        {"features": None, "level2": km.Polynomial(3)},
        {"features": "nystrom", "level2": "matern"},
        {"features": "random", "level2_features": "random"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The new bags are unlike")
def test_otherwise_its_score_is_the_effect_of_more_weight_on_it(options):
    model = km.SMMRegressor(C=10, dtype="float64", **options).fit(BAGS[:20])
    found, step = model.explain(CHUNKED[[22, 21, 22]]), 1e-5
    shares = WEIGHTS[21] / WEIGHTS[21].sum()
    moved = [(1 - step) * shares + step * each for each in np.eye(len(shares))]
    before = model.predict(BAGS[[21]])
    rates = (
        model.predict(km.Bags.from_arrays([ARRAYS[21]] * len(shares), weights=moved)) - before
    ) / step
    np.testing.assert_allclose(found.points.score[found.points.id == 21], before + rates, atol=2e-3)
    assert (found.bags.id.tolist(), found.linearised, "risk_bound" in found.bags) == (
        [22, 21, 22],
        True,
        False,
    )


def test_the_top_points_push_the_way_that_the_score_went():
    model = km.SMMClassifier().fit(BAGS, Y > 0)
    every, top = (
        model.explain(CHUNKED.with_table(BAGS.table.from_ids(BAGS.ids))),
        model.explain(CHUNKED, top=2),
    )
    for bag, score in enumerate(model.decision_function(BAGS)):
        expected = np.sort(np.sign(score) * every.points.contribution[every.points.id == bag])[
            ::-1
        ][:2]
        np.testing.assert_allclose(
            np.sign(score) * top.points.contribution[top.points.id == bag], expected
        )
    assert top.columns.column.tolist() == [0, 1]
    assert top.columns.importance[0] > 2 * top.columns.importance[1]


def test_points_are_traced_to_their_files_and_rows(tmp_path):
    frame = pd.DataFrame(
        {"bag": rng.integers(0, 12, 200), "x": rng.normal(size=200), "place": np.arange(200)}
    )
    frame = frame.assign(y=frame.bag % 2, x=frame.x.mask(frame.place == 3))
    frame[:120].to_csv(tmp_path / "a.csv", index=False)
    frame[120:].to_csv(tmp_path / "b.csv", index=False)
    km.read_bags(tmp_path, bag="bag", label="y", keep="place", missing="drop").save(
        tmp_path / "store"
    )
    bags = km.load(tmp_path / "store")
    points = km.SMMClassifier(C=1).fit(bags).explain(bags[::-2], top=4).points
    assert (points.row - 1 + 120 * points.file.str.endswith("b.csv") == points.place).all()
    assert frame.bag[points.place].astype(str).tolist() == points.id.tolist()


def test_gaussians_and_words():
    gaussians = km.Gaussians.from_bags(BAGS)
    found = km.SMMClassifier(level2=None, C=10).fit(gaussians).explain(gaussians)
    assert 0 < found.bags.risk_deviation.max() < found.bags.risk_bound.min()
    assert found.columns.column[0] == "signal"
    words = km.Bags.from_counts(rng.poisson(2, (24, 9)), rng.normal(size=(9, 2)), labels=Y)
    spelled = km.Bags(words.samples, words.offsets, weights=words.weights)
    model = km.SMMRanker(C=1, features=None).fit(words)
    np.testing.assert_allclose(
        model.explain(words).points.score, model.explain(spelled).points.score, atol=1e-3
    )


@pytest.mark.parametrize("level2", ["rbf", None])
def test_a_planted_two_percent_comes_first(level2):
    rng, y = np.random.default_rng(1), np.arange(80) % 2
    points = rng.normal(size=(80, 1000, 4))
    points[y == 1, :20] = 0.3 * points[y == 1, :20] + [2, 2, 0, 0]
    found = km.SMMClassifier(level2=level2).fit(points[:60], y[:60]).explain(points[61::2])
    assert roc_auc_score(found.points.point < 20, found.points.contribution) >= 0.95
    assert set(found.columns.column[:2]) == {0, 1}


@pytest.mark.parametrize("top", [1, None])
def test_a_linear_score_s_shares_are_its_terms(top, monkeypatch):
    monkeypatch.setattr(column_shares, "_BATCH_POINTS", 250)
    model = km.SMMClassifier(km.Linear(), level2=None, C=10, dtype="float64").fit(BAGS)
    slopes = model.decision_function(np.eye(2)) - model.decision_function(np.zeros((1, 2)))
    order = np.arange(24)[::-1]
    means = np.array([np.average(ARRAYS[i], axis=0, weights=WEIGHTS[i]) for i in order])
    found = model.explain(CHUNKED[order], top=top)
    targets = found.bags.target.to_numpy(int)
    assert len(set(targets)) > 1
    assert found.by_column.index.tolist() == order.tolist()
    expected = (means - means.mean(axis=0)) * slopes.T[targets]
    np.testing.assert_allclose(found.by_column, expected, atol=1e-6)


def test_shares_are_of_the_user_s_own_columns_and_add_up():
    rng = np.random.default_rng(0)
    bag = np.repeat(np.arange(40), 30)
    age, is_red = rng.normal(size=40), rng.random(1200) < rng.random(40)[bag]
    frame = pd.DataFrame({"bag": bag, "age": age[bag], "colour": np.where(is_red, "red", "blue")})
    frame["gappy"] = np.where(rng.random(1200) < 0.2, np.nan, rng.normal(size=1200))
    reds = np.bincount(bag, is_red) / 30
    frame["y"] = (4 * reds - age)[bag]
    bags = km.read_bags(frame, bag="bag", label="y", keep="age")
    found = km.AutoSMMRegressor(covariates="age").fit(bags).explain(bags, top=1)
    shares, scores = found.by_column, found.bags.score
    assert shares.columns.tolist() == ["colour", "gappy", "age"]
    np.testing.assert_allclose(shares.sum(axis=1), scores - scores.mean(), atol=1e-6)
    rows = shares.index.astype(int)
    assert np.corrcoef(shares.colour, reds[rows])[0, 1] > 0.95
    assert np.corrcoef(shares.age, age[rows])[0, 1] < -0.95
    assert found.columns.column.tolist()[-1] == "gappy"


def test_wide_data_s_planted_columns_come_first_from_a_few_passes(monkeypatch):
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    points = rng.normal(size=(30, 150, 270)).astype("float32")
    points[y == 1, :20, 100:110] += 4
    model = km.SMMClassifier(C=10, features=km.Nystrom(64)).fit(points, y)
    found = model.explain(points, top=1)
    passes = []
    mixed_bags = column_shares.mixed_bags
    monkeypatch.setattr(column_shares, "mixed_bags", lambda *a: passes.append(1) or mixed_bags(*a))
    assert set(found.columns.column[:10]) == set(range(100, 110))
    assert (found.by_column.loc[:, 100:109].sum(axis=1) > 0).tolist() == (y == 1).tolist()
    assert len(passes) == 14
    # With all the points' scores at hand, the same shares take no pass for those.
    monkeypatch.delattr(column_shares, "attribute_in_batches")
    np.testing.assert_allclose(model.explain(points).by_column, found.by_column, atol=1e-4)


def test_columns_that_matter_only_together_share_the_score():
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    points = rng.normal(size=(30, 100, 4))
    points[:, :, 3] = 0.6 * points[:, :, 3] + np.where(y, 0.8, -0.8)[:, None] * points[:, :, 1]
    model = km.SMMClassifier(C=10).fit(points, y)
    columns = model.explain(points, top=1).columns
    assert set(columns.column[:2]) == {1, 3}
    assert columns.importance[1] > 3 * columns.importance[2]
    with pytest.warns(km.KmedistWarning, match="too few"):
        assert model.explain(points[:1]).by_column.isna().all(axis=None)
