"""What a job may do to a store that others may be writing too.

- The pointer and all metadata change only under the store's lock, which is held for moments.
- Chunks need no lock. Jobs share a generation only if they have one fingerprint and one header,
  so a chunk is right whichever of them wrote it.
- The first job to finish moves the pointer. Only then, and only by it, are other jobs'
  generations removed.
- A job that finds that the pointer has moved to another's result gives up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kmedist.errors import StoreError
from kmedist.hashing import fingerprint
from kmedist.store import disk
from kmedist.store.generation import Generation, open_for_appending
from kmedist.store.location import FORMAT_VERSION, DamagedError, Location, Pointer, storage_errors
from kmedist.store.lock import Lock, locked

# So much of a generation's name is its job's. The rest may tell attempts apart.
_JOB_PART = slice(0, 25)


def generation_name(kind: str, job: str, base: Generation | None) -> str:
    """Name the generation that a job writes, on top of ``base`` if it appends."""
    if base is None:
        return f"g{fingerprint(kind, job)}"
    return f"g{fingerprint(kind, job, base.name)}"


def is_same_job(name: str | None, other: str) -> bool:
    """Tell whether two generations were written by the same job."""
    return name is not None and name[_JOB_PART] == other[_JOB_PART]


class Claim:
    """One job's hold on a store. ``generation`` names the folder that the job writes."""

    def __init__(
        self, store: Location, generation: str, base: Generation | None, overwrite: bool
    ) -> None:
        self._store = store
        self.generation = generation
        self._base = base
        self._overwrite = overwrite
        # The result that the store held when it was claimed.
        self._replaced = None if base is None else base.name
        # Whether a result of this job that is in the store already is to be replaced.
        self.is_redone = False
        self._lock: Lock | None = None

    @property
    def folder(self) -> Location:
        return self._store / self.generation

    def is_own(self, name: str | None) -> bool:
        return is_same_job(name, self.generation)

    def check(self) -> Pointer:
        """Refuse a store that this job may not write, without touching it. Give its pointer."""
        pointer = self._pointer()
        if self._base is not None and self._is_taken_over(pointer):
            raise self.taken_over()
        held = pointer.current or pointer.pending
        is_base = self._base is not None and held == self._base.name
        if self._overwrite or held is None or self.is_own(held) or is_base:
            return pointer
        content = "the result" if pointer.current else "the unfinished work"
        raise StoreError(
            f"{self._store} holds {content} of a different job (other input or other options). "
            "Choose another path, or pass overwrite=True (--overwrite)."
        )

    def take(self) -> None:
        """Note in the store that this job has begun, in the generation of any earlier attempt."""
        with self._locked():
            pointer = self.check()
            if self._base is None:
                self._replaced = pointer.current
            for name in (pointer.pending, pointer.current):
                if name is not None and self.is_own(name):
                    self.generation = name
            if self._overwrite and pointer.format_version < FORMAT_VERSION:
                # The same job may give another result in another format, so it is done anew.
                self.is_redone = True
                self.generation = self._attempt_name(fingerprint(FORMAT_VERSION))
            if pointer.current != self.generation:
                self._point(replace(pointer, pending=self.generation))
                self.make_folder()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the store, unless another job has finished there since this one began."""
        with self._locked():
            if self._is_taken_over(self._pointer()):
                raise self.taken_over()
            yield

    def make_folder(self) -> None:
        """Make the generation's folder on a disk, as private as the result that it replaces."""
        access = self._access()
        if access is not None:
            _, folder_access = access
            disk.make_folder(self.folder.url, folder_access)

    def branch(self, header_checksum: str) -> None:
        """Move to a generation that is named after the job's header as well.

        Two attempts at one job may fit different feature maps, as on different processors. Their
        chunks must not mix, and the other attempt may still be running.
        """
        self.generation = self._attempt_name(header_checksum)
        pointer = self._pointer()
        if pointer.current != self.generation:
            self._point(replace(pointer, pending=self.generation))

    def _attempt_name(self, digits: str) -> str:
        return (self.generation[_JOB_PART] + digits)[: len(self.generation)]

    def clear(self, part: Location) -> None:
        """Remove a part of this generation, after taking any completion mark off it."""
        if self._pointer().current == self.generation:
            if self._base is None:
                self._point(Pointer(pending=self.generation))
            else:
                self._point(Pointer(self._base.name, self._base.checksum, self.generation))
        self._remove(part)

    def publish(self, result: Generation) -> None:
        """Write the completion mark, and only then remove what the result replaces."""
        pointer = self._pointer()
        is_repeat = pointer.current == self.generation
        access = None if is_repeat else self._access()
        if access is not None:
            disk.give_to_all_below(self.folder.url, *access)
        # A finished job that is merely run again leaves work in progress alone.
        in_progress = pointer.pending if is_repeat else None
        finished = Pointer(self.generation, result.checksum, in_progress)
        if (pointer.current, pointer.checksum) != (finished.current, finished.checksum):
            self._point(finished)
        if in_progress is None:
            kept = {part.name for part in result.lineage}
            for name in set(self._store.generations()) - kept:
                self._remove(self._store / name)
            for name in filter(disk.is_temporary_file, self._store.children()):
                (self._store / name).remove_file()

    def give_up(self) -> None:
        """Remove this job's unfinished work, and the store if that was all that it held."""
        with self._locked():
            pointer = self._store.read_pointer() or Pointer()
            if pointer.pending == self.generation:
                if self._is_taken_over(pointer):
                    # The winner cleared this job's claim, so the same job has begun again since.
                    return
                pointer = replace(pointer, pending=None)
                self._point(pointer)
            if self.generation not in self._finished_generations(pointer):
                self._remove(self.folder)
            is_blank = pointer.current is None and pointer.pending is None
            if is_blank and not self._store.generations():
                self._remove(self._store / "zarr.json")
        self._store.remove_if_empty()

    def is_taken_over(self) -> bool:
        """Tell whether another job has finished there since this one began."""
        return self._is_taken_over(self._store.read_pointer() or Pointer())

    def taken_over(self) -> StoreError:
        """Make the error of a job that another has overtaken."""
        remedy = "Give each its own path."
        if self._base is not None:
            remedy = "Nothing was appended: run this job again."
        return StoreError(f"Another job took over {self._store} while this one ran. {remedy}")

    def _is_taken_over(self, pointer: Pointer) -> bool:
        return pointer.current not in (None, self._replaced) and not self.is_own(pointer.current)

    def _finished_generations(self, pointer: Pointer) -> list[str]:
        """Name the generations that the store's result needs, or all if that cannot be told."""
        if pointer.current is None:
            return []
        try:
            return [part.name for part in open_for_appending(self._store.url).lineage]
        except DamagedError:
            return self._store.generations()

    def _pointer(self) -> Pointer:
        """Read the pointer. It is blank if the path is vacant, or the damage may be mended."""
        try:
            pointer = self._store.read_pointer()
            if pointer is None and not self._store.is_vacant():
                # Another job may have begun since the first look.
                pointer = self._store.read_pointer()
                if pointer is None:
                    raise StoreError(
                        f"{self._store} exists and was not written by kmedist, so it is never "
                        "overwritten. Choose another path."
                    )
        except DamagedError:
            if self._overwrite or all(map(self.is_own, self._store.generations())):
                return Pointer()
            raise
        return pointer or Pointer()

    def _access(self) -> tuple[disk.Access, disk.Access] | None:
        """Give the permissions of the files and of the folders of the result that is replaced."""
        if not self._store.is_local or self._replaced is None:
            return None
        replaced = self._store / self._replaced
        places = (replaced / "zarr.json", replaced, self._store / "zarr.json", self._store)
        found = list(filter(None, (disk.Access.from_path(place.url) for place in places)))
        if len(found) < len(places):
            return None
        files = found[0]
        folders = found[1].for_folder()
        for access in found:
            files = files.within(access)
            folders = folders.within(access)
        return files, folders

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with storage_errors(self._store), locked(self._store) as self._lock:
            yield

    def confirm(self) -> None:
        """Raise if the lock was lost. Call this before each change that needs it."""
        assert self._lock is not None
        self._lock.confirm()

    def _point(self, pointer: Pointer) -> None:
        self.confirm()
        self._store.write_pointer(pointer)

    def _remove(self, part: Location) -> None:
        self.confirm()
        part.remove()
