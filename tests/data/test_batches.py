import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.compute.execution import compute

READING = {"bag": "person", "label": "ill", "batch": "run"}


def cohort(runs="abcd", ill_shares=(0.5,), effect=1.0, seed=0, n_each=10, n_cells=60):
    """Give cells whose runs each have a gain and an offset, and the same cells without those."""
    rng = np.random.default_rng(seed)
    measured, true = [], []
    for run, share in zip(runs, np.resize(ill_shares, len(runs)), strict=True):
        gain, offset = rng.uniform(0.4, 2.5, 2), rng.normal(0, 4, 2)
        for i in range(n_each):
            ill = i < share * n_each
            values = rng.normal(rng.normal([effect * ill, 0], 0.2), 1, (n_cells, 2))
            facts = {"person": f"{run}{seed}-{i}", "ill": int(ill), "run": run}
            true.append(pd.DataFrame(values, columns=["x", "z"]).assign(**facts))
            measured.append(
                true[-1].assign(**dict(zip("xz", (values * gain + offset).T, strict=True)))
            )
    return pd.concat(measured, ignore_index=True), pd.concat(true, ignore_index=True)


def test_batches_come_to_one_scale_without_labels(tmp_path, small_chunks):
    cells, true = cohort()
    bags = km.read_bags(cells, **READING)
    assert bags.columns == ("x", "z")
    for j, name in enumerate("xz"):
        assert np.corrcoef(cells[name], true[name])[0, 1] < 0.7
        assert np.corrcoef(compute(bags.samples)[:, j], true[name])[0, 1] > 0.995

    unlabelled = km.read_bags(cells.drop(columns="ill"), bag="person", batch="run")
    np.testing.assert_array_equal(compute(unlabelled.samples), compute(bags.samples))
    km.read_bags(cells, bag="person", label="ill").save(tmp_path / "raw")
    lazy = km.embed(km.load(tmp_path / "raw")[5:], like=km.embed(bags))
    np.testing.assert_allclose(lazy.values[5:], km.embed(bags).values[10:], atol=1e-5)


def test_gaps_stay_filled_and_zeros_stay_zeros():
    cells, _ = cohort()
    rng = np.random.default_rng(0)
    gains = cells["run"].map({"a": 1, "b": 2, "c": 4, "d": 8})
    cells["gene"] = gains * rng.poisson(0.4, len(cells))
    is_gap = (cells["run"] == "a") & (rng.random(len(cells)) < 0.5)
    cells["x"] = cells["x"].mask(is_gap)
    bags = km.read_bags(cells, **READING)
    points = pd.DataFrame(bags.samples, columns=bags.columns)
    assert points["x"][is_gap].nunique() == 1
    assert np.ptp(points["x"][~is_gap].groupby(cells["run"]).mean()) < 0.2
    assert ((points["gene"] == 0) == (cells["gene"] == 0)).all()
    means = points["gene"].groupby(cells["run"]).mean()
    assert means.max() / means.min() < 1.1


def test_a_model_aligns_new_batches_and_remembers_known_ones(tmp_path):
    cells, _ = cohort()
    bags = km.read_bags(cells, **READING)
    km.SMMClassifier().fit(bags).save(tmp_path / "model")
    model = km.load(tmp_path / "model")
    one = cells[cells["person"] == "b0-0"]
    assert model.decision_function(one) == pytest.approx(model.decision_function(bags)[10], 1e-4)

    new, _ = cohort("ef", seed=1)
    labels = new.groupby("person", sort=False)["ill"].first()
    assert model.score(new, labels) >= 0.95
    with pytest.warns(km.KmedistWarning, match="Batch 'a' lies far"):
        namesake = km.read_bags(new.replace({"run": {"e": "a"}}), like=model)
    moves = [each.recipe["alignment"]["batches"]["a"] for each in (namesake, bags)]
    assert moves[0] == moves[1]
    with pytest.raises(km.KmedistError, match="lack the batch 'run'"):
        model.predict(new.drop(columns="run"))
    with pytest.raises(km.KmedistError, match="names no batches"):
        model.predict([new[["x", "z"]].to_numpy()])
    with pytest.raises(km.KmedistError, match="another reference"):
        model.predict(km.read_bags(new, **READING))


