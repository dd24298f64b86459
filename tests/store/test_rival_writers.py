"""Two jobs on one path: one finishes, and the store is whole whenever it is looked at."""

import itertools
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import dask
import dask.array as da
import numpy as np
import pytest

import kmedist as km
from kmedist.store import lock
from kmedist.store.location import LOCK_SUFFIX, Location
from kmedist.store.writer import StoreWriter
from tests.reference import random_bags, snapshot

OLD, FIRST, SECOND = (random_bags(i, 2, most=4, ids=[f"{i}a", f"{i}b"]) for i in range(3))


@pytest.fixture(autouse=True)
def in_one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def holds(store):
    """The ids of a store's bags, once all its chunks have passed their checksums."""
    bags = km.load(store)
    np.asarray(bags.samples)
    return bags.ids.tolist()


def succeeds(job):
    try:
        job()
    except km.KmedistError as error:
        refusal = str(error)
    else:
        return True
    assert "Another job took over" in refusal or "of a different job" in refusal
    return False


def at_each_step(monkeypatch, prepare, job, rival):
    """Run the whole rival before each step of a job at which the store is not locked.

    Yields the store and whether each of the two succeeded.
    """
    for chosen in itertools.count():
        store = prepare(chosen)
        steps = itertools.count()
        outcomes = []

        def before(method, store=store, steps=steps, chosen=chosen, outcomes=outcomes):
            def stepping(*arguments):
                is_free = not outcomes and not lock._TICKETS_IN_USE
                if is_free and next(steps) == chosen:
                    outcomes.append(None)
                    outcomes[0] = succeeds(lambda: rival(store))
                return method(*arguments)

            return stepping

        with monkeypatch.context() as patch:
            patch.setattr(Location, "write_bytes", before(Location.write_bytes))
            patch.setattr(lock.Lock, "acquire", before(lock.Lock.acquire))
            is_done = succeeds(lambda store=store: job(store))
        if not outcomes:
            assert chosen > 4
            return
        yield store, is_done, outcomes[0]


@pytest.mark.parametrize("second", [FIRST, SECOND], ids=["same", "different"])
@pytest.mark.parametrize("mode", [None, "overwrite", "append"])
def test_a_rival_may_run_at_any_step(mode, second, tmp_path, monkeypatch):
    options = {mode: True} if mode else {}

    def prepare(number):
        if mode:
            OLD.save(tmp_path / str(number))
        return tmp_path / str(number)

    for store, first_done, second_done in at_each_step(
        monkeypatch,
        prepare,
        lambda store: FIRST.save(store, **options),
        lambda store: second.save(store, **options),
    ):
        assert (first_done and second_done) if second is FIRST else (first_done or second_done)
        # The rival ends first, so it comes first in an append, and is replaced in an overwrite.
        parts = [second] * (second_done and second is not FIRST) + [FIRST] * first_done
        parts = [OLD, *parts] if mode == "append" else parts[-1:]
        assert mode or second is FIRST or not (first_done and second_done)
        assert holds(store) == [name for part in parts for name in part.ids]
        assert len(os.listdir(store)) == len(parts) + 1


def test_twins_share_the_checkpoint_of_a_giant_bag(tmp_path, monkeypatch, small_chunks):
    giant = km.Bags(random_bags(0, 60).samples[:200], [0, 200])

    def embed(store):
        km.embed(giant, kernel="linear", store=store)

    embed(tmp_path / "alone")
    for store, *outcomes in at_each_step(monkeypatch, lambda i: tmp_path / str(i), embed, embed):
        assert outcomes == [True, True]
        assert snapshot(store) == snapshot(tmp_path / "alone")


def test_twins_that_fitted_differently_never_mix_their_chunks(tmp_path):
    def write(writer, value):
        writer.write_blocks({"values": (da.full(4, value, chunks=2), ["row"])}, None)

    with (
        StoreWriter(tmp_path, "test", "job", overwrite=False, inputs=()) as one,
        StoreWriter(tmp_path, "test", "job", overwrite=False, inputs=()) as other,
    ):
        one.write_header({"rounding": 1}, {})
        other.write_header({"rounding": 2}, {})
        write(one, 1.0)
        write(other, 2.0)
        assert other.commit().arrays["values"].read().tolist() == [2.0] * 4
        with pytest.raises(km.KmedistError, match="Another job"):
            one.commit()
        assert one.finished().attributes["rounding"] == 2


def test_a_job_finishes_though_a_later_one_began_and_died(tmp_path):
    with StoreWriter(tmp_path, "test", "slow", overwrite=True, inputs=()) as slow:
        slow.write_header({}, {})
        with StoreWriter(tmp_path, "test", "dead", overwrite=True, inputs=()) as dead:
            dead.write_header({}, {})
        slow.commit()
    assert slow.finished()
    assert len(os.listdir(tmp_path)) == 2


def test_a_job_that_is_killed_at_any_change_loses_nothing_and_resumes(tmp_path, monkeypatch):
    for chosen in itertools.count(0, 2):
        store = tmp_path / str(chosen)
        OLD.save(store)
        steps = itertools.count()

        def dying(method, steps=steps, chosen=chosen):
            def change(*arguments):
                # Nothing is cleaned up afterwards either.
                if next(steps) >= chosen:
                    raise KeyboardInterrupt
                return method(*arguments)

            return change

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            for name in ("write_bytes", "remove", "remove_file"):
                patch.setattr(Location, name, dying(getattr(Location, name)))
            FIRST.save(store, overwrite=True)
            assert chosen > 10
            return
        assert holds(store) in (["0a", "0b"], ["1a", "1b"])
        FIRST.save(store, overwrite=True)
        assert holds(store) == ["1a", "1b"]
        assert len(os.listdir(store)) == 2


def test_only_one_has_the_lock_at_a_time(tmp_path):
    inside = []
    crowds = []

    def take_turns():
        for _ in range(5):
            with lock.locked(Location.from_path(tmp_path)):
                inside.append(None)
                time.sleep(0.002)
                crowds.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=take_turns) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert crowds == [1] * 20
    assert not os.listdir(tmp_path)


def test_the_lock_of_a_process_that_has_ended_is_not_waited_for(tmp_path, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", ""], stdin=subprocess.DEVNULL) as ended:
        pass
    (tmp_path / f".{lock._machine()}-{ended.pid}.{'0' * 32}{LOCK_SUFFIX}").touch()
    monkeypatch.setattr(lock.Lock, "_wait_for_others", lambda _: pytest.fail("waited"))
    FIRST.save(tmp_path)
    assert len(os.listdir(tmp_path)) == 2


def test_the_lock_of_another_machine_lapses_unless_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    (tmp_path / f".{'f' * 12}-1.{'0' * 32}{LOCK_SUFFIX}").touch()
    with lock.locked(Location.from_path(tmp_path)) as turn:
        [ticket] = tmp_path.iterdir()
        while ticket.read_bytes() == b"0":
            time.sleep(0.01)
        # This is what a process finds after it was suspended for longer than the lease.
        turn._ending.set()
        turn._renewer.join()
        turn._renewed = 0
        ticket.unlink()
        with pytest.raises(km.KmedistError, match="another took its turn"):
            turn.confirm()
