from contextlib import nullcontext

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.cluster.planning import Resources
from kmedist.readers import pipeline


@pytest.fixture
def frame():
    """One giant bag among many small ones, in no order."""
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(1500) < 0.4, 0, rng.integers(1, 150, 1500)).astype(str)
    x = np.where(rng.random(1500) < 0.05, np.nan, rng.random(1500))
    return pd.DataFrame(
        {"id": ids, "x": x, "w": rng.random(1500), "tag": [f"t{i}" for i in range(1500)]}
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
    frame[:700].to_csv(folder / "part-2.csv", index=False)
    frame[700:].iloc[:, ::-1].to_csv(folder / "part-10.csv", index=False)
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


def test_on_a_cluster_and_after_it_has_closed(frame, tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr(pipeline, "_SMALL_BYTES", 0)
    with km.connect(workers=2):
        for fits in (False, True):
            with monkeypatch.context() if not fits else nullcontext() as patch:
                fits or patch.setattr(Resources, "can_hold", lambda *_: False)
                check(bags := read(frame, tmp_path), frame)
    check(bags, frame)
