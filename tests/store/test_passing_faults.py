"""A passing fault at any step is retryable and keeps finished work. A lasting one is not."""

import errno
import gc
import gzip
import io
import itertools
import warnings
import zipfile
from types import SimpleNamespace

import dask
import dask.array as da
import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import kmedist as km
from kmedist.compute import planning
from kmedist.compute.storage_faults import Fault, classify
from kmedist.read import files, limits
from kmedist.store import checkpoints
from kmedist.store.location import Location
from tests.reference import chunk_files, spread_bags

TABLE = pd.DataFrame({"id": np.repeat([1, 2], 3), "x": np.arange(6) + 0.5})
CSV = TABLE.to_csv(index=False).encode()


class FlakyFile(io.BytesIO):
    def read(self, size=-1):
        Flaky.step()
        return super().read(size)

    def seek(self, *where):
        Flaky.step()
        return super().seek(*where)


class Flaky(MemoryFileSystem):
    """Calls ``step`` before each request."""

    protocol = "flaky"
    step = staticmethod(lambda: None)
    find = fsspec.AbstractFileSystem.find

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def info(self, path, **options):
        Flaky.step()
        return super().info(path, **options)

    def ls(self, path, detail=True, **options):
        Flaky.step()
        return super().ls(path, detail, **options)

    def cat_file(self, path, *arguments, **options):
        Flaky.step()
        return super().cat_file(path, *arguments, **options)

    def _open(self, path, mode="rb", **options):
        Flaky.step()
        file = super()._open(path, mode, **options)
        return FlakyFile(file.getvalue()) if mode == "rb" else file