@pytest.mark.parametrize(("rows", "change"), [(slice(0, 1), 9999), (slice(0, 60), 20)])
def test_one_odd_point_or_bag_does_not_move_its_batch(rows, change):
    cells, _ = cohort()
    expected = km.read_bags(cells, **READING).samples
    cells.iloc[rows, 0] += change
    np.testing.assert_allclose(km.read_bags(cells, **READING).samples[60:], expected[60:], atol=0.3)


@pytest.mark.filterwarnings("ignore:Batch")
def test_two_sides_get_the_same_move_within_a_batch():
    cells, _ = cohort("ab", n_each=12, effect=2)
    first = km.read_bags(cells[cells["ill"] == 0].drop(columns="ill"), bag="person", batch="run")
    result = km.compare(first, cells[cells["ill"] == 1].drop(columns="ill"), n_permutations=99)
    assert result.changed_columns["column"].tolist() == ["x"]


def test_appended_batches_join_the_stored_reference(tmp_path):
    first = km.read_bags(cohort()[0], **READING)
    first.save(tmp_path / "bags")
    km.read_bags(cohort("e", seed=1)[0], like=first, label="ill").save(
        tmp_path / "bags", append=True
    )
    bags = km.load(tmp_path / "bags")
    assert sorted(bags.recipe["alignment"]["batches"]) == list("abcde")
    np.testing.assert_allclose(
        compute(bags.samples)[-600:].mean(0), first.samples.mean(0), atol=0.2
    )


def test_what_alignment_leaves_of_a_batch_does_not_pass_for_a_label():
    cells, _ = cohort("abcdef", (0.2, 0.8), effect=0)
    # No scale or shift undoes this.
    cells["z"] = np.where(cells["run"].isin(list("bdf")), np.sign(np.sin(cells.index)), cells["z"])
    bags = km.read_bags(cells, **READING)
    options = {"baselines": [], "n_permutations": 19}
    mixed = km.evaluate(km.SMMClassifier(), bags, folds=5, **options)
    assert mixed.metrics["roc_auc"] > 0.7
    assert mixed.pvalue > 0.1
    assert "may owe something to the batches" in " ".join(repr(mixed).split())
    by_default = km.evaluate(km.SMMClassifier(), bags, baselines=[])
    assert by_default.n_folds == 6
    assert by_default.intervals["roc_auc"][0] < 0.5


def test_a_batch_that_fixes_the_label_is_named():
    bags = km.read_bags(cohort("abcd", (0, 1))[0], **READING)
    with pytest.warns(km.KmedistWarning, match="cannot be told apart"):
        km.SMMClassifier().fit(bags)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"batch": "site"}, "lack the batch 'site'"),
        ({"run": lambda cells: cells["person"] + "!"}, {}, "Each bag has its own"),
        ({"run": lambda cells: cells["run"].mask(cells["person"] == "a0-1")}, {}, "has no batch"),
        ({"t": lambda cells: cells.index % 60}, {"time": "t"}, "Events are not aligned"),
    ],
)
def test_unusable_batches_are_refused(change, options, message):
    with pytest.raises(km.KmedistError, match=message):
        km.read_bags(cohort()[0].assign(**change), **READING | options)


def test_a_comparison_permutes_within_batches(tmp_path):
    cells, _ = cohort("abcdef", (0.2, 0.8), effect=0)
    cells["z"] = np.where(cells["run"].isin(list("bdf")), np.sign(np.sin(cells.index)), cells["z"])
    unaware = km.read_bags(cells, bag="person", label="ill")
    assert km.compare(unaware, n_permutations=99).pvalue <= 0.02
    bags = km.read_bags(cells, **READING)
    assert km.compare(bags, n_permutations=99).pvalue > 0.1
    with pytest.raises(km.KmedistError, match="cannot allow for the batches"):
        km.two_sample_test(bags[:30], bags[30:])

    km.compare(km.read_bags(cohort()[0], **READING), n_permutations=99).save(tmp_path / "found")
    second = cohort("efg", seed=1)[0]
    assert km.load(tmp_path / "found").confirm(second).regions["pvalue"].min() < 0.01
