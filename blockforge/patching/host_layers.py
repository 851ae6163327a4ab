"""The linear layers of a host model: which ones we know, their widths, and how to run them."""

import copy
from typing import NamedTuple

from blockforge.backend import nn
from blockforge.nn.layers import ExpertLinear, input_width, without_adapter
from blockforge.spec.quantization import MODES

# By name, because importing mlx-lm takes seconds and a host may not come from it.
_SWITCH_LAYERS = {
    ("mlx_lm.models.switch_layers", "SwitchLinear"),
    ("mlx_lm.models.switch_layers", "QuantizedSwitchLinear"),
}
_USUAL_ARRAYS = {"weight", "scales", "biases", "bias"}


class HostLayer(NamedTuple):
    inputs: int
    outputs: int
    bias: bool
    stacked: bool


def runnable(layer: nn.Module) -> nn.Module:
    """For a stacked layer of mlx-lm, ours on the same arrays: it has CPU kernels, and 16 bits."""
    if (inner := without_adapter(layer)) is not layer:
        adapter = copy.copy(layer)
        adapter["linear"] = runnable(inner)
        return adapter
    # Any other array, such as nvfp4's global scale, is one that ours would ignore.
    return _as_ours(layer) if _is_switch(layer) and layer.keys() <= _USUAL_ARRAYS else layer


def _is_switch(layer: nn.Module) -> bool:
    return (type(layer).__module__, type(layer).__name__) in _SWITCH_LAYERS


def _as_ours(layer: nn.Module) -> ExpertLinear:
    ours = ExpertLinear.__new__(ExpertLinear)
    dict.update(ours, layer)
    ours.__dict__.update(vars(layer))
    if "scales" in ours:  # `nn.quantize` leaves mlx-lm's layers with None for a default
        ours.bits = ours.bits or MODES[ours.mode].bits[0]
        ours.group_size = ours.group_size or MODES[ours.mode].group_size[0]
    return ours


def linear_children(module: nn.Module) -> dict[str, HostLayer]:
    """A module's own linear layers: float or quantized, single or stacked, adapted or not."""
    found = {}
    for name, child in module.items():
        if not isinstance(child, nn.Module):
            continue
        layer = without_adapter(child)
        if stacked := _is_switch(layer):
            layer = _as_ours(layer)
        if stacked or isinstance(layer, nn.Linear | nn.QuantizedLinear):
            outputs = layer["weight"].shape[-2]
            found[name] = HostLayer(input_width(layer), outputs, "bias" in layer, stacked)
    return found


def chain(inputs: list[HostLayer], output: HostLayer) -> bool:
    """Whether the widths are an FFN's: one input layer, gate and up, or those two fused."""
    first = inputs[0]
    if any((layer.inputs, layer.stacked) != (first.inputs, output.stacked) for layer in inputs):
        return False
    width = output.inputs
    return [layer.outputs for layer in inputs] in ([width], [width, width], [2 * width])
