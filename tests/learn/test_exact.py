import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

import kmedist as km
from tests.reference import random_bags, spread_bags


@pytest.mark.parametrize("solver", ["auto", "libsvm", "distributed"])
@pytest.mark.parametrize(
    ("kernel", "theirs"),
    [
        (km.RBF.from_gamma(0.4), {"gamma": 0.4}),
        (km.Linear(), {"kernel": "linear"}),
        (km.Polynomial(2, 1.0), {"kernel": "poly", "degree": 2, "gamma": 1, "coef0": 1}),
    ],
)
def test_one_point_bags_give_svcs_decision_values(kernel, theirs, solver):
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(120, 3)), rng.normal(size=(30, 3))
    y = x[:, 0] + x[:, 1] ** 2 + rng.normal(size=120) > 1
    options = {"tol": 1e-8} if solver == "distributed" else {}
    model = km.SMMClassifier(kernel, level2=None, C=2, features=None, solver=solver, **options).fit(
        x, y
    )
    expected = SVC(C=2, tol=1e-8, **theirs).fit(x, y).decision_function(new)
    np.testing.assert_allclose(model.decision_function(new), expected, atol=1e-3)


@pytest.mark.parametrize("level2", [None, "rbf", km.Polynomial(2), km.Laplacian(0.5)], ids=str)
def test_every_route_gives_the_same_machine(level2, tmp_path):
    train, new = spread_bags(0, size=6, classes=("a", "b", "c")), spread_bags(1, 9, size=6)
    gram = km.gram(train, kernel=km.RBF(3.0), store=tmp_path / "gram")

    def scores(data, test, **options):
        model = km.SMMClassifier(km.RBF(3.0), level2=level2, C=5, tol=1e-5, **options).fit(data)
        model.save(tmp_path / "model", overwrite=True)
        found = km.load(tmp_path / "model").decision_function(test)
        np.testing.assert_allclose(found, model.decision_function(test), atol=1e-9)
        return found

    expected, between = scores(train, new, features=None), km.gram(new, train[::-1], like=gram)
    for found in (
        scores(train, new, features=None, solver="distributed"),
        scores(train, between, features=None),
        scores(gram, between),
        scores(gram[::-1], between, solver="distributed"),
        scores(train, new, features="nystrom"),
    ):
        np.testing.assert_allclose(found, expected, atol=2e-2)


def test_a_gram_matrix_is_split_by_id():
    bags = spread_bags(0, size=4, ids=[f"b{i}" for i in range(40)])
    model = km.SMMClassifier(km.RBF(2.0), C=5, features=None)
    on_bags, on_gram = (
        cross_val_score(model, each, bags.labels, cv=3)
        for each in (bags, km.gram(bags, kernel=km.RBF(2.0)))
    )
    np.testing.assert_array_equal(on_bags, on_gram)


def test_a_level_2_in_the_gram_matrix_is_not_applied_twice():
    bags = spread_bags(0, size=4)
    plain, finished = km.gram(bags), km.gram(bags, level2="rbf")
    first, second = (km.SMMClassifier(C=5).fit(each) for each in (plain, finished))
    np.testing.assert_allclose(
        first.decision_function(plain), second.decision_function(finished), atol=1e-3
    )
    with pytest.raises(km.KmedistError, match="another fitted kernel"):
        second.predict(plain)
    with pytest.raises(km.KmedistError, match="already has the level 2"):
        km.SMMClassifier(level2="polynomial").fit(finished)


@pytest.mark.parametrize("from_gram", [False, True])
def test_too_many_bags_for_libsvm_get_a_factor_whose_error_is_reported(from_gram, monkeypatch):
    bags = spread_bags(0, 300, size=8)
    data, exact = (
        km.gram(bags) if from_gram else bags,
        km.SMMClassifier(C=3, features=None).fit(bags),
    )
    for module in ("routes", "exact"):
        monkeypatch.setattr(f"kmedist.learn.kernel_machine.{module}.gram_fits", lambda count: False)
    monkeypatch.setattr("kmedist.learn.kernel_machine.exact._MAX_FULL_RANK", 100)
    models = []
    for rank in (8, 32, 128):
        monkeypatch.setattr("kmedist.learn.kernel_machine.exact._DEFAULT_RANK", rank)
        models.append(km.SMMClassifier(C=3, features=None).fit(data))
    assert (exact.solver_, models[0].solver_, models[0].coef_.shape) == (
        "libsvm",
        "distributed",
        (1, 8),
    )
    assert models[0].level2_error_ > 2 * models[1].level2_error_ > 4 * models[2].level2_error_ > 0
    assert np.mean(models[2].predict(data) == exact.predict(bags)) > 0.98


