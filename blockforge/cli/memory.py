"""How much memory this process can still take, and how much it has taken."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

# For cgroup v2 and v1: the files with the limit and the usage, and the fields of memory.stat that
# count the file cache, which the kernel frees on demand.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


def free_memory(root: Path = Path("/")) -> tuple[int, str]:
    """The bytes left under the tightest limit, and the name of that limit."""
    return min([_of_machine(root), *_of_rlimits(root), *_of_cgroups(root)])


def peak_memory(root: Path = Path("/")) -> int:
    """The most bytes that this process has held."""
    # On Linux, ru_maxrss includes the parent process's peak. VmHWM is ours alone, where it exists.
    peak = _total(root / "proc/self/status", "VmHWM")
    peak = peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _of_machine(root: Path) -> tuple[int, str]:
    available = 1024 * _total(root / "proc/meminfo", "MemAvailable")
    return available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "on this machine"


def _of_rlimits(root: Path) -> Iterator[tuple[int, str]]:
    limits = ((resource.RLIMIT_AS, "VmSize", "-v"), (resource.RLIMIT_DATA, "VmData", "-d"))
    for kind, field, flag in limits:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = 1024 * _total(root / "proc/self/status", field)
            yield max(limit - used, 0), f"under this process's limit (ulimit {flag})"


def _of_cgroups(root: Path) -> Iterator[tuple[int, str]]:
    groups = re.findall(r"^\d+:(memory|):(/.*)", _text(root / "proc/self/cgroup"), re.MULTILINE)
    for controller, path in groups:
        limit_file, usage_file, cache = _CGROUP_FILES[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controller / group.relative_to("/")
            limit, usage = _text(folder / limit_file), _text(folder / usage_file)
            if limit.isdecimal() and usage.isdecimal():
                used = int(usage) - _total(folder / "memory.stat", cache)
                yield max(int(limit) - used, 0), "under this container's limit (cgroup)"


def _total(file: Path, field: str) -> int:
    return sum(map(int, re.findall(rf"^{field}:?\s+(\d+)", _text(file), re.MULTILINE)))


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:  # not Linux, or no such limit
        return ""
