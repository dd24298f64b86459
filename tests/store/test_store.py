import json
import logging
import signal
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import kmedist as km
from kmedist.store.location import FORMAT_VERSION
from kmedist.store.stored_array import StoredArray
from kmedist.store.writer import StoreWriter
from tests.reference import ROOT, chunk_files, flip_bit, random_bags, snapshot

FEATURES = km.RandomFeatures(256)


@pytest.fixture
def store(tmp_path, small_chunks):
    return tmp_path / "store.zarr"


@pytest.fixture
def writes(monkeypatch):
    """Records the arrays written to, and fails once ``limit`` blocks of values have been."""
    original = StoredArray.write

    class Writes(list):
        limit = None

    def write(array, values, index):
        if array.name in ("values", "checkpoint"):
            if record.limit is not None and len(record) >= record.limit:
                raise RuntimeError("stopped")
            record.append(array.name)
        original(array, values, index)

    record = Writes()
    monkeypatch.setattr(StoredArray, "write", write)
    return record


@pytest.mark.parametrize("chunked", [False, True])
def test_bags_come_back_whole(store, chunked):
    meta = pd.DataFrame(
        {
            "age": [1.5, np.nan, 3.0],
            "site": ["é", None, "NA"],
            "kind": pd.Categorical(["lo", "hi", None], ["lo", "mid", "hi"], ordered=True),
            "seen": pd.to_datetime(["2020-01-02", None, "2021-03-04"]),
            "count": pd.array([1, None, 0], "Int64"),
            "flag": pd.array([False, None, True], "boolean"),
        }
    )
    options = {
        "ids": ["007", "", "<b>"],
        "labels": [False, True, False],
        "groups": [0, 0, 0],
        "meta": meta,
    }
    bags = random_bags(
        0, 3, most=200, weighted=True, chunked=chunked, bag_weights=[0, 1, 2], **options
    )[[2, 0, 1]]
    bags.save(store)
    loaded = km.load(store)
    for name in (
        "samples",
        "offsets",
        "weights",
        "weight_totals",
        "ids",
        "labels",
        "groups",
        "bag_weights",
    ):
        np.testing.assert_array_equal(
            np.asarray(getattr(loaded, name)), np.asarray(getattr(bags, name)), strict=True
        )
    pd.testing.assert_frame_equal(loaded.meta, bags.meta)


def test_plain_zarr_and_xarray_open_it(store):
    embeddings = km.embed(
        random_bags(0, labels=list("abcdefghijkl")), features=FEATURES, store=store
    )
    root = zarr.open_group(store, mode="r")
    current = root.attrs["kmedist"]["current"]
    np.testing.assert_array_equal(root[current]["values"][:], embeddings.values.compute())
    assert xarray.open_zarr(store, group=current, consolidated=False)["values"].dims == (
        "bag",
        "feature",
    )


def test_a_subset_of_embeddings_is_saved_with_its_space(store):
    embeddings = km.embed(random_bags(0))[[5, 1]]
    embeddings.save(store)
    loaded = km.load(store)
    assert (loaded.features, loaded.error, loaded.ids.tolist()) == (
        embeddings.features,
        embeddings.error,
        [5, 1],
    )
    np.testing.assert_array_equal(loaded.values.compute(), embeddings.values.compute())


@pytest.mark.parametrize("features", [FEATURES, "views"], ids=["random", "views"])
@pytest.mark.parametrize("giant", [False, True])
def test_a_stopped_job_computes_only_what_is_missing(
    store, tmp_path, writes, caplog, giant, features
):
    bags = km.Bags(random_bags(0, 60).samples[:1500], [0, 1500]) if giant else random_bags(0, 60)
    km.embed(bags, features=features, store=tmp_path / "whole.zarr")
    total, writes.limit = len(writes), 6
    writes.clear()
    with pytest.raises(RuntimeError, match="stopped"), dask.config.set(scheduler="synchronous"):
        km.embed(bags, features=features, store=store)
    with pytest.raises(km.KmedistError, match="unfinished"):
        km.load(store)
    writes.limit = None
    km.embed(bags, features=features, store=store)
    assert len(writes) == total > 10
    assert snapshot(store) == snapshot(tmp_path / "whole.zarr")
    with caplog.at_level(logging.INFO, "kmedist"):
        km.embed(bags, features=features, store=store)
    assert len(writes) == total
    assert "nothing was computed" in caplog.text


