import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import kmedist as km
from kmedist.embedding.embed import embed_bags
from kmedist.learn.kernel_machine import routes

rng = np.random.default_rng(0)
SPREADS = rng.uniform(1, 1.6, 60)
BAGS = km.Bags.from_arrays(
    [rng.normal(scale=spread, size=(30, 2)) for spread in SPREADS], labels=SPREADS > 1.3
)


def test_it_finds_what_grid_search_does_with_one_embedding_for_each_lengthscale(monkeypatch):
    model = km.SMMRegressor(level2=km.RBF(0.3), features=km.RandomFeatures(64), calibrate=False)
    grid, calls = {"kernel__lengthscale": [1.0, 3.0], "C": [10.0, 0.1, 1.0]}, []
    theirs = GridSearchCV(model, grid, cv=KFold(3), scoring="r2").fit(BAGS, SPREADS)
    monkeypatch.setattr(
        routes,
        "embed_bags",
        lambda *data, **options: calls.append(1) or embed_bags(*data, **options),
    )
    ours = km.SMMSearchCV(model, grid, cv=KFold(3), scoring="r2").fit(BAGS, SPREADS)
    assert (ours.cv_results_["params"], ours.best_params_) == (
        theirs.cv_results_["params"],
        theirs.best_params_,
    )
    np.testing.assert_allclose(
        ours.cv_results_["split1_test_score"], theirs.cv_results_["split1_test_score"], atol=1e-3
    )
    assert len(calls) == 2


@pytest.mark.parametrize("model", [km.SMMClassifier(features=None), km.SMMRanker()], ids=repr)
def test_the_default_search_is_saved_whole_and_its_best_params_give_its_model(model, tmp_path):
    search = km.SMMSearchCV(model, cv=2).fit(BAGS[:16])
    search.save(tmp_path / "search")
    loaded = km.load(tmp_path / "search")
    pd.testing.assert_frame_equal(
        pd.DataFrame(loaded.cv_results_), pd.DataFrame(search.cv_results_)
    )
    assert set(search.cv_results_["param_kernel_scale"]) == {0.25, 0.5, 1, 2}
    np.testing.assert_array_equal(loaded.predict(BAGS), search.predict(BAGS))
    again = clone(model).set_params(**search.best_params_).fit(BAGS[:16])
    np.testing.assert_allclose(
        again.explain(BAGS).bags.score, search.explain(BAGS).bags.score, atol=1e-3
    )


def replicated(seed):
    """Three nearly equal bags for each person, and labels that mean nothing."""
    rng = np.random.default_rng(seed)
    people = np.repeat(np.arange(40), 3)
    arrays = rng.normal(size=(40, 1, 6))[people] + 0.1 * rng.normal(size=(120, 5, 6))
    return km.Bags.from_arrays(arrays, labels=rng.permutation(40)[people] % 2, groups=people)


def test_nested_search_on_replicates_scores_at_chance():
    search = km.SMMSearchCV(
        km.SMMClassifier(features=None),
        {"kernel_scale": [0.3, 1], "C": [1, 100]},
        scoring="roc_auc",
    )
    areas = [
        km.evaluate(search, replicated(seed), folds=2, baselines=[]).metrics["roc_auc"]
        for seed in range(4)
    ]
    assert abs(np.mean(areas) - 0.5) < 0.15
    bags = replicated(0)
    assert search.fit(bags).best_score_ < 0.8 < search.fit(bags, groups=bags.ids).best_score_
    assert search.set_params(cv=GroupKFold(3)).fit(bags).n_splits_ == 3
    with pytest.raises(km.KmedistError, match="both sides"):
        search.set_params(cv=KFold(3, shuffle=True, random_state=0)).fit(bags)


