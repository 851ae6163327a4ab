"""The kernels as guests in someone else's process, on someone else's machine."""

import os
import platform
import subprocess
import sys

import pytest

CHECK = """
import os, threading
import mlx.core as mx, numpy as np, blockforge as bf
from cpu.support import in_float64
from nn.support import assert_close
mx.set_default_device(mx.cpu)

def check(tokens, dtype="float32", because="", **fields):
    block = bf.build({"type": "gated", "activation": "gelu", "dim": 192}, dtype=dtype, **fields)
    x = mx.random.normal((tokens, 192))
    assert_close(block(x), in_float64(block, x))
    reason = bf.uses_kernels(block, x).reason
    assert because in reason if because else reason is None, reason
"""


def run(script, before="", **env):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    command = [sys.executable, "-c", before + CHECK + script]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize(("asked", "most"), [("1", 1), ("2,1", 2), ("nonsense", 10**6)])
def test_omp_num_threads(asked, most):
    threads = run("check(1); print(threading.active_count())", OMP_NUM_THREADS=asked)
    assert int(threads) == min(most, len(os.sched_getaffinity(0)))


def test_the_environment_and_subnormals_are_left_alone():
    script = """
before = dict(os.environ)
check(1)
print(dict(os.environ) == before, np.float32(1e-38) / np.float32(100) > 0)
"""
    assert run(script) == "True True"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="about older x86 CPUs")
def test_a_cpu_without_avx_fma_or_f16c():
    script = """
check(1, "bfloat16"), check(20, quantization={}), check(1, "float16", because="no float16")
from blockforge.cpu.kernels.compiler import HAS_FLOAT16
print(HAS_FLOAT16)
"""
    assert run(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="") == "False"


def test_nowhere_to_write_the_cache():
    # Permissions don't bind root, so refuse in the way that a read-only folder would.
    refuse = """
import tempfile
def refuse(*args, **kwargs): raise PermissionError
tempfile.TemporaryFile = refuse
"""
    script = """
from blockforge.cpu.kernels.operands import copy_kernel
check(1)
print(copy_kernel().cache_hits)
"""
    assert run(script, before=refuse) == "0"


def test_without_numba_blocks_run_in_plain_mlx():
    script = "check(1, because='not installed'); print('blockforge.cpu.kernels' in sys.modules)"
    assert run(script, before="import sys; sys.modules['numba'] = None") == "False"


def test_numba_with_its_compiler_turned_off():
    script = "check(1, because='DISABLE_JIT'); print('blockforge.cpu.kernels' in sys.modules)"
    assert run(script, "import sys", NUMBA_DISABLE_JIT="1") == "False"


def test_a_numba_that_does_not_import_is_one_warning(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('needs an older NumPy')")
    script = """
with warnings.catch_warnings(record=True) as caught:
    check(1, because="older NumPy"), check(20, because="older NumPy")
print(*(warning.message for warning in caught))
"""
    said = run(script, before=f"import sys, warnings; sys.path.insert(0, {str(tmp_path)!r})")
    assert said.count("needs an older NumPy") == 1


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_damaged_cache_is_written_afresh(suffix, tmp_path, monkeypatch):
    from blockforge.cpu.kernels.compiler import compiled

    def nothing(job, task):
        pass

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    compiled(nothing)
    (file,) = tmp_path.rglob("*" + suffix)
    file.write_bytes(file.read_bytes()[:100])
    assert [compiled(nothing).cache_hits for _ in range(3)] == [0, 0, 1]


def test_a_second_process_compiles_nothing():
    script = """
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    check(1), check(20)
print(len(recorder.buffer))
"""
    run(script)
    assert run(script) == "0"


def test_the_kernels_call_no_compiled_function_in_a_worker():
    """If they did, MLX would often abort the process as it exits."""
    script = """
calls, compile = [], mx.compile
mx.compile = lambda f, **options: lambda *a: (calls.append(f), compile(f, **options)(*a))[1]
block, x = bf.SwiGLU(128), mx.ones((9, 128))
mx.eval(block.state, x)
worker = threading.Thread(target=lambda: (mx.eval(block(x)), print(calls)))
worker.start(), worker.join()
"""
    assert run(script) == "[]"