def test_auto_takes_more_features_where_they_fall_short_and_never_the_exact_kernel():
    easy, hard = spread_bags(0), random_bags(0, 40, d=20, most=150, labels=np.arange(40) % 2)
    assert km.SMMClassifier(C=1).fit(easy).features_.n_components <= 1024
    assert km.SMMClassifier(km.RBF(3.0), C=1).fit(hard).features_.n_components == 4096


def test_real_differences_as_small_as_rounding_are_learned():
    rng, y = np.random.default_rng(0), np.arange(20) % 2
    bags = rng.normal(size=(30, 2)) + 1e-3 * (y + 0.1 * rng.normal(size=20))[:, None, None]
    assert km.SMMClassifier().fit(bags, y).score(bags, y) == 1


@pytest.mark.parametrize("options", [{}, {"level2": None}, {"kernel": "linear"}])
def test_the_order_of_the_same_rows_is_not_learned(options):
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    values = np.linspace(-1, 1, 100)[:, None] ** 3
    bags = [rng.permutation(values) if label else values for label in y]
    result = km.evaluate(km.SMMClassifier(**options), bags, y, baselines=[])
    assert result.metrics["roc_auc"] == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize("features", [None, "auto", "random"])
def test_the_flexible_svm_sees_the_covariances(features, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    data = km.Gaussians(
        rng.normal(scale=0.3, size=(120, 2)), np.where(y[:, None], [1, 0.1], [0.1, 1]), labels=y
    )
    km.SMMClassifier(features=features).fit(data[:80]).save(tmp_path / "model")
    assert km.load(tmp_path / "model").score(data[80:]) == 1


def test_bags_of_words_survive_in_a_saved_model(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    bags = km.Bags.from_counts(
        rng.poisson(np.where(y[:, None], [9, 1, 3], [1, 9, 3])), rng.normal(size=(3, 2)), labels=y
    )
    km.SMMClassifier(features=None).fit(bags).save(tmp_path / "model")
    assert km.load(tmp_path / "model").score(bags) == 1


def test_mismatched_matrices_are_refused():
    train, other = spread_bags(0), spread_bags(1)
    gram = km.gram(train)
    model = km.SMMClassifier(C=1).fit(gram)
    for call, message in [
        (lambda: km.SMMClassifier().fit(km.gram(other, train)), "another bag with the same id"),
        (lambda: model.predict(km.gram(train, other, like=gram)), "another bag with the same id"),
        (lambda: model.predict(km.gram(other, train[:2], like=gram)), "no column for bag"),
        (lambda: model.predict(km.gram(other, train, kernel=km.RBF(9.0))), "another fitted kernel"),
        (lambda: model.predict(other), "does not hold the training bags"),
        (lambda: km.SMMClassifier(features="random").fit(gram), "features asks for"),
        (lambda: km.SMMClassifier(features=None).fit(km.embed(train)), "the exact kernel"),
    ]:
        with pytest.raises(km.KmedistError, match=message):
            call()


@pytest.mark.parametrize("shift", [0, 1e7])
def test_columns_of_other_bags_with_the_same_means_are_refused(shift):
    first, second = (
        each - each.mean(axis=1, keepdims=True) + shift
        for each in np.random.default_rng(0).normal(size=(2, 12, 9, 2))
    )
    model = km.SMMClassifier(C=1).fit(km.gram(first), np.arange(12) % 2)
    assert len(model.predict(km.gram(second, first[:, ::-1], like=model))) == 12
    with pytest.raises(km.KmedistError, match="another bag"):
        model.predict(km.gram(first, second, like=model))


def test_both_solvers_agree_on_an_indefinite_gram_matrix():
    y = np.arange(60) % 2
    gram = km.gram(
        np.random.default_rng(0).normal(size=(60, 4, 2)) * (1 + y[:, None, None]), unbiased=True
    )
    found = [
        km.SMMClassifier(level2=None, C=30, solver=solver).fit(gram, y)
        for solver in ("libsvm", "distributed")
    ]
    assert found[0].objective_ == pytest.approx(found[1].objective_, rel=1e-3)