def test_evaluate_runs_the_search_of_each_training_fold():
    search = km.SMMSearchCV(
        km.SMMRegressor(km.RBF(1.0), features=None), {"kernel_scale": [0.2, 1, 5]}, cv=3
    )
    table = km.evaluate(search, BAGS, SPREADS, folds=2, baselines=[]).predictions
    test = (table.fold == 1).to_numpy()
    expected = search.fit(BAGS[~test], SPREADS[~test]).predict(BAGS[test])
    np.testing.assert_allclose(table.prediction[test], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "y"), [(km.SMMClassifier(C=1), SPREADS > 1.3), (km.SMMRegressor(C=1), SPREADS)]
)
def test_telling_sizes_are_thinned_away(model, y):
    arrays = [rng.normal(size=(int(20 * spread), 2)) for spread in SPREADS]
    with pytest.warns(km.KmedistWarning, match="counts by at most"):
        km.SMMSearchCV(model, {}).fit(arrays, y)
    with pytest.warns(km.KmedistWarning, match="counts by at most"):
        km.evaluate(model, arrays, y, folds=2, baselines=[])


FEW_SPREADS = np.geomspace(1, 4, 20)


@pytest.mark.parametrize(
    ("model", "y", "metric", "trivial"),
    [
        (km.SMMClassifier(C=10), FEW_SPREADS > 2, "roc_auc", "majority_class"),
        (km.SMMRegressor(C=10), FEW_SPREADS, "r2", "mean_response"),
        (km.SMMRanker(C=1), FEW_SPREADS, "pairwise_accuracy", "chance"),
        (km.OneClassSMM(level2=None), FEW_SPREADS > 3, "roc_auc", "chance"),
    ],
)
def test_every_task_is_evaluated_beside_its_baselines(model, y, metric, trivial):
    bags = np.random.default_rng(0).normal(size=(20, 60, 2)) * FEW_SPREADS[:, None, None]
    result = km.evaluate(
        model, bags, y, folds=2, repeats=2, baselines=["svm_on_means", "augmented_svm"]
    )
    assert list(result.baselines) == ["svm_on_means", "augmented_svm", trivial]
    assert result.metrics[metric] > max(
        result.baselines[name][metric] for name in ("svm_on_means", trivial)
    )
    assert result.predictions.groupby("repeat").size().tolist() == [20, 20]


def test_spelled_out_splits_index_the_bags_as_given():
    mask, weights = np.arange(60) % 3 == 0, np.arange(60) >= 10
    search = km.SMMSearchCV(km.SMMRegressor(km.RBF(1.0), C=1, features=None), {})
    found = search.set_params(cv=[(~mask, mask)]).fit(BAGS, SPREADS, weights).best_score_
    rows = [(np.flatnonzero(~mask[10:]), np.flatnonzero(mask[10:]))]
    assert search.set_params(cv=rows).fit(BAGS[10:], SPREADS[10:]).best_score_ == pytest.approx(
        found
    )
    for cv, message in (
        ([(mask, mask)], "trains on"),
        ([([0], [60])], "does not fit"),
        (GroupKFold(2), "cannot split"),
    ):
        with pytest.raises(km.KmedistError, match=message):
            search.set_params(cv=cv).fit(BAGS, SPREADS)


def test_groups_survive_a_pipeline():
    bags = replicated(0)
    y = np.random.default_rng(0).normal(size=40)[bags.groups]
    piped = make_pipeline(km.MeanEmbedding(), km.SMMRegressor("linear", level2=None))
    assert -0.5 < km.evaluate(piped, bags, y, folds=3, baselines=[]).metrics["r2"] < 0.2
    frame = pd.DataFrame(
        {
            "x": bags.samples[:, 0],
            "site": np.repeat(bags.groups, 5).astype(str),
            "y": np.repeat(y, 5),
        }
    )
    for context, data in (
        (km.DomainContext("site"), frame[["x", "site"]]),
        (km.DomainContext(), km.read_table(frame, group="site", columns="x")),
    ):
        assert (
            km.evaluate(
                make_pipeline(context, KNeighborsRegressor()), data, frame.y, folds=3, baselines=[]
            ).metrics["r2"]
            < 0
        )
