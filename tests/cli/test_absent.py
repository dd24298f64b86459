"""Every id that is asked for gets a line of output."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kmedist.cli.commands import predicting
from tests.reference import long_table, spread_bags


@pytest.fixture
def cells(cli):
    table = long_table(spread_bags(0, 12, size=10))
    table["bag"] = [f"b{code}" for code in pd.factorize(table["bag"])[0]]
    table["label"] = pd.factorize(table["label"])[0]
    table.to_csv("cells.csv", index=False)
    return table


@pytest.mark.parametrize("model", ["fit -C 1", "fit --task anomaly", "conditional --lengthscale 1"])
def test_bags_without_rows_get_the_reason_in_every_format(cli, cells, model, monkeypatch):
    monkeypatch.setattr(predicting, "_PART_ROWS", 2)
    cli(f"{model} cells.csv --bag bag --label label --missing drop -o model")
    new = cells[:50].drop(columns="label")
    new.assign(u=new["u"].mask(new["bag"] == "b2")).to_csv("new.csv", index=False)
    pd.DataFrame({"bag": [f"b{i}" for i in range(6)], "label": 1}).to_csv("asked.csv", index=False)
    command = "predict model new.csv --label-table asked.csv --label label"
    cli(f"{command} -o out.parquet")
    tables = [
        pd.read_parquet("out.parquet"),
        pd.read_csv(io.StringIO(cli(command).out)),
        pd.DataFrame(cli(f"{command} --json").json["predictions"]),
    ]
    for table in tables:
        table = table.set_index("id").sort_index()
        assert table.pop("reason").dropna().to_dict() == {
            "b2": "all its rows have gaps",
            "b5": "no rows",
        }
        assert table.notna().any(axis=1).tolist() == [True, True, False, True, True, False]


def test_an_empty_file_gets_a_line(cli, cells):
    Path("files").mkdir()
    for name, rows in cells.groupby("bag"):
        rows[["u", "v"]].to_csv(f"files/{name}.csv", index=False)
    cells.groupby("bag")["label"].first().to_csv("labels.csv")
    cli("fit files --label-table labels.csv --label label --missing drop -C 1 -o model")
    Path("files/b3.csv").write_text("u,v\n")
    lines = {line["id"]: line for line in cli("predict model files --json").json["predictions"]}
    assert len(lines) == 12
    assert (lines["b3"]["prediction"], lines["b3"]["reason"]) == (None, "its file has no rows")
    assert {type(line["prediction"]) for line in lines.values()} == {int, type(None)}


@pytest.mark.parametrize("model", ["fit -C 1", "conditional --lengthscale 1"])
def test_rows_keep_their_places(cli, cells, model, monkeypatch):
    monkeypatch.setattr(predicting, "_PART_ROWS", 2)
    cli(f"{model} cells.csv --columns u --label v --missing drop -o model")
    new = cells[["u", "v"]][:8]
    new.to_csv("whole.csv", index=False)
    is_gap = np.isin(range(8), [0, 4, 7])
    new.assign(u=new["u"].mask(is_gap)).to_csv("gappy.csv", index=False)
    cli("predict model whole.csv -o whole.parquet")
    cli("predict model gappy.csv -o gappy.parquet")
    whole = pd.read_parquet("whole.parquet")
    gappy = pd.read_parquet("gappy.parquet")
    assert gappy["id"].tolist() == list(range(8))
    assert gappy["reason"].notna().tolist() == is_gap.tolist()
    first = whole.columns[1]
    np.testing.assert_allclose(gappy[first], whole[first].mask(is_gap), rtol=1e-5)


def test_evaluate_lists_them_and_scores_alike_whatever_it_writes(cli, cells):
    labels = cells.groupby("bag")["label"].first()
    labels["late"] = 1
    labels.to_csv("labels.csv")
    cells.drop(columns="label").to_csv("points.csv", index=False)
    command = "evaluate points.csv --bag bag --label-table labels.csv --label label --folds 2"
    plain = cli(f"{command} --baselines none --json").json
    written = cli(f"{command} --baselines none -o out.csv --report page.html --json").json
    assert (written["metrics"], written["intervals"]) == (plain["metrics"], plain["intervals"])
    assert pd.read_csv("out.csv", index_col="id")["reason"].dropna().to_dict() == {
        "late": "no rows"
    }
