"""Probabilities and anomaly thresholds hold on new bags."""

import numpy as np
import pytest
from scipy import special

import kmedist as km
from kmedist.learn.outcomes.conformal import lower_threshold

FEW_FEATURES = km.Nystrom(48)
CLASSIFIERS = {
    "features": km.SMMClassifier(features=FEW_FEATURES),
    "exact": km.SMMClassifier(features=None),
    "logistic": km.SMMClassifier(features=FEW_FEATURES, loss="logistic", C=1.0),
    "search": km.SMMSearchCV(km.SMMClassifier(features=FEW_FEATURES), {"C": [1.0, 10.0]}),
}


def labelled_bags(labels, separation, seed):
    centres = separation * np.random.default_rng(0).normal(size=(50, 8))
    return np.random.default_rng(seed).normal(centres[labels, None], 0.7, (len(labels), 5, 8))


def check_calibrated(model, labels, separation):
    model.fit(labelled_bags(labels, separation, 1), labels)
    new_labels = np.resize(labels, 500)
    new = labelled_bags(new_labels, separation, 2)
    probabilities = model.predict_proba(new)
    predicted = model.predict(new)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), predicted)
    assert probabilities.max(axis=1).mean() == pytest.approx(
        (predicted == new_labels).mean(), abs=0.1
    )


@pytest.mark.parametrize("separation", [2.0, 0.3, 0.0], ids=["easy", "middling", "noise"])
@pytest.mark.parametrize(("n_classes", "per_class"), [(2, 30), (10, 10), (50, 3)])
def test_the_top_probability_is_the_accuracy(n_classes, per_class, separation):
    check_calibrated(
        CLASSIFIERS["features"], np.arange(n_classes * per_class) % n_classes, separation
    )


@pytest.mark.parametrize("route", CLASSIFIERS)
def test_every_route_is_sure_of_easy_classes(route):
    labels = np.arange(40) % 10
    check_calibrated(CLASSIFIERS[route], labels, 2.0)
    table = km.evaluate(
        CLASSIFIERS[route], labelled_bags(labels, 2.0, 1), labels, folds=2, baselines=[]
    ).predictions
    assert table.filter(like="probability_").max(axis=1).mean() > 0.9


def test_classes_of_one_bag_do_not_prevent_calibration():
    check_calibrated(CLASSIFIERS["features"], np.r_[np.arange(100) % 5, 5:10], 2.0)


def test_probabilities_that_are_not_calibrated_are_warned_of():
    bags = labelled_bags(np.arange(3), 2.0, 1)
    with pytest.warns(km.KmedistWarning, match="not calibrated"):
        km.SMMClassifier().fit(bags, np.arange(3)).predict_proba(bags)


@pytest.mark.parametrize("route", ["features", "search"])
@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_a_calibration_is_stored(route, loss, tmp_path):
    labels = np.arange(12) % 3
    bags = labelled_bags(labels, 2.0, 1)
    model = km.SMMClassifier(features=FEW_FEATURES, loss=loss, C=1.0)
    model = km.SMMSearchCV(model, {"C": [1.0]}) if route == "search" else model
    model.fit(bags, labels).save(tmp_path / "model")
    np.testing.assert_array_equal(
        km.load(tmp_path / "model").predict_proba(bags), model.predict_proba(bags)
    )


def test_a_logistic_model_without_calibration_gives_its_own_probabilities():
    labels = np.arange(12) % 3
    bags = labelled_bags(labels, 2.0, 1)
    model = km.SMMClassifier(loss="logistic", C=1.0, calibrate=False).fit(bags, labels)
    against_the_rest = special.expit(model.decision_function(bags))
    np.testing.assert_allclose(
        model.predict_proba(bags), against_the_rest / against_the_rest.sum(axis=1)[:, None]
    )


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5])
def test_a_threshold_from_few_scores_cuts_off_its_share(share):
    samples = np.random.default_rng(0).normal(size=(1000, 15))
    thresholds = [lower_threshold(scores, np.ones(15), share) for scores in samples]
    assert special.ndtr(thresholds).mean() == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize(
    "options", [{}, {"nu": 0.1}, {"contamination": 0.1, "solver": "distributed"}], ids=str
)
@pytest.mark.parametrize("features", [FEW_FEATURES, None], ids=["features", "exact"])
def test_the_share_asked_for_of_new_bags_is_flagged(features, options):
    model = km.OneClassSMM(km.RBF(3.0), level2=km.RBF(0.15), features=features, **options)
    shares = []
    for seed in range(8):
        bags = labelled_bags(np.zeros(130, int), 0.0, seed)
        shares.append((model.fit(bags[:30]).predict(bags[30:]) < 0).mean())
    assert np.mean(shares) == pytest.approx(0.1, abs=0.05)


def test_the_threshold_keeps_replicates_together():
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(40), 4)
    points = rng.normal(size=(40, 10))[people] + 0.01 * rng.normal(size=(160, 10))
    model = km.OneClassSMM(km.RBF(1.5), level2=None, contamination=0.2, features=None)
    model.fit(km.Bags(points, np.arange(161), groups=people))
    assert (model.predict(rng.normal(size=(500, 10))) < 0).mean() == pytest.approx(0.2, abs=0.12)


def test_the_threshold_follows_the_weights():
    rng = np.random.default_rng(0)
    points = np.r_[rng.normal(size=(200, 2)), 5 * rng.normal(size=(100, 2))]
    model = km.OneClassSMM().fit(points, sample_weight=np.repeat([1, 1e-3], [200, 100]))
    assert (model.predict(rng.normal(size=(500, 2))) < 0).mean() == pytest.approx(0.1, abs=0.05)


def test_the_threshold_of_one_group_is_set_on_its_held_out_bags():
    points = np.random.default_rng(0).normal(size=(1100, 2))
    model = km.OneClassSMM().fit(km.Bags(points[:100], np.arange(101), groups=np.zeros(100)))
    assert 0.04 < np.mean(model.predict(points[100:]) < 0) < 0.18
