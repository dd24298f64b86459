"""The one entrance for paths, stores, frames and arrays."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data import Collection
from kmedist.data.table import Table
from kmedist.read.open import as_collection, as_table, open_data, open_sides, read_beside_labels
from kmedist.read.options import ReadOptions
from tests.reference import long_table, spread_bags

BY_BAG = {"bag": "bag", "label": "label"}


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = long_table(spread_bags(0, 6, size=10))
    frame.to_parquet("cells.parquet")
    km.read_bags(frame, **BY_BAG).save("store")
    return frame


def test_every_kind_of_source_is_thinned_and_fitted_alike(frame):
    options = ReadOptions(**BY_BAG, thin=4, seed=3, gaussians="diagonal")
    thinned = km.read_bags(frame, **BY_BAG).thin(4, random_state=3)
    expected = km.Gaussians.from_bags(thinned, covariance="diagonal")
    for source in (frame, "cells.parquet", "store"):
        for opened in (open_data(source, options), open_data(source, like=expected)):
            np.testing.assert_allclose(opened.means, expected.means)
            assert opened.meta["n_points"].max() == 4


def test_rows_that_stand_alone_are_a_table_unless_a_collection_is_asked_for(frame):
    values = frame[["u", "v"]]
    values.to_parquet("rows.parquet")
    for source in (values, values.to_numpy(), "rows.parquet"):
        assert isinstance(open_data(source), Table)
        assert open_data(source, kind=Collection).sizes.tolist() == [1] * len(frame)
    assert open_data([values[:3], values[3:5]]).sizes.tolist() == [3, 2]


def test_open_data_comes_back_as_it_is(frame):
    bags = km.load("store")
    table = km.read_table(frame, columns="u,v")
    assert as_collection(bags, like=table) is bags
    assert as_table(table, like=bags) is table
    assert read_beside_labels(bags, bags.labels) is bags


def test_an_estimator_takes_no_path_and_a_reader_no_store(frame):
    with pytest.raises(km.KmedistError, match="read_bags"):
        km.SMMClassifier().fit("cells.parquet")
    with pytest.raises(km.KmedistError, match=r"kmedist\.load"):
        km.read_bags("store")


def test_options_must_agree_with_a_store(frame):
    assert len(open_data("store", ReadOptions(**BY_BAG, compensate=False))) == 6
    with pytest.raises(km.KmedistError, match="--columns was settled"):
        open_data("store", ReadOptions(columns="u"))


def test_a_side_is_read_like_a_store_in_either_order(frame):
    assert [len(side) for side in open_sides("cells.parquet", "store")] == [6, 6]
    assert [len(side) for side in open_sides("store", frame)] == [6, 6]
    with pytest.raises(km.KmedistError, match="In the first sample"):
        open_sides(frame.drop(columns="u"), "store")


def test_the_summary_names_the_ids_that_gave_no_bag(frame):
    listed = pd.DataFrame({"bag": [*frame["bag"].unique(), "lost"], "y": range(7)})
    bags = km.read_bags(frame, bag="bag", label_table=listed, label="y")
    assert bags.summary["absent"] == {"lost": "no rows"}
