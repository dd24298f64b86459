"""The automatic SMM on wide bags, where a few points give the label away."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import kmedist as km
from kmedist.learn.stack import members, witness

N_KEYS = 4


def slides(kinds, n_keys=N_KEYS, seed=0):
    """Bags of 100 points in 48 columns. Unless a bag's kind is 0, its first points are marked."""
    loadings = np.random.default_rng(0).normal(size=(8, 48))
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(len(kinds), 100, 8)) + rng.normal(0, 0.3, (len(kinds), 1, 8))
    for bag, kind, count in zip(factors, kinds, np.broadcast_to(n_keys, len(kinds)), strict=True):
        bag[:count, kind] += 6 * (kind > 0)
    return factors @ loadings + rng.normal(size=(len(kinds), 100, 48))


Y = np.arange(40) % 2


@pytest.fixture(scope="module")
def model():
    return km.AutoSMMClassifier().fit(slides(Y), Y)


def test_a_few_marked_points_are_found_and_shown(model):
    new = slides(Y, seed=1)
    assert roc_auc_score(Y, model.decision_function(new)) > 0.97
    losses = model.views_.set_index("view")["loss"]
    assert losses["witness"] < 0.7 * losses["shape_standard"]
    scores = model.explain(new[1:10:2]).points["score"]
    assert roc_auc_score(np.tile(np.arange(100) < N_KEYS, 5), scores) > 0.95


def test_a_stored_model_scores_alike_and_lists_its_members(model, tmp_path):
    model.save(tmp_path / "model.zarr")
    loaded = km.load(tmp_path / "model.zarr")
    new = slides(Y[:6], seed=1)
    np.testing.assert_allclose(loaded.decision_function(new), model.decision_function(new))
    assert loaded.views_.equals(model.views_)


def test_each_of_several_classes_has_its_own_marked_points():
    kinds = np.arange(60) % 3
    model = km.AutoSMMClassifier().fit(slides(kinds), kinds)
    assert model.score(slides(kinds, seed=1), kinds) > 0.9


def test_a_response_that_counts_marked_points_is_learned():
    counts = np.arange(50) % 10
    marked = np.ones(50, int)
    model = km.AutoSMMRegressor().fit(slides(marked, counts), -counts)
    assert model.score(slides(marked, counts, seed=1), -counts) > 0.75


def test_no_member_learns_shuffled_labels():
    shuffled = np.random.default_rng(0).permutation(Y)
    assert km.AutoSMMClassifier().fit(slides(Y), shuffled).views_["loss"].min() > 0.8


def test_a_permutation_is_fitted_as_if_it_were_the_only_target():
    shuffled = np.random.default_rng(0).permutation(Y)
    bags = slides(Y)
    new = slides(Y[:8], seed=1)
    together = km.AutoSMMRegressor().fit(bags, np.c_[Y, shuffled]).predict(new)
    alone = km.AutoSMMRegressor().fit(bags, shuffled).predict(new)
    np.testing.assert_allclose(together[:, 1], alone, atol=0.05)


def test_samples_of_the_bags_and_of_their_points_are_enough(monkeypatch, small_chunks):
    monkeypatch.setattr(witness, "_MAX_SAMPLE_POINTS", 2000)
    monkeypatch.setattr(witness, "_MIN_POINTS_PER_BAG", 50)
    monkeypatch.setattr(members, "MAX_VALIDATION_BAGS", 40)
    y = np.arange(60) % 2
    model = km.AutoSMMClassifier().fit(slides(y), y)
    assert model.views_.set_index("view").loc["witness", "loss"] < 0.5
    assert roc_auc_score(Y, model.decision_function(slides(Y, seed=1))) > 0.95


def test_stored_views_leave_the_witness_out_and_say_so(model):
    views = km.embed(slides(Y), like=model)
    with pytest.warns(km.KmedistWarning, match="left out.*: witness"):
        from_views = km.AutoSMMClassifier().fit(views, Y)
    assert set(model.views_["view"]) - set(from_views.views_["view"]) == {"witness"}
    with pytest.raises(ValueError, match="read the points"):
        model.predict(views)


@pytest.mark.parametrize("n_groups", [4, 6])
def test_a_few_groups_do_not_give_their_labels_away(n_groups):
    groups = np.arange(60) % n_groups
    points = np.random.default_rng(0).normal(size=(60, 20, 32))
    model = km.AutoSMMClassifier().fit(points, groups % 2, groups=groups)
    assert model.views_["loss"].min() > 0.9


def test_a_bootstrap_sample_of_bags_is_fitted():
    rows = np.random.default_rng(0).integers(0, 40, 40)
    model = km.AutoSMMClassifier().fit(km.Bags.from_arrays(slides(Y))[rows], Y[rows])
    assert roc_auc_score(Y, model.decision_function(slides(Y, seed=1))) > 0.9
