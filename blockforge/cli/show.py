"""Print a spec resolved, with its formula, weight shapes, parameters, FLOPs and bytes.

For a file with several specs, print a row for each, and totals.
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from blockforge.cli.arguments import add_spec_arguments, overrides_from, spec_from
from blockforge.cli.terminal import emit, emit_json, note, readable_bytes, readable_count, table
from blockforge.config.loading import checked_specs, names_a_file, open_config
from blockforge.config.writing import to_yaml
from blockforge.presets import Preset, all_presets
from blockforge.spec import DenseSpec, Spec

EXAMPLES = """\
blockforge show llama-2-7b
blockforge show configs/t5.yaml --key encoder.ffn --json
blockforge show configs/t5.yaml
blockforge show 'type: gated, activation: silu, mult: 8/3' --dim 4096"""

_COSTS = ("num_parameters", "num_active_parameters", "flops_per_token", "num_bytes")
_HEADER = "spec type dim inner_dim layers parameters active FLOPs/token bytes"


def add_arguments(parser: ArgumentParser) -> None:
    add_spec_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> int:
    if not names_a_file(args.spec):
        _show_one(spec_from(args), all_presets().get(args.spec.strip().lower()), args.json)
        return 0
    file = open_config(args.spec, args.key)
    specs = checked_specs(file, overrides_from(args))
    counts = {name: file.layer_count(name) for name in specs}
    if len(specs) > 1 or (any(counts.values()) and not args.key):
        _show_several(specs, counts, args.json)
    else:
        _show_one(next(iter(specs.values())), None, args.json)
    return 0


def _show_several(specs: dict[str, Spec], counts: dict[str, int | None], as_json: bool) -> None:
    records: list[dict[str, Any]] = [
        {"key": name, "layers": 1 if counts[name] is None else counts[name]}
        | _record(_with_widths(spec))
        for name, spec in specs.items()
    ]
    has_dims = all(spec.dim for spec in specs.values())
    totals = {"layers": sum(one["layers"] for one in records)} | {
        cost: sum(one["layers"] * one[cost] for one in records) if has_dims else None
        for cost in _COSTS
    }
    if as_json:
        emit_json({"specs": records, "totals": totals})
        return
    rows = [
        [one["key"] or "-", spec.type, spec.dim or "-", _inner_dim(spec) or "-", *_cost_cells(one)]
        for one, spec in zip(records, specs.values(), strict=True)
    ]
    table([*rows, ["total", "", "", "", *_cost_cells(totals)]], "<<>>>>>>>", _HEADER.split())
    if not has_dims:
        note("costs need the input width: pass --dim")


def _inner_dim(spec: Spec) -> int | None:
    """The hidden width: for a mixture, that of one expert."""
    ffn = spec.ffn_spec
    return (ffn.expert if ffn.type == "moe" else ffn).inner_dim


def _cost_cells(record: dict[str, Any]) -> list[str]:
    if record["num_bytes"] is None:
        return [f"{record['layers']:,}", *["-"] * len(_COSTS)]
    counts = [readable_count(record[cost]) for cost in _COSTS if cost != "num_bytes"]
    return [f"{record['layers']:,}", *counts, readable_bytes(record["num_bytes"])]


def _show_one(spec: Spec, preset: Preset | None, as_json: bool) -> None:
    spec = _with_widths(spec)
    if as_json:
        emit_json(_record(spec) | {"source": preset and preset.source})
        return
    emit(to_yaml(spec.to_dict()))
    emit()
    rows = [("" if n else "formula", part) for n, part in enumerate(spec.formula.split("; "))]
    rows += _cost_rows(spec) if spec.dim else []
    rows += [("layers", str(preset.layers)), ("source", preset.source)] if preset else []
    table(rows, "<<")
    if spec.dim is None:
        note("shapes and costs need the input width: pass --dim")
        return
    emit()
    weights = [
        (key, " x ".join(map(str, shape)), dtype or spec.dtype or "float32")
        for key, (shape, dtype) in spec.tensors().items()
    ]
    table(weights, "<><", ("weight", "shape", "dtype"))


def _with_widths(spec: Spec) -> Spec:
    """The spec with each `mult` replaced by the `inner_dim` that it gives."""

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
