"""Novelty and the shift warning. ``python -m benchmarks evidence`` measures their rates."""

import dask.array as da
import numpy as np
import pytest

import kmedist as km
from kmedist.errors import withholding_warnings
from kmedist.learn import novelty


def cohort(seed, n_bags=60, size=12, **options):
    rng = np.random.default_rng(seed)
    y = np.arange(n_bags) % 2
    points = rng.normal(size=(n_bags, size, 3)) + 0.3 * rng.normal(size=(n_bags, 1, 3))
    points[:, :, 0] += 2 * y[:, None]
    return km.Bags.from_arrays(points, labels=y, columns=["u", "v", "w"], **options)


def changed(bags, change):
    points = np.array(bags.samples)
    change(points)
    return km.Bags(points, bags.offsets, columns=bags.columns)


MODELS = {
    "automatic": km.AutoSMMClassifier(),
    "features": km.SMMClassifier(features=km.Nystrom(64)),
    "exact": km.SMMClassifier(features=None),
    "search": km.SMMSearchCV(km.SMMClassifier(), {"C": [1]}, cv=2),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param].fit(cohort(0, 120))


def test_pvalues_of_like_bags_are_about_uniform(model):
    pvalues = model.novelty(cohort(1, 400))
    assert pvalues.min() >= 1 / 121
    for level in (0.1, 0.5):
        assert np.mean(pvalues <= level) == pytest.approx(level, abs=0.1)


def test_like_bags_and_one_class_of_them_get_no_warning(model):
    bags = cohort(2)
    with withholding_warnings() as caught:
        for part in (bags, bags[bags.labels == 0], bags[:1]):
            model.predict(part)
    assert caught == []


def test_a_moved_column_is_named_and_no_other(model):
    with pytest.warns(
        km.KmedistWarning, match=r"deviations, 'w' is lower by (0\.9\d?|1(\.1)?)\. "
    ) as caught:
        model.predict_proba(cohort(3).shifted(np.array([0, 0, -1.0])))
    assert caught[0].message.code == "shift"
    with pytest.warns(km.KmedistWarning, match="'v' is wider"):
        model.predict(changed(cohort(3), lambda x: np.multiply(x, [1, 2, 1], out=x)))


def test_one_far_bag_among_many_is_named(model):
    bags = changed(cohort(4, 600), lambda x: x[-12:, 1].fill(30))
    with pytest.warns(
        km.KmedistWarning, match="Bag '599' lies far outside everything seen, in 'v'"
    ):
        model.predict(bags)


def test_it_survives_storage_and_chunks(model, tmp_path):
    bags = cohort(5)
    lazy = km.Bags(da.from_array(bags.samples, (100, 3)), bags.offsets)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(km.load(tmp_path / "model").novelty(lazy), model.novelty(bags))


def test_another_shape_with_the_same_moments_is_novel():
    rng = np.random.default_rng(0)
    model = km.SMMRegressor().fit(rng.normal(size=(40, 300, 2)), rng.normal(size=40))
    assert model.novelty(np.repeat(rng.normal(size=(5, 300, 1)), 2, axis=2)).max() == 1 / 41


def test_replicates_are_held_out_together():
    people = np.repeat(np.arange(30), 4)
    model = km.SMMClassifier().fit(cohort(0, 30)[people], groups=people)
    pvalues = model.novelty(cohort(1, 200))
    assert pvalues.min() >= 1 / 31
    assert np.mean(pvalues <= 0.1) < 0.2


def test_a_rare_class_is_not_forgotten_among_many_bags(monkeypatch):
    monkeypatch.setattr(novelty, "SAMPLE_BAGS", 40)
    y = np.arange(300) < 8
    x = np.random.default_rng(0).normal(size=(300, 2)) + 9 * y[:, None]
    assert np.median(km.SMMClassifier(C=1).fit(x, y).novelty(x[y])) > 0.2


@pytest.mark.parametrize("job", [km.embed, km.gram])
def test_a_model_without_points_warns_but_cannot_name_columns(job):
    train = cohort(0)
    model = km.SMMClassifier().fit(job(train))
    moved = cohort(1).shifted(np.array([0, 3.0, 0]))
    new = km.embed(moved, like=model) if job is km.embed else km.gram(moved, train, like=model)
    with pytest.warns(km.KmedistWarning, match="are novel.*To name the columns"):
        model.predict(new)


def test_a_model_of_stored_views_names_columns():
    model = km.AutoSMMClassifier().fit(km.embed(cohort(0), features="views"))
    moved = cohort(1).shifted(np.array([0, 1.5, 0]))
    for new in (moved, km.embed(moved, like=model)):
        with pytest.warns(km.KmedistWarning, match="'v' is higher"):
            model.predict(new)


def test_anomaly_detection_gives_pvalues_and_no_warning():
    model = km.OneClassSMM().fit(cohort(0))
    far = cohort(1).shifted(np.array([0, 30.0, 0]))
    assert (model.predict(far) == -1).all()
    assert model.novelty(far).max() == 1 / 61
