"""What `kmedist explain` writes, and what it leaves undone."""

import numpy as np
import pandas as pd
import pytest

from kmedist.learn.explain import explanation
from tests.reference import long_table, spread_bags


@pytest.fixture
def cells(cli):
    frame = long_table(spread_bags(0, 12, size=20))
    frame["at_x"], frame["at_y"] = np.random.default_rng(0).integers(0, 99, (2, len(frame)))
    frame.to_csv("cells.csv", index=False)
    cli("fit cells.csv --bag bag --label label --keep at_* -C 1 -o model")
    return frame


def test_a_file_of_points_weighs_no_columns(cli, cells, monkeypatch):
    monkeypatch.delattr(explanation, "weigh_columns")
    assert "columns" not in cli("explain model cells.csv -o points.csv --json").json


def test_the_columns_shares_are_written(cli, cells):
    bags = pd.DataFrame(cli("explain model cells.csv --by-column shares.csv --json").json["bags"])
    shares = pd.read_csv("shares.csv")
    assert (shares.columns.tolist(), shares.id.tolist()) == (["id", "u", "v"], bags.id.tolist())
    np.testing.assert_allclose(shares.u + shares.v, bags.score - bags.score.mean(), atol=1e-6)
    assert "--overwrite" in cli("explain model cells.csv --by-column shares.csv", status=2).err
    assert "own" in cli("explain model cells.csv --by-column a.csv -o ./a.csv", status=2).err


def test_a_model_keeps_its_kept_columns_where_they_are_there(cli, cells):
    cells.drop(columns="at_x").to_csv("new.csv", index=False)
    cli("explain model new.csv -o points.csv")
    points = pd.read_csv("points.csv")
    assert "at_x" not in points
    assert points.at_y.tolist() == cells.at_y[points.row - 1].tolist()
