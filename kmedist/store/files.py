"""Results that are single files, such as tables and reports."""

import filecmp
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from kmedist import context
from kmedist.compute.dry_run import output_path
from kmedist.errors import OptionError
from kmedist.hashing import fingerprint
from kmedist.store import disk
from kmedist.store.location import Location, storage_errors
from kmedist.store.lock import is_writer_running, locked, process_tag
from kmedist.store.overlap import refuse_overlap
from kmedist.typing import PathLike


def check_unused(path: PathLike, overwrite: bool, inputs: Iterable[str] = ()) -> None:
    """Refuse a path that is taken, or that would replace one of the job's ``inputs``.

    Call this before the work, so that none is wasted.
    """
    location = Location.from_path(path)
    if location.is_local:
        _check_local(Path(location.url))
    refuse_overlap(location.url, inputs)
    if overwrite:
        return
    if location.exists():
        raise OptionError(
            f"{path} exists. Choose another path, or pass overwrite=True (--overwrite)."
        )
    vacant_outputs = context.current().vacant_outputs
    if vacant_outputs is not None:
        vacant_outputs.add(location.url)


def _check_local(path: Path) -> None:
    with storage_errors(Location(str(path))):
        if path.is_dir():
            raise OptionError(f"{path} is a folder. Choose another name for the file.")
        for parent in filter(Path.is_file, path.parents):
            raise OptionError(f"Cannot write {path}, since {parent} is a file. Choose a folder.")


@contextmanager
def writing_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that appears at the path once it is whole. A dry run writes to its temporary folder.

    It keeps the permissions of a file that it replaces. For a URL, the content waits in memory.
    """
    location = Location.from_path(output_path(path))
    must_be_new = location.url in (context.current().vacant_outputs or ())
    with storage_errors(location):
        if location.is_local:
            with _writing_local_file(Path(location.url), must_be_new) as file:
                yield file
            return
        content = io.BytesIO()
        yield content
        with _turn_at(location) if must_be_new else nullcontext():
            if must_be_new and location.exists() and location.read_bytes() != content.getvalue():
                raise _written_meanwhile(location)
            location.write_bytes(content.getbuffer())


@contextmanager
def _turn_at(file: Location) -> Iterator[None]:
    """Keep other jobs from a remote file. Not every object store can refuse to replace one."""
    folder = hidden_beside(file, "lock")
    try:
        with locked(folder):
            yield
    finally:
        folder.remove_if_empty()


def hidden_beside(file: Location, purpose: str) -> Location:
    """Name a hidden folder beside a file, for the use of the jobs that write it."""
    parent, _, name = file.url.rpartition("/")
    return Location(f"{parent}/.{name}.kmedist-{purpose}")


@contextmanager
def _writing_local_file(target: Path, must_be_new: bool) -> Iterator[BinaryIO]:
    prefix = f".kmedist-{fingerprint(target.name)[:12]}"
    with disk.temporary_file(target, f"{prefix}.{process_tag()}") as (file, partial):
        yield file
        file.close()
        try:
            _publish(partial, target, must_be_new)
        except FileNotFoundError:
            if not target.exists():
                raise
            raise _written_meanwhile(target) from None
    # These are the remains of killed jobs, or belong to one elsewhere that has been overtaken.
    with suppress(OSError):
        for leftover in target.parent.glob(f"{prefix}.*.partial"):
            if not is_writer_running(leftover.name):
                leftover.unlink(missing_ok=True)


def _publish(partial: Path, target: Path, must_be_new: bool) -> None:
    """Give a whole file its name."""
    if must_be_new:
        # Unlike a rename, a link fails if the name is taken. Some file systems have no links.
        with suppress(OSError):
            target.hardlink_to(partial)
            return
        if target.exists() and not filecmp.cmp(partial, target, shallow=False):
            raise _written_meanwhile(target)
    partial.replace(target)


def _written_meanwhile(path: object) -> OptionError:
    return OptionError(f"Another job wrote {path} while this one ran. Give each its own path.")
