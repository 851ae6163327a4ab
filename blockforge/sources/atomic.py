"""Replacing a file so that a full disk or a kill leaves the old one whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the target's place and permissions once it is on disk."""
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    nameless = _nameless_file(target.parent)
    try:
        with nameless or temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                # With a descriptor given, Python calls linkat, which alone follows this link.
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, src_dir_fd=file.fileno())
        with suppress(FileNotFoundError):
            if not target.is_symlink():
                shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> BinaryIO | None:
    """Where Linux offers one: not even a killed process leaves such a file behind."""
    if (nameless := getattr(os, "O_TMPFILE", None)) and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return open(os.open(folder, nameless | os.O_WRONLY, 0o666), "wb")
    return None
