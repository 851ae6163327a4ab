"""Feed-forward blocks for MLX: declared in YAML, validated, loaded and verified."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from blockforge.errors import BlockforgeError

if TYPE_CHECKING:
    from blockforge.checkpoint.loading import load_weights
    from blockforge.checkpoint.saving import load, save
    from blockforge.config.loading import load_spec, load_specs
    from blockforge.config.parse import FFNSpec, preset
    from blockforge.factory import build
    from blockforge.integrations.patching import patch
    from blockforge.integrations.sharding import shard
    from blockforge.kernel_report import uses_kernels
    from blockforge.nn.constructors import FeedForward, GatedFFN, GeGLU, SwiGLU
    from blockforge.presets import list_presets
    from blockforge.pretrained import from_pretrained
    from blockforge.verification.verdict import verify

__version__ = "0.1.0"

__all__ = [
    "BlockforgeError",
    "FFNSpec",
    "FeedForward",
    "GatedFFN",
    "GeGLU",
    "SwiGLU",
    "build",
    "from_pretrained",
    "list_presets",
    "load",
    "load_spec",
    "load_specs",
    "load_weights",
    "patch",
    "preset",
    "save",
    "shard",
    "uses_kernels",
    "verify",
]

# Names are imported on first use, so that validating a config never pays for MLX.
_HOMES = {
    "checkpoint.loading": ["load_weights"],
    "pretrained": ["from_pretrained"],
    "checkpoint.saving": ["load", "save"],
    "verification.verdict": ["verify"],
    "config.loading": ["load_spec", "load_specs"],
    "config.parse": ["FFNSpec", "preset"],
    "factory": ["build"],
    "integrations.patching": ["patch"],
    "integrations.sharding": ["shard"],
    "nn.constructors": ["FeedForward", "GatedFFN", "GeGLU", "SwiGLU"],
    "kernel_report": ["uses_kernels"],
    "presets": ["list_presets"],
}

if not TYPE_CHECKING:  # a visible __getattr__ would hide users' typos from their type checker

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
