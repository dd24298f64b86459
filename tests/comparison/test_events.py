"""Events: counts, pauses and gaps are findings, and a move in time is none."""

import json

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from benchmarks.event_drift import month

FLAGS = "--bag customer --time when"


def april(**options):
    return month(2, "2024-04-01", **options)


def read(source, **options):
    return km.read_bags(source, bag="customer", time="when", **options)


def compare(first, second):
    return km.compare(read(first), read(second), n_permutations=199)


def changes(result):
    return result.changed_columns.set_index("column")


def test_a_later_month_of_another_length_is_no_drift():
    result = compare(month(1, days=31), month(2, "2025-02-01", days=28))
    assert result.pvalue > 0.05
    assert "only the last 27 days" in " ".join(str(result).split())


def test_lost_rows_are_named_and_change_no_column():
    first, second = month(1), april().sample(frac=0.25, random_state=0)
    result = compare(first, second)
    found = changes(result)
    assert set(found.index) == {"number of rows", "pause between rows"}
    n_customers = pd.concat([first, second])["customer"].nunique()
    means = found.loc["number of rows", ["rest", "value"]].tolist()
    assert means == pytest.approx([len(first) / n_customers, len(second) / n_customers])
    assert result.regions.empty
    assert result.assign(second).index.equals(second.index)


def test_lost_customers_are_bags_with_no_rows():
    second = april()
    second = second[second["customer"].str[1:].astype(int) % 2 == 0]
    assert list(changes(compare(month(1), second)).index) == ["number of rows"]


def test_bursts_change_the_pauses_alone():
    second = april(rate=4.0)
    first = month(1, rate=4.0)
    twice = [
        pd.concat([rows, rows.assign(when=rows["when"] + pd.Timedelta(minutes=lag))])
        for rows, lag in ((first, 60), (second, 1))
    ]
    found = changes(compare(*twice))
    assert found.loc["pause between rows", "effect"] < 0
    assert "number of rows" not in found.index


@pytest.mark.parametrize("column", ["amount", "kind"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_column_that_is_empty_on_one_side(cli, column, is_first):
    sides = [month(1), april().assign(**{column: np.nan})][:: -1 if is_first else 1]
    for name, rows in zip("ab", sides, strict=True):
        rows.to_csv(f"{name}.csv", index=False)
    by_command = json.loads(cli(f"compare a.csv b.csv {FLAGS} --json").out)["columns"][0]
    for row in (compare(*sides).columns.iloc[0], by_command):
        assert (row["column"], row["measure"]) == (column, "share missing")
        assert row["effect"] == pytest.approx(-1 if is_first else 1)


def test_first_gaps_and_a_new_category():
    second = april()
    second.loc[::5, "amount"] = np.nan
    second.loc[1::10, "kind"] = "app"
    found = changes(compare(month(1), second))
    assert found["measure"].to_dict() == {"amount": "share missing", "kind": "share of 'app'"}
    assert found["value"][["amount", "kind"]].tolist() == pytest.approx([0.2, 0.1], abs=0.03)
    assert found["rest"].tolist() == pytest.approx([0, 0], abs=0.01)


def test_one_odd_row_is_no_region_where_the_other_side_has_gaps():
    first, second = month(1), april()
    first.loc[0, "amount"] = 99
    second = second[second["customer"] != first.loc[0, "customer"]].copy()
    second.loc[second["customer"].str.endswith(("1", "2", "3")), "amount"] = np.nan
    assert compare(first, second).regions["rule"].tolist() == ["amount is missing"]


def test_a_side_with_no_rows_at_all():
    first = read(month(1), cutoff="2024-03-31", lookback="10D")
    with pytest.warns(km.KmedistWarning, match="have no rows"):
        second = read(month(1), cutoff="2024-06-01", lookback="10D")
    found = changes(km.compare(first, second, n_permutations=199))
    assert found["value"].to_dict() == {"number of rows": 0}


def test_labelled_events_with_empty_bags():
    rows = month(1)
    labels = pd.DataFrame(
        {"customer": [f"c{i}" for i in range(200)], "left": np.arange(200) >= 100}
    )
    result = km.compare(read(rows, label_table=labels, label="left"), n_permutations=199)
    assert list(changes(result).index) == ["number of rows"]


@pytest.mark.parametrize("time", ["--time when", ""])
def test_one_table_of_several_loses_rows(cli, time):
    for i, rows in enumerate([month(1), april()]):
        tickets = month(5 + i, rows["when"].min()).rename(
            columns={"amount": "wait", "kind": "topic"}
        )
        for name, table in (("orders", rows), ("tickets", tickets[:: 1 + 3 * i])):
            (table if time else table.drop(columns="when")).to_csv(f"{name}{i}.csv", index=False)
    tables = "--table orders=orders0.csv --table tickets=tickets0.csv"
    others = "--other-table orders=orders1.csv --other-table tickets=tickets1.csv"
    result = json.loads(cli(f"compare {tables} {others} --bag customer {time} --json").out)
    found = {row["column"] for row in result["columns"] if row["pvalue"] <= 0.05}
    counts = {"number of rows", "number of rows of tickets", "pause between rows of tickets"}
    assert found == {"<table>"} | (counts if time else set())


def test_two_cutoffs_of_one_store_and_a_file_against_a_cutoff(cli):
    read(pd.concat([month(1), april()])).save("log.zarr")
    both = "compare log.zarr log.zarr --cutoff 2024-03-31,2024-05-01 --lookback 30D"
    result = json.loads(cli(f"{both} --fail-on-drift --json").out)
    assert result["n_rows"] == [len(month(1)), len(april())]
    assert km.compare(read(month(1), cutoff="2024-03-31"), april()).pvalue > 0.05
    with pytest.raises(km.KmedistError, match="Give each its own"):
        km.compare(*(read(rows, cutoff="2024-05-01") for rows in (month(1), april())))


def test_fail_on_drift_writes_everything_first(cli, tmp_path):
    first, second = month(1), april()[::4].copy()
    second.loc[::2, "amount"] = np.nan
    first.to_csv("a.csv", index=False)
    second.to_csv("b.csv", index=False)
    outputs = "--json --report page.html -o rows.csv"
    result = json.loads(cli(f"compare a.csv b.csv {FLAGS} --fail-on-drift {outputs}", status=3).out)
    assert result["n_rows"] == [len(first), len(second)]
    assert "number of rows" in (tmp_path / "page.html").read_text()
    points = pd.read_csv("rows.csv").query("side == 'second'").sort_values("row")
    assert (points["region"] == 1).tolist() == second["amount"].isna().tolist()
    assert "runs no test" in cli("compare a.csv b.csv --distances --fail-on-drift", status=2).err


@pytest.mark.parametrize("flags", ["", "--bag customer"])
def test_without_time_gaps_are_found_and_the_counts_stated(cli, flags):
    first, second = month(1), april()[::4].copy()
    second.loc[::2, "amount"] = np.nan
    first.to_csv("a.csv", index=False)
    second.to_csv("b.csv", index=False)
    text = " ".join(cli(f"compare a.csv b.csv {flags}").out.split())
    assert "share missing" in text
    assert f"Rows: {len(first):,} in first, {len(second):,} in second." in text
    assert "with --time" in text
