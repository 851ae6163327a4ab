"""Running a host's stacked layers as ours."""

import copy

from blockforge.backend import nn
from blockforge.identify.mlx_subject import as_expert_linear, is_switch_layer
from blockforge.nn.layers import without_adapter

_USUAL_ARRAYS = {"weight", "scales", "biases", "bias"}


def runnable(layer: nn.Module) -> nn.Module:
    """For a stacked layer of mlx-lm, ours on the same arrays: it has CPU kernels, and 16 bits."""
    if (inner := without_adapter(layer)) is not layer:
        adapter = copy.copy(layer)
        adapter["linear"] = runnable(inner)
        return adapter
    # Any other array, such as nvfp4's global scale, is one that ours would ignore.
    is_usual = is_switch_layer(layer) and layer.keys() <= _USUAL_ARRAYS
    return as_expert_linear(layer) if is_usual else layer