KILLED_JOB = """
import os, signal, sys
import kmedist as km
from kmedist.store.stored_array import StoredArray

write = StoredArray.write
def write_or_die(array, values, index):
    if array.name == "values" and len(array.absent()) <= len(array.chunks[0]) // 2:
        os.kill(os.getpid(), signal.SIGKILL)
    write(array, values, index)
StoredArray.write = write_or_die
km.embed(km.load(sys.argv[1]), store=sys.argv[2])
"""


def test_a_killed_process_resumes_to_the_same_store(tmp_path):
    source, killed, whole = (tmp_path / name for name in ("bags", "killed", "whole"))
    random_bags(0, 400, most=3000).save(source)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_JOB, source, killed], cwd=ROOT).returncode
        == -signal.SIGKILL
    )
    before = {
        path: path.stat().st_mtime_ns for path in chunk_files(killed, "values") if not path.suffix
    }
    km.embed(km.load(source), store=killed)
    km.embed(km.load(source), store=whole)
    assert 0 < len(before) < len(chunk_files(killed, "values"))
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert snapshot(killed) == snapshot(whole)


@pytest.mark.parametrize("array", ["values", "ids", "sizes", "features_frequencies"])
@pytest.mark.parametrize(
    ("damage", "message"), [(lambda path: path.unlink(), "missing"), (flip_bit, "checksum")]
)
def test_damage_is_refused_and_then_repaired(store, writes, array, damage, message):
    bags = random_bags(0, 30)
    km.embed(bags, features=FEATURES, store=store)
    whole = snapshot(store)
    writes.clear()
    damage(chunk_files(store, array)[-1])
    with pytest.raises(km.KmedistError, match=f"damaged.*{array}.*{message}"):
        km.load(store).values.compute()
    km.embed(bags, features=FEATURES, store=store)
    assert snapshot(store) == whole
    assert len(writes) == (array == "values")


def test_a_chunk_deleted_after_opening_is_not_read_as_zeros(store):
    random_bags(0).save(store)
    bags = km.load(store)
    chunk_files(store, "samples")[0].unlink()
    with pytest.raises(km.KmedistError, match="missing"):
        km.embed(bags)


def test_a_flipped_bit_in_any_metadata_is_refused(store):
    km.embed(random_bags(0), features=FEATURES, store=store)
    rng = np.random.default_rng(0)
    for path in store.rglob("zarr.json"):
        content = path.read_bytes()
        start = content.index(b"kmedist") if path.parent == store else 0
        for at in start + rng.integers(len(content) - start, size=8):
            flip_bit(path, at)
            if _parsed(path.read_bytes()) != json.loads(content):
                with pytest.raises(km.KmedistError):
                    km.load(store)
            path.write_bytes(content)


def _parsed(content):
    try:
        return json.loads(content)
    except ValueError:
        return None


def test_a_different_job_needs_overwrite_and_a_failed_one_loses_nothing(store, writes):
    bags = random_bags(0, 30)
    old = km.embed(bags, features=FEATURES, store=store).values.compute()
    for other, seed in ((bags, 1), (random_bags(1, 30), 0)):
        with pytest.raises(km.KmedistError, match="different job.*overwrite"):
            km.embed(other, features=FEATURES, store=store, random_state=seed)
    writes.limit = len(writes) + 2
    with pytest.raises(RuntimeError, match="stopped"):
        km.embed(bags, kernel="linear", store=store, overwrite=True)
    np.testing.assert_array_equal(km.load(store).values.compute(), old)
    writes.limit = None
    km.embed(bags, kernel="linear", store=store, overwrite=True)
    assert km.load(store).shape == (30, 3)
    assert len(list(store.glob("g*"))) == 1


