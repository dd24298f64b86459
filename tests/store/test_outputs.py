"""Files and stores that replace others: their permissions, their leftovers, and odd names."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import fsspec
import pytest

import kmedist as km
from kmedist import context
from kmedist.cli.tables import resuming
from kmedist.compute.planning import Resources
from kmedist.store import lock
from kmedist.store.output_files import check_unused, writing_file
from kmedist.store.scratch import materialize
from kmedist.store.stored_array import StoredArray
from tests.reference import random_bags


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def write(path, content):
    with writing_file(path) as file:
        file.write(content)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_file_keeps_its_permissions_even_while_it_is_written(tmp_path, mode):
    target = tmp_path / "out.csv"
    write(target, b"old")
    assert mode_of(target) == 0o644
    target.chmod(mode)
    with writing_file(target):
        assert [mode_of(path) for path in tmp_path.iterdir()] == [mode, mode]
    assert mode_of(target) == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can choose any group")
@pytest.mark.parametrize("may_change_group", [True, False])
def test_a_group_s_rights_go_to_no_other_group(tmp_path, monkeypatch, may_change_group):
    def refuse(*_):
        raise PermissionError

    target = tmp_path / "out.csv"
    target.touch(0o640)
    os.chown(target, -1, 4321)
    if not may_change_group:
        monkeypatch.setattr(os, "chown", refuse)
    write(target, b"new")
    expected = (4321, 0o640) if may_change_group else (os.getegid(), 0o600)
    assert (target.stat().st_gid, mode_of(target)) == expected


def test_checkpoints_are_as_private_as_their_output(tmp_path):
    (tmp_path / "out.csv").touch(0o600)
    with resuming(str(tmp_path / "out.csv"), lambda: "job"):
        assert sorted(map(mode_of, tmp_path.iterdir())) == [0o600, 0o700]


@pytest.mark.parametrize("closed", ["everything", "files"])
@pytest.mark.parametrize("option", ["overwrite", "append"])
def test_a_private_store_stays_private(tmp_path, monkeypatch, option, closed):
    store = tmp_path / "store"
    random_bags(0).save(store)
    for path in (store, *store.rglob("*")):
        if closed == "everything" or path.is_file():
            path.chmod(mode_of(path) & 0o700)
    old = set(store.rglob("*"))
    modes_meanwhile = set()
    original = StoredArray.write

    def noting(array, *arguments, **options):
        modes_meanwhile.add(mode_of(store / array.generation))
        original(array, *arguments, **options)

    monkeypatch.setattr(StoredArray, "write", noting)
    random_bags(1).save(store, **{option: True})
    assert modes_meanwhile == {0o700}
    new = {store / "zarr.json", *set(store.rglob("*")) - old}
    assert {(path.is_dir(), mode_of(path)) for path in new} == {(True, 0o700), (False, 0o600)}


def test_a_killed_job_s_partial_file_goes_and_a_running_one_s_stays(tmp_path):
    target = tmp_path / "out.csv"
    with writing_file(target) as slow:
        [partial] = tmp_path.iterdir()
        elsewhere = partial.with_name(partial.name.replace(lock.process_tag(), f"{'f' * 12}-1"))
        elsewhere.touch()
        write(target, b"quick")
        assert set(tmp_path.iterdir()) == {target, partial}
        slow.write(b"slow")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"slow"]


@pytest.mark.parametrize("folder", ["{}", "memory://{}"])
def test_a_command_does_not_replace_a_result_that_appeared_while_it_ran(tmp_path, folder):
    target = f"{folder.format(tmp_path)}/out.csv"
    with context.using(vacant_outputs=set()):
        check_unused(target, overwrite=False)
        write(target, b"first")
        write(target, b"first")
        with pytest.raises(km.KmedistError, match="Another job wrote"):
            write(target, b"second")
    filesystem, path = fsspec.url_to_fs(target)
    assert filesystem.cat_file(path) == b"first"
    assert filesystem.ls(str(Path(path).parent), detail=False) == [path]


@pytest.mark.parametrize("folder", ["{}", "memory://{}"])
@pytest.mark.parametrize("name", ["run[1]", "run*", "run?"])
def test_a_store_s_path_is_no_pattern(tmp_path, folder, name):
    folder = folder.format(tmp_path)
    first = random_bags(0, 3)
    first.save(f"{folder}/run1")
    first.save(f"{folder}/{name}")
    random_bags(1, 2).save(f"{folder}/{name}", overwrite=True)
    filesystem, path = fsspec.url_to_fs(folder)
    assert len(filesystem.ls(f"{path}/{name}")) == 2
    assert [len(km.load(f"{folder}/{each}")) for each in ("run1", name)] == [3, 2]


def test_a_temporary_store_is_private_and_clears_away_those_of_killed_jobs(tmp_path, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    (tmp_path / f"kmedist-scratch-{lock._machine()}-{ended.pid}.0").mkdir()
    monkeypatch.setattr(Resources, "can_hold", lambda *_: False)
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        materialize(da.ones((4, 2)), False, None, None),
    ):
        assert list(map(mode_of, tmp_path.iterdir())) == [0o700]
    assert not any(tmp_path.iterdir())
