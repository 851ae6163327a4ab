"""Fresh processes: the validator, and a block's first call."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import blockforge as bf
from benchmarks.harness import Row, command_seconds

PROGRAMS = Path(sys.executable).parent

FIRST_CALL = """
import sys, time, mlx.core as mx, blockforge as bf
block, x = bf.build("flan-t5-small"), mx.ones((int(sys.argv[1]), 512))
mx.eval(block.state, x)
start = time.perf_counter()
mx.eval(block(x))
print(time.perf_counter() - start)
"""


def write_configs(folder, count):
    presets = bf.list_presets()
    for index in range(count):
        spec = f"ffn:\n  type: gated\n  activation: silu\n  dim: 1024\n  inner_dim: {index + 1}\n"
        other = f"text_ffn:\n  preset: {presets[index % len(presets)]}\n"
        Path(folder, f"{index}.yaml").write_text(f"name: model-{index}\nlayers: 24\n{spec}{other}")
    return sorted(Path(folder).glob("*.yaml"))


def validation(_most_products):
    schema = Path(__file__).parents[1] / "blockforge.schema.json"
    for count, what, target in [(1000, "1,000 files", 2), (1, "one file", 1)]:
        with tempfile.TemporaryDirectory() as folder:
            files = write_configs(folder, count)
            ours = command_seconds([PROGRAMS / "blockforge", "validate", *files])
            theirs = command_seconds(
                [PROGRAMS / "check-jsonschema", "--schemafile", schema, *files]
            )
        measured, met = f"{theirs / ours:.2f}x ({ours:.2f} s)", theirs / ours >= target
        yield Row(f"`validate`, {what}", "check-jsonschema", f"{target}x", measured, met)


def first_call(_most_products):
    cold, warm = [], []
    for tokens in ("1", "128"):
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"NUMBA_CACHE_DIR": cache, "TMPDIR": cache}
            command = [sys.executable, "-c", FIRST_CALL, tokens]
            first, *later = (float(subprocess.check_output(command, env=env)) for _ in range(4))
        cold.append(first)
        warm.append(median(later))
    for what, seconds, target in [("an empty", max(cold), 5), ("a warm", max(warm), 1)]:
        what = f"first call, with {what} kernel cache"
        yield Row(what, "", f"{target} s", f"{seconds:.2f} s", seconds <= target)
