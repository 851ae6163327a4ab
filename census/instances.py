"""A small instance of a class, with weights that hide nothing."""

import copy
import inspect
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from census.classes import is_required

DIM, INNER_DIM = 32, 80
MOST_PARAMETERS = 20_000_000
WIDTH_FIELD = re.compile(r"size|dim|width|channels|features|^d_|^n_(embd|inner)$|^dff$")
# What a constructor gets for a required argument, by the first pattern that its name matches.
ARGUMENTS = {
    r"layer_?(idx|id|index|number)|^(block|stage)_?(idx|id|index)": 0,
    r"^(num|n)_\w*layers$|activated|top_k|per_tok": 2,
    r"experts|^num_\w*blocks$": 8,
    r"^act|_act$|activation": "gelu",
    r"drop": 0.1,
    r"ratio|mult$|factor": 2,
    r"multiple_of": 8,
    r"eps": 1e-5,
    r"bias": True,
    r"inter|inner|ff|mlp|hidden_(features|dim|channels)|n_state": INNER_DIM,
    r"size|dim|width|channels|features|^d_": DIM,
}
# For fields that a config leaves unset until a checkpoint's config.json fills them in.
UNSET_FIELDS = {
    r"^(num|n|moe_num)_(local_|routed_)?experts$": 8,
    r"experts_per_tok|top_?k$": 2,
    r"^n_group$": 2,
    r"^topk_group$|shared_experts$": 1,
    r"(intermediate|ffn_hidden)_size$": INNER_DIM,
}


def candidates(cls: type[torch.nn.Module]) -> Iterator[dict[str, Any]]:
    """Arguments for the constructor: with each config class of the model, in turn.

    Optional arguments keep their defaults at first. Then those that are None get a value.
    """
    _, *arguments = inspect.signature(cls.__init__).parameters.values()
    configs = [one for one in arguments if one.name.endswith("config")]
    defaults = {
        one.name: _by_name(ARGUMENTS, one.name) if is_required(one) else one.default
        for one in arguments
        if one not in configs and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }
    defaults = {name: _shrunk(name, value) for name, value in defaults.items()}
    unset = {name: _by_name(ARGUMENTS, name) for name, value in defaults.items() if value is None}
    for values in [defaults, defaults | unset]:
        for config in _small_configs(cls, configs[0].annotation) if configs else [None]:
            yield values | {one.name: config for one in configs}


def build(cls: type[torch.nn.Module], arguments: dict[str, Any]) -> torch.nn.Module:
    with torch.device("meta"):
        count = sum(weight.numel() for weight in cls(**copy.deepcopy(arguments)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters are left after shrinking")
    # Built a second time, because the meta device loses the constants that buffers hold.
    module = cls(**arguments).float().eval()
    fill(module)
    return module


@torch.no_grad()
def fill(module: torch.nn.Module, seed: int = 0) -> None:
    """Matrices reach the bend of the activation, where GELUs differ. No vector is 0 or 1."""
    generator = torch.Generator().manual_seed(seed)
    blank_buffers = [one for one in module.buffers() if one.is_floating_point() and not one.any()]
    for weight in [*module.parameters(), *blank_buffers]:
        noise = torch.randn(weight.shape, generator=generator)
        if weight.squeeze().ndim >= 2:
            weight.copy_(noise * 1.5 / math.sqrt(sorted(weight.shape)[-2]))
        else:
            start = 1.0 if (weight == 1).all() else 0.0
            weight.copy_(start + 0.1 * (noise + noise.sign()))


def _small_configs(cls: type, annotation: Any) -> Iterator[transformers.PreTrainedConfig]:
    """The annotated config class first, then the others of the same model."""
    package = cls.__module__.rpartition(".")[0]
    found = [annotation, *vars(sys.modules[cls.__module__]).values()]
    for name, module in sorted(sys.modules.items()):
        if name.startswith(f"{package}.configuration_"):
            found += vars(module).values()
    for config_class in dict.fromkeys(filter(_is_config_class, found)):
        try:
            config = config_class()
        except Exception:  # some need arguments; the model's other configs may still serve
            continue
        yield _shrink_config(config)
        # A config may hand fields of its own down to those that it holds.
        yield from (one for one in vars(config).values() if _is_config_class(type(one)))


def _is_config_class(value: Any) -> bool:
    base = transformers.PreTrainedConfig
    return isinstance(value, type) and issubclass(value, base) and value is not base


def _shrink_config(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    fields = vars(config)
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink_config(value)
        elif value is None or (value == 0 and name.endswith("intermediate_size")):
            fields[name] = _by_name(UNSET_FIELDS, name)
        else:
            fields[name] = _shrunk(name, value)
    return config


def _shrunk(name: str, value: Any) -> Any:
    """A width becomes about its square root. Counts of experts and groups stay as released."""
    if isinstance(value, list | tuple) and WIDTH_FIELD.search(name):
        return type(value)(_shrunk(name, item) for item in value)
    if type(value) is int and value > 128 and WIDTH_FIELD.search(name):
        return 8 * math.ceil(math.sqrt(value) / 8)
    return value


def _by_name(table: dict[str, Any], name: str) -> Any:
    return next((value for pattern, value in table.items() if re.search(pattern, name)), None)
