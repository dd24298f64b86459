"""Two tables: each kind of change is found, named and measured."""

import re

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kmedist as km
from kmedist.comparison import cohort


def rows(seed, n=300):
    rng = np.random.default_rng(seed)
    load = rng.normal(size=n)
    columns = {
        "delay": rng.gamma(3, 4, n),
        "load": load,
        "heat": load + 0.5 * rng.normal(size=n),
        "flag": np.ones(n),
        "kind": rng.choice(["a", "b"], n),
        "state": "ok",
    }
    return pd.DataFrame(columns)


def every(frame, step):
    return frame.index % step == 0


# The change, and the first row of the table of columns.
CHANGES = {
    "shift": (lambda f: f.assign(delay=f.delay + 5), "delay", "median", 5),
    "spread": (lambda f: f.assign(heat=2 * f.heat), "heat", "10% to 90% range", 2.9),
    "category": (
        lambda f: f.assign(kind=f.kind.mask(every(f, 8), "c")),
        "kind",
        "share of 'c'",
        0.125,
    ),
    "constant text": (
        lambda f: f.assign(state=f.state.mask(every(f, 8), "bad")),
        "state",
        "share of 'bad'",
        0.125,
    ),
    "gaps": (lambda f: f.assign(load=f.load.mask(every(f, 4))), "load", "share missing", 0.25),
    "gaps in a constant": (
        lambda f: f.assign(flag=f.flag.mask(every(f, 4))),
        "flag",
        "share missing",
        0.25,
    ),
    "gaps in text": (
        lambda f: f.assign(kind=f.kind.mask(every(f, 4))),
        "kind",
        "share missing",
        0.25,
    ),
    "nothing but gaps": (lambda f: f.assign(delay=np.nan), "delay", "share missing", 1),
    "a constant": (lambda f: f.assign(flag=0.0), "flag", "mean", -1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_and_measured_in_either_order(name):
    change, column, measure, effect = CHANGES[name]
    before, after = rows(0), change(rows(1))
    for sign, sides in ((1, (before, after)), (-1, (after, before))):
        result = km.compare(*sides, n_permutations=199)
        first = result.columns.iloc[0]
        assert result.columns.query("pvalue <= 0.05")["column"].tolist() == [column]
        assert first["pvalue"] == result.pvalue == 0.005
        if name != "constant text" or sign == 1:
            assert (first["measure"], first["side"]) == (measure, "second")
            assert first["effect"] == pytest.approx(sign * effect, rel=0.3)


def test_a_change_of_dependence_alone():
    after = rows(1).assign(heat=lambda f: f["heat"].to_numpy()[::-1])
    changed = km.compare(rows(0), after).columns.query("pvalue <= 0.05").set_index("column")
    assert set(changed.index) == {"load", "heat"}
    assert changed.loc["heat", "measure"] == "correlation of heat with load"
    assert changed.loc["heat", ["rest", "value"]].tolist() == pytest.approx([0.89, 0], abs=0.12)


def test_like_tables_have_no_finding_and_unused_columns_are_named():
    frames = [rows(seed).assign(day=pd.Timestamp("2020-01-01")) for seed in (0, 1)]
    result = km.compare(*frames)
    assert (result.pvalue > 0.05, len(result.regions), len(result.columns)) == (True, 0, 6)
    assert "Not compared: day" in repr(result)
    assert not result.assign(frames[0])["region"].any()
    with pytest.raises(km.KmedistError, match="No region"):
        km.plot.region_shares(result)


def test_rows_are_assigned_and_their_share_has_an_exact_interval():
    after = CHANGES["category"][0](rows(1))
    result = km.compare(rows(0), after)
    region = result.regions.iloc[0]
    assert region["rule"] == "kind is 'c'"
    exact = stats.binomtest(38, 300).proportion_ci()
    assert region[["ci_low_second", "ci_high_second"]].tolist() == pytest.approx(exact, abs=1e-3)
    shuffled = after[after.columns[::-1]].sample(frac=1, random_state=0)
    np.testing.assert_array_equal(result.assign(shuffled)["region"] == 1, shuffled["kind"] == "c")


def test_gaps_are_found_in_every_form_of_table(tmp_path):
    frames = [rows(0)[["delay", "load"]], CHANGES["gaps"][0](rows(1))[["delay", "load"]]]
    frames[1].to_csv(tmp_path / "after.csv", index=False)
    tables = [km.read_table(frame, missing="impute") for frame in frames]
    forms = [
        [frame.to_numpy() for frame in frames],
        [da.from_array(frame.to_numpy(np.float32), chunks=(70, 2)) for frame in frames],
        [frame["load"] for frame in frames],
        [dd.from_pandas(frame, 2) for frame in frames],
        tables,
        [tables[0], tmp_path / "after.csv"],
        [frames[0], tables[1]],
    ]
    for sides in forms:
        result = km.compare(*sides, n_permutations=39)
        assert result.columns.loc[0, ["measure", "effect"]].tolist() == ["share missing", 0.25]
        assert (result.assign(sides[1])["region"] == 1).sum() == 75


def test_gaps_that_cannot_be_found_again_get_a_warning():
    frame = CHANGES["gaps in a constant"][0](rows(1)).assign(y=np.arange(300) % 2)
    table = km.read_table(frame, missing="impute", label="y")
    with pytest.warns(km.KmedistWarning, match="gaps in 'flag'"):
        km.compare(table, n_permutations=19)


def test_a_covariate_in_two_frames_explains_their_difference():
    def frame(seed, share):
        rng = np.random.default_rng(seed)
        is_night = rng.random(400) < share
        return pd.DataFrame(
            {"shift": np.where(is_night, "night", "day"), "x": rng.normal(3 * is_night)}
        )

    assert km.compare(frame(0, 0.2), frame(1, 0.7)).columns["pvalue"].max() == 0.001
    adjusted = km.compare(frame(0, 0.2), frame(1, 0.7), covariates="shift")
    assert (adjusted.columns["column"].tolist(), adjusted.pvalue > 0.05) == (["x"], True)
    assert abs(adjusted.columns["effect"][0]) < 0.5


@pytest.mark.parametrize("most_listed", [100, 10**6])
def test_large_sorted_tables_are_batched_at_random(most_listed, monkeypatch, small_chunks):
    monkeypatch.setattr(cohort, "_MAX_LISTED_ROWS", most_listed)
    rng = np.random.default_rng(1)
    first, second = np.sort(rng.normal(size=6000)), np.sort(rng.normal(size=3000))
    assert km.compare(first, second, n_permutations=99).pvalue > 0.05
    result = km.compare(first, second + 0.3, n_permutations=99)
    assert result.columns["effect"][0] == pytest.approx(0.3, abs=0.08)
    is_inside = result.assign(second + 0.3)["region"] == 1
    assert result.regions["share_second"][0] == pytest.approx(is_inside.mean())


def test_odd_rows_do_not_hide_a_change_in_a_small_period():
    def frame(seed, n, shift):
        rng = np.random.default_rng(seed)
        return pd.DataFrame(
            {"x": rng.normal(shift, 1, n), "word": rng.zipf(1.8, n).clip(0, 150).astype(str)}
        ).assign(word=lambda f: "w" + f["word"])

    result = km.compare(frame(0, 1500, 0), frame(1, 30, 1.0))
    assert result.columns.query("pvalue <= 0.05")["column"].tolist() == ["x"]


def test_the_command_gives_details_a_page_and_each_rows_region(cli, tmp_path):
    rows(0).to_csv("a.csv", index=False)
    CHANGES["gaps"][0](rows(1)).to_csv("b.csv", index=False)
    fields = cli("compare a.csv b.csv --report page.html -o rows.csv --json").json
    assert fields["regions"][0]["rule"] == "load is missing"
    found = pd.read_csv("rows.csv").query("region == 1")
    assert (set(found["file"]), found["row"].tolist()) == ({"b.csv"}, list(range(1, 300, 4)))
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("load is missing", "The second is b.csv."))
    assert "second (225 rows)" in cli("compare a.csv b.csv --details --missing drop").out
    assert "Leave out" in cli("compare a.csv b.csv --details --kernel matern", status=2).err


def test_quantiles_are_values_that_the_data_has():
    def frame(seed, shift):
        rng = np.random.default_rng(seed)
        steps = np.clip(rng.normal(6 + shift, 3, 900).round(), 0, 14)
        return pd.DataFrame({"price": 1000 * steps**2 + 0.5})

    before, after = frame(0, 0), frame(1, 1)
    first = km.compare(before, after).columns.iloc[0]
    assert first["measure"] == "median"
    assert [first["rest"], first["value"]] == [before["price"].median(), after["price"].median()]


def test_close_values_are_printed_with_the_digits_that_tell_them_apart():
    result = km.compare(rows(0)["load"] + 20_000, rows(1)["load"] + 20_000.6)
    assert result.columns["column"].tolist() == ["load"]
    assert re.search(r"load \(median\).* 20000\.[56]\d* \(second\)", repr(result))


def test_booleans_are_the_same_as_ones_and_zeros():
    before, after = (rows(seed).assign(late=lambda f: f["load"] > 0) for seed in (0, 1))
    after["late"] = after["late"].astype(int)
    assert km.compare(before, after).pvalue > 0.05
    assert km.compare(after, before).pvalue > 0.05


def test_a_column_of_one_side_is_named():
    wider = rows(1).assign(fee=1.0)
    assert "Not compared: fee (not among" in repr(km.compare(rows(0), wider))
    with pytest.raises(km.KmedistError, match=r"In the second sample.*'fee'.*other sample"):
        km.compare(wider, rows(0))


def test_series_of_text_are_compared():
    after = CHANGES["category"][0](rows(1))["kind"].rename("other")
    assert km.compare(rows(0)["kind"], after).regions["rule"][0] == "kind is 'c'"


def test_a_new_word_is_no_gap():
    result = km.compare(rows(0), CHANGES["gaps in text"][0](rows(1)))
    assert result.regions["rule"][0] == "kind is missing"
    later = rows(2, 3).assign(kind=["a", "new", None]).set_axis(["x", "y", "z"])
    with pytest.warns(km.KmedistWarning, match="'new'"):
        assert result.assign(later).query("region == 1").index.tolist() == ["z"]


def test_the_rows_of_a_frame_of_bags_keep_their_order():
    frame = rows(0, 600).assign(unit=np.arange(600) % 12, side=np.arange(600) % 2)
    frame.loc[(frame["side"] == 1) & (frame["load"] > 0), "kind"] = "c"
    result = km.compare(km.read_bags(frame, bag="unit", label="side"))
    shuffled = frame.sample(frac=1, random_state=0)
    assigned = result.assign(shuffled)
    assert assigned.index.equals(shuffled.index)
    assert assigned["id"].tolist() == shuffled["unit"].astype(str).tolist()
    assert set(shuffled["kind"][assigned["region"] == 1]) == {"c"}


@pytest.mark.parametrize("jitter", [0.0, 0.01])
def test_the_measure_that_is_named_is_one_that_moved(jitter):
    """More quantities are 1, and a few more are large, so the mean stays as it was."""
    rng = np.random.default_rng(0)
    values = [1, 2, 3, 4, 6, 8, 12, 24, 48, 100]
    before = np.repeat(values, [4000, 3000, 1500, 1500, 2500, 1000, 4000, 1700, 500, 300])
    after = np.repeat(values, [5200, 2981, 1400, 1300, 2100, 900, 3600, 1600, 530, 389])
    sides = [side + jitter * rng.random(len(side)) for side in (before, after)]
    change = km.compare(*sides, n_permutations=99).columns.iloc[0]
    assert change["pvalue"] == 0.01
    assert abs(change["effect"]) > 0.05 * change["rest"]


def test_the_rows_of_two_tables_people_are_permuted_together():
    rng = np.random.default_rng(0)

    def people(tag, shift=0):
        person = np.repeat(np.arange(12), 30)
        x = rng.normal(shift, 1, 12)[person] + 0.3 * rng.normal(size=360)
        return pd.DataFrame({"person": [f"{tag}{i}" for i in person], "x": x})

    assert km.compare(people("a"), people("b"), n_permutations=99).pvalue > 0.05
    after = people("b", 3)
    moved = km.compare(people("a"), after, n_permutations=99)
    assert (moved.pvalue, moved.columns["column"][0]) == (0.01, "x")
    assert moved.assign(after).index.equals(after.index)
    respelled = km.compare(people("a"), people("a_"), n_permutations=99)
    assert respelled.columns.set_index("column")["pvalue"]["person"] == 0.01
    # The reader takes words that differ only in case for one.
    recased = km.compare(people("a"), people("A"), n_permutations=99)
    assert recased.columns.set_index("column")["pvalue"]["person"] == 1
    assert "taken for a subject" not in repr(respelled) + repr(recased)
