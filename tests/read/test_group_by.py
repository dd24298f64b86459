import logging

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

import kmedist as km
from kmedist.compute.planning import Resources
from kmedist.read import limits, pipeline


@pytest.fixture
def frame():
    """One giant bag among many small ones, in no order."""
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(600) < 0.4, 0, rng.integers(1, 60, 600)).astype(str)
    x = np.where(rng.random(600) < 0.05, np.nan, rng.random(600))
    return pd.DataFrame(
        {"id": ids, "x": x, "w": rng.random(600), "tag": [f"t{i}" for i in range(600)]}
    )


def check(bags, frame):
    complete = frame.dropna()
    expected = complete.iloc[np.argsort(pd.factorize(complete.id)[0], kind="stable")]
    assert np.repeat(bags.ids, bags.sizes).tolist() == expected.id.tolist()
    np.testing.assert_array_equal(np.asarray(bags.samples)[:, 0], expected.x)
    np.testing.assert_array_equal(bags.gather("source_rows"), expected.index)
    np.testing.assert_allclose(bags.weights, expected.w / expected.groupby("id").w.transform("sum"))
    assert np.asarray(bags.kept["tag"]).tolist() == expected.tag.tolist()


def read(frame, folder):
    frame[:280].to_csv(folder / "part-2.csv", index=False)
    frame[280:].iloc[:, ::-1].to_csv(folder / "part-10.csv", index=False)
    return km.read_bags(folder / "*.csv", bag="id", weight="w", keep="tag", missing="drop")


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("fits", [False, True])
def test_rows_are_grouped_in_or_out_of_memory(
    frame, tmp_path, small_parts, monkeypatch, fits, is_sorted
):
    frame = frame.sort_values("id", ignore_index=True) if is_sorted else frame
    monkeypatch.setattr(Resources, "can_hold", lambda *_: fits)
    bags = read(frame, tmp_path)
    assert isinstance(bags.samples, da.Array) != fits
    bags.save(tmp_path / "store")
    check(bags, frame)
    check(km.load(tmp_path / "store"), frame)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_batches_that_encoding_swells_are_cut_into_slices(
    frame, small_parts, monkeypatch, is_sorted
):
    frame = frame.drop(columns="w").assign(tag=[f"{'abc'[i % 3]}{i * 7 % 16}" for i in range(600)])
    frame = frame.sort_values("id", ignore_index=True) if is_sorted else frame
    in_memory = km.read_bags(frame, bag="id", categorical="tag", missing="drop")
    monkeypatch.setattr(Resources, "can_hold", lambda *_: False)
    lazy = km.read_bags(frame, bag="id", categorical="tag", missing="drop")
    assert max(lazy.samples.chunks[0]) * lazy.n_columns * 8 <= 4 * limits.PART_BYTES
    for bags in (in_memory, lazy):
        rows = frame.iloc[np.asarray(bags.gather("source_rows"))]
        assert rows["id"].tolist() == np.repeat(bags.ids, bags.sizes).tolist()
        np.testing.assert_array_equal(bags.samples, np.c_[rows["x"], pd.get_dummies(rows["tag"])])


def test_on_a_cluster_and_after_it_has_closed(frame, tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr(pipeline, "_SMALL_BYTES", 0)
    # Workers in this process start at once, and still get their tasks and data over loopback.
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )
    with cluster, km.connect(cluster.scheduler_address):
        with monkeypatch.context() as patch:
            patch.setattr(Resources, "can_hold", lambda *_: False)
            check(read(frame, tmp_path), frame)
        bags = read(frame, tmp_path)
        check(bags, frame)
    check(bags, frame)
