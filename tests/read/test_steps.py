"""Dates, marks of gaps and pooled categories, which new data gets as the earlier data did."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.space import conform

TIMES = pd.Series(pd.to_datetime(["2024-01-02 06:00", "2024-01-09 18:00", "2025-01-25 06:00"]))
FORMS = {
    "typed": TIMES,
    "typed, with a zone": TIMES.dt.tz_localize("America/New_York"),
    "ISO": TIMES.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "an offset": TIMES.dt.strftime("%Y-%m-%d %H:%M:%S-05:00"),
    "day first": TIMES.dt.strftime("%d/%m/%Y %H:%M"),
    "month first": TIMES.dt.strftime("%m/%d/%Y %I:%M %p"),
    "a zone after the hour": TIMES.dt.strftime("%Y-%m-%dT%H+02:00"),
    "a zone after PM": TIMES.dt.strftime("%m/%d/%Y %I:%M %p -05:00"),
    "a zone's name": TIMES.dt.strftime("%Y-%m-%d %H:%M:%S EST"),
    "year first": TIMES.dt.strftime("%Y/%m/%d %H:%M"),
    "a month's name": TIMES.dt.strftime("%d %b %Y %H:%M"),
}


@pytest.mark.parametrize("form", FORMS)
def test_dates_give_a_trend_and_cycles(form):
    table = km.read_table(pd.DataFrame({"t": FORMS[form]}), dates="t")
    values = pd.DataFrame(table.values, columns=table.columns)
    assert values["t"].tolist() == [19724.25, 19731.75, 20113.25]
    np.testing.assert_allclose(values["t day sin"], [1, -1, 1])
    angles = np.arctan2(values["t week sin"], values["t week cos"])
    assert (angles[1] - angles[0]) % (2 * np.pi) == pytest.approx(2 * np.pi / 14)
    assert (values["t year cos"] > 0.9).all()


def test_a_date_that_is_in_doubt_needs_its_format(read):
    text = "id,t\na,01/02/2024\na,03/02/2024\n"
    with pytest.raises(km.KmedistError, match="line 2.*day and month cannot be told"):
        read(text, dates="t")
    bags = read(text, dates="t=%d/%m/%Y")
    assert np.diff(bags.samples[:, 0]) == 2
    np.testing.assert_array_equal(read(text, like=bags).samples, bags.samples)
    for cell in ("soon", "06:30", "1704175200", "24-03-05"):
        with pytest.raises(km.KmedistError, match=f"line 3.*'{cell}', which is no date"):
            read(f"id,t\na,2024-01-01\na,{cell}\n", dates="t")


def test_the_order_of_day_and_month_holds_for_all_files_and_for_new_data(read, tmp_path):
    (tmp_path / "b.csv").write_text("id,t\nb,25/02/2024\n")
    (tmp_path / "a.csv").write_text("id,t\na,01/02/2024\n")
    bags = km.read_bags(tmp_path, bag="id", dates="t")
    assert np.diff(bags.samples[:, 0]) == 24
    for cell in ("01/02/2024", "2024/02/01", "2024-02-01"):
        assert read(f"id,t\na,{cell}\n", name="new", like=bags)[0][0, 0] == bags[0][0, 0]
    with pytest.raises(km.KmedistError, match="cannot be told"):
        read("id,t\nc,02/25/2024\n", name="c.csv", like=bags)
    with pytest.raises(km.KmedistError, match="cannot be told"):
        km.read_bags(tmp_path / "*.csv", bag="id", dates="t")


def test_seconds_since_1970_and_a_wrong_format(read):
    assert read("id,t\na,129600\n", dates="t=%s")[0][0, 0] == 1.5
    assert read("id,t\na,45293.25\n", dates="t=spreadsheet")[0][0, 0] == 19724.25
    with pytest.raises(km.KmedistError, match="no format of dates"):
        read("id,t\na,129600\n", dates="t=%Q")


GAPPY = pd.DataFrame({"a": [1, np.nan, 5], "b": [2.0, 4, 9], "t": TIMES.where([True, True, False])})


def test_gaps_are_marked_and_new_data_gets_the_same_marks():
    table = km.read_table(GAPPY, dates="t", missing="indicate")
    assert (table.columns[:3], table.columns[-1]) == (("a", "a is missing", "b"), "t is missing")
    assert table.values[:, :2].tolist() == [[1, 0], [3, 1], [5, 0]]
    assert table.values[2, 3:].tolist() == [19728, 0, 0, 0, 0, 0, 0, 1]
    new = GAPPY.assign(a=[7, 8, 0.5], b=[1, 4.5, np.nan])
    with pytest.warns(km.KmedistWarning, match="'b' has gaps"):
        expected = km.read_table(new, like=table)
    assert expected.values[2, :3].tolist() == [0.5, 0, 5]
    own = km.read_table(new, dates="t", missing="indicate")
    with pytest.warns(km.KmedistWarning, match="'b' has gaps"):
        np.testing.assert_array_equal(conform(own, table).values, expected.values)
    with pytest.raises(km.KmedistError, match="lacks .*'t is missing'.*like="):
        conform(km.read_table(new, dates="t", missing="impute"), table)


def test_rare_categories_are_pooled(small_parts):
    words = [f"common{i % 100}" for i in range(300)] + [f"rare{i}" for i in range(1200)]
    frame = pd.DataFrame({"tail": np.random.default_rng(0).permutation(words)})
    table = km.read_table(frame, categorical="tail")
    assert table.columns[-1] == "tail=(other)"
    assert table.values.sum(axis=0).tolist() == [3] * 100 + [1200]
    new = pd.DataFrame({"tail": ["common0", "unseen"]})
    assert km.read_table(new, like=table).values.argmax(axis=1).tolist() == [0, 100]
    converted = conform(km.read_table(new, categorical="tail"), table)
    assert converted.values.argmax(axis=1).tolist() == [0, 100]
    other = frame[frame["tail"] != "common0"]
    with pytest.raises(km.KmedistError, match="pooled in another way"):
        conform(km.read_table(other, categorical="tail"), table)


def test_the_summary_names_the_flag_that_takes_a_column_in():
    frame = pd.DataFrame(
        {"x": np.arange(30) * 7 % 9, "t": TIMES[0], "w": [f"w{i}" for i in range(30)]}
    )
    flags = km.read_table(frame).summary["take_in_with"]
    assert flags == {"t": "--dates", "w": "--categorical"}
    options = {flag.removeprefix("--"): name for name, flag in flags.items()}
    assert km.read_table(frame, **options).summary["left_out"] == {}


def test_a_stored_model_reads_new_files_with_every_step(cli, tmp_path):
    rng = np.random.default_rng(0)
    times = TIMES[0] + pd.to_timedelta(rng.integers(0, 20 * 24, 600), "h")
    frame = pd.DataFrame(
        {"t": times, "site": rng.choice(["p", "q"], 600), "x": rng.normal(size=600)}
    )
    frame["y"] = 1.0 * (rng.random(600) < times.day / 25)
    frame["x"] = frame["x"].mask(frame["y"] == 1)
    frame.to_csv("a.csv", index=False)
    flags = "--bag site --window t:1D --dates t --missing indicate --label y --label-from mean"
    cli(f"fit a.csv {flags} -o model.zarr")
    cli("predict model.zarr a.csv -o out.csv")
    predicted = pd.read_csv("out.csv")["prediction"]
    np.testing.assert_allclose(km.load("model.zarr").predict(frame), predicted, atol=1e-5)
    truth = km.read_bags(frame, label="y", like=km.load("model.zarr")).labels
    assert np.corrcoef(truth, predicted)[0, 1] > 0.9
    new = frame.assign(site=frame["site"] + "2", t=times + pd.Timedelta("30min"))
    predicted = km.load("model.zarr").predict(new)
    judged = km.evaluate(km.load("model.zarr"), new, folds="prefit", baselines=[])
    assert judged.metrics["rmse"] == pytest.approx(np.sqrt(np.mean((truth - predicted) ** 2)), 1e-3)
