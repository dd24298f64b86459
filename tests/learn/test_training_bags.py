"""No bag is scored by a model that was fitted on it, on a copy of it, or on its subject."""

from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from sklearn.model_selection import KFold

import kmedist as km
from kmedist.conditional.scoring import _without_training_rows as without_training_rows
from kmedist.data.copies import NO_DIGEST, content_digests
from kmedist.data.rows import Rows
from kmedist.learn import training_digests
from kmedist.learn.training_digests import TrainingDigests

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training:kmedist.KmedistWarning")

Y = np.arange(24) % 2
NAMES = np.array([f"p{i:02}" for i in range(24)])


def points(seed, centres=0):
    return np.random.default_rng(seed).normal(size=(24, 20, 4)) + centres


def fitted(bags):
    return km.SMMClassifier(C=1, features=km.Nystrom(16)).fit(bags)


def scored_ids(model, cohort):
    with pytest.warns(km.KmedistWarning, match="were in training"):
        result = km.evaluate(model, cohort, folds="prefit")
    assert "were left out" in repr(result)
    return result.predictions["id"].tolist()


def test_a_digest_follows_the_content_alone():
    arrays = points(0)
    digests = content_digests(km.Bags.from_arrays(arrays))
    rows = da.from_array(arrays[:, ::-1].reshape(-1, 4).astype(np.float32), chunks=(7, 4))
    np.testing.assert_array_equal(content_digests(km.Bags(rows, 20 * np.arange(25))), digests)
    weighted = km.Bags.from_arrays(arrays, weights=[np.arange(20) + 1.0] * 24)
    assert len({*digests, *content_digests(weighted)}) == 48
    # These can be equal by chance: rows of small counts, and bags that were all made alike.
    for common in (np.arange(48).reshape(24, 1, 2), arrays[[0] * 24]):
        assert (content_digests(km.Bags.from_arrays(common)) == NO_DIGEST).all()


def test_training_bags_are_left_out_under_any_id_and_order_of_rows(tmp_path):
    fitted(km.Bags.from_arrays(points(0), labels=Y, ids=NAMES)).save(tmp_path / "model")
    model = km.load(tmp_path / "model")
    mixed = np.concatenate([points(1)[:14], points(0)[:10, ::-1]])
    assert scored_ids(model, km.Bags.from_arrays(mixed, labels=Y, ids=NAMES)) == list(NAMES[:14])
    with pytest.raises(km.KmedistError, match="fitted on all these bags"):
        km.evaluate(model, points(0), Y, folds="prefit")


def test_a_model_of_embeddings_knows_the_bags_behind_them():
    model = km.SMMClassifier(C=1).fit(km.embed(points(0), features=km.Nystrom(16)), Y)
    mixed = np.concatenate([points(1)[:14], points(0)[:10]])
    assert scored_ids(model, km.Bags.from_arrays(mixed, labels=Y)) == list(range(14))


def test_other_bags_of_a_training_subject_are_left_out():
    model = fitted(km.Bags.from_arrays(points(0), labels=Y, groups=NAMES))
    groups = np.r_[NAMES[:4], [f"new{i}" for i in range(20)]]
    cohort = km.Bags.from_arrays(points(1), labels=Y, groups=groups)
    assert scored_ids(model, cohort) == list(range(4, 24))


@pytest.mark.parametrize("role", ["ids", "groups"])
def test_names_that_only_count_are_the_same_subjects_only_if_they_are_alike(role):
    def cohort(seed, people_seed):
        centres = np.random.default_rng(people_seed).normal(size=(24, 1, 4)) + Y[:, None, None]
        return km.Bags.from_arrays(points(seed, centres), labels=Y, **{role: NAMES})

    model = fitted(cohort(0, 10))
    assert km.evaluate(model, cohort(1, 11), folds="prefit").n_bags == 24
    with pytest.raises(km.KmedistError, match="others of their subjects"):
        km.evaluate(model, cohort(1, 10), folds="prefit")


def test_a_model_with_only_a_sample_of_digests_refuses_an_overlap(monkeypatch):
    monkeypatch.setattr(training_digests, "MAX_DIGESTS", 8)
    model = fitted(km.Bags.from_arrays(points(0), labels=Y))
    assert len(model.training_digests_.contents) == 8
    assert km.evaluate(model, points(1), Y, folds="prefit").n_bags == 24
    with pytest.raises(km.KmedistError, match="too many to recognise"):
        km.evaluate(model, np.concatenate([points(0), points(1)]), np.r_[Y, Y], folds="prefit")


@pytest.mark.parametrize("folds", [4, KFold(4)])
def test_a_copy_is_never_in_the_training_set_of_its_original(folds):
    twice = np.concatenate([points(0), points(0)[:, ::-1]])
    model = km.SMMClassifier(C=1000, features=None)
    result = km.evaluate(model, twice, np.r_[Y, Y], folds=folds, baselines=[])
    assert result.metrics["roc_auc"] < 0.8
    if folds == 4:
        np.testing.assert_array_equal(*np.split(result.predictions["fold"].to_numpy(), 2))


def test_a_cohort_without_the_models_groups_allows_for_replicates():
    training = km.Bags.from_arrays(points(0), labels=Y, groups=np.arange(24) % 6)
    model = fitted(training)
    plain = km.evaluate(model, points(1), Y, folds="prefit")
    model.recipe_ = {"group": "person"}
    with pytest.warns(km.KmedistWarning, match="as if every 4 were one subject's"):
        widened = km.evaluate(model, points(1), Y, folds="prefit")
    assert np.ptp(widened.intervals["accuracy"]) > 1.5 * np.ptp(plain.intervals["accuracy"])
    with pytest.raises(km.KmedistError, match="must know which bags are replicates"):
        km.evaluate(model, points(1), Y, folds="prefit", n_permutations=9)


def test_a_conditional_models_training_rows_are_left_out():
    x, y = np.split(points(0).reshape(-1, 4), [3], axis=1)
    rows = Rows.from_arrays(x, y, np.arange(480) >= 10, None)
    model = SimpleNamespace(training_digests_=TrainingDigests.from_rows(rows))
    with pytest.warns(km.KmedistWarning, match="470 of 480 rows"):
        new = without_training_rows(Rows.from_arrays(x, y, None, None), model)
    np.testing.assert_array_equal(new.x, x[:10])
    with pytest.raises(km.KmedistError, match="fitted on all these rows"):
        without_training_rows(rows, model)