@pytest.fixture(autouse=True)
def storage(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(Flaky, "store", {})
    monkeypatch.setattr(Flaky, "pseudo_dirs", [""])
    monkeypatch.setattr(Flaky, "step", lambda: None)
    with dask.config.set(scheduler="sync"):
        yield Flaky()


def with_a_fault_at_each_step(job, check):
    """Each run must be retryable or right. Returns how many were retryable."""
    failures = 0
    for failing in itertools.count():
        steps = itertools.count()

        def step(steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.EIO, "Input/output error")

        Flaky.step = step
        files._archive.cache_clear()
        try:
            result = job()
        except km.KmedistError as error:
            if not error.retryable:
                raise
            failures += 1
            continue
        is_last = next(steps) <= failing
        Flaky.step = lambda: None
        check(result)
        if is_last:
            return failures


def written(name):
    content = io.BytesIO()
    if name.endswith(".parquet"):
        TABLE.to_parquet(content)
    elif name.endswith(".xlsx"):
        TABLE.to_excel(content, index=False)
    elif name.endswith(".npz"):
        np.savez(content, id=TABLE.id, x=TABLE.x)
    elif name.endswith(".h5"):
        with pytest.importorskip("h5py").File(content, "w") as root:
            root.update({"id": TABLE.id, "x": TABLE.x})
    elif name.endswith(".zip"):
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr("a.csv", CSV)
    else:
        content.write(gzip.compress(CSV) if name.endswith(".gz") else CSV)
    return content.getvalue()


def check_table(bags):
    assert np.ravel(bags.samples).tolist() == TABLE.x.tolist()


@pytest.mark.parametrize(
    "name", ["a.csv", "a.csv.gz", "a.zip", "a.parquet", "a.xlsx", "a.npz", "a.h5"]
)
def test_a_fault_in_any_format_is_retryable_and_a_cut_file_is_not(storage, name):
    storage.pipe(f"/{name}", written(name))
    assert (
        with_a_fault_at_each_step(lambda: km.read_bags(f"flaky:///{name}", bag="id"), check_table)
        > 5
    )
    storage.pipe(f"/cut/{name}", written(name)[:-30] + bytes(range(9)))
    with pytest.raises(km.KmedistError) as raised:
        km.read_bags(f"flaky:///cut/{name}", bag="id")
    assert raised.value.code == "bad-data"


def test_a_fault_leaves_hdf5_no_handle_that_would_crash_the_exit(storage):
    storage.pipe("/a.h5", written("a.h5"))
    with_a_fault_at_each_step(lambda: km.read_bags("flaky:///a.h5", bag="id"), check_table)
    gc.collect()
    opened = [each for each in gc.get_objects() if type(each) is files._StoredFile]
    assert not [each for each in opened if each._name.endswith("a.h5")]


@pytest.mark.parametrize("source", ["flaky:///data", "flaky:///data/*/*.csv"])
def test_a_fault_while_listing_leaves_no_file_out(storage, source):
    for bag, rows in TABLE.groupby("id"):
        storage.pipe(f"/data/part{bag}/a.csv", rows.to_csv(index=False).encode())
    storage.pipe("/labels.csv", b"id,kind\n1,p\n2,q\n")
    options = {"bag": "id", "label_table": "flaky:///labels.csv", "label": "kind"}
    assert with_a_fault_at_each_step(lambda: km.read_bags(source, **options), check_table) > 10


def test_a_fault_while_loading_is_not_taken_for_damage():
    km.Bags(TABLE[["x"]], [0, 6]).save("flaky:///store")
    assert (
        with_a_fault_at_each_step(lambda: km.load("flaky:///store").in_memory(), check_table) > 10
    )


def test_a_fault_while_reading_keeps_the_finished_blocks(
    storage, tmp_path, monkeypatch, small_chunks
):
    monkeypatch.setattr(planning.Resources, "can_hold", lambda *_: False)
    monkeypatch.setattr(limits, "PART_BYTES", 3000)
    table = pd.DataFrame({"id": np.arange(2000) // 50, "x": np.arange(2000) + 0.5})
    storage.pipe("/a.csv", table.to_csv(index=False).encode())
    bags = km.read_bags("flaky:///a.csv", bag="id")

    def fail_once_begun():
        if chunk_files(tmp_path, "samples"):
            raise OSError(errno.ESTALE, "Stale file handle")

    Flaky.step = fail_once_begun
    with pytest.raises(km.KmedistError) as raised:
        bags.save(tmp_path)
    assert raised.value.retryable
    assert chunk_files(tmp_path, "samples")
    Flaky.step = lambda: None
    bags.save(tmp_path)
    assert np.ravel(km.load(tmp_path).samples.compute()).tolist() == table.x.tolist()


def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_absent():
    with checkpoints.checkpointing_in(Location("flaky:///kept")):
        checkpoint = checkpoints.Checkpoint("job")
    assert checkpoint.load() == {}
    checkpoint.save(values=np.arange(3))
    assert with_a_fault_at_each_step(
        checkpoint.load, lambda saved: np.testing.assert_equal(saved, {"values": [0, 1, 2]})
    )


def test_a_fault_in_the_callers_own_dask_array_is_retryable(tmp_path):
    def fail(block):
        raise TimeoutError

    samples = da.ones((4, 1)).map_blocks(fail, meta=np.empty((0, 1)))
    with pytest.raises(km.KmedistError) as raised:
        km.Bags(samples, [0, 4]).save(tmp_path)
    assert raised.value.retryable


def client_error(path, cause=None, **attributes):
    module, _, name = path.rpartition(".")
    error = type(name, (Exception,), {"__module__": module, **attributes})()
    return error if cause is None else caused(error, cause)


def caused(error, cause):
    error.__cause__ = cause
    return error


def s3_error(code, status):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return client_error("botocore.exceptions.ClientError", response=response)


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (client_error("gcsfs.retry.HttpError", code=503), Fault.PASSING),
        (client_error("gcsfs.retry.HttpError", code=401), Fault.REFUSED),
        (OSError("Forbidden: b/o"), Fault.REFUSED),
        (client_error("azure.core.exceptions.ServiceRequestError"), Fault.PASSING),
        (client_error("azure.core.exceptions.HttpResponseError", status_code=403), Fault.REFUSED),
        (client_error("azure.core.exceptions.ResourceNotFoundError"), Fault.MISSING),
        (
            client_error(
                "requests.exceptions.HTTPError", response=SimpleNamespace(status_code=429)
            ),
            Fault.PASSING,
        ),
        (
            caused(FileNotFoundError(), client_error("aiohttp.ClientResponseError", status=503)),
            Fault.PASSING,
        ),
        (
            caused(FileNotFoundError(), client_error("aiohttp.ClientResponseError", status=403)),
            Fault.REFUSED,
        ),
        (caused(OSError(errno.EBUSY, "slow down"), s3_error("SlowDown", 503)), Fault.PASSING),
        (caused(TimeoutError(), s3_error("RequestTimeout", 400)), Fault.PASSING),
        (
            caused(OSError(errno.EIO, "unknown to s3fs"), s3_error("Unauthorized", 401)),
            Fault.REFUSED,
        ),
        (client_error("botocore.exceptions.NoCredentialsError", TimeoutError()), Fault.REFUSED),
        (caused(ValueError(), OSError(errno.ESTALE, "stale")), Fault.PASSING),
        (gzip.BadGzipFile(), None),
    ],
)
def test_kinds_of_fault(error, fault):
    assert classify(error) is fault


def test_a_corrupt_file_is_not_blamed_on_the_fault_that_the_caller_is_handling(storage):
    storage.pipe("/a.parquet", written("a.parquet")[:-30])
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(km.KmedistError, match="as Parquet"):
            km.read_bags("flaky:///a.parquet", bag="id")


def test_a_refusal_is_not_retryable():
    spread_bags(0, 2).save("flaky:///store")

    def refuse():
        raise PermissionError("403")

    Flaky.step = refuse
    for job in (km.load, km.read_bags, spread_bags(0, 2).save):
        with pytest.raises(km.KmedistError, match="403") as raised:
            job("flaky:///store")
        assert not raised.value.retryable


def test_a_workbook_leaves_no_warning_filter_and_its_text_stays_in_its_cell(tmp_path):
    pd.DataFrame({"id": ["a\r=2+2", 'b,"\n'], "x": [1.5, 2.5]}).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    km.read_bags(TABLE, bag="id")
    before = list(warnings.filters)
    bags = km.read_bags(tmp_path / "a.xlsx", bag="id")
    assert warnings.filters == before
    assert bags.ids.tolist() == ["a =2+2", 'b,"']
