"""Finding a PyTorch model's FFNs with no example input, by making one up where it is needed."""

import inspect
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from blockforge.identify.finding import ATTENTION, INLINE, FoundFFN, find_ffns, with_distinct_paths
from blockforge.layouts.names import paths_to
from blockforge.upstream.quiet import quietly

NO_RESIDUAL = (
    "only the FFN is read off upstream's code, not the norm and skip connection around it; leave "
    "residual off, or write the residual spec by hand and check it with verify"
)
_TOKENS = 4
_NO_RUN = "has its FFN written inline, and did not run on a made-up input"


def ffns_of(model: Any) -> list[FoundFFN]:
    """Each FFN. Only a first search shows which layers have one inline, and must be run."""
    with quietly():
        found = find_ffns(model)
        if layers := [one.path for one in found if one.reason == INLINE]:
            found = find_ffns(model, lambda: run_layers(model, layers))
    ffns = [_with_full_reason(model, one) for one in found if not _is_lookalike(model, one)]
    return with_distinct_paths(ffns)


def _with_full_reason(model: Any, found: FoundFFN) -> FoundFFN:
    if found.identified:
        return found
    subject = f"upstream's {type(model.get_submodule(found.path)).__name__}"
    if found.reason == INLINE:
        return found._replace(reason=f"{subject} {_NO_RUN}")
    return found._replace(reason=f"no spec expresses {subject}: {found.reason}")


def _is_lookalike(model: Any, found: FoundFFN) -> bool:
    """Embeddings, parts of attention and a language model's head may have an FFN's shapes."""
    module = model.get_submodule(found.path)
    with suppress(AttributeError, NotImplementedError):
        if model.get_output_embeddings() in module.modules():
            return True
    is_other_part = "embed" in type(module).__name__.lower() or ".self_attn" in found.path
    return is_other_part and not found.identified


def run_layers(model: Any, paths: list[str]) -> None:
    """Run each layer alone or, where that fails, the smallest part around it that will run."""
    has_run: dict[str, bool] = {}
    for path in paths:
        around = [*reversed(paths_to(path)), ""]
        if any(map(has_run.get, around)) or _run_without_attention(model.get_submodule(path)):
            continue
        for one in around:
            if one not in has_run:
                has_run[one] = _run(model.get_submodule(one))
            if has_run[one]:
                break


def _run_without_attention(layer: Any) -> bool:
    """Attention is what needs masks and positions. A layer expects a tensor of it, or a tuple."""

    def passed_on(in_tuple: bool, *args: Any, **kwargs: Any) -> Any:
        x = next(one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))
        return (x, None) if in_tuple else x

    children = dict(layer.named_children())
    names = [n for n, one in children.items() if ATTENTION.search(type(one).__name__)]
    for in_tuple in (True, False):
        with ExitStack() as undo:
            for name in names:
                undo.enter_context(
                    patch.object(children[name], "forward", partial(passed_on, in_tuple))
                )
            if _run(layer):
                return True
    return False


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
    if is_main or name.endswith(("hidden_states", "_feats")):
        first = next(one for one in module.modules() if isinstance(one, torch.nn.Linear))
        return torch.randn(1, _TOKENS, first.in_features)
    return (2, _TOKENS // 2) if name == "input_dimensions" else None
