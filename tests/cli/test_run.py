import os
import resource
import sys
from contextlib import redirect_stdout
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from cli.support import cli, cli_process
from config.support import write
from safetensors.numpy import save_file

import blockforge as bf
from blockforge.cli import main
from blockforge.cli.memory import free_memory, peak_memory
from blockforge.reference import swiglu_ffn

SPEC = "{type: gated, activation: silu, inner_dim: 12, dropout: 0.5}"
RUN = ["run", "model.yaml", "--dim", 8]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, SPEC)


@pytest.mark.parametrize("saved_as", ["<f4", ">f8"])
def test_weights_and_files_give_the_references_output(saved_as):
    random = np.random.default_rng(0)
    shapes = {"w1": (12, 8), "w3": (12, 8), "w2": (8, 12)}
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file({f"a.{name}.weight": w for name, w in weights.items()}, "w.safetensors")
    x = random.standard_normal((2, 3, 8), np.float32)
    np.save("x.npy", np.asfortranarray(x.astype(saved_as)))
    files = ["--weights", "w.safetensors", "--prefix", "a", "--input", "x.npy", "--output", "y"]
    status, out, err = cli(*RUN, *files)
    assert (status, err) == (0, "") and all(text in out for text in ("(2, 3, 8)", " ms", "iB"))
    expected = swiglu_ffn(x, *(w.T for w in weights.values()))
    np.testing.assert_allclose(np.load("y"), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_the_seed_settles_the_output():
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        assert cli(*RUN, "--tokens", 3, "--seed", seed, "--output", name).status == 0
    a, b, c = map(np.load, "abc")
    assert a.shape == (1, 3, 8) and np.array_equal(a, b) and not np.allclose(a, c)


def test_bfloat16_is_saved_as_float32():
    assert "(1, 16, 8) bfloat16, y.npy" in cli(*RUN, "--dtype", "bfloat16", "--output", "y.npy").out
    assert np.load("y.npy").dtype == np.float32


@pytest.mark.parametrize("shape", [(8,), (0, 8)])
def test_one_token_and_none(shape):
    np.save("x.npy", np.ones(shape, np.float32))
    assert cli(*RUN, "--input", "x.npy", "--output", "y.npy").status == 0
    assert np.load("y.npy").shape == shape


def test_an_output_that_is_not_finite_gets_a_warning():
    np.save("x.npy", np.full((1, 8), np.nan))
    assert "warning: the output has NaN" in cli(*RUN, "--input", "x.npy").err


@pytest.mark.parametrize(
    ("x", "size", "message"),
    [
        (np.ones((2, 7)), None, "has shape (2, 7); its last axis must be dim, 8"),
        (np.ones((2, 8), complex), None, "holds complex128"),
        (np.ones((2, 8), np.uint16), None, "holds uint16"),
        (np.array([{}] * 8), None, "not a whole .npy file"),
        (np.ones((2, 8)), 200, "not a whole .npy file"),
        (np.ones((2, 8)), 0, "not a whole .npy file"),
    ],
)
def test_bad_input_leaves_the_output_file_alone(x, size, message):
    np.save("x.npy", x)
    if size is not None:
        os.truncate("x.npy", size)
    np.save("y.npy", 7)
    status, _, err = cli(*RUN, "--input", "x.npy", "--output", "y.npy")
    assert status == 1 and message in err and np.load("y.npy") == 7


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "name", ["w.safetensors", "model.yaml", "x.npy", "config.json", "notes.npy", "kept.npy"]
)
def test_the_output_replaces_nothing_but_an_earlier_result(tmp_path, monkeypatch, name, link):
    bf.save(bf.build("model.yaml", dim=8), "w.safetensors")
    np.save("x.npy", np.ones(8))
    np.save("kept.npy", np.ones(8))
    os.chmod("kept.npy", 0o444)
    write(tmp_path, "{}", "config.json")
    write(tmp_path, "not an array", "notes.npy")
    if link:
        link(name, "y.npy")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.delattr("blockforge.cli.run._run")  # it is refused before the work
    output = "y.npy" if link else name
    status, _, err = cli(*RUN, "--weights", "w.safetensors", "--input", "x.npy", "--output", output)
    cause = {"x.npy": "is the input", "kept.npy": "is read-only"}.get(name, "is not a .npy file")
    assert status == 2 and f"cannot write {output}: " in err and cause in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_earlier_result_or_an_empty_file_is_replaced(tmp_path):
    (tmp_path / "y").touch(0o600)  # as mktemp makes it
    for tokens in (2, 3):
        assert cli(*RUN, "--tokens", tokens, "--output", "y").status == 0
        assert np.load("y").shape == (1, tokens, 8) and os.stat("y").st_mode & 0o777 == 0o600


def test_the_output_is_not_written_through_a_link():
    np.save("blob.npy", 7)
    os.symlink("blob.npy", "y.npy")
    assert cli(*RUN, "--output", "y.npy").status == 0
    assert np.load("y.npy").shape == (1, 16, 8) and np.load("blob.npy").shape == ()


