"""The ids and meta of very many stored bags are read only when they are asked for."""

import pickle
import shutil
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist import hashing
from kmedist.errors import DataError
from kmedist.read import subjects
from kmedist.store import columns, writer
from kmedist.store.stored_array import StoredArray

N = 300


def make(n=N):
    rng = np.random.default_rng(0)
    meta = pd.DataFrame(
        {
            "age": rng.random(n),
            "site": pd.Categorical(rng.choice(["a", "b"], n)),
            "note": np.where(np.arange(n) % 3, "ok", None),
        }
    )
    return km.Bags(
        rng.normal(size=(2 * n, 2)),
        2 * np.arange(n + 1),
        ids=[f'bag "{i}" é' for i in range(n)],
        labels=rng.choice(["x", "y"], n),
        meta=meta,
    )


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Bags as they are read at once, and as they are read late, from chunks of 64 ids."""
    monkeypatch.setattr(writer, "_TEXT_BYTES", writer.CHUNK_BYTES // 64)
    make().save(tmp_path / "bags")
    at_once = km.load(tmp_path / "bags")
    monkeypatch.setattr(columns, "MIN_DEFERRED_ROWS", 100)
    monkeypatch.setattr(columns, "_ROWS_AT_ONCE", 90)
    return at_once, km.load(tmp_path / "bags")


@pytest.mark.parametrize(
    "keys", [[], [slice(None, None, -3)], [np.arange(N) % 7 == 0, np.array([5, -1, 5, 0])]]
)
def test_they_are_the_same_in_any_subset(stored, keys, monkeypatch, tmp_path):
    at_once, late = stored
    for key in keys:
        at_once, late = at_once[key], late[key]
    expected = at_once.fingerprint()
    monkeypatch.setattr(hashing, "_SLICE_ROWS", 37)
    assert late.fingerprint() == at_once.fingerprint() == expected
    embedded = km.embed(late, features=km.Nystrom(32), store=tmp_path / "embedded")
    for found in pickle.loads(pickle.dumps(late)), embedded, late:
        assert found.ids.tolist() == at_once.ids.tolist()
        assert found.labels.tolist() == at_once.labels.tolist()
        pd.testing.assert_frame_equal(found.meta, at_once.meta)


def test_fitting_and_predicting_read_neither(stored, monkeypatch):
    _, late = stored
    monkeypatch.setattr(subjects, "MAX_SEARCHED_BAGS", 100)
    reads = set()
    original = StoredArray.read

    def read(self, index=None):
        reads.add((self.name, index))
        return original(self, index)

    monkeypatch.setattr(StoredArray, "read", read)
    for model in km.SMMClassifier(features=km.Nystrom(32)), km.AutoSMMClassifier():
        model.fit(late).predict(late)
    # The first id shows whether the ids are dates.
    assert reads <= {("ids", (0,))}
    assert (len(late.ids), len(late.meta)) == (N, N)
    assert {("ids", (1,)), ("meta_0", (0,))} <= reads


def test_what_is_in_memory_outlives_its_store(stored, tmp_path):
    at_once, late = stored
    km.squash_rows(np.random.default_rng(0).normal(size=(300, 9)), 120, store=tmp_path / "coreset")
    coreset = km.load(tmp_path / "coreset")
    few = late[:3].in_memory()
    for name in "bags", "coreset":
        shutil.rmtree(tmp_path / name)
    assert len(coreset.to_frame()) == 120
    assert few.ids.tolist() == at_once.ids[:3].tolist()
    pd.testing.assert_frame_equal(few.meta, at_once.meta[:3])


def test_a_change_to_meta_is_kept(stored):
    _, late = stored
    late.meta["new"] = np.arange(N)
    assert late[10:].meta["new"][0] == 10


def test_an_error_names_the_bag(stored):
    _, late = stored
    samples = late.points.arrays["samples"] * da.where(da.arange(2 * N) == 401, np.nan, 1)[:, None]
    broken = late._with_points(late.points.with_samples(samples, None))
    with pytest.raises(DataError, match='bag "200" é'):
        km.embed(broken[150:])


def test_a_long_store_opens_in_a_few_numbers_for_each_bag(tmp_path):
    n = columns.MIN_DEFERRED_ROWS
    make(n).save(tmp_path / "bags")
    tracemalloc.start()
    bags = km.load(tmp_path / "bags")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # That is three numbers, and a buffer that one of Zarr's threads may still hold.
    assert held < 36 * len(bags)
