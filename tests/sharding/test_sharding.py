import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import mlx.nn as nn
import pytest

import blockforge as bf


def free_ports(count):
    """The first of `count` neighbouring free ports, below those that the system hands out."""
    for first in random.SystemRandom().sample(range(20000, 30000), 100):
        with suppress(OSError), ExitStack() as sockets:
            for port in range(first, first + count):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise RuntimeError("no free ports")


def launch(ranks, *arguments):
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    command = [shutil.which("mlx.launch", path=folders), "--backend", "ring"]
    command += ["--hosts", "127.0.0.1", "-n", ranks, "-p", free_ports(ranks)]
    with subprocess.Popen(
        [str(part) for part in (*command, "--", sys.executable, *arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            return process.communicate(timeout=400)[0]
        except subprocess.TimeoutExpired:  # ranks that fall out of step wait for ever
            os.killpg(process.pid, signal.SIGKILL)
            raise


# Ranks spin while they wait for each other, so four of them run only where the count matters.
ON_FOUR_RANKS = [
    "plain",
    "dropout",
    "residual moe with a shared FFN",
    "mixed moe",
    "peak",
    "peak, experts",
    "loading, fused",
    "loading, transposed",
    "loading, per expert",
    "bias_is_added_once",
    "one_differing_number_is_noticed",
    "refusals_leave_the_block_unchanged",
    "a_patched_block_with_a_fused_layer",
]


@pytest.mark.parametrize(("ranks", "cases"), [(2, []), (4, ON_FOUR_RANKS)], ids=["2", "4"])
def test_real_processes(ranks, cases, tmp_path, monkeypatch):
    # Sharded layers never use the kernels, and each rank would compile them for the reference.
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    output = launch(ranks, Path(__file__).with_name("on_each_rank.py"), tmp_path, *cases)
    # mlx.launch exits 0 whatever the ranks do, so only their own word counts.
    reports = sorted(tmp_path.glob(f"rank-*-of-{ranks}.json"))
    assert len(reports) == ranks, output
    failures = [
        f"{report.stem}: {case}\n{trace}"
        for report in reports
        for case, trace in json.loads(report.read_text()).items()
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_one_process_changes_nothing():
    block = bf.SwiGLU(8, inner_dim=7)
    layers, weight = dict(block), block.up_proj.weight
    assert bf.shard(block) is block
    assert all(block[name] is layer for name, layer in layers.items())
    assert block.up_proj.weight is weight


def test_only_blocks_are_taken():
    with pytest.raises(bf.BlockforgeError, match="not Sequential; in a larger model"):
        bf.shard(nn.Sequential(bf.SwiGLU(8)))
