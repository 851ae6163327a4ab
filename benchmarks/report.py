"""The table, and the machine that it came from."""

import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

_LIBRARIES = {"mlx", "mlx-arsenal", "mlx-lm", "torch", "numba", "check-jsonschema"}
_LIBRARIES |= {"llama_cpp_python", "transformers"}


def table(rows):
    verdicts = {True: "yes", False: "**no**", None: ""}
    lines = [("what", "beside", "target", "measured", "met"), ("---",) * 5]
    lines += [(*row[:4], verdicts[row.met]) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine():
    import mlx.core as mx

    processor, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if info.exists() and (name := re.search(r"model name\s*: (.*)", info.read_text())):
        processor = name[1]
    device = mx.device_info().get("device_name") if mx.default_device() == mx.gpu else "the CPU"
    versions = sorted({f"{d.name} {d.version}" for d in distributions() if d.name in _LIBRARIES})
    return (
        f"{platform.system()}, {os.cpu_count()} cores of {processor}, MLX on {device}; "
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )
