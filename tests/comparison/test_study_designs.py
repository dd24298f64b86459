"""Groups, pairs, covariates and sizes. `benchmarks/false_findings.py` has the long runs."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from benchmarks import false_findings
from kmedist.comparison import layout
from kmedist.comparison.multiple_testing import FeatureTest, run_tests


def bags_about(centres, size=40, **table):
    noise = np.random.default_rng(0).normal(size=(len(centres), size, 2))
    return km.Bags.from_arrays(noise + np.c_[centres, np.zeros(len(centres))][:, None], **table)


@pytest.mark.parametrize("name", false_findings.NULLS)
def test_nulls_seldom_give_a_finding(name):
    cases = [false_findings.NULLS[name](np.random.default_rng([seed, 1])) for seed in range(5)]
    assert sum(false_findings.finds_anything(*case, 0) for case in cases) <= 1


def test_one_feature_gets_the_exact_permutation_pvalue():
    values = np.random.default_rng(0).normal(size=10) + np.arange(10) / 5
    sides = np.arange(10) // 5
    design = km.compare(bags_about(values, 2, labels=sides), n_permutations=19).search.design
    sums = np.abs([sum(half) - values.sum() / 2 for half in combinations(values, 5)])
    pvalue = run_tests([FeatureTest(values[:, None], 1.0)], design, 9999, 0)
    assert pvalue == pytest.approx((sums >= sums[0] - 1e-9).mean(), abs=0.015)
    assert design.least_pvalue == pytest.approx(2 / 252)


def test_replicates_are_no_independent_evidence():
    person = np.repeat(np.arange(8), 8)
    centres = np.array([0, 1, 2, 0.5, 1.5, 2.5, 3, 1.2])[person]
    assert km.compare(bags_about(centres, labels=person // 4)).pvalue < 0.01
    assert km.compare(bags_about(centres, labels=person // 4, groups=person)).pvalue > 0.1


def test_pairs_show_what_the_differences_between_people_hide():
    person = np.tile(np.arange(10), 2)
    is_after = np.arange(20) >= 10
    centres = np.random.default_rng(0).normal(size=10)[person] + 0.5 * is_after
    bags = bags_about(centres, 200, labels=is_after, groups=person)
    assert km.compare(bags_about(centres, 200, labels=is_after)).pvalue > 0.2
    for sides in ([bags], [bags[:10], bags[10:][::-1]], [bags[:10], bags[11:]]):
        result = km.compare(*sides)
        assert result.pvalue < 0.02
        assert result.columns["effect"][0] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("batch_names", [["x", "y"], [1.0, 2.0]])
def test_an_effect_is_measured_within_batches(batch_names):
    batch = np.arange(32) // 16
    labels = np.arange(32) % 16 < np.where(batch, 12, 4)
    meta = pd.DataFrame({"batch": np.array(batch_names)[batch]})
    bags = bags_about(2.0 * batch - 0.4 * labels, 100, labels=labels, meta=meta)
    assert km.compare(bags).columns["effect"][0] > 0
    adjusted = km.compare(bags, covariates="batch").columns.iloc[0]
    assert (adjusted["column"], adjusted["pvalue"]) == ("column 0", 0.001)
    assert adjusted["effect"] < -0.25


@pytest.mark.parametrize("design", ["classes", "number", "pairs", "batches"])
def test_many_bags_are_pooled_without_losing_the_design(design, monkeypatch):
    monkeypatch.setattr(layout, "MAX_UNITS", 128)
    rng = np.random.default_rng(0)
    labels = rng.random(900) if design == "number" else np.arange(900) % 2
    table = {"labels": labels}
    nuisance = np.zeros(900)
    if design == "pairs":
        table["groups"] = np.arange(900) // 2
        nuisance = 3 * rng.normal(size=450)[table["groups"]]
    if design == "batches":
        is_second = rng.random(900) < 0.3 + 0.4 * labels
        table["meta"] = pd.DataFrame({"batch": np.where(is_second, "b", "a")})
        nuisance = 3.0 * is_second
    covariates = "batch" if design == "batches" else None
    null, moved = (
        km.compare(
            bags_about(nuisance + shift * labels, 3, **table),
            covariates=covariates,
            n_permutations=99,
        )
        for shift in (0, 0.6)
    )
    assert len(null.search.design) <= 128
    assert null.pvalue > 0.05
    assert (moved.pvalue, moved.columns["column"][0]) == (0.01, "column 0")


def test_too_few_for_a_small_pvalue_is_said():
    with pytest.warns(km.KmedistWarning, match="too few bags.*below 0.1,"):
        assert km.compare(bags_about([0, 0, 0, 5, 5, 5], labels=list("aaabbb"))).pvalue > 0.07
    with pytest.warns(km.KmedistWarning, match="below 0.062"):
        km.compare(bags_about(np.zeros(10), labels=np.arange(10) % 2, groups=np.arange(10) // 2))
    with pytest.warns(km.KmedistWarning, match="With 9 permutations"):
        km.compare(bags_about(np.zeros(10), labels=np.arange(10) % 2), n_permutations=9)
    assert km.compare(bags_about([0] * 4 + [5] * 4, labels=list("aaaabbbb"))).pvalue <= 0.05


HALVES = np.arange(12) // 6
REFUSED = {
    "nothing to compare": lambda: km.compare(bags_about(HALVES)),
    "Every label": lambda: km.compare(bags_about(HALVES, labels=0 * HALVES)),
    "too few": lambda: km.compare(bags_about([0, 1], labels=[0, 1])),
    "one label for each": lambda: km.compare(bags_about(HALVES, labels=np.c_[HALVES, HALVES])),
    "holds none": lambda: km.compare(km.embed(bags_about(HALVES, labels=HALVES))),
    "same form": lambda: km.compare(bags_about(HALVES), np.zeros((9, 2))),
    "unequal weight": lambda: km.compare(bags_about(HALVES, labels=HALVES, bag_weights=1 + HALVES)),
    "lack the covariate 'age'": lambda: km.compare(
        bags_about(HALVES, labels=HALVES), covariates="age"
    ),
    "leave nothing to compare": lambda: km.compare(
        bags_about(
            HALVES, labels=HALVES, meta=pd.DataFrame({"site": np.array(["x", "y"])[HALVES]})
        ),
        covariates="site",
    ),
    "3 columns": lambda: km.compare(np.zeros((9, 2)), np.zeros((9, 3))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_compared_is_refused(message):
    with pytest.raises(km.KmedistError, match=message):
        REFUSED[message]()


def test_the_halves_of_a_number_show_their_own_values():
    doses = np.arange(40) + 0.5
    result = km.compare(bags_about(3.0 * (doses > 20), 100, labels=doses))
    assert result.columns.loc[0, ["rest", "value"]].tolist() == pytest.approx([0, 3], abs=0.1)
    assert "labels up to 19.5 (20 of them)" in repr(result)


@pytest.mark.parametrize("size", [1, 100])
def test_a_shift_within_batches_that_lie_apart_is_not_overstated(size):
    index = np.arange(2000 if size == 1 else 40)
    batch = index // (len(index) // 2)
    meta = pd.DataFrame({"batch": np.array(["x", "y"])[batch]})
    bags = bags_about(10.0 * batch + 0.5 * (index % 2), size, labels=index % 2, meta=meta)
    effect = km.compare(bags, covariates="batch").columns["effect"][0]
    assert effect == pytest.approx(0.5, abs=0.15)


def test_a_batch_of_one_class_is_said_to_tell_nothing():
    labels = np.r_[np.arange(15) % 2, np.ones(5, int)]
    meta = pd.DataFrame({"batch": np.repeat(["x", "y"], [15, 5])})
    bags = bags_about(np.zeros(20), labels=labels, meta=meta)
    assert "25% of the data tell the tests nothing" in repr(km.compare(bags, covariates="batch"))


def test_groups_pair_up_as_integers_and_as_floats():
    centres = 3 * np.random.default_rng(0).normal(size=9)
    before = bags_about(centres, 200, groups=np.arange(9))
    after = bags_about(centres + 0.5, 200, groups=np.arange(9.0))
    assert km.compare(before, after).pvalue < 0.02
    assert km.two_sample_test(before, after).pvalue < 0.02
    with pytest.warns(km.KmedistWarning, match="With 3 pairs no p-value can be below 0.25"):
        km.two_sample_test(before[:3], after[:3])


def pvalue(bags, *other, **options):
    return km.compare(bags, *other, n_permutations=39, **options).pvalue


EFFECTS = {
    "age in one sex": lambda meta, day: meta["age"] * (meta["sex"] == "M"),
    "a threshold": lambda meta, day: 2.0 * (meta["age"] > 0.3) - 1,
    "the season": lambda meta, day: np.sin(2 * np.pi * day / 365),
    "weekends": lambda meta, day: 2.0 * (day % 7 > 4) - 1,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_points_that_copy_what_covariates_do_are_no_finding(name):
    rng = np.random.default_rng(1)
    day = rng.integers(0, 1095, 160)
    meta = pd.DataFrame({"age": rng.normal(size=160), "sex": rng.choice(["F", "M"], 160)})
    meta["date"] = (np.datetime64("2020-01-01") + day).astype(str)
    risk = 2 * np.asarray(EFFECTS[name](meta, day))
    ill = risk + 1.5 * rng.normal(size=160) > 0
    null, planted = (bags_about(risk + shift * ill, 8, labels=ill, meta=meta) for shift in (0, 1))
    assert pvalue(null, covariates=list(meta)) > 0.05
    assert pvalue(planted, covariates=list(meta)) == 0.025


@pytest.mark.parametrize("kind", [str, int])
def test_more_pairs_than_units_stay_pairs_beside_another_covariate(kind, monkeypatch):
    monkeypatch.setattr(layout, "MAX_UNITS", 128)
    rng = np.random.default_rng(0)
    pair, ill = np.divmod(np.arange(1200), 2)
    meta = pd.DataFrame({"pair": pair.astype(kind), "age": rng.normal(size=1200)})
    bags = bags_about(3 * rng.normal(size=600)[pair] + 0.4 * ill, 2, labels=ill, meta=meta)
    assert pvalue(bags, covariates=["pair", "age"]) == 0.025


def test_a_response_around_each_subjects_own_level_is_compared_between_subjects():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(20), np.arange(20) % 4 + 2)
    levels, others = rng.normal(size=(2, 20))[:, subject]
    table = {"labels": levels + rng.normal(0, 0.1, len(subject)), "groups": subject}
    assert pvalue(bags_about(others, 10, **table)) > 0.1
    assert pvalue(bags_about(levels, 10, **table)) == 0.025


def test_windows_of_unrelated_random_walks_are_no_finding():
    days = (np.datetime64("2020-01-01") + np.arange(80)).astype(str)
    pvalues = []
    for seed in range(3):
        label, other = np.random.default_rng(seed).normal(size=(2, 80)).cumsum(axis=1)
        pvalues.append(pvalue(bags_about(other, 8, labels=label, ids=days)))
    unrelated = bags_about(other, 8, ids=days)
    assert min(*pvalues, pvalue(unrelated[:40], unrelated[40:])) > 0.05
    assert pvalue(bags_about(label, 8, labels=label, ids=days)) == 0.025
    shifted = bags_about(np.arange(80) // 40, 8, ids=days)
    assert pvalue(shifted[:40], shifted[40:]) <= 0.05
