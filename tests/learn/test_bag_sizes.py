"""The number of points that were sampled tells nothing, unless it is asked for."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import kmedist as km

Y = np.arange(60) % 2


def cohort(seed, small=15, large=150, shift=0.0, are_large=Y):
    rng = np.random.default_rng(seed)
    sizes = np.where(are_large, large, small) + rng.integers(0, 4, len(Y))
    return [rng.normal(shift * label, 1, (size, 2)) for size, label in zip(sizes, Y, strict=True)]


def thinning():
    return pytest.warns(km.KmedistWarning, match="counts by at most 1[5-8] random points")


@pytest.mark.parametrize("kind", [km.AutoSMMClassifier, km.SMMRegressor, km.SMMRanker])
def test_a_model_learns_nothing_from_size_and_neither_does_its_store(kind, tmp_path):
    with thinning():
        model = kind().fit(cohort(0), Y)
    model.save(tmp_path / "model")
    method = "decision_function" if kind is km.AutoSMMClassifier else "predict"
    scores = getattr(km.load(tmp_path / "model"), method)(cohort(1))
    np.testing.assert_array_equal(scores, getattr(model, method)(cohort(1)))
    assert 0.3 < roc_auc_score(Y, scores) < 0.7


def test_a_search_thins_for_its_best_estimator(tmp_path):
    with thinning():
        km.SMMSearchCV(km.SMMClassifier(), {"C": [1]}).fit(cohort(0), Y).save(tmp_path / "model")
    explained = km.load(tmp_path / "model").explain(cohort(1))
    assert explained.points.groupby("id").size().max() <= 18


def test_the_baselines_learn_nothing_from_size_either():
    with thinning():
        result = km.evaluate(km.AutoSMMClassifier(), cohort(0), Y)
    assert result.metrics["roc_auc"] < 0.7
    assert result.baselines["forest_on_summaries"]["roc_auc"] < 0.7


def test_size_counts_as_a_covariate():
    result = km.evaluate(km.AutoSMMClassifier(covariates="size"), cohort(0), Y, baselines=[])
    assert result.metrics["roc_auc"] == 1


def test_a_signal_is_found_whichever_class_is_then_the_larger():
    with thinning():
        model = km.AutoSMMClassifier().fit(cohort(0, shift=0.4), Y)
    swapped = cohort(1, shift=0.4, are_large=1 - Y)
    assert roc_auc_score(Y, model.decision_function(swapped)) > 0.85


def test_bags_stay_whole_where_the_signal_outweighs_sampling():
    bags = cohort(0, shift=3)
    assert len(km.AutoSMMClassifier().fit(bags, Y).explain(bags).points) == sum(map(len, bags))


@pytest.mark.parametrize("job", [km.embed, km.gram])
def test_what_cannot_be_thinned_is_refused(job):
    with pytest.raises(km.KmedistError, match="--thin 1[5-8]"):
        km.SMMClassifier().fit(job(cohort(0)), Y)
    km.SMMClassifier().fit(job(cohort(0, shift=2, are_large=np.arange(60) % 6 % 5 % 2)), Y)


def test_weighted_bags_can_be_thinned_to_one_point():
    bags = km.Bags.from_arrays([np.eye(2), np.eye(2)], weights=[[1, 2], [3, 4]]).thin(1)
    assert km.embed(bags, kernel="linear").values.sum().compute() == pytest.approx(2)


@pytest.mark.parametrize("level2", ["rbf", None])
def test_small_ordinary_bags_are_no_anomalies(level2, tmp_path):
    rng = np.random.default_rng(0)
    km.OneClassSMM(level2=level2).fit(rng.normal(size=(120, 150, 2))).save(tmp_path / "model")
    model = km.load(tmp_path / "model")
    for size in (8, 40, 150):
        assert 0.02 < np.mean(model.predict(rng.normal(size=(300, size, 2))) == -1) < 0.2
    assert (model.predict(rng.normal(1.5, 1, (20, 40, 2))) == -1).all()


def test_the_threshold_of_embeddings_follows_the_sizes_that_it_saw():
    rng = np.random.default_rng(0)
    sizes = np.tile([20, 200], 80)
    train = km.embed([rng.normal(size=(size, 2)) for size in sizes])
    model = km.OneClassSMM().fit(train)
    is_flagged = model.predict([rng.normal(size=(size, 2)) for size in np.tile(sizes, 3)]) == -1
    assert 0.03 < is_flagged[::2].mean() < 0.2
    assert 0.03 < is_flagged[1::2].mean() < 0.2
    with pytest.raises(km.KmedistError, match="size is 5"):
        model.predict(rng.normal(size=(3, 5, 2)))


def weighted(bags):
    """The same distributions, with every bag padded to one size by rows of no weight."""
    weights = [np.arange(160) < len(bag) for bag in bags]
    return km.Bags.from_arrays([np.resize(bag, (160, 2)) for bag in bags], weights=weights)


def fitted(bags):
    return km.Gaussians.from_bags(km.Bags.from_arrays(bags))


@pytest.mark.parametrize("disguise", [weighted, fitted])
def test_sizes_in_disguise_are_refused_unless_there_is_a_signal(disguise):
    with pytest.raises(km.KmedistError, match="effective sizes"):
        km.SMMClassifier().fit(disguise(cohort(0)), Y)
    bags = disguise(cohort(0, shift=3))
    assert km.SMMClassifier().fit(bags, Y).score(bags, Y) == 1


def test_embeddings_like_a_model_are_thinned_as_it_thins():
    with thinning():
        model = km.SMMRegressor().fit(cohort(0), Y)
    embedded = km.embed(cohort(1), like=model)
    np.testing.assert_allclose(model.predict(embedded), model.predict(cohort(1)), atol=1e-4)
