import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.errors import withholding_warnings
from kmedist.learn.stack.boosting import BinnedViews, boost
from kmedist.learn.stack.members import Examples
from tests.events import CUTOFFS, READING, orders_and_labels


def evaluate(orders, labels, model=None, **options):
    bags = km.read_bags(orders, label_table=labels, **READING)
    return km.evaluate(model or km.AutoSMMClassifier(), bags, **options)


def with_another_future(orders, cutoff, seed):
    """Drop, change and add rows from the cut-off on, with new words, gaps and customers."""
    rng = np.random.default_rng(seed)
    later = orders[orders["when"] >= cutoff].sample(frac=1.5, replace=True, random_state=seed)
    later = later.assign(
        customer=[f"c{i}" for i in rng.integers(70, size=len(later))],
        when=cutoff + pd.to_timedelta(rng.integers(0, 90, len(later)), "D"),
        amount=later["amount"] * rng.choice([-50, 1e4], len(later)),
        channel=rng.choice(["app", "post", "web", None], len(later)),
    )
    return pd.concat([later, orders[orders["when"] < cutoff]]).sample(frac=1, random_state=seed)


@pytest.mark.parametrize("model", [km.AutoSMMClassifier(), km.SMMClassifier()])
def test_no_row_at_or_after_a_cutoff_changes_a_score_for_it(model):
    orders, labels = orders_and_labels(40)
    before = evaluate(orders, labels, model)
    assert before.predictions["fold"].unique().tolist() == ["2024-06-01", "2024-08-01"]
    assert before.metrics["roc_auc"] > 0.8
    for seed, cutoff in enumerate(CUTOFFS[1:]):
        after = evaluate(with_another_future(orders, cutoff, seed), labels, model)
        is_settled = pd.to_datetime(before.predictions["as_of"]) <= cutoff
        pairs = [(before.predictions, after.predictions)]
        pairs += zip(
            *(e.details.baseline_predictions.values() for e in (before, after)), strict=True
        )
        assert len(pairs) == 2
        for old, new in pairs:
            is_same = np.isclose(old["score_1"], new["score_1"], atol=1e-6)
            assert is_same[is_settled].all()
            assert is_settled.all() or not is_same[~is_settled].all()


def test_a_gap_keeps_recent_cutoffs_out_of_training():
    orders, labels = orders_and_labels(30)
    options = {"model": km.SMMClassifier(), "baselines": []}
    [repeat] = evaluate(orders, labels, gap="61D", **options).details.repeats
    assert [len(rows) for rows in repeat.trains] == [30, 60]
    found = evaluate(orders, labels, gap="62D", **options)
    assert [rows.tolist() for rows in found.details.repeats[0].trains] == [list(range(30))]
    assert len(set(found.details.jackknife.groups)) == 30
    with pytest.raises(km.KmedistError, match="shorter gap"):
        evaluate(orders, labels, gap="1Y", **options)
    with pytest.raises(km.KmedistError, match="both sides"):
        evaluate(orders, labels, folds=[(np.arange(30, 60), np.arange(30))], **options)


@pytest.fixture(scope="module")
def fitted():
    orders, labels = orders_and_labels()
    bags = km.read_bags(orders, label_table=labels[:120], lookback="90D", **READING)
    return orders, labels, km.AutoSMMClassifier().fit(bags)


def test_a_stored_model_scores_later_cutoffs_newcomers_and_a_later_year(fitted, tmp_path):
    orders, labels, model = fitted
    model.save(tmp_path / "model")
    model = km.load(tmp_path / "model")
    asked = pd.concat([labels[120:], labels[120:121].assign(customer="newcomer")])
    year = pd.Timedelta("400D")
    with withholding_warnings():
        bags = km.read_bags(orders, label_table=asked, like=model)
        scores = model.decision_function(bags)
        moved = orders.assign(when=orders["when"] + year)
        asked_later = asked.assign(as_of=asked["as_of"] + year)
        later = model.decision_function(km.read_bags(moved, label_table=asked_later, like=model))
        unlike = model.decision_function(km.read_bags(orders, label_table=asked, **READING))
        judged = km.evaluate(model, bags[:60], folds="prefit")

    assert bags.sizes[-1] == 0
    assert np.isfinite(scores).all()
    np.testing.assert_allclose(later, scores, atol=1e-5)
    np.testing.assert_allclose(unlike, scores, atol=1e-5)
    assert judged.n_bags == 60
    assert judged.metrics["roc_auc"] > 0.9


def test_explanations_add_up_and_name_the_time(fitted):
    orders, _, model = fitted
    found = model.explain(km.read_bags(orders, cutoff=CUTOFFS[1], like=model))
    totals = found.points.groupby("id", sort=False)["contribution"].sum()
    np.testing.assert_allclose(totals, found.bags["score"], atol=1e-5)
    assert found.columns["column"][0] == "when"
    rows = found.points.query("row > 0")
    assert orders["customer"][rows["row"] - 1].tolist() == rows["id"].tolist()


def test_each_table_has_views_of_its_own_and_a_bag_may_lack_one():
    rng = np.random.default_rng(0)
    ill = np.arange(40) % 2
    first = pd.DataFrame({"id": np.repeat(range(40), 30), "CD45": rng.normal(size=1200)})
    second = first.assign(CD45=rng.normal(np.repeat(ill, 30)), CD56=rng.normal(size=1200))
    tables = {"T1": first, "T2": second[second["id"] > 3]}
    labels = pd.DataFrame({"id": range(40), "ill": ill})
    bags = km.read_bags(tables, bag="id", label_table=labels, label="ill")
    model = km.AutoSMMClassifier().fit(bags[:30])
    assert model.score(bags[30:]) == 1
    losses = model.views_.set_index("view")["loss"]
    assert losses["T2/moments_standard"] < 0.5 < 0.9 < losses["T1/moments_standard"]
    np.testing.assert_allclose(model.decision_function(tables), model.decision_function(bags))


def test_boosted_trees_learn_an_interaction_and_hold_bags_out():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 6))
    targets = np.c_[(x[:, 0] > 0) * np.sign(x[:, 1]), rng.normal(size=900)]
    examples = Examples(targets, np.ones(900), np.arange(900), np.zeros(900, int), set_size=1)
    folds = np.r_[np.arange(600) % 5, np.full(300, -1)]

    fit = boost(BinnedViews.fit(x, []), examples, folds, np.ones(900, bool), seed=0)

    signal, noise = np.square(fit.residuals).mean(axis=1)
    assert signal < 0.06
    assert noise > 0.95 * targets[:600, 1].var()
    errors = targets[600:, 0] - fit.intercepts[0] - fit.bases[0](x[600:])[:, 0]
    assert np.mean(errors**2) < 0.06
