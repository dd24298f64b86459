"""The automatic SMMs with covariates."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.covariate_coding import Covariate
from kmedist.learn.stack import members, ridge_members
from tests.reference import real_data


def study(seed, n_bags=120, **changes):
    """A response that is the sum of a part in the points, one in age, and one in sex."""
    rng = np.random.default_rng(seed)
    points = rng.integers(0, 4, (n_bags, 4, 1)).astype(float)
    meta = pd.DataFrame({"age": rng.uniform(20, 80, n_bags), "sex": rng.choice(["F", "M"], n_bags)})
    y = 2 * points.mean(axis=(1, 2)) + ((meta["age"] - 50) / 20) ** 2 + 2 * (meta["sex"] == "M")
    return km.Bags.from_arrays(points, labels=y.to_numpy(), meta=meta.assign(**changes))


@pytest.fixture(scope="module")
def model():
    return km.AutoSMMRegressor(covariates=["age", "sex"]).fit(study(0))


def test_the_parts_add_up(model):
    assert model.score(study(1)) > 0.97
    assert km.AutoSMMRegressor().fit(study(0)).score(study(1)) < 0.55
    assert model.views_["weight"].sum() == pytest.approx(1)


def test_many_bags_and_large_groups_take_them_too(monkeypatch):
    monkeypatch.setattr(members, "MAX_VALIDATION_BAGS", 80)
    for module in (members, ridge_members):
        monkeypatch.setattr(module, "MAX_SMALL_GROUP", 5)
    model = km.AutoSMMRegressor(covariates=["age", "sex"]).fit(study(0), groups=np.arange(120) % 6)
    assert model.score(study(1)) > 0.95


def test_evaluate_says_what_the_points_add_and_the_forest_gets_them_too(model):
    result = km.evaluate(model, study(0), folds=2)
    assert 0.4 < result.baselines["covariates_alone"]["r2"] < 0.7
    assert result.differences["covariates_alone"]["r2"][1] > 0.1
    assert result.baselines["forest_on_summaries"]["r2"] > 0.6
    assert "what the points add" in repr(result)


def test_points_that_add_nothing_are_not_said_to():
    bags = study(0)
    y = bags.meta["age"].to_numpy() + np.random.default_rng(0).normal(0, 10, 120) > 50
    result = km.evaluate(km.AutoSMMClassifier(covariates="age"), bags, y, folds=2, baselines=[])
    assert result.baselines["covariates_alone"]["roc_auc"] > 0.85
    _, low, high = result.differences["covariates_alone"]["roc_auc"]
    assert -0.12 < low < 0 < high


def test_a_stored_model_keeps_the_covariates_alone(model, tmp_path):
    model.save(tmp_path / "model")
    before, after = (
        km.evaluate(each, study(1), folds="prefit") for each in (model, km.load(tmp_path / "model"))
    )
    assert (before.metrics, before.baselines) == (after.metrics, after.baselines)
    assert 0.3 < after.baselines["covariates_alone"]["r2"] < 0.7


def test_contributions_still_add_up_to_the_score(model):
    bags = study(1)[:10]
    explanation = model.explain(bags)
    totals = explanation.points.groupby("id")["contribution"].sum()
    np.testing.assert_allclose(totals, model.predict(bags), atol=1e-6)
    assert explanation.columns["importance"][0] > 0.5


@pytest.mark.parametrize(
    "column",
    [
        lambda gap: np.where(gap, np.nan, 1 + np.arange(len(gap)) % 3),
        lambda gap: pd.array(np.where(gap, None, 7), "Int64"),
        lambda gap: np.where(gap, None, "x"),
        lambda gap: gap,
        lambda gap: pd.Categorical(gap.astype(int)),
        lambda gap: pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(gap * 9, "D"),
        lambda gap: [f"2020-{1 + 9 * late:02}-{day + 1:02}" for day, late in enumerate(gap)],
    ],
    ids=["gaps", "nullable", "text", "boolean", "categorical", "dates", "written dates"],
)
def test_any_kind_of_column_is_learned_from(column):
    y = np.arange(30) % 2 == 1
    bags = study(0, 30, extra=column(y))
    model = km.AutoSMMClassifier(covariates=["extra"]).fit(bags[:20], y[:20])
    assert model.score(bags[20:], y[20:]) == 1


def test_size_counts_the_points_unless_meta_has_one():
    sizes = np.arange(40) % 10 + 1
    arrays = [np.ones((size, 1)) for size in sizes]
    counted = km.AutoSMMRegressor(covariates=["size"]).fit(arrays, sizes)
    with_column = km.Bags.from_arrays(arrays, meta=pd.DataFrame({"size": np.arange(40) % 3}))
    assert counted.score(with_column, sizes) > 0.99
    read = km.AutoSMMRegressor(covariates=["size"]).fit(with_column, np.arange(40) % 3)
    assert read.score(with_column, np.arange(40) % 3) > 0.99


def test_a_kept_column_serves_and_new_frames_bring_theirs_along():
    bags = study(0, 30)
    frame = pd.DataFrame({"bag": np.repeat(bags.ids, 4), "x": bags.samples[:, 0]})
    frame["age"] = np.repeat(bags.meta["age"].to_numpy(), 4)
    kept = km.read_bags(frame, bag="bag", keep="age")
    model = km.AutoSMMRegressor(covariates=["age"]).fit(kept, bags.labels)
    expected = km.AutoSMMRegressor(covariates=["age"]).fit(bags).predict(bags)
    np.testing.assert_allclose(model.predict(km.read_bags(frame, like=model)), expected, atol=1e-4)
    with pytest.raises(km.KmedistError, match="covariate 'age'.*one value for each bag"):
        model.predict(km.read_bags(frame.assign(age=np.arange(120)), like=model))


def test_what_is_missing_or_strange_is_named(model):
    with pytest.raises(km.KmedistError, match="lack the covariate 'age', 'sex'"):
        model.predict(list(study(1)))
    with pytest.raises(km.KmedistError, match="'age' holds numbers, but also 'old'"):
        model.predict(study(1, age="old"))
    with pytest.warns(km.KmedistWarning, match="'sex' has the value 'female'"):
        model.predict(study(1, sex="female"))
    with pytest.warns(km.KmedistWarning, match="'age' has no value for bag"):
        model.predict(study(1, age=np.nan))
    with pytest.raises(km.KmedistError, match="but also 'unknown'"):
        km.AutoSMMRegressor(covariates=["age"]).fit(
            study(0, age=["unknown", *map(str, range(119))])
        )
    with pytest.raises(km.KmedistError, match="names of columns"):
        km.AutoSMMRegressor(covariates=study(0).meta).fit(study(0))


def test_what_could_mislead_is_named(model):
    with pytest.warns(km.KmedistWarning, match="'age' of bag .* far outside"):
        model.predict(study(1, age=600))
    with pytest.raises(km.KmedistError, match="YYYY-MM-DD"):
        km.AutoSMMRegressor(covariates=["day"]).fit(study(0, day="02/03/2020"))
    bags = km.Bags(np.repeat(np.arange(9.0), 2)[:, None], 2 * np.arange(10), columns=["size"])
    with pytest.raises(km.KmedistError, match="--keep size"):
        km.AutoSMMRegressor(covariates=["size"]).fit(bags, np.arange(9))


DAYS = np.random.default_rng(0).integers(0, 1095, 120)
DATES = (np.datetime64("2020-01-01") + DAYS).astype(str)
NORMAL = np.random.default_rng(0).normal(size=120)
# A covariate as it is given, and the response that it tells.
TELLING = {
    "sentinels": (np.where(np.arange(120) % 100 == 0, 9999, NORMAL), NORMAL),
    "tiny and skewed": (1e-12 * np.exp(4 * NORMAL), NORMAL),
    "seasons": (DATES, np.sin(2 * np.pi * DAYS / 365)),
    "weekends": (DATES, DAYS % 7 // 5 * 1.0),
    "numbered batches": (DAYS % 15, NORMAL[DAYS % 15]),
}


@pytest.mark.parametrize("name", TELLING)
def test_the_covariates_alone_find_what_they_tell(name, tmp_path):
    column, y = TELLING[name]
    bags = study(0, extra=column)
    model = km.AutoSMMRegressor(covariates=["extra", "sex"])
    # Bags that share an exact response would otherwise count as one subject's.
    model.fit(bags[:80], y[:80], groups=np.arange(80)).save(tmp_path / "model")
    result = km.evaluate(
        km.load(tmp_path / "model"), bags[80:], y[80:], groups=np.arange(80, 120), folds="prefit"
    )
    assert result.baselines["covariates_alone"]["r2"] > 0.8


def test_a_sentinel_in_training_hides_no_far_value():
    age = Covariate.fit("age", pd.Series([*range(20, 80), 9999]), False)
    values = (np.array([50, 600, 9999]) - age.center) / age.spread
    assert age.are_far(values).tolist() == [False, True, False]


@pytest.mark.parametrize("value", [["a", "b"], {"a": 1}, np.arange(2)], ids=repr)
def test_several_values_for_a_bag_are_refused_by_name(value, model):
    bags = study(0, 6, sex=pd.Series(["F", None, value] * 2))
    for job in (km.AutoSMMRegressor(covariates="sex").fit, model.predict):
        with pytest.raises(km.KmedistError, match="'sex' has several values"):
            job(bags)


def test_kidney_biopsies(cli):
    points = real_data("arena/kidney_glomeruli/points.parquet")
    table = real_data("arena/kidney_glomeruli/bags.csv")
    flags = "--bag bag --label label --covariates age,sex --baselines none --json"
    found = cli(f"evaluate {flags} --label-table", table, points).json
    assert found["baselines"]["covariates_alone"]["roc_auc"] == pytest.approx(0.74, abs=0.02)
    assert found["metrics"]["roc_auc"] >= 0.81
    assert found["differences"]["covariates_alone"]["roc_auc"][1] > 0


def test_the_points_get_no_credit_for_covariates_that_score_below_chance():
    rng = np.random.default_rng(3)
    labels = np.arange(30) % 2
    points = rng.normal(size=(30, 20, 2)) + 3 * labels[:, None, None]
    # Each age is once in each class, so a fold's ages lean against those that it is trained on.
    meta = pd.DataFrame({"age": np.repeat(rng.normal(size=15), 2)})
    bags = km.Bags.from_arrays(points, labels=labels, meta=meta)
    found = km.evaluate(km.AutoSMMClassifier(covariates="age"), bags, baselines=[])
    assert found.baselines["covariates_alone"]["roc_auc"] < 0.45
    assert "no better than guessing. The points add 0.500" in " ".join(repr(found).split())
