"""Bags of several columns and of windows, and their labels, against pandas' group-by."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.read import aggregates
from kmedist.read.options import AGGREGATES


@pytest.fixture(scope="module")
def flights():
    rng = np.random.default_rng(0)
    minutes = rng.integers(0, 70 * 24 * 60, 400)
    columns = {
        "origin": rng.choice(["JFK", "EWR"], 400),
        "gate": rng.integers(3, size=400),
        "time": pd.Timestamp("1969-12-01") + pd.to_timedelta(minutes, "min"),
        "x": rng.normal(size=400),
        "delay": np.where(rng.random(400) < 0.1, np.nan, rng.integers(9, size=400)),
    }
    return pd.DataFrame(columns)


def test_several_columns_make_a_bag_and_go_into_meta(flights):
    groups = flights.groupby(["origin", "gate"], sort=False)
    table = groups["x"].max().reset_index(name="y")[::-1]
    bags = km.read_bags(flights, bag=["origin", "gate"], columns="x", label="y", label_table=table)
    assert bags.ids.tolist() == [f"{origin}|{gate}" for (origin, gate), _ in groups]
    assert bags.meta.to_numpy().tolist() == [list(key) for key, _ in groups]
    for i, (_, rows) in enumerate(groups):
        assert (bags[i].ravel().tolist(), bags.labels[i]) == (rows["x"].tolist(), rows["x"].max())


def test_ids_that_hold_the_separator_stay_apart_and_blanks_are_named(read):
    assert len(read("a,b,x\np|q,r,1\np,q|r,5\n", bag="a,b")) == 2
    with pytest.raises(km.KmedistError, match="line 3.*names the bag"):
        read("a,b,x\np,r,1\np,,5\n", bag="a,b")


@pytest.mark.parametrize(
    ("width", "start"),
    [
        ("1D", lambda time: time.dt.floor("D")),
        ("36h", lambda time: time.dt.floor("36h")),
        ("W", lambda time: time.dt.to_period("W").dt.start_time),
        ("1M", lambda time: time.dt.to_period("M").dt.start_time),
    ],
)
def test_windows_of_time(width, start, flights, tmp_path, small_parts):
    flights.to_csv(tmp_path / "a.csv", index=False)
    expected = flights.groupby([flights["origin"], start(flights["time"])], sort=False).size()
    for source in (flights, tmp_path / "a.csv"):
        bags = km.read_bags(source, bag="origin", window=f"time:{width}", columns="x")
        assert bags.sizes.tolist() == expected.tolist()
        assert pd.to_datetime(bags.meta["window"]).tolist() == [key[1] for key in expected.index]
    assert km.read_bags(flights, like=bags).ids.tolist() == bags.ids.tolist()


def test_windows_of_numbers_divide_each_file(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("t,x\n-0.3,4\n0.29,1\n0.3,7\n0.39,2\n")
    bags = km.read_bags(tmp_path, window="t:0.1")
    assert bags.ids[:4].tolist() == ["a|-0.3", "a|0.2", "a|0.3", "b|-0.3"]
    assert (bags.columns, bags.sizes[:3].tolist()) == (("x",), [1, 1, 2])
    assert km.read_bags(tmp_path / "b.csv", like=bags).ids.tolist() == bags.ids[3:].tolist()


@pytest.mark.parametrize("how", AGGREGATES)
def test_a_label_that_varies_is_aggregated(how, flights):
    formula = (lambda values: values.mode()[0]) if how == "mode" else how
    expected = flights.groupby("gate", sort=False)["delay"].agg(formula)
    bags = km.read_bags(flights, bag="gate", label="delay", label_from=how, columns="x")
    np.testing.assert_allclose(bags.labels, expected)
    assert (bags.sizes.sum(), bags.kept) == (400, {})


@pytest.mark.parametrize("how", ["mean", "median", "sum", "mode"])
def test_a_weight_counts_as_copies_of_its_row(how, flights):
    counted = flights.assign(n=1 + np.arange(400) % 5**2)
    options = {"bag": "gate", "label": "delay", "label_from": how, "columns": "x"}
    copies = km.read_bags(counted.loc[counted.index.repeat(counted["n"])], **options)
    np.testing.assert_allclose(km.read_bags(counted, weight="n", **options).labels, copies.labels)


def test_lazy_rows_are_aggregated_in_blocks_of_whole_bags(monkeypatch):
    monkeypatch.setattr(aggregates, "_BLOCK_ROWS", 7)
    sizes = np.array([3, 20, 1, 1, 5, 10])
    values = np.random.default_rng(0).normal(size=40)
    labels = aggregates.aggregated(da.from_array(values, 6), None, sizes, "median")
    np.testing.assert_allclose(labels, list(map(np.median, np.split(values, sizes.cumsum()[:-1]))))


def test_labels_of_text_and_bags_without_any(read):
    text = "id,y,x\na,no,1\na,yes,5\na,yes,2\nb,no,9\nc,,3\n"
    with pytest.warns(km.KmedistWarning, match="No row of bag 'c'"):
        bags = read(text, label="y", label_from="mode", missing="indicate")
    assert bags.labels.tolist() == ["yes", "no"]
    with pytest.raises(km.KmedistError, match="line 2.*--label-from mode"):
        read(text, label="y", label_from="mean")
    with pytest.raises(km.KmedistError, match="more than one value.*--label-from"):
        read(text, label="y")
    with pytest.raises(km.KmedistError, match="a label column"):
        read(text, label_from="mean")
    with pytest.raises(km.KmedistError, match="'x:1m' is neither"):
        read(text, window="x:1m")


def test_windows_of_numbers_allow_for_their_precision():
    frame = pd.DataFrame({"t": np.float32([0.1, 0.7, 0.9, 0.3]), "x": 1.0})
    assert km.read_bags(frame, window="t:0.1").ids.tolist() == ["0.1", "0.7", "0.9", "0.3"]
    with pytest.raises(km.KmedistError, match="wider windows"):
        km.read_bags(frame.assign(t=17 * 10**17 + 1000 * np.arange(4)), window="t:1000")


@pytest.mark.parametrize("key", ["window", "time"])
def test_windows_can_key_a_label_table_and_be_groups(key, flights):
    months = pd.DataFrame({key: ["1969-12", "1970-01", "1970-02"], "y": [0.5, 1.5, 2.5]})
    table = months.merge(pd.DataFrame({"origin": ["JFK", "EWR"]}), "cross")
    options = {"bag": "origin", "window": "time:1M", "columns": "x"}
    bags = km.read_bags(flights, label="y", label_table=table, **options)
    assert bags.labels.tolist() == months.set_index(key)["y"][bags.meta["window"]].tolist()
    assert (
        km.read_bags(flights, group="window", **options).groups.tolist()
        == bags.meta["window"].tolist()
    )


def test_typed_dates_make_the_ids_that_their_text_does():
    frame = pd.DataFrame({"s": "a", "t": ["2024-01-01", "2024-01-01 06:30:00"], "x": [1.0, 2]})
    typed = frame.assign(t=pd.to_datetime(frame["t"], format="ISO8601"))
    assert km.read_bags(typed, bag="s,t").ids.tolist() == ("a|" + frame["t"]).tolist()
    months = typed.assign(t=typed["t"].dt.to_period("M"))
    assert km.read_bags(months, bag="s,t").ids.tolist() == ["a|2024-01"]
