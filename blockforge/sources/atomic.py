"""Replacing a file so that a full disk or a kill leaves the old one whole."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the target's place and permissions once it is on disk.

    A link is replaced, and the file behind it is left as it was: in the Hub's cache, other
    revisions share that file. Raises OSError, whose `strerror` is the cause.
    """
    require_replaceable(target)
    # A new file gets the usual permissions, and its private folder hides it until it is moved.
    with TemporaryDirectory(prefix=".", suffix=".partial", dir=target.parent) as folder:
        temporary = Path(folder, "new")
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            _copy_permissions(target.stat(), temporary)
        os.replace(temporary, target)


def require_replaceable(target: Path) -> None:
    """Raise OSError if `replacing` must not or cannot write here."""
    if is_stream(target):
        raise OSError(errno.EINVAL, "it is a folder or a device; name a file")
    # Root has access to everything, so the mode is checked as well.
    if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only")
    if target.parent.is_dir() and not os.access(target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "its folder is read-only")


def is_stream(path: Path) -> bool:
    """Whether this is no ordinary file: a device, a pipe, or a name such as /dev/stdout."""
    if os.path.dirname(os.path.abspath(path)) in ("/dev", "/dev/fd", "/proc/self/fd"):
        return path.exists()
    return path.exists() and not path.is_file()


def _copy_permissions(old: os.stat_result, new: Path) -> None:
    with suppress(OSError):
        os.chown(new, -1, old.st_gid)
        os.chown(new, old.st_uid, -1)  # only root may do this
    mode = stat.S_IMODE(old.st_mode)
    if new.stat().st_gid != old.st_gid:  # another group gets only what everyone had
        mode = (mode & ~0o070) | ((mode & 0o007) << 3)
    new.chmod(mode)
