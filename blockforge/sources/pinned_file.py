"""Reading one version of a file, even if another process replaces it meanwhile."""

import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blockforge.errors import BlockforgeError


class PinnedFile:
    """A file as it was when this object was made.

    With `keep_open` it can still be read after it is replaced or deleted. Otherwise it is opened
    for each use, and a replacement is an error. A change in place is always an error.
    """

    def __init__(self, path: Path, keep_open: bool = True) -> None:
        self.path = path
        self._absolute = path.absolute()  # the working folder may change
        with self._naming_errors():
            descriptor = self._open()
            close = weakref.finalize(self, os.close, descriptor)
            status = os.fstat(descriptor)
        self.size, self._version = status.st_size, _version(status)
        self._kept = descriptor if keep_open else None
        if not keep_open:
            close()
        if not stat.S_ISREG(status.st_mode):
            raise BlockforgeError(f"cannot read {path}: it is a folder, a pipe or a device")

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor to read from. Raises BlockforgeError if the file has changed."""
        with self._naming_errors():
            descriptor = self._open() if self._kept is None else self._kept
            try:
                yield descriptor
                if _version(os.fstat(descriptor)) != self._version:
                    raise BlockforgeError(f"{self.path} changed while it was being read; try again")
            finally:
                if self._kept is None:
                    os.close(descriptor)

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes."""
        return self.read_each([offset], count)

    def read_each(self, offsets: Iterable[int], count: int) -> bytes:
        """Up to `count` bytes from each offset, joined."""
        parts = []
        with self.opened() as descriptor:
            for offset in offsets:
                end = offset + count
                # macOS refuses a single read of 2 GiB.
                while offset < end and (
                    part := os.pread(descriptor, min(end - offset, 2**30), offset)
                ):
                    parts.append(part)
                    offset += len(part)
        return b"".join(parts)

    def _open(self) -> int:
        return os.open(self._absolute, os.O_RDONLY | os.O_NONBLOCK)  # don't wait on a pipe

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BlockforgeError(f"cannot read {self.path}: {error.strerror}") from None


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
