"""The table, the chart, and the machine that they came from."""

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


def draw(points, path):
    from matplotlib.figure import Figure

    baselines = list(dict.fromkeys(point.beside for point in points))
    dtypes = list(dict.fromkeys(point.dtype for point in points))
    tokens = sorted({point.tokens for point in points})
    figure = Figure(figsize=(5 * len(baselines), 3.8), layout="constrained")
    for axes, beside in zip(
        figure.subplots(1, len(baselines), squeeze=False)[0], baselines, strict=True
    ):
        for index, dtype in enumerate(dtypes):
            chosen = [p for p in points if (p.beside, p.dtype) == (beside, dtype)]
            places = [tokens.index(p.tokens) + 0.15 * (index - 1.5) for p in chosen]
            speedups = [point.speedup for point in chosen]
            axes.scatter(places, speedups, 20, f"C{index}", "os^D"[index], label=dtype, alpha=0.8)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=f"beside {beside}", xlabel="tokens", yscale="log")
        axes.set_xticks(range(len(tokens)), tokens)
        low, high = axes.get_ylim()
        ticks = [t for t in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200) if low <= t <= high]
        axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel("speed-up (below the line: slower)")
    figure.axes[0].legend(loc="lower right", framealpha=1)
    figure.savefig(path, dpi=130)
