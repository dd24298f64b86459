"""Taking turns at a store, on any storage, without waiting for a process that has died.

A process writes a ticket, which is a file with a name of its own, and then lists the folder. If
it sees no other ticket, it has its turn. Of two that try at once, at least one sees the other,
takes its ticket back and tries again. That needs neither a rename nor a conditional write.

A ticket is void at once if it names a process of this machine that has ended. Otherwise it is
void once it has not been renewed for ``LEASE_SECONDS``, by the clock of whoever is waiting.
"""

import logging
import os
import random
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

import psutil

from kmedist.compute.storage_faults import Fault, classify
from kmedist.errors import StorageError, StoreError
from kmedist.hashing import fingerprint
from kmedist.store.location import LOCK_SUFFIX, Location, storage_errors

log = logging.getLogger("kmedist")

LEASE_SECONDS = 15.0
_RENEWALS_PER_LEASE = 8
_MAX_PAUSE_SECONDS = 0.5
_PROCESS_TAG = re.compile(r"\b(?P<machine>[0-9a-f]{12})-(?P<pid>\d+)\.")
# A process's own id says nothing of a ticket that it failed to take back.
_TICKETS_IN_USE: set[str] = set()


def process_tag() -> str:
    """Name this process, for the names of files that are of no use once it has ended."""
    return f"{_machine()}-{os.getpid()}"


def _ticket_name() -> str:
    return f".{process_tag()}.{uuid4().hex}{LOCK_SUFFIX}"


def _machine() -> str:
    """Name the set of processes that share this one's ids. A container has a set of its own."""
    marks: list[object] = [socket.gethostname()]
    with suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(os.readlink("/proc/self/ns/pid"))
    return fingerprint(marks)[:12]


def is_writer_running(name: str) -> bool | None:
    """Tell whether the process that a file's name tags is running. None if it is elsewhere."""
    tag = _PROCESS_TAG.search(name)
    if tag is None or tag["machine"] != _machine():
        return None
    try:
        return psutil.Process(int(tag["pid"])).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


class Lock:
    """One process's turn at a store. ``locked`` makes these."""

    def __init__(self, store: Location) -> None:
        self._store = store
        self._name = _ticket_name()
        self._is_held = False
        # By the wall clock, which unlike the monotonic one runs on while a machine sleeps.
        self._renewed = 0.0
        self._ending = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        # For each ticket of another's, its content and when that was first seen.
        self._sightings: dict[str, tuple[bytes, float]] = {}

    @property
    def _ticket(self) -> Location:
        return self._store / self._name

    def acquire(self) -> None:
        """Wait for the turn."""
        while self._post():
            if not self._other_tickets():
                self._is_held = True
                self._renewer.start()
                return
            _TICKETS_IN_USE.discard(self._name)
            self._ticket.remove_file()
            # A name is used once, so that whoever removes a void ticket cannot hit a new one.
            self._name = _ticket_name()
            self._wait_for_others()

    def _post(self) -> bool:
        """Write the ticket. Give False if the store is read-only, and so needs no lock."""
        _TICKETS_IN_USE.add(self._name)
        self._renewed = time.time()
        try:
            self._ticket.write_bytes(b"0")
        except Exception as error:
            if classify(error) is Fault.REFUSED:
                return False
            raise
        return True

    def _wait_for_others(self) -> None:
        began = time.monotonic()
        is_announced = False
        while True:
            waited = time.monotonic() - began
            # Two that took their tickets back together must not return together.
            time.sleep(random.SystemRandom().uniform(0, min(0.1 + waited, _MAX_PAUSE_SECONDS)))
            if not self._other_tickets():
                return
            if waited > LEASE_SECONDS / 3 and not is_announced:
                log.info("Waiting for another job that is changing %s.", self._store)
                is_announced = True

    def _other_tickets(self) -> list[str]:
        """List the tickets of others, after removing those that are void."""
        tickets = []
        for name in self._store.children():
            if not name.endswith(LOCK_SUFFIX) or name == self._name:
                continue
            if self._is_void(name):
                # Credentials may allow writing but not deleting.
                with suppress(StoreError):
                    (self._store / name).remove_file()
            else:
                tickets.append(name)
        return tickets

    def _is_void(self, name: str) -> bool:
        if name.startswith(f".{process_tag()}."):
            return name not in _TICKETS_IN_USE
        if is_writer_running(name) is False:
            return True
        with storage_errors(self._store):
            try:
                content = (self._store / name).read_bytes()
            except FileNotFoundError:
                return True
        now = time.monotonic()
        if name not in self._sightings or self._sightings[name][0] != content:
            self._sightings[name] = (content, now)
        return now - self._sightings[name][1] > LEASE_SECONDS

    def _renew(self) -> None:
        for renewal in count(1):
            if self._ending.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
                return
            with suppress(StoreError), storage_errors(self._store):
                began = time.time()
                if not self._ticket.exists():
                    return
                self._ticket.write_bytes(str(renewal).encode())
                self._renewed = began

    def confirm(self) -> None:
        """Raise if the turn has passed to another, as it may while a process is suspended."""
        may_be_void = self._is_held and time.time() - self._renewed > LEASE_SECONDS / 2
        if may_be_void and not self._ticket.exists():
            raise StorageError(
                f"This job stalled while it was changing {self._store}, and another took its turn. "
                "Run it again."
            )

    def release(self) -> None:
        self._ending.set()
        if self._renewer.is_alive():
            self._renewer.join()
        _TICKETS_IN_USE.discard(self._name)
        # A ticket that stays becomes void, so a failure here must not fail the job.
        with suppress(StoreError):
            self._ticket.remove_file()


@contextmanager
def locked(store: Location) -> Iterator[Lock]:
    """Be the only one to change a store's pointer and metadata, within a ``with`` block."""
    lock = Lock(store)
    try:
        with storage_errors(store):
            lock.acquire()
        yield lock
    finally:
        lock.release()
