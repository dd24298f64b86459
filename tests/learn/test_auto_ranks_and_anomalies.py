"""The automatic ranker and the automatic detector of anomalies."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kmedist as km
from tests.events import orders_and_labels


def test_pairs_of_events_in_any_order():
    orders, _ = orders_and_labels(60)
    bags = km.read_bags(orders, bag="customer", time="when")
    rng = np.random.default_rng(0)
    bags = bags[rng.permutation(len(bags))]
    spend = orders.groupby("customer")["amount"].sum()[bags.ids].to_numpy()
    # The last fifteen bags are in no pair.
    pairs = np.array([rng.choice(45, 2, replace=False) for _ in range(200)])
    pairs = np.take_along_axis(pairs, np.argsort(-spend[pairs]), axis=1)
    model = km.AutoSMMRanker().fit(bags, pairs=bags.ids[pairs])
    assert stats.spearmanr(model.predict(bags)[45:], spend[45:]).statistic > 0.85
    assert model.score(bags, pairs=pairs) > 0.85


def test_a_chain_of_pairs_orders_its_middle():
    """All but the ends of a chain have one win and one loss."""
    X = np.random.default_rng(0).normal(size=(20, 50, 1)) + np.arange(20)[:, None, None]
    model = km.AutoSMMRanker().fit(X, pairs=np.c_[1:20, :19])
    assert model.score(X, np.arange(20)) > 0.95


def test_odd_totals_and_counts_of_events():
    orders, _ = orders_and_labels(80)
    refund = orders[orders["customer"] == "c1"].head(1).assign(amount=-1e5)
    bot = orders.sample(1000, random_state=0).assign(customer="c2")
    bags = km.read_bags(pd.concat([orders, refund, bot]), bag="customer", time="when")
    model = km.AutoOneClassSMM().fit(bags)
    assert {"c1", "c2"} <= set(bags.ids[np.argsort(model.decision_function(bags))[:4]])
    explanation = model.explain(bags)
    assert explanation.by_column.loc["c1"].idxmin() == "amount"
    assert explanation.by_column.loc["c2"].idxmin() == "when"


def test_the_share_flagged_holds_for_bags_of_any_size():
    rng = np.random.default_rng(0)
    model = km.AutoOneClassSMM(contamination=0.2).fit(rng.normal(size=(150, 40, 1)))
    for size in (40, 8):
        assert 0.1 < np.mean(model.predict(rng.normal(size=(300, size, 1))) == -1) < 0.3
    assert (model.predict(rng.normal(0, 2.5, (10, 40, 1))) == -1).all()


def test_alike_anomalies_do_not_hide_one_another_and_their_points_are_named():
    X = np.random.default_rng(0).normal(size=(60, 60, 2))
    X[:4, :5] += 5
    model = km.AutoOneClassSMM().fit(X)
    assert set(np.argsort(model.decision_function(X))[:4]) == {0, 1, 2, 3}
    assert (model.explain(X[:4], top=3).points["point"] < 5).all()


def test_covariates_make_a_bag_odd_alone_or_with_its_points(tmp_path):
    def machines(seed):
        rng = np.random.default_rng(seed)
        is_large = np.arange(80) % 2
        meta = pd.DataFrame({"make": np.array(["small", "large"])[is_large]})
        meta["age"] = rng.uniform(1, 9, 80)
        return rng.normal(size=(80, 20, 1)) + 4 * is_large[:, None, None], meta

    X, meta = machines(0)
    km.AutoOneClassSMM(covariates=["make", "age"]).fit(km.Bags.from_arrays(X, meta=meta)).save(
        tmp_path / "model"
    )
    model = km.load(tmp_path / "model")
    X, meta = machines(1)
    meta.loc[0, "make"] = "large"
    meta.loc[1, "age"] = 16
    new = km.Bags.from_arrays(X, meta=meta, ids=np.arange(100, 180))
    scores = model.decision_function(new)
    assert set(np.argsort(scores)[:2]) == {0, 1}
    shares = model.explain(new).by_column
    assert shares.idxmin(axis=1)[:2].tolist() == ["make", "age"]
    np.testing.assert_allclose(shares.sum(axis=1), scores - scores.mean(), atol=1e-4)
    assert km.evaluate(model, new, np.arange(80) < 2, folds="prefit").metrics["roc_auc"] == 1


def test_size_counts_only_as_a_covariate():
    rng = np.random.default_rng(0)
    X = [rng.normal(size=(size, 1)) for size in [400, *rng.integers(15, 25, 40)]]
    assert km.AutoOneClassSMM().fit(X).predict(X)[0] == 1
    assert km.AutoOneClassSMM(covariates="size").fit(X).decision_function(X).argmin() == 0


def test_no_single_row_is_stored():
    x = np.random.default_rng(0).normal(size=(40, 2))
    model = km.AutoOneClassSMM().fit(x)
    embeddings = np.asarray(km.embed(x, like=model).values)
    [detector] = [each for each in model.fit_.machine.bases if each.view == "moments_standard"]
    own = embeddings[:, model.features_.columns[detector.view]]
    assert np.abs(own[:, None] - detector.landmarks).max(axis=2).min() > 1e-3


def test_too_few_bags_are_refused():
    with pytest.raises(km.KmedistError, match="at least 3 bags"):
        km.AutoOneClassSMM().fit(np.arange(12.0).reshape(2, 3, 2))
