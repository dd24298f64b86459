"""Facts about bags, row numbers, clocks and copies of the label are no measurements."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.space import conform, conform_to_each_other
from kmedist.read.open import as_collection

RNG = np.random.default_rng(0)
SIZES = RNG.integers(20, 60, 24)
BAG = np.repeat(np.arange(24), SIZES)
N = len(BAG)
PLACE = np.concatenate([np.arange(size) for size in SIZES])
ROWS = pd.DataFrame({"id": [f"b{i}" for i in BAG], "u": RNG.normal(size=N)})


def sorted_in_bags(values):
    return values[np.lexsort((values, BAG))]


FACTS = {
    "number": 1000 + BAG,
    "fraction": RNG.normal(size=24)[BAG],
    "padded": np.array([f"{i:03}" for i in BAG]),
    "word": np.where(BAG < 12, "Crohn", "none"),
    "slide": np.array([f"s{i}.tif" for i in BAG]),
    "day": np.array([f"2024-01-{i + 1:02}" for i in BAG]),
    "gappy": np.where(PLACE % 2, np.nan, BAG + 0.5),
}


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("missing", ["refuse", "drop", "indicate"])
def test_facts_go_to_meta(read, small_parts, is_shuffled, missing):
    rows = ROWS.assign(**FACTS)
    rows = rows.sample(frac=1, random_state=0) if is_shuffled else rows
    bags = read(rows.to_csv(index=False), missing=missing, transform="arcsinh:5")
    assert bags.columns == ("u",)
    expected = rows.groupby("id", sort=False).first()
    for name in FACTS:
        assert bags.meta[name].tolist() == expected[name].tolist()
    firsts = np.asarray(bags.samples)[bags.offsets[:-1], 0]
    np.testing.assert_allclose(firsts, np.arcsinh(expected.u / 5))
    assert bags.sizes.sum() == N


def test_facts_of_a_file_for_each_bag(tmp_path):
    for name, rows in ROWS.assign(k=BAG % 2, run=FACTS["slide"]).groupby("id"):
        rows.drop(columns="id").to_csv(tmp_path / f"{name}.csv", index=False)
    bags = km.read_bags(tmp_path)
    assert bags.columns == ("u",)
    assert bags.meta["k"].tolist() == [0, 1] * 12
    assert bags.meta["run"][3] == "s3.tif"


def test_a_named_fact_is_a_measurement_and_the_recipe_decides_later():
    rows = ROWS.assign(k=BAG)
    named = km.read_bags(rows, bag="id", columns="u,k")
    assert km.read_bags(rows, like=named).columns == ("u", "k")
    earlier = km.read_bags(rows, bag="id")
    assert earlier.summary["take_in_with"] == {"k": "--columns"}
    assert km.read_bags(rows[BAG == 3], like=earlier).meta["k"].tolist() == [3]
    assert conform(km.read_bags(rows[BAG == 3], bag="id"), earlier).columns == ("u",)


def test_what_is_constant_by_accident_stays():
    rows = pd.concat([ROWS.assign(rare=0.0), pd.DataFrame({"id": ["z"], "u": 1.0, "rare": 3.5})])
    assert km.read_bags(rows.assign(same=2), bag="id").columns == ("u", "rare", "same")
    nearly_single = ROWS.assign(id=np.arange(N).clip(1), v=np.r_[0, 0, ROWS.u[2:]])
    assert km.read_bags(nearly_single, bag="id").columns == ("u", "v")


def test_two_samples_of_bags_lose_a_column_that_only_names_the_sample():
    sides = [km.read_bags(ROWS.assign(arm=arm, same=1), bag="id") for arm in (0, 1)]
    assert [side.columns for side in conform_to_each_other(*sides)] == [("u", "same")] * 2


LEAKS = {
    "counter": np.arange(N),
    "filtered": np.cumsum(RNG.integers(1, 9, N)),
    "restarting": PLACE + 1,
    "images": RNG.permutation(72)[3 * BAG + PLACE % 3],
    "Time": PLACE * 0.37,
    "stamp": 1.7e9 + np.cumsum(RNG.uniform(size=N)),
}
LEAKS_IN_ORDER = {
    "elapsing": np.cumsum(RNG.uniform(size=N)),
    "per bag": PLACE * 0.1 + RNG.uniform(0, 0.1, N),
    "per image": np.concatenate([np.arange(1, k) for k in RNG.integers(8, 20, N)])[:N],
}
MEASUREMENTS = {
    "sorted": sorted_in_bags(RNG.normal(BAG % 2, 1)),
    "sorted uniform": sorted_in_bags(RNG.uniform(size=N)),
    "sorted counts": sorted_in_bags(RNG.poisson(30, N)),
    "counts": RNG.integers(0, 10**6, N),
    "cycle": np.arange(N) % 24,
    "wavelength": 400 + PLACE,
}


def test_row_numbers_and_clocks_are_left_out():
    rows = ROWS.assign(**LEAKS, **LEAKS_IN_ORDER, **MEASUREMENTS)
    bags = km.read_bags(rows, bag="id")
    assert bags.columns == ("u", *MEASUREMENTS)
    assert bags.summary["left_out"].keys() == {*LEAKS, *LEAKS_IN_ORDER}
    assert km.read_bags(rows, bag="id", columns="u,counter").columns == ("u", "counter")


def test_counters_are_found_in_any_order(small_parts):
    rows = ROWS.assign(**LEAKS, **MEASUREMENTS).sample(frac=1, random_state=0)
    assert km.read_bags(rows, bag="id").columns == ("u", *MEASUREMENTS)


def test_a_table_loses_row_ids_and_copies_of_the_label():
    y = np.exp(RNG.normal(size=N))
    rows = pd.DataFrame({"k": RNG.permutation(N), "a": np.sort(ROWS.u), "log": np.log(y), "y": y})
    assert km.read_table(rows, label="y").columns == ("a",)
    assert km.read_table(rows[["k", "y"]], label="y").columns == ("k",)
    classes = rows.assign(y=y > 1, word=np.where(y > 1, "high", "low"), code=1 + (y > 1))
    assert km.read_table(classes, label="y").columns == ("a", "log")


def test_ids_that_gave_no_bag_are_known():
    rows = pd.DataFrame({"id": list("aabc"), "u": [1, 2, np.nan, 4]})
    labels = pd.DataFrame({"id": list("abcd"), "y": [0, 1, None, 1]})
    bags = km.read_bags(rows, bag="id", label_table=labels, label="y", missing="drop")
    assert bags.table.absent == {
        "b": "all its rows have gaps",
        "c": "no label, group or bag weight",
        "d": "no rows",
    }


def test_a_frame_for_a_model_loses_no_bag_unnoticed():
    earlier = km.read_bags(ROWS, bag="id", missing="drop")
    with pytest.raises(km.KmedistError, match="bag 'b2' has gaps"):
        as_collection(ROWS.assign(u=ROWS.u.mask(BAG == 2)), earlier)


def test_many_bags_can_be_measured_against_one_whose_facts_were_not_seen():
    rows = ROWS.assign(age=20 + BAG)
    many = km.read_bags(rows, bag="id")
    one = km.read_bags(rows[BAG == 3], bag="id")
    np.testing.assert_allclose(km.mmd(many, one), km.mmd(many, many[[3]]), atol=1e-6)


def test_an_amount_in_the_billions_is_no_clock():
    large = RNG.uniform(1.5e9, 1.6e9, N)
    assert km.read_bags(ROWS.assign(revenue=large, k=large), bag="id").columns == ("u", "revenue")
