"""Survival: its labels, its curves, and its evaluation."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.survival import survival_labels


def concordance_index(times, lifetimes, events):
    """The share of comparable pairs whose predicted lifetimes are in order. Nothing is tied."""
    times, lifetimes, events = map(np.asarray, (times, lifetimes, events))
    is_comparable = events[:, None] & (times[:, None] < times)
    return (lifetimes[:, None] < lifetimes)[is_comparable].mean()


def cohort(n_bags, seed=0, effect=1.0):
    """Bags whose spread and age raise the hazard, and each one's true chance of outlasting 20."""
    rng = np.random.default_rng(seed)
    spread, age = rng.normal(size=(2, n_bags))
    points = rng.normal(size=(n_bags, 30, 1)) * np.exp(0.5 * spread)[:, None, None]
    scales = 30 * np.exp(-effect * spread - age / 2)
    lifetimes, follow_up = rng.exponential(scales), rng.uniform(5, 80, n_bags)
    y = survival_labels(lifetimes < follow_up, np.minimum(lifetimes, follow_up))
    bags = km.Bags.from_arrays(points, labels=y, meta=pd.DataFrame({"age": age}))
    return bags, np.exp(-20 / scales)


@pytest.fixture(scope="module")
def model():
    return km.AutoSMMSurvival(covariates="age").fit(cohort(300)[0])


def test_curves_are_calibrated(model):
    new, truth = cohort(600, seed=1)
    with pytest.warns(km.KmedistWarning, match="followed beyond") as caught:
        curves = model.predict_survival(new, [0, 10, 20, 500])
    assert len(caught) == 1
    assert (curves[:, 0] == 1).all()
    assert (np.diff(curves) <= 0).all()
    thirds = np.argsort(curves[:, 2]).reshape(3, -1)
    np.testing.assert_allclose(curves[thirds, 2].mean(1), truth[thirds].mean(1), atol=0.06)
    y = new.labels
    assert model.score(new) > concordance_index(y["time"], truth, y["event"]) - 0.03
    assert model.score(new) == pytest.approx(
        concordance_index(y["time"], -model.predict(new), y["event"])
    )


def test_a_far_bag_gets_everyones_curve(model):
    y = cohort(300)[0].labels
    with pytest.warns(km.KmedistWarning):
        far = model.predict_survival(cohort(4)[0].shifted(np.array([500.0])), 20)
    early = y["time"][y["event"] & (y["time"] <= 20)]
    np.testing.assert_allclose(far, np.prod(1 - 1 / (y["time"] >= early[:, None]).sum(axis=1)))


def test_risks_are_explained_and_stored(model, tmp_path):
    new, _ = cohort(40, seed=2)
    risks = model.predict(new)
    explanation = model.explain(new)
    np.testing.assert_allclose(explanation.points.groupby("id")["contribution"].sum(), risks)
    np.testing.assert_allclose(explanation.by_column.sum(axis=1), risks - risks.mean(), atol=1e-6)
    assert np.corrcoef(explanation.by_column["age"], new.meta["age"])[0, 1] > 0.8
    model.save(tmp_path / "model")
    stored = km.load(tmp_path / "model")
    np.testing.assert_allclose(stored.predict_survival(new, 9), model.predict_survival(new, 9))
    found = km.evaluate(stored, new, folds="prefit")
    assert found.metrics["concordance"] == pytest.approx(model.score(new))
    assert found.metrics["brier"] < found.baselines["same_curve_for_all"]["brier"]