def test_the_output_may_be_a_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert cli(*RUN, "--output", "pipe").status == cli(*RUN, "--output", "y").status == 0
        assert reader.read() == Path("y").read_bytes()


def test_an_output_sent_to_stdout_has_no_report_mixed_in():
    assert cli(*RUN, "--output", "y").status == 0
    with open("redirected", "w") as stdout, redirect_stdout(stdout):
        assert main([*map(str, RUN), "--output", f"/dev/fd/{stdout.fileno()}"]) == 0
    assert Path("redirected").read_bytes() == Path("y").read_bytes()


def test_a_full_disk_is_named_and_leaves_the_earlier_result():
    np.save("y.npy", 7)
    status, _, err = cli_process(
        *(*RUN, "--tokens", 2000, "--output", "y.npy"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        env=os.environ | {"BLOCKFORGE_KERNELS": "0", "MLX_DISABLE_COMPILE": "1"},
    )
    assert status == 2 and "cannot write y.npy: File too large" in err
    assert np.load("y.npy") == 7 and sorted(os.listdir()) == ["model.yaml", "y.npy"]


def test_a_spec_without_dim_asks_for_it():
    status, _, err = cli("run", "model.yaml")
    assert status == 1 and "--dim" in err


def test_too_much_for_any_machine(tmp_path):
    assert "does not fit in memory" in cli(*RUN, "--tokens", 10**15).err
    write(tmp_path, "{type: plain, activation: relu, dim: 1e7, inner_dim: 1e7}")
    status, _, err = cli("run", "model.yaml")
    assert status == 1 and "does not fit in memory: its weights take 727.6 TiB" in err


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce this limit")
def test_too_much_for_a_ulimit():
    status, _, err = cli_process(
        *("run", "llama-2-70b"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert status == 1 and "ulimit -v" in err


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "700\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 400\ninactive_file 200\nactive_file 100\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/not/mounted/here\n0::/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limit_counts_and_its_cache_does_not(tmp_path, files):
    for name, text in files.items():
        write(tmp_path, text, name)
    assert free_memory(tmp_path) == (600, "under this container's limit (cgroup)")


@pytest.mark.skipif(sys.platform != "linux", reason="macOS has no /proc")
def test_peak_memory_is_its_own_where_the_kernel_tells(tmp_path):
    assert peak_memory(tmp_path) > 2**20
    write(tmp_path, "VmPeak:\t 9 kB\nVmHWM:\t 3 kB\n", "proc/self/status")
    assert peak_memory(tmp_path) == 3072


MODULATED = (
    f"type: residual, dim: 8, ffn: {SPEC}, norm: {{type: rms, eps: 1e-6}}, "
    "modulation: [shift, scale, gate]"
)


def test_a_modulation_comes_from_files():
    random, block = np.random.default_rng(0), bf.build(MODULATED).eval()
    shapes = {"input": (3, 3, 8), "shift": (8,), "scale": (3, 8), "gate": (3, 3, 8)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for name, array in arrays.items():
        np.save(name, array)
    bf.save(block, "w.safetensors")
    files = [part for name in arrays for part in (f"--{name}", f"{name}.npy")]
    status, out, err = cli("run", MODULATED, "--weights", "w.safetensors", *files, "--output", "y")
    assert (status, err) == (0, "") and "(3, 1, 8), scale.npy" in out
    x, shift, scale, gate = map(mx.array, arrays.values())
    expected = x + gate * block.ffn(block.norm(x) * (1 + scale[:, None]) + shift)
    np.testing.assert_allclose(np.load("y"), np.array(expected), atol=1e-5)


def test_a_modulation_without_files_is_seeded():
    assert cli("run", MODULATED, "--output", "a").out.count("(1, 1, 8), seed 0") == 3
    cli("run", MODULATED, "--output", "b")
    cli("run", MODULATED.partition(", modulation")[0], "--output", "c")
    a, b, c = map(np.load, "abc")
    assert np.array_equal(a, b) and not np.allclose(a, c)
    np.save("x.npy", a)
    result = cli("run", MODULATED, "--input", "x.npy", "--gate", "x.npy")
    assert result.status == 0 and "random where no file gives it: --shift, --scale" in result.err


@pytest.mark.parametrize(
    ("spec", "more", "cause"),
    [
        (SPEC, [], "--gate needs a spec whose `modulation` lists gate"),
        (MODULATED, [], "--gate has shape (16, 8), and x has (1, 16, 8)"),
        (MODULATED, ["--output", "m.npy"], "it is the input"),
    ],
)
def test_a_modulation_file_that_cannot_be_used(spec, more, cause):
    np.save("m.npy", np.ones((16, 8)))
    result = cli("run", spec, "--dim", 8, "--gate", "m.npy", *more)
    assert result.status and cause in result.err
