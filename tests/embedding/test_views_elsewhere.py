"""Whatever takes ``features`` works with views, or refuses them with the cause."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import kmedist as km
from tests.reference import assert_close, spread_bags

BAGS = spread_bags(0, 20, 12)
LEVELS = np.arange(20.0) % 2
ROWS = np.asarray(BAGS.samples)


@pytest.fixture(scope="module")
def views():
    return km.embed(BAGS, features="views")


def test_gram_mmd_and_the_transformer_agree_with_the_embeddings(views):
    values = views.values.compute().astype(float)
    assert_close(km.gram(BAGS, features="views").values.compute(), values @ values.T)
    distances = km.mmd(BAGS[:5], BAGS, like=views, squared=True)
    assert_close(distances, cdist(values[:5], values, "sqeuclidean"))
    assert_close(km.MeanEmbedding(features="views").fit(BAGS).transform(BAGS), values)


def test_no_view_swamps_the_rest(views):
    variances = views.values.compute().var(axis=0)
    by_view = [variances[columns].sum() for columns in views.features.columns.values()]
    assert max(by_view) < 0.4 * sum(by_view)


REFUSED = {
    "unbiased gram": lambda views: km.gram(BAGS, like=views, unbiased=True),
    "unbiased mmd": lambda views: km.mmd(BAGS, like=views, squared=True, unbiased=True),
    "scales": lambda views: km.gram(BAGS, like=views, scales=[1, 2]),
    "tables": lambda _: km.two_sample_test(ROWS[:99], ROWS[99:], features="views"),
    "unequal sizes": lambda _: km.two_sample_test(BAGS, spread_bags(1, 20, 4), features="views"),
    "level 2": lambda _: km.SMMClassifier(level2_features="views").fit(BAGS),
    "conditional level 2": lambda _: km.ConditionalEmbedding(level2_features="views").fit(
        BAGS, LEVELS
    ),
    "conditional rows": lambda _: km.ConditionalEmbedding(features="views").fit(ROWS, ROWS[:, 0]),
    "squash_bags": lambda views: km.squash_bags(BAGS, 3, like=views),
    "squash_rows": lambda views: km.squash_rows(ROWS, 3, like=views),
    "kernel_scale": lambda _: km.SMMSearchCV(
        km.SMMClassifier(features="views"), {"kernel_scale": [1, 2]}
    ).fit(BAGS),
}


@pytest.mark.parametrize("use", REFUSED)
def test_what_needs_one_kernel_refuses_views(views, use):
    with pytest.raises(km.KmedistError, match="one kernel, and views are"):
        REFUSED[use](views)


def test_views_take_no_kernel():
    with pytest.raises(km.KmedistError, match="their own kernels"):
        km.embed(BAGS, kernel="laplacian", features="views")


def test_a_search_tunes_level_2_on_views_but_no_automatic_smm():
    search = km.SMMSearchCV(km.SMMClassifier(features="views", C=1.0), cv=2).fit(BAGS)
    assert "param_kernel_scale" not in search.cv_results_
    assert search.score(spread_bags(1, 20, 12)) > 0.85
    with pytest.raises(km.KmedistError, match="nothing to search"):
        km.SMMSearchCV(km.AutoSMMClassifier()).fit(BAGS)


def test_collections_of_like_sizes_are_tested():
    assert km.two_sample_test(BAGS[::2], BAGS[1::2], features="views").pvalue < 0.01
    assert km.two_sample_test(BAGS[:10], BAGS[10:], features="views").pvalue > 0.05


def test_a_linear_machine_on_views_claims_no_bound_and_no_error(views):
    model = km.SMMClassifier(level2=None, C=1.0).fit(views)
    explanation = model.explain(BAGS)
    assert explanation.linearised
    assert "risk_bound" not in explanation.bags
    assert model.facts()["approximation_error"] is None


def test_one_class_finds_a_few_stray_points():
    aurocs = []
    for seed in range(3):
        bags = np.random.default_rng(seed).normal(size=(70, 100, 2))
        bags[60:, :3] += 5
        model = km.OneClassSMM(features="views").fit(bags[:40])
        aurocs.append(roc_auc_score(np.arange(30) >= 20, -model.decision_function(bags[40:])))
    assert np.mean(aurocs) > 0.9


def test_a_conditional_model_answers_near_bags_and_warns_of_far_ones():
    rng = np.random.default_rng(0)
    spreads = rng.uniform(1, 3, 100)
    bags = rng.normal(size=(100, 50, 2)) * spreads[:, None, None]
    model = km.ConditionalEmbedding(features="views").fit(bags[:80], spreads[:80])
    assert model.score(bags[80:], spreads[80:]) > 0.8
    with pytest.warns(km.KmedistWarning, match="far"):
        model.predict(bags[:2] + 20)