def test_evaluation():
    bags, _ = cohort(90, effect=1.5)
    model = km.AutoSMMSurvival(covariates="age")
    found = km.evaluate(model, bags, groups=np.arange(90), folds=3, n_permutations=19)
    by_fold = [
        concordance_index(own["label_time"], -own["risk"], own["label_event"])
        for _, own in found.predictions.groupby("fold")
    ]
    low, high = found.intervals["concordance"]
    assert 0.5 < low < found.metrics["concordance"] == pytest.approx(np.mean(by_fold))
    assert high < 0.95
    assert found.group_metrics == pytest.approx(found.metrics)
    assert found.pvalue == 0.05
    theirs = {name: each["concordance"] for name, each in found.baselines.items()}
    assert theirs["same_curve_for_all"] == 0.5 < theirs["cox_on_covariates"]
    assert theirs["cox_on_covariates"] < theirs["cox_on_summaries"] - 0.05
    low_risk, _, high_risk = km.plot.kaplan_meier(found).lines
    assert np.interp(20, *low_risk.get_data()) > np.interp(20, *high_risk.get_data()) + 0.3


def test_censoring_that_follows_the_points_is_no_risk():
    rng = np.random.default_rng(0)
    side = np.arange(120) % 2
    lifetimes, follow_up = rng.exponential(30, 120), rng.uniform(2, 10 + 60 * side)
    y = survival_labels(lifetimes < follow_up, np.minimum(lifetimes, follow_up))
    X = rng.normal(size=(120, 10, 1)) + 3 * side[:, None, None]
    found = km.evaluate(km.AutoSMMSurvival(), X, y, folds=2, baselines=[], n_permutations=19)
    assert found.pvalue > 0.05


def read(events, name="status", times=(3, 5.5, 8, 1)):
    rows = pd.DataFrame({"bag": list("aabbccdd"), "x": np.sin(np.arange(8))})
    table = pd.DataFrame({"bag": list("abcd"), "months": times, name: events})
    return km.read_bags(rows, bag="bag", label_table=table, label="months", event=name)


@pytest.mark.parametrize(
    "words",
    [
        (1, 0),
        (1.0, 0.0),
        (True, False),
        ("Yes", "no"),
        ("Dead", "Alive"),
        ("1:DECEASED", "0:LIVING"),
    ],
)
def test_events_as_they_are_written(words, tmp_path):
    read([words[0], words[1], words[1], words[0]]).save(tmp_path / "bags")
    expected = [(True, 3), (False, 5.5), (False, 8), (True, 1)]
    assert km.load(tmp_path / "bags").labels.tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 2, 1],), "does not say which bags had the event"),
        ((["A", "D", "A", "D"],), "does not say which bags had the event"),
        ((["1:LIVING", "0:DECEASED"] * 2,), "does not say which bags had the event"),
        (([1, 0, 0, 1], "censored"), "may mark the bags that had no event"),
        (([1, 0, 0, 1], "relapse_free"), "may mark the bags that had no event"),
        (([1, 0, None, 1],), "no label for bag 'c'.*write 0"),
        (([1, 0, 0, 1], "status", [3, -1, 2, 2]), "Bag 'b' has the time -1"),
    ],
)
def test_unclear_labels_are_refused(arguments, message):
    with pytest.raises(km.KmedistError, match=message):
        read(*arguments)


def test_records_in_either_order():
    records = np.rec.fromarrays([[4, 9, 7], [1, 0, 1]], names="days,died")
    bags = km.Bags.from_arrays(np.ones((3, 2, 1)), labels=records)
    assert bags.labels.tolist() == [(True, 4), (False, 9), (True, 7)]


def test_the_wrong_model_or_labels_are_refused():
    bags, _ = cohort(20)
    for other in (km.AutoSMMRegressor(), km.AutoSMMClassifier(), km.SMMRanker()):
        with pytest.raises(km.KmedistError, match="Use AutoSMMSurvival"):
            other.fit(bags)
    with pytest.raises(km.KmedistError, match="label= and event="):
        km.AutoSMMSurvival().fit(bags, bags.labels["time"])
    with pytest.raises(km.KmedistError, match="have 0 events"):
        km.AutoSMMSurvival().fit(bags, survival_labels(np.zeros(20, bool), np.ones(20)))
