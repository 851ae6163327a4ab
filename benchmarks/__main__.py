"""Measure blockforge beside other libraries, and print each figure next to its target."""

import argparse

from benchmarks import (
    audit,
    dense,
    extras,
    formats,
    interfaces,
    models,
    peers,
    report,
    startup,
    whole_model,
)
from benchmarks.harness import Point, Row

SECTIONS = {
    section.__name__: section
    for section in (
        peers.floats,
        peers.quantized,
        peers.training,
        models.generation,
        models.lora,
        dense.forward,
        dense.pytorch,
        dense.gradients,
        dense.frozen_gradients,
        models.experts,
        dense.memory,
        dense.llama_memory,
        extras.extras,
        startup.validation,
        dense.tiny,
        startup.first_call,
        interfaces.interfaces,
        formats.formats,
        whole_model.whole_model,
        audit.audit,
    )
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--chart", metavar="FILE", help="draw the forward cases to this image")
    parser.add_argument(
        "--most-products",
        type=float,
        default=1e10,
        metavar="N",
        help="leave out cases of more multiply-adds, on which MLX's CPU takes minutes; "
        "3e11 takes in all (default: 1e10)",
    )
    arguments = parser.parse_args()
    results = [item for name in arguments.only for item in SECTIONS[name](arguments.most_products)]
    print(report.table([item for item in results if isinstance(item, Row)]))
    print(f"\n{report.machine()}")
    points = [item for item in results if isinstance(item, Point)]
    if arguments.chart and points:
        report.draw(points, arguments.chart)


if __name__ == "__main__":
    main()
