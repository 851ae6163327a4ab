"""Timing, one process for each library, and the rows of the report."""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    what: str
    beside: str
    target: str
    measured: str
    met: bool | None = None


def seconds_per_call(call, budget=0.4):
    """The median over about `budget` seconds, and the result. A long call is timed once."""
    times = []
    while len(times) < 4 or sum(times[1:]) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        if times[-1] > 2 and (len(times) > 1 or times[0] > 6):
            break
    return median(times[1:] or times), result  # the first call warms up


def command_seconds(command, repeats=7, **options):
    def once():
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, **options)
        return time.perf_counter() - start

    return median(once() for _ in range(repeats))


@cache
def _process(library):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_process_of(library, function, *arguments):
    """`function(library, *arguments)`, in a process that runs no other library."""
    time.sleep(0.05)  # until the last library's threads have stopped spinning
    return _process(library).submit(function, library, *arguments).result()


def side_by_side(libraries, function, case, tolerance):
    """Each library's figure for one case, once their outputs are seen to agree with the first's."""
    figures, outputs = zip(
        *(in_process_of(name, function, case) for name in libraries), strict=True
    )
    for name, output in zip(libraries[1:], outputs[1:], strict=True):
        error = np.abs(output - outputs[0]).max() / np.abs(output).max()
        if not error <= tolerance:
            raise SystemExit(f"{case}: {libraries[0]} and {name} differ by {error:.1e}")
    found = dict(zip(libraries, figures, strict=True))
    print(case, *(f"{name} {figure:.3g}" for name, figure in found.items()), file=sys.stderr)
    return found


def spread(ratios):
    return f"{geometric_mean(ratios):.3g}x ({min(ratios):.3g} to {max(ratios):.3g})"
