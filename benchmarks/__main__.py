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

SECTIONS = {
    section.__name__: section
    for section in (
        peers.floats,
        peers.quantized,
        peers.training,
        models.generation,
        models.lora,
        models.lora_command,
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
    parser.add_argument(
        "--most-products",
        type=float,
        default=1e10,
        metavar="N",
        help="leave out cases of more multiply-adds, on which MLX's CPU takes minutes; "
        "3e11 takes in all (default: 1e10)",
    )
    arguments = parser.parse_args()
    rows = [row for name in arguments.only for row in SECTIONS[name](arguments.most_products)]
    print(f"{report.table(rows)}\n\n{report.machine()}")


if __name__ == "__main__":
    main()
