"""Auditing mlx-lm's SmolLM2 against its checkpoint."""

import time

import blockforge as bf
from benchmarks.harness import Row, command_seconds, in_process_of
from benchmarks.startup import PROGRAMS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_SECONDS = 10


def _measure(_library, bits):
    """The seconds of one audit, and its peak of MLX's memory beyond the port, in MiB."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm import load

    port = load(MODEL)[0]
    if bits:
        nn.quantize(port, bits=bits)
    mx.eval(port.parameters())
    mx.reset_peak_memory()
    held, start = mx.get_active_memory(), time.perf_counter()
    if not (report := bf.audit(port, MODEL)):
        raise SystemExit(str(report))
    return time.perf_counter() - start, (mx.get_peak_memory() - held) / 2**20


def audit(_most_products):
    target = f"under {TARGET_SECONDS} s"
    for name, bits in {"bfloat16": None, "4 bits": 4}.items():
        seconds, memory = in_process_of(f"blockforge, {name}", _measure, bits)
        measured = f"{seconds:.1f} s, {memory:.0f} MiB beyond the port"
        yield Row(f"`audit` of SmolLM2 in {name}", "", target, measured, seconds < TARGET_SECONDS)
    seconds = command_seconds([PROGRAMS / "blockforge", "audit", MODEL], 3)
    what = "`blockforge audit` of SmolLM2, which loads the port too"
    yield Row(what, "", target, f"{seconds:.1f} s", seconds < TARGET_SECONDS)
