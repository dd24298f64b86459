"""Replacing and removing files on a local disk, where others may write too, and their permissions.

What replaces a file or a store is never more open than it was, not even while it is written.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self
from uuid import uuid4

_TEMPORARY_FILE = re.compile(r"\.[0-9a-f]{32}\.partial$")
_ACL = "system.posix_acl_access"
_WRITE_ATTEMPTS = 5


@dataclass(frozen=True)
class Access:
    """Who may use a file or folder: its mode, its owner and group, and any access control list."""

    mode: int
    owner: int
    group: int
    acl: bytes | None = None

    @classmethod
    def from_path(cls, path: str | Path) -> Self | None:
        """Read a path's permissions, or give None if nothing is there."""
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        acl = None
        # Only Linux has getxattr.
        with suppress(OSError, AttributeError):
            acl = os.getxattr(path, _ACL)
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)

    def within(self, other: "Access") -> Self:
        """Shut out the group, or everyone else, if ``other`` gives them nothing."""
        mode = self.mode
        for people in (stat.S_IRWXG, stat.S_IRWXO):
            if not other.mode & people:
                mode &= ~people
        return replace(self, mode=mode)

    def for_folder(self) -> Self:
        """Turn a file's permissions into a folder's: whoever may read the file may enter."""
        may_enter = (self.mode & 0o444) >> 2
        return replace(self, mode=self.mode | may_enter | stat.S_IRWXU)

    def give_to(self, path: str | Path) -> None:
        """Set these permissions on a path, as far as this user and its file system allow."""
        present = self.from_path(path)
        if present is None or present == self:
            return
        mode = self.mode
        if present.owner != self.owner:
            with suppress(OSError):
                os.chown(path, self.owner, -1)
        try:
            if present.group != self.group:
                os.chown(path, -1, self.group)
            if self.acl is not None:
                os.setxattr(path, _ACL, self.acl)
            elif present.acl is not None:
                os.removexattr(path, _ACL)
        except OSError:
            # The group's rights would go to people who did not have them.
            mode &= ~stat.S_IRWXG
        # Some mounts have one mode for all their files, and refuse any other.
        with suppress(OSError):
            os.chmod(path, mode)


def make_folder(path: str | Path, access: Access | None) -> None:
    """Make a folder unless it exists, and give it these permissions, if any."""
    os.makedirs(path, 0o777 if access is None else stat.S_IRWXU, exist_ok=True)
    if access is not None:
        access.give_to(path)


def give_to_all_below(folder: str, files: Access, folders: Access) -> None:
    """Set the permissions of a folder, and of everything in it."""
    for parent, _, names in os.walk(folder):
        folders.give_to(parent)
        for name in names:
            files.give_to(os.path.join(parent, name))


def is_temporary_file(name: str) -> bool:
    """Tell whether this names a file that was about to be renamed."""
    return _TEMPORARY_FILE.search(name) is not None


@contextmanager
def temporary_file(target: Path, prefix: str) -> Iterator[tuple[BinaryIO, Path]]:
    """Open a file beside a target, with its permissions. It is removed unless it is renamed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f"{prefix}.{uuid4().hex}.partial")
    access = Access.from_path(target)
    # Whoever opens a file keeps their access, so it is closed to others from the start.
    first_mode = 0o666 if access is None else 0o600
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
            if access is not None:
                access.give_to(path)
            yield file, path
    finally:
        path.unlink(missing_ok=True)


def write_atomically(target: Path, content: bytes | memoryview) -> None:
    """Write a whole file at once, so that a failure leaves the old one."""
    for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
        try:
            with temporary_file(target, target.stem[:64]) as (file, path):
                file.write(content)
                file.close()
                path.replace(target)
            return
        except (FileNotFoundError, FileExistsError):
            # A job that has just finished cleared away the folder, or the temporary file.
            if not attempts_left:
                raise


def remove(path: str) -> None:
    """Remove a file, or a folder's present content. What others add meanwhile may stay."""
    with suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        remove_if_empty(path)


def remove_if_empty(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
            raise
