"""Running a program's jobs, one after another, on our own threads.

Threads claim tasks one at a time, so a core that a neighbour keeps busy just takes fewer. An idle
worker offers its core to others while it watches for the next job, and soon sleeps.
"""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from blockforge.cpu.kernels.compiler import compiled
from blockforge.cpu.kernels.vectors import INT, instruction, load_from, read_integer, write_integer

# A job is a kernel's address, the number of tasks, and the kernel's arguments.
JOB_WORDS = 17
# A recorded address is a buffer's number, from this bit up, and an offset. Real addresses and other
# values have 0 there.
BUFFER_SHIFT = 48

# Byte offsets into the board that the threads share, on separate cache lines where they race.
_UNCLAIMED, _UNFINISHED, _SLEEPERS, _IN_PROGRAM, _SEMAPHORE, _JOB = 0, 128, 256, 264, 384, 512
_BOARD_SIZE = 1024
# How often an idle thread yields before it sleeps. Between programs, MLX's thread needs the core.
_YIELDS_IN_PROGRAM, _YIELDS_BETWEEN = 1000, 100

_yield = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(INT))
_wait = types.ExternalFunction("sem_wait", types.int32(INT))
_post = types.ExternalFunction("sem_post", types.int32(INT))
_I64 = ir.IntType(64)


@instruction(INT, INT)
def _peek(b: Any, address: Any) -> Any:
    return b.load_atomic(b.inttoptr(address, _I64.as_pointer()), "seq_cst", 8)


@instruction(INT, INT, INT)
def _add(b: Any, address: Any, amount: Any) -> Any:
    return b.atomic_rmw("add", b.inttoptr(address, _I64.as_pointer()), amount, "seq_cst")


@instruction(INT, INT, INT)
def _swap(b: Any, address: Any, value: Any) -> Any:
    return b.atomic_rmw("xchg", b.inttoptr(address, _I64.as_pointer()), value, "seq_cst")


@instruction(types.void, INT, INT)
def _do_task(b: Any, job: Any, task: Any) -> None:
    kernel = load_from(b, job, ir.FunctionType(ir.VoidType(), [_I64, _I64]).as_pointer())
    b.call(kernel, [b.add(job, _I64(16)), task])


def _take_part(board: int, program: int, jobs: int, buffers: int) -> None:
    """The caller posts each job of `program` and helps to do it. A worker has none, and loops."""
    job = board + _JOB
    _add(board + _IN_PROGRAM, 1 if program else 0)
    for number in range(max(jobs, 1)):
        if program:
            for word in range(JOB_WORDS):
                value = read_integer(program + 8 * (number * JOB_WORDS + word))
                buffer = value >> BUFFER_SHIFT
                if word and buffer:
                    value += read_integer(buffers + 8 * (buffer - 1)) - (buffer << BUFFER_SHIFT)
                write_integer(job + 8 * word, value)
            tasks = read_integer(job + 8)
            if tasks == 1:
                _do_task(job, 0)
                continue
            _swap(board + _UNFINISHED, tasks)
            _swap(board + _UNCLAIMED, tasks)
            for _ in range(min(tasks - 1, _peek(board + _SLEEPERS))):
                _add(board + _SLEEPERS, -1)
                _post(board + _SEMAPHORE)
        idle = 0
        while not program or _peek(board + _UNFINISHED):
            left = _add(board + _UNCLAIMED, -1) if _peek(board + _UNCLAIMED) > 0 else 0
            if left > 0:  # the job can't change until this task is finished
                _do_task(job, read_integer(job + 8) - left)
                _add(board + _UNFINISHED, -1)
                idle = 0
            elif idle < (_YIELDS_IN_PROGRAM if _peek(board + _IN_PROGRAM) else _YIELDS_BETWEEN):
                idle += 1
                _yield()
            elif program:
                _sleep(50)  # lets a worker that was interrupted in a task finish on this core
            else:
                _add(board + _SLEEPERS, 1)
                while _wait(board + _SEMAPHORE):  # a signal woke it
                    pass
                idle = 0
    _add(board + _IN_PROGRAM, -1)


@cache
def thread_count() -> int:
    cores = 1
    if sys.platform == "linux":  # the kernels load nowhere else, but mypy can't know that
        cores = len(os.sched_getaffinity(0))
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores, int(asked) or cores) if asked.isdecimal() else cores


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.board = 0

    def start(self) -> None:
        address = compiled(_take_part, signature=types.void(INT, INT, INT, INT)).address
        self.take_part = ctypes.CFUNCTYPE(None, *(ctypes.c_int64, ctypes.c_char_p) * 2)(address)
        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        self.board = libc.calloc(1, _BOARD_SIZE)  # never freed: workers outlive the interpreter
        libc.sem_init(ctypes.c_void_p(self.board + _SEMAPHORE), 0, 0)
        for _ in range(thread_count() - 1):
            arguments = (self.board, None, 0, None)
            threading.Thread(None, self.take_part, "blockforge", arguments, daemon=True).start()


_pool = _Pool()
os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))  # a child has no workers


def new_job(kernel: Any, tasks: int, *arguments: int) -> bytes:
    words = struct.pack(f"{len(arguments) + 2}q", kernel.address, tasks, *arguments)
    return words.ljust(8 * JOB_WORDS, b"\0")


def run(jobs: bytes, buffers: Sequence[int]) -> None:
    """Run the jobs on the buffers at these addresses."""
    addresses = struct.pack(f"{len(buffers)}q", *buffers)
    with _pool.lock:  # one job already fills the cores, so other callers wait their turn
        if not _pool.board:
            _pool.start()
        _pool.take_part(_pool.board, jobs, len(jobs) // (8 * JOB_WORDS), addresses)
