"""Swapping the FFNs of a loaded model for ours, wherever they are proved to be the same."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from blockforge.backend import mx, nn, parameters_of
from blockforge.cpu.choice import kernels_are_on
from blockforge.errors import BlockforgeError
from blockforge.identify.finding import FFN_CLASS, common_path, without_modules
from blockforge.identify.hidden import have_ffn_widths
from blockforge.identify.identifying import identify
from blockforge.identify.mlx_subject import MLXSubject, linear_layers
from blockforge.identify.trials import Matrix, NotExpressible
from blockforge.nn.block import Block
from blockforge.nn.ffn import FFN
from blockforge.nn.kernel_linears import KERNEL_CLASSES, on_kernels
from blockforge.nn.layers import without_adapter
from blockforge.patching.hosted import HostedBlock, HostedExperts
from blockforge.patching.short_steps import SHORT_CLASSES
from blockforge.spec import GatedSpec, PlainSpec

_SIXTEEN_BITS = (mx.bfloat16, mx.float16)


@dataclass(frozen=True)
class PatchReport:
    """By path in the model: what each swapped FFN computes, and why each other one was left.

    `linears` has the paths of the other layers that now run on the CPU kernels.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    linears: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        total = len(self.swapped) + len(self.left)
        lines = [f"swapped {len(self.swapped)} of {total} FFNs"]
        for verb, entries in {"swapped": self.swapped, "left": self.left}.items():
            alike = defaultdict(list)
            for path, text in entries.items():
                alike[re.sub(r"\b\d+\b", "*", path), text].append(path)
            for (pattern, text), paths in alike.items():
                where = paths[0] if len(paths) == 1 else f"{pattern} ({len(paths)})"
                lines.append(f"  {verb} {where}: {text}")
        if self.linears:
            lines.append(f"put {len(self.linears)} other layers on the CPU kernels")
        return "\n".join(lines)


def patch(model: nn.Module, linears: bool = False) -> PatchReport:
    """Swap the FFNs of an MLX model for ours, in place, and report on each.

    The new blocks hold the model's own layers under the same names. A module is swapped only if
    trials show that it computes just what ours does.

    Args:
        model: Any MLX module that holds FFNs.
        linears: Whether its other linear layers and its output head run on the CPU kernels too,
            and its RMS norms and RoPE in fewer steps. They stay the same layers. Without the
            kernels, as on a Mac, this changes nothing.

    Returns:
        A report whose `swapped` says what each new block computes, and `left` why others stayed.

    Raises:
        BlockforgeError: If `model` is not an MLX module, or is itself an FFN.

    Example:
        >>> model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> print(bf.patch(model))
    """
    if not isinstance(model, nn.Module):
        hint = "; mlx_lm.load() returns (model, tokenizer)" if isinstance(model, tuple) else ""
        raise BlockforgeError(f"patch() takes an MLX model, not {type(model).__name__}{hint}")
    if _is_ffn(model) and not isinstance(model, nn.Sequential):
        raise BlockforgeError("patch() takes the model that holds this FFN, to swap it in place")
    report = PatchReport()
    # One module may serve in several places, and its replacement must too.
    replacements: dict[int, tuple[nn.Module, str]] = {}
    for path, parent, key, host in list(_ffns(model, "")):
        try:
            if id(host) not in replacements:
                replacements[id(host)] = _replacement(host)
            parent[key], report.swapped[path] = replacements[id(host)]
        except NotExpressible as reason:
            report.left[path] = str(reason)
    layers, seen = linear_layers(model), tuple(f"{path}." for path in report.swapped | report.left)
    taken = {one.name for one in layers.values() if one.name.startswith(seen)}
    for paths, why in without_modules(layers, taken):
        names = ", ".join(path.removeprefix(f"{common_path(paths)}.") for path in paths)
        where = common_path(paths)
        report.left[paths[0] if where in report.left or not where else where] = f"{why} ({names})"
    if linears and kernels_are_on():
        report.linears.extend(_put_on_kernels(model))
    return report


def _put_on_kernels(model: nn.Module) -> Iterator[str]:
    """Switch the layers outside our blocks, and give the paths of the linear ones."""
    ours = (module for module in model.modules() if isinstance(module, FFN | Block))
    taken = {id(layer) for block in ours for layer in block.modules()}
    for path, layer in reversed(model.named_modules()):
        layer.__class__ = SHORT_CLASSES.get(type(layer), type(layer))
        if id(layer) not in taken and type(on_kernels(layer)) in KERNEL_CLASSES.values():
            yield path


