"""Bags that are windows of series are placed in time, however they were named."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.timeline import Timeline, timeline_of
from kmedist.learn.labels import open_labelled

DAYS = pd.date_range("2023-12-20", periods=30)


def shuffled_rows() -> pd.DataFrame:
    """Two sensors on thirty days. ``x`` tells the day, and ``z`` the sensor."""
    day = np.tile(np.repeat(np.arange(30), 2), 2)
    sensor = np.repeat([0, 1], 60)
    rows = pd.DataFrame(
        {"x": day + np.tile([0.1, -0.1], 60), "z": sensor + np.tile([0.1, -0.1], 60)}
    )
    rows["sensor"] = np.array(["a|b", "c"])[sensor]
    rows["when"] = DAYS[day]
    rows["count"] = 5 * (day - 4)
    rows["british"] = DAYS[day].strftime("%d/%m/%Y")
    rows["american"] = DAYS[day].strftime("%m/%d/%Y")
    rows = rows.assign(year=DAYS[day].year, month=DAYS[day].month, day=DAYS[day].day)
    return rows.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "options",
    [
        {"bag": "sensor", "window": "when:1D"},
        {"bag": "sensor", "window": "count:5"},
        {"bag": "sensor,when"},
        {"bag": "british,sensor"},
        {"bag": "sensor,american"},
        {"bag": "day,sensor,month,year"},
    ],
)
def test_windows_are_placed_in_time_from_a_store_and_in_any_order(options, tmp_path):
    km.read_bags(shuffled_rows(), columns=["x", "z"], **options).save(tmp_path / "bags.zarr")
    bags = km.load(tmp_path / "bags.zarr")[np.random.default_rng(0).permutation(60)]
    means = km.embed(bags, kernel="linear")
    day, sensor = np.asarray(means.values).round().T
    for data in (bags, means):
        timeline = timeline_of(data)
        np.testing.assert_array_equal(timeline.steps, day)
        np.testing.assert_array_equal(timeline.series, sensor)


@pytest.mark.parametrize(
    ("ids", "is_series"),
    [
        (DAYS.strftime("pump_%Y%m%d.csv"), True),
        (DAYS.strftime("%d %b %Y"), True),
        (DAYS.strftime("%m/%d/%y 10:30"), True),
        (DAYS.strftime("%m.%d.%Y"), True),
        (pd.date_range("1998-01-01", periods=30, freq="MS").strftime("%Y.%m"), True),
        (pd.date_range("1999-12-20", periods=30).strftime("%d/%m/%y"), True),
        ([f"p{i}_{day:%Y-%m-%d}" for i, day in enumerate(DAYS)], False),
        ([f"2024-{i + 1:02}" for i in range(30)], False),
        (np.arange(30), False),
    ],
)
def test_dated_ids_are_a_series_unless_each_names_another_subject(ids, is_series):
    timeline = timeline_of(km.Bags.from_arrays(np.zeros((30, 2, 1)), ids=np.asarray(ids)))
    assert (timeline is not None) == is_series
    if is_series:
        np.testing.assert_array_equal(timeline.steps, np.arange(30))


def test_runs_are_even_and_never_divide_a_time():
    timeline = Timeline(np.repeat([0, 1], 6), np.tile([5, 4, 3, 2, 1, 0], 2))
    assert timeline.runs(3).tolist() == [2, 2, 1, 1, 0, 0] * 2
    np.testing.assert_array_equal(timeline.runs(50), timeline.steps)


def test_evenly_spaced_dates_in_meta_are_a_series_and_those_of_visits_are_not():
    rng = np.random.default_rng(0)
    arrays = list(rng.normal(size=(30, 2, 1)))
    order = rng.permutation(30)
    months = pd.date_range("2020-01-01", periods=30, freq="MS", tz="Europe/Oslo")
    for dates in (DAYS.astype(str), months):
        bags = km.Bags.from_arrays(arrays, meta={"date": dates[order]})
        np.testing.assert_array_equal(timeline_of(bags).steps, order)
    visits = DAYS[0] + pd.to_timedelta(rng.choice(900, 30, replace=False), "D")
    assert timeline_of(km.Bags.from_arrays(arrays, meta={"date": visits})) is None


def test_labelled_rows_with_evenly_spaced_dates_are_a_series():
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    for dates in (DAYS, DAYS.astype(str)):
        rows = pd.DataFrame({"date": dates, "x": x, "y": y})
        np.testing.assert_array_equal(timeline_of(km.read_bags(rows, label="y")).steps, range(30))
        assert km.read_table(rows, label="y").columns == ("x",)
        with pytest.warns(km.KmedistWarning, match="'date'"):
            assert timeline_of(open_labelled(rows[["date", "x"]], y, None, None)) is not None
