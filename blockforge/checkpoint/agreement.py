"""Where a spec says something else than the checkpoint's config, in ways that no shape shows."""

import json
from collections.abc import Iterator
from contextlib import suppress
from math import isclose
from typing import Any

from blockforge.checkpoint.model import OpenModel
from blockforge.errors import BlockforgeError, KeyPath, Problem
from blockforge.spec import BlockSpec, MoESpec, Spec

CONFIG_RULE = "checkpoint-config"

# Widths are checked against the tensors. The rest is how the user chooses to hold and train them.
_NOT_COMPARED = {"dim", "stated_dim_out", "stated_inner_dim", "mult", "multiple_of"}
_NOT_COMPARED |= {"dtype", "quantization", "out_dtype", "overflows_float16", "dropout"}


def disagreements(model: OpenModel, spec: Spec, prefix: str) -> list[Problem]:
    """For a spec whose tensors are at this prefix. Empty if the checkpoint doesn't say."""
    if (theirs := _described_spec(model, prefix, bool(spec.norm_names))) is None:
        return []
    config = model.checkpoint.config
    source = config.label if config and not model.saved else f"the spec in {model.label}"
    ours = spec
    path: KeyPath = ()
    if spec.type != theirs.type:  # only the FFN can be compared
        ours, theirs, path = spec.ffn_spec, theirs.ffn_spec, ("ffn",) * bool(spec.norm_names)
    where = f" for {prefix}" if prefix else ""
    return [
        Problem(
            at, CONFIG_RULE, f"is {value_text(mine)}, but {source} gives {value_text(other)}{where}"
        )
        for at, mine, other in spec_differences(ours, theirs, path)
    ]


def _described_spec(model: OpenModel, prefix: str, residual: bool) -> Spec | None:
    if model.saved:
        return model.saved.spec if prefix == model.saved.location.prefix else None
    for layer in model.layers_near(prefix):
        if any(location.prefix == prefix for location in layer.locations(model.wrappers)):
            for with_norms in dict.fromkeys([residual, False]):
                with suppress(BlockforgeError):  # what `import` refuses, it can't contradict
                    return model.spec_of(layer, with_norms)
    return None


def spec_differences(
    ours: Any, theirs: Any, path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Each field in which two specs' formulas differ, with both values."""
    if isinstance(ours, BlockSpec) and isinstance(theirs, BlockSpec) and ours.type != theirs.type:
        yield (*path, "type"), ours.type, theirs.type
    elif type(ours) is type(theirs) and hasattr(ours, "field_names"):
        for name in type(ours).model_fields:
            if name not in _NOT_COMPARED:
                field = name.removeprefix("stated_")
                yield from spec_differences(
                    _value(ours, field), _value(theirs, field), (*path, field)
                )
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not isclose(ours, theirs, rel_tol=1e-5):  # people round a scale such as 1.4 / sqrt(62)
            yield path, ours, theirs
    elif ours != theirs:
        yield path, ours, theirs


def _value(spec: Any, field: str) -> Any:
    value = getattr(spec, field)
    is_groups = isinstance(spec, MoESpec) and field == "groups" and value
    return None if is_groups and value.count == value.top_k else value  # every group is open


def value_text(value: Any) -> str:
    if value is None:
        return "none"
    data = value.model_dump() if hasattr(value, "model_dump") else value
    return json.dumps(data).replace('"', "")
