"""Finding a PyTorch model's FFNs with no example input, by making one up where it is needed."""

import inspect
from contextlib import suppress
from typing import Any

import torch

from blockforge.identify.finding import INLINE, FoundFFN, find_ffns
from blockforge.identify.identifying import Identified
from blockforge.spec import ResidualSpec
from blockforge.upstream.quiet import quietly

NO_RESIDUAL = (
    "only the FFN is read off upstream's code, not the norm and skip connection around it; leave "
    "residual off, or write the residual spec by hand and check it with verify"
)
_TOKENS = 4
_NO_RUN = "it is written inline in its layer, and that did not run on a made-up input"


def ffns_of(model: Any) -> list[FoundFFN]:
    """Each FFN without its norms. Those that share a layer go by their first projections."""
    with quietly():
        found = find_ffns(model)
        if layers := [one.path for one in found if one.reason == INLINE]:
            found = find_ffns(model, lambda: run_layers(model, layers))
    found = [one for one in found if not _is_head(model, one.path)]
    ffns: dict[str, FoundFFN] = {}
    paths = [one.path for one in found]
    for path, identified, reason in found:
        identified = identified and _without_norms(identified)
        if identified and paths.count(path) > 1:  # several are inline in one layer
            path = next(iter(identified.tensors.values())).names[0].rpartition(".")[0]
        ffns[path] = FoundFFN(path, identified, _NO_RUN if reason == INLINE else reason)
    return list(ffns.values())


def _is_head(model: Any, path: str) -> bool:
    """A language model's head may have an FFN's shape, with the vocabulary as its output."""
    with suppress(AttributeError, NotImplementedError):
        logits = model.get_output_embeddings()
        return any(one is logits for one in model.get_submodule(path).modules())
    return False


def _without_norms(found: Identified) -> Identified:
    if not isinstance(found.spec, ResidualSpec):
        return found
    tensors = {k.removeprefix("ffn."): v for k, v in found.tensors.items() if k.startswith("ffn.")}
    return Identified(found.spec.ffn, tensors)


def run_layers(model: Any, paths: list[str]) -> None:
    """Run each layer alone or, where that fails, the smallest part around it that will run."""
    has_run: dict[str, bool] = {}
    for path in paths:
        parts = path.split(".")
        around = [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
        for one in () if any(map(has_run.get, around)) else around:
            if one not in has_run:
                has_run[one] = _run(model.get_submodule(one))
            if has_run[one]:
                break


def _run(module: Any) -> bool:
    with suppress(Exception):  # someone else's code, on an input that may not suit it
        module(**_made_up_arguments(module))
        return True
    return False


def _made_up_arguments(module: Any) -> dict[str, Any]:
    """Its main inputs, and None for whatever else it requires."""
    arguments = {}
    for index, (name, one) in enumerate(inspect.signature(module.forward).parameters.items()):
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            is_main = index == 0 or name in ("input_ids", "decoder_input_ids", "pixel_values")
            if is_main or one.default is one.empty:
                arguments[name] = _made_up(module, name, is_main)
    return arguments


def _made_up(module: Any, name: str, is_main: bool) -> Any:
    config = getattr(module, "config", None)
    config = getattr(config, "vision_config", config) if name == "pixel_values" else config
    if name.endswith("input_ids"):
        return torch.ones(1, _TOKENS, dtype=torch.long)
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sizes = (size, size) if isinstance(size, int) else size
        return torch.randn(1, getattr(config, "num_channels", 3), *sizes)
    if name == "input_values":
        return torch.randn(1, 4000)
    if is_main or name.endswith("hidden_states"):
        first = next(one for one in module.modules() if isinstance(one, torch.nn.Linear))
        return torch.randn(1, _TOKENS, first.in_features)
    return None
