"""Grades, pairs of sides, times to an event, and which side the cases are."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from benchmarks.contrasts import GRADES, cohort, followed, graded
from kmedist.comparison.labelling import class_of_cases
from kmedist.errors import DataError


def compared(bags):
    return km.compare(bags, n_permutations=199)


def significant(result, finding="region 1"):
    table = result.contrasts
    table = table[(table["finding"] == finding) & (table["pvalue"] <= 0.05)]
    return set(zip(table["side"], table["direction"], table["against"], strict=True))


def as_frame(bags):
    frame = pd.DataFrame(bags.samples, columns=bags.columns)
    return frame.assign(
        donor=np.repeat(bags.ids, bags.sizes), grade=np.repeat(bags.labels, bags.sizes)
    )


def test_an_order_adds_a_trend():
    shares = [0.02, 0.04, 0.06, 0.08]
    ordered, unordered = (compared(graded(0, shares, is_ordered)) for is_ordered in (True, False))
    assert ordered.study.side_names == GRADES
    assert ("trend", "higher", "") in significant(ordered)
    assert "trend" not in set(unordered.contrasts["side"])
    assert "none < mild < moderate < severe" in repr(ordered)


def test_a_peak_in_the_middle_is_no_trend():
    result = compared(graded(0, [0.02, 0.3, 0.3, 0.02]))
    expected = {("mild", "higher", "none"), ("moderate", "higher", "none")}
    expected |= {("severe", "lower", "mild"), ("severe", "lower", "moderate")}
    assert significant(result) == expected


def test_a_far_class_does_not_mask_a_pair():
    bags = cohort(0, np.zeros(24), np.repeat(list("abc"), 8))
    samples = bags.samples + np.repeat([[0, 0, 0], [0, 0, 0.6], [0, 0, 9]], 8 * 150, axis=0)
    result = compared(km.Bags(samples, bags.offsets, labels=bags.labels, columns=bags.columns))
    assert significant(result, "CD19") == {(x, "higher", y) for x, y in ("ba", "ca", "cb")}


def test_a_few_whole_numbers_are_grades():
    result = compared(cohort(0, np.repeat([0.2, 0.1, 0.02], 8), np.repeat([1, 2, 10], 8)))
    assert result.study.side_names == ["1", "2", "10"]
    assert ("trend", "higher", "") in significant(result, "CD45")


def test_the_order_comes_from_a_frame_a_store_or_a_flag(cli):
    frame = as_frame(graded(0, [0.02, 0.05, 0.1, 0.2], n_cells=40))
    frame.to_csv("cells.csv", index=False)
    frame["grade"] = pd.Categorical(frame["grade"], GRADES, ordered=True)
    km.read_bags(frame, bag="donor", label="grade").save("cells.zarr")
    flags = "--n-permutations 39 --json"
    from_file = f"compare cells.csv --bag donor --label grade {flags} --order"
    assert cli(f"compare cells.zarr {flags}").json["sides"] == GRADES
    assert cli(f"{from_file} {','.join(GRADES)}").json["sides"] == GRADES
    assert "lacks the label 'none'" in cli(f"{from_file} mild,moderate,severe", status=2).err


def test_the_population_that_goes_with_risk_is_found():
    result = compared(followed(0, 4))
    first = result.regions.iloc[0]
    assert first["side"] == "high risk"
    assert set(first["markers"].split(", ")) == {"high CD34", "low CD45"}


def test_short_follow_up_is_no_risk():
    rng = np.random.default_rng(0)
    shares = rng.uniform(0, 0.2, 80)
    lifetimes = rng.exponential(1, 80)
    follow_up = np.exp(-20 * shares) * 2
    times = np.minimum(lifetimes, follow_up)
    labels = np.rec.fromarrays([lifetimes < follow_up, times], names="event,time")
    assert compared(cohort(0, shares, times)).pvalue <= 0.05
    assert compared(cohort(0, shares, labels)).pvalue > 0.05
    labels["event"] = False
    with pytest.raises(DataError, match="No bag had its event"):
        compared(cohort(0, shares, labels))


@pytest.mark.parametrize(("cases", "controls"), [("CD", "healthy"), ("case", "control")])
def test_changes_are_told_from_the_controls_to_the_cases(cases, controls):
    result = compared(cohort(0, np.repeat([0.2, 0.02], 8), np.repeat([cases, controls], 8)))
    change = result.columns.set_index("column").loc["CD34"]
    assert (change["side"], change["effect"] > 0) == (cases, True)
    assert class_of_cases([cases, controls], controls) == cases
    assert class_of_cases(["a", "b"], "b") == "b"