def test_a_rewritten_source_is_a_different_job(store, tmp_path):
    source = zarr.create_array(
        tmp_path / "source", data=np.random.default_rng(0).normal(size=(40, 2))
    )
    km.embed(km.Bags(da.from_zarr(tmp_path / "source"), [0, 10, 40]), store=store)
    source[0] = 9
    with pytest.raises(km.KmedistError, match="different job"):
        km.embed(km.Bags(da.from_zarr(tmp_path / "source"), [0, 10, 40]), store=store)


def test_data_whose_store_was_replaced_says_so(store):
    bags = random_bags(0)
    bags.save(store)
    stale = km.load(store)
    bags[3:5].save(store, overwrite=True)
    np.testing.assert_array_equal(km.load(store)[0], bags[3])
    with pytest.raises(km.KmedistError, match="overwritten"):
        stale[0]


def test_bad_input_leaves_the_path_free(store):
    with pytest.raises(km.KmedistError, match="NaN"):
        km.Bags(da.full((4, 2), np.nan), [0, 4]).save(store)
    assert not store.exists()


@pytest.mark.parametrize(
    "make", [lambda path: (path / "notes.txt").write_text("mine"), zarr.create_group]
)
def test_what_kmedist_did_not_write_is_never_touched(store, make):
    store.mkdir()
    make(store)
    before = snapshot(store)
    with pytest.raises(km.KmedistError, match="not written by kmedist"):
        random_bags(0).save(store, overwrite=True)
    with pytest.raises(km.KmedistError, match="not a kmedist store"):
        km.load(store)
    assert snapshot(store) == before


def test_a_writer_that_lost_its_claim_cannot_commit(store):
    with StoreWriter(store, "bags", "slow job", overwrite=False, inputs=()) as slow:
        slow.write_header({}, {})
        random_bags(0).save(store, overwrite=True)
        with pytest.raises(km.KmedistError, match="Another job"):
            slow.commit()
    assert len(km.load(store)) == 12


def test_a_newer_format_asks_for_an_upgrade(store):
    random_bags(0).save(store)
    root = store / "zarr.json"
    newer = f'"format_version": {FORMAT_VERSION + 1}'
    root.write_text(root.read_text().replace(f'"format_version": {FORMAT_VERSION}', newer))
    with pytest.raises(km.KmedistError, match="Upgrade"):
        km.load(store)


@pytest.mark.parametrize("overwrite", [False, True])
def test_overwriting_an_earlier_format_reuses_nothing(store, writes, overwrite):
    km.embed(random_bags(0), features=FEATURES, store=store)
    n_blocks = len(writes)
    root = store / "zarr.json"
    root.write_text(root.read_text().replace(f'version": {FORMAT_VERSION}', 'version": 2'))
    for _ in range(2):
        km.embed(random_bags(0), features=FEATURES, store=store, overwrite=overwrite)
    assert len(writes) == n_blocks * (1 + overwrite)
    assert len(list(store.glob("g*"))) == 1


def test_running_a_finished_job_again_spares_another_in_progress(store):
    random_bags(0).save(store)
    with StoreWriter(store, "bags", "replacement", overwrite=True, inputs=()) as replacement:
        replacement.write_header({}, {})
        random_bags(0).save(store)
        assert replacement.commit().attributes["fingerprint"] == "replacement"


def test_a_user_s_function_may_change_a_chunk_in_place(tmp_path):
    km.Bags(np.ones((4, 2)), [0, 4]).save(tmp_path / "bags")
    assert (
        not km.load(tmp_path / "bags")
        .samples.map_blocks(np.ndarray.__isub__, 1, dtype=float)
        .compute()
        .any()
    )


def test_wide_samples_that_are_mostly_zeros_are_compressed(tmp_path):
    counts = np.random.default_rng(0).poisson(0.05, (4, 50, 1000)).astype(np.float32)
    path = tmp_path / "counts.zarr"
    km.Bags.from_arrays(counts[:2], ids=["a", "b"]).save(path)
    km.Bags.from_arrays(counts[2:], ids=["c", "d"]).save(path, append=True)
    np.testing.assert_array_equal(km.load(path).samples, counts.reshape(-1, 1000))
    n_bytes = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    assert n_bytes < counts.nbytes / 3
