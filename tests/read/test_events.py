import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data import event_log
from kmedist.errors import withholding_warnings
from tests.events import CUTOFFS, READING, orders_and_labels


def column(bags, bag, name):
    return bags[bag][:, bags.columns.index(name)]


@pytest.mark.parametrize("lookback", [None, 45])
def test_each_label_row_has_the_rows_strictly_before_its_cutoff(lookback):
    orders, labels = orders_and_labels()
    labels.loc[len(labels)] = ["newcomer", CUTOFFS[1], 0]
    assert orders["when"].isin(CUTOFFS).any()

    bags = km.read_bags(orders, label_table=labels, lookback=lookback and f"{lookback}D", **READING)

    assert bags.labels.tolist() == labels["churn"].tolist()
    assert bags.groups.tolist() == labels["customer"].tolist()
    assert bags.ids[0] == "c0|2024-04-01"
    assert bags.sizes[-1] == 0
    for i, row in enumerate(labels.itertuples()):
        ages = (row.as_of - orders["when"][orders["customer"] == row.customer]).dt.days
        ages = ages[(ages > 0) & (ages <= (lookback or np.inf))]
        assert column(bags, i, "when").tolist() == sorted(ages, reverse=True)


def test_bags_do_not_depend_on_the_order_of_rows_or_on_a_store(tmp_path, monkeypatch, small_chunks):
    orders, labels = orders_and_labels()
    expected = km.read_bags(orders, label_table=labels, **READING)
    monkeypatch.setattr(event_log, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(event_log, "_MAX_SMALL_BYTES", 0)
    shuffled = orders.sample(frac=1, random_state=0)
    for part in (shuffled[:500], shuffled[500:], shuffled[:500]):
        with withholding_warnings():
            km.read_bags(part, bag="customer", time="when").save(tmp_path / "log", append=True)
    expected.save(tmp_path / "cut")

    cut = km.read_bags(tmp_path / "log", label_table=labels, label="churn", cutoff="as_of")
    for bags in (cut, km.load(tmp_path / "cut")):
        assert (bags.ids.tolist(), bags.columns) == (expected.ids.tolist(), expected.columns)
        assert bags.labels.tolist() == expected.labels.tolist()
        np.testing.assert_allclose(bags.samples.compute(), expected.samples)
        np.testing.assert_allclose(bags.gather("events").compute(), expected.gather("events"))


def test_without_a_cutoff_histories_share_an_origin_and_recordings_do_not():
    histories = pd.DataFrame({"id": [1, 1, 2, 2], "t": [0, 60, 10, 100], "x": [1.0, 2, 3, 5]})
    bags = km.read_bags(histories, bag="id", time="t")
    assert column(bags, 0, "t").tolist() == [100, 40]
    assert column(km.read_bags(histories[:2], like=bags), 0, "t").tolist() == [100, 40]
    later = histories.assign(t=histories["t"] + 500)
    assert column(km.read_bags(later, like=bags), 0, "t").tolist() == [100, 40]

    recordings = km.read_bags(histories.assign(t=[0, 2, 500, 503]), bag="id", time="t")
    assert [column(recordings, i, "t").tolist() for i in (0, 1)] == [[2, 0], [3, 0]]


@pytest.mark.parametrize("options", [{}, {"time": "when"}, {"dates": "when"}])
def test_a_date_among_the_rows_is_refused_until_it_is_settled(options):
    orders, labels = orders_and_labels()
    options = options | {"bag": "customer", "label": "churn", "label_table": labels[:60]}
    with pytest.raises(km.KmedistError, match="--cutoff as_of.*--cutoff none"):
        km.read_bags(orders, **options)
    assert km.read_bags(orders, cutoff="none", **options).sizes.sum() == len(orders)
    options["label_table"] = labels[:60].assign(as_of=pd.Timestamp("2025-01-01"))
    assert km.read_bags(orders, **options).sizes.sum() == len(orders)


def test_a_cutoff_in_another_zone_is_the_same_moment():
    when = pd.to_datetime(["2024-06-01 01:00", "2024-06-01 03:00"]).tz_localize("Europe/Paris")
    rows = pd.DataFrame({"id": 1, "when": when, "x": [1.0, 2.0]})
    for cutoff, size in (("2024-06-01T00:00Z", 1), ("2024-06-01 04:00", 2)):
        assert km.read_bags(rows, bag="id", time="when", cutoff=cutoff).sizes.tolist() == [size]


def test_a_fact_of_an_entity_is_not_known_before_its_first_row():
    rows = pd.DataFrame(
        {"id": np.repeat(range(8), 4), "t": np.arange(32.0), "x": np.sin(range(32))}
    )
    rows["plan"] = np.where(rows["id"] % 2, "gold", "free")
    labels = pd.DataFrame({"id": [*range(8), 7], "at": [40] * 8 + [5], "y": [0, 1] * 4 + [0]})
    bags = km.read_bags(rows, bag="id", time="t", label_table=labels, label="y", cutoff="at")
    assert bags.meta["plan"].fillna("").tolist() == ["free", "gold"] * 4 + [""]
    assert not any(name.startswith("plan") for name in bags.columns)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": None, "cutoff": "2024-04-01"}, "needs the column of times"),
        ({"bag": None}, "whose events"),
        ({"cutoff": "as_of"}, "a date such as"),
        ({"cutoff": "2020-01-01"}, "No row"),
        ({"cutoff": ["2024-04-01"]}, "label table"),
        ({"lookback": 30}, "needs a unit"),
        ({"lookback": "a while"}, "length of time"),
        ({"time": "channel"}, "no date"),
        ({"time": "amount"}, "has a missing value"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(km.KmedistError, match=message):
        km.read_bags(orders_and_labels()[0], **({"bag": "customer", "time": "when"} | options))


def test_several_tables_keep_their_own_columns_and_times():
    orders, _ = orders_and_labels(10)
    tickets = pd.DataFrame({"customer": ["c1", "c1", "x"], "hours": [1.0, 5, 2], "opened": CUTOFFS})
    bags = km.read_bags({"orders": orders, "tickets": tickets}, bag="customer", time="when,opened")

    assert bags.recipe["tables"] == {
        "orders": ["when", "amount", "channel"],
        "tickets": ["when", "hours"],
    }
    sizes = dict(zip(bags.ids, bags.sizes, strict=True))
    assert (sizes["x"], sizes["c1"]) == (1, 2 + (orders["customer"] == "c1").sum())
    without = km.read_bags({"orders": orders, "tickets": tickets[:0]}, like=bags)
    assert (without.columns, without.sizes.sum()) == (bags.columns, len(orders))
    with pytest.raises(km.KmedistError, match="had the tables"):
        km.read_bags({"orders": orders}, like=bags)
    with pytest.raises(km.KmedistError, match="lacks the column 'hours'"):
        km.read_bags({"orders": orders, "tickets": tickets.drop(columns="hours")}, like=bags)


def histories(n=12):
    """Each entity has rows at the times 0 to 9."""
    rows = pd.DataFrame({"id": np.repeat(range(n), 10), "t": np.tile(np.arange(10.0), n)})
    return rows.assign(x=np.sin(np.arange(10 * n)))


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("value", ["yes", 3.5, "2024-03-01"])
def test_a_fact_that_only_later_rows_give_is_unknown(tmp_path, is_stored, value):
    rows = histories()
    rows["closed"] = pd.Series(value, rows.index).where((rows["t"] >= 6) & (rows["id"] % 2 == 1))
    labels = pd.DataFrame({"id": [*range(12)] * 2, "at": [5] * 12 + [9] * 12, "y": [0, 1] * 12})
    source, options = rows, {"bag": "id", "time": "t"}
    if is_stored:
        km.read_bags(rows, **options).save(tmp_path / "log")
        source, options = tmp_path / "log", {}
    meta = km.read_bags(source, label_table=labels, label="y", cutoff="at", **options).meta
    if value == "2024-03-01":
        # The log does not hold these dates, so it cannot tell when they were written.
        assert "closed" not in meta
    else:
        closed = [None if pd.isna(each) else each for each in meta["closed"]]
        assert closed == [None] * 12 + [None, value] * 6


def test_an_appended_change_of_a_fact_leaves_earlier_bags_alone(tmp_path):
    rows = histories().assign(since=lambda rows: "2020-01-0" + (1 + rows["id"] % 2).astype(str))
    rows["plan"] = np.where(rows["id"] % 2, "gold", "free")
    later = rows[rows["t"] >= 5].assign(plan="cancelled", since="2030-01-01")
    first = km.read_bags(rows[rows["t"] < 5], bag="id", time="t")
    first.save(tmp_path / "log")
    km.read_bags(later, like=first).save(tmp_path / "log", append=True)

    meta = km.read_bags(tmp_path / "log", cutoff=5).meta
    assert meta["plan"].tolist() == ["free", "gold"] * 6
    assert meta["since"].tolist() == first.meta["since"].tolist()
    for bags in (km.read_bags(tmp_path / "log", cutoff=6), km.load(tmp_path / "log")):
        assert set(bags.meta["plan"]) == {"cancelled"}


def test_times_in_several_zones_are_set_on_one_clock(tmp_path):
    written = ["2024-01-05T12:00-05:00", "2024-06-30T19:00-04:00", "2024-06-30T21:00-04:00"]
    rows = pd.DataFrame({"id": 1, "when": written, "x": [1.0, 2, 4]})
    typed = rows.assign(when=pd.to_datetime(written, utc=True))
    far = typed.assign(when=typed["when"].dt.tz_convert("Pacific/Honolulu"), x=[5.0, 6, 7])
    options = {"bag": "id", "time": "when"}
    assert km.read_bags(rows, cutoff="2024-07-01T00:00Z", **options).sizes.tolist() == [2]
    assert km.read_bags(rows, cutoff="2024-06-30 20:30", **options).sizes.tolist() == [2]
    tables = {"a": typed, "b": far, "c": rows}
    assert km.read_bags(tables, cutoff="2024-07-01", **options).sizes.tolist() == [6]
    first = km.read_bags(typed, **options)
    first.save(tmp_path / "log")
    km.read_bags(far, like=first).save(tmp_path / "log", append=True)
    assert km.read_bags(tmp_path / "log", cutoff="2024-07-01").sizes.tolist() == [4]


def test_another_date_is_a_gap_until_it_has_come():
    when = pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-08"])
    rows = pd.DataFrame({"id": 1, "when": when, "shipped": when + pd.Timedelta("3D")})
    bags = km.read_bags(rows, bag="id", time="when", dates="shipped", cutoff="2024-01-10")
    assert column(bags, 0, "shipped").tolist() == [6, 5, 5.5]


def test_cutting_again_keeps_the_cutoffs_unless_told_otherwise(tmp_path):
    orders, labels = orders_and_labels(10)
    bags = km.read_bags(orders, label_table=labels, **READING)
    recent = km.read_bags(orders, label_table=labels, lookback="30D", **READING)
    bags.save(tmp_path / "cut")
    for source in (bags, tmp_path / "cut"):
        for again in (km.read_bags(source, lookback="30D"), km.read_bags(source, like=recent)):
            assert again.sizes.tolist() == recent.sizes.tolist()
            assert again.labels.tolist() == bags.labels.tolist()
        assert km.read_bags(source, cutoff="none").sizes.sum() == len(orders)
        with pytest.raises(km.KmedistError, match="had cut-offs"):
            km.read_bags(source, label_table=labels[:10].drop(columns="as_of"), label="churn")
    assert km.read_bags(recent, like=bags).sizes.tolist() == bags.sizes.tolist()
    with pytest.raises(km.KmedistError, match="another lookback"):
        km.read_bags(orders, like=recent, lookback="60D")


@pytest.mark.parametrize(
    ("times", "name", "cutoff", "options"),
    [
        ("seconds", "as_of", "2024-04-01", {"time": "day"}),
        ("dates", "as_of", 20240401, {"time": "day"}),
        ("dates", "as_of", "2024-04", {"time": "day"}),
        ("dates", "as_of", "2024-04-01", {"time": "day", "cutoff": "2024-12-01"}),
        ("numbers", "as_of", 90, {}),
        ("numbers", "day", 90, {"time": "day"}),
    ],
)
def test_an_unused_cutoff_is_refused_however_it_is_written(times, name, cutoff, options):
    orders, labels = orders_and_labels(10)
    when = orders.pop("when")
    days = (when - when.min()).dt.days
    orders["day"] = {"dates": when, "numbers": days, "seconds": 1.7e9 + 86_400 * days}[times]
    labels = labels[:10].drop(columns="as_of").assign(**{name: cutoff})
    with pytest.raises(km.KmedistError, match=f"cutoff={name!r}"):
        km.read_bags(orders, bag="customer", label_table=labels, label="churn", **options)


def test_dates_may_be_written_differently_in_each_table(tmp_path):
    orders, labels = orders_and_labels(10)
    tickets = pd.DataFrame({"customer": "c1", "hours": [1.0, 5, 2], "opened": CUTOFFS})
    options = READING | {"time": "when,opened", "label_table": labels}
    expected = km.read_bags({"o": orders, "t": tickets}, **options)

    tickets = tickets.assign(
        opened=CUTOFFS.strftime("%d.%m.%y"), when=CUTOFFS[0] - pd.Timedelta("9D")
    )
    options["label_table"] = labels.assign(as_of=labels["as_of"].dt.strftime("%d/%m/%Y"))
    formats = {"as_of": "%d/%m/%Y", "opened": "%d.%m.%y"}
    tables = {"o": orders.assign(w=1.0), "t": tickets}
    bags = km.read_bags(tables, dates=formats, weight="w", **options)
    np.testing.assert_allclose(bags.samples, expected.samples)
    again = km.read_bags(tables, like=bags, cutoff="2024-06-01")
    assert again.sizes.sum() == expected.sizes[10:20].sum()

    compact = orders.assign(when=orders["when"].dt.strftime("%Y%m%d").astype(int))
    km.read_bags(compact, bag="customer", time="when").save(tmp_path / "log")
    options = {"label_table": options["label_table"], "label": "churn", "cutoff": "as_of"}
    bags = km.read_bags(tmp_path / "log", dates={"as_of": "%d/%m/%Y"}, **options)
    np.testing.assert_allclose(
        bags.samples, km.read_bags(orders, label_table=labels, **READING).samples
    )


def test_values_in_a_column_that_began_empty_are_not_lost_silently():
    rows = histories()
    first = km.read_bags(rows.assign(refund=np.nan), bag="id", time="t")
    assert km.read_bags(rows.assign(refund=np.nan), like=first).columns == first.columns
    with pytest.warns(km.KmedistWarning, match="'refund' is left out"):
        km.read_bags(rows.assign(refund=rows["x"]), like=first)