def _ffns(parent: Any, prefix: str) -> Iterator[tuple[str, Any, Any, nn.Module]]:
    """Each FFN under a module, dict or list: its path, what holds it, its key there, and itself."""
    for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
        if isinstance(child, nn.Module) and _is_ffn(child):
            yield f"{prefix}{key}", parent, key, child
        elif isinstance(child, dict | list):
            yield from _ffns(child, f"{prefix}{key}.")


def _is_ffn(module: nn.Module) -> bool:
    if isinstance(module, FFN | Block):
        return True
    layers = linear_layers(module, subclasses=True)
    # Attention with a fused projection can have an FFN's widths, but takes a mask and a cache.
    resembles = FFN_CLASS.search(type(module).__name__) or (
        any(first.inputs == last.outputs for first, last in _chains(layers))
        and not _extra_arguments(module, layers)
    )
    # What holds an FFN is a mixture of experts or a whole layer.
    return bool(resembles) and next(_ffns(module, ""), None) is None


def _extra_arguments(module: nn.Module, layers: Mapping[str, Matrix]) -> list[str]:
    """Those after the input and, for stacked experts, the indices."""
    usual = 2 if any(layer.experts for layer in layers.values()) else 1
    return list(inspect.signature(module).parameters)[usual:] if callable(module) else []


def _chains(layers: Mapping[str, Matrix]) -> list[tuple[Matrix, Matrix]]:
    """The first and last layer of each order in which the widths are an FFN's."""
    orders = permutations(layers.values()) if len(layers) in (2, 3) else ()
    return [(inputs[0], output) for *inputs, output in orders if have_ffn_widths(inputs, output)]


def _replacement(host: nn.Module) -> tuple[nn.Module, str]:
    """Our module for `host`, and what it computes. Raises NotExpressible if there is none."""
    layers = linear_layers(host, subclasses=True)
    _check_structure(host, layers)
    subject = MLXSubject(host, as_replaceable=True)
    spec, tensors = identify(subject, in_training=True, dtype=_dtype_of(host, layers))
    if not isinstance(spec, PlainSpec | GatedSpec) or spec.inner_norm:
        raise NotExpressible("it has a norm of its own")
    weights = [tensors[f"{role}.weight"] for role in spec.projections()]
    if weights[0].half or weights[0].interleaved:
        raise NotExpressible("its fused layer does not have the gate's half first")
    names = list(dict.fromkeys(one.names[0].removesuffix(".weight") for one in weights))
    is_stacked = layers[names[0]].experts
    kind = f"{spec.type} {spec.activation}" + (" experts" if is_stacked else "")
    limits = {name: getattr(spec, name, None) for name in ("clamp", "up_offset")}
    extras = "".join(f", {name} {value:g}" for name, value in limits.items() if value)
    if isinstance(spec, GatedSpec) and spec.clamp_on != "gate":
        extras += f", clamp_on {spec.clamp_on}"
    return (HostedExperts if is_stacked else HostedBlock)(spec, host, names), kind + extras


def _check_structure(host: nn.Module, layers: Mapping[str, Matrix]) -> None:
    """Rule out what no trial could show: other ways to use the module, and unused weights."""
    if isinstance(host, FFN | Block):
        raise NotExpressible("it is already a blockforge block")
    if not _chains(layers):
        kinds = sorted({type(child).__name__ for child in host.values() if isinstance(child, dict)})
        raise NotExpressible(f"its layers ({', '.join(kinds)}) are not a plain or gated FFN's")
    if nested := [path for path in layers if "." in path]:
        raise NotExpressible(
            f"its layers are in a list or a module, where ours can't be: {nested[0]}"
        )
    if extra := _extra_arguments(host, layers):
        raise NotExpressible(f"it takes more arguments: {', '.join(extra)}")
    if methods := [
        name for name in dir(type(host)) if name[0] != "_" and name not in dir(nn.Module)
    ]:
        raise NotExpressible(f"the model may rely on its {methods[0]!r}")
    # Our blocks apply a child of this name, whether or not the host did.
    if "dropout" in host and getattr(host["dropout"], "_p_1", None) != 1:
        raise NotExpressible("it has dropout")


def _dtype_of(host: nn.Module, layers: Mapping[str, Matrix]) -> mx.Dtype:
    arrays = [a for name in layers for a in parameters_of(without_adapter(host[name])).values()]
    return next((array.dtype for array in arrays if array.dtype in _SIXTEEN_BITS), mx.float32)
