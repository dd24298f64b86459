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
