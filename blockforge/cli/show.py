"""Print a spec resolved, with its formula, weight shapes, parameters, FLOPs and bytes."""

from argparse import ArgumentParser, Namespace
from typing import Any

from blockforge.cli.arguments import add_spec_arguments, spec_from
from blockforge.cli.terminal import emit, emit_json, note, readable_bytes, readable_count, table
from blockforge.config.writing import spec_to_yaml
from blockforge.presets import all_presets
from blockforge.spec import DenseSpec, Spec

EXAMPLES = """\
blockforge show llama-2-7b
blockforge show configs/t5.yaml --key encoder.ffn --json"""

_COSTS = ("num_parameters", "num_active_parameters", "flops_per_token", "num_bytes")


def add_arguments(parser: ArgumentParser) -> None:
    add_spec_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> int:
    spec = _with_widths(spec_from(args))
    preset = all_presets().get(args.spec.strip().lower())
    if args.json:
        emit_json(_record(spec) | {"source": preset and preset.source})
        return 0
    emit(spec_to_yaml(spec))
    emit()
    rows = [("" if n else "formula", part) for n, part in enumerate(spec.formula.split("; "))]
    rows += _cost_rows(spec) if spec.dim else []
    rows += [("layers", str(preset.layers)), ("source", preset.source)] if preset else []
    table(rows, "<<")
    if spec.dim is None:
        note("shapes and costs need the input width: pass --dim")
        return 0
    emit()
    weights = [
        (key, " x ".join(map(str, shape)), dtype or spec.dtype or "float32")
        for key, (shape, dtype) in spec.tensors().items()
    ]
    table(weights, "<><", ("weight", "shape", "dtype"))
    return 0


def _with_widths(spec: Spec) -> Spec:
    """With each hidden width stated, also one that came from `mult`."""

    def widths(spec: Any) -> dict[str, Any]:
        if isinstance(spec, DenseSpec):
            return {"inner_dim": spec.inner_dim}
        return {name: widths(inner) for name, inner in spec.inner_specs().items()}

    return spec.replace(**widths(spec))


def _record(spec: Spec) -> dict[str, Any]:
    shapes = spec.parameter_shapes() if spec.dim else None
    costs = {name: getattr(spec, name) if spec.dim else None for name in _COSTS}
    return {"spec": spec.to_dict(), "formula": spec.formula, "parameter_shapes": shapes} | costs


def _cost_rows(spec: Spec) -> list[tuple[str, str]]:
    counts = {"parameters": spec.num_parameters}
    if spec.num_active_parameters != spec.num_parameters:
        counts["active parameters"] = spec.num_active_parameters
    counts["FLOPs per token"] = spec.flops_per_token
    rows = [(name, f"{count:,} ({readable_count(count)})") for name, count in counts.items()]
    return [*rows, ("bytes", f"{spec.num_bytes:,} ({readable_bytes(spec.num_bytes)})")]
