"""Which classes are counted. The rule reads names and structure, and never asks `from_torch`."""

import importlib
import importlib.util
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import torch

SOURCE_FILES = {"transformers": "models/*/modeling_*.py", "diffusers": "models/**/*.py"}
FFN_NAME = re.compile(
    r"(MLP|MultiLayerPerceptron|FFN?|FeedForward|ActDense|GatedAct|SwiGLU|MoE)"
    r"(Block|Layer|Network|Module|WithDropout|\d)?$",
    re.IGNORECASE,
)


class FFNClass(NamedTuple):
    module_name: str
    name: str

    @property
    def library(self) -> str:
        return self.module_name.partition(".")[0]

    def load(self) -> type[torch.nn.Module]:
        return getattr(importlib.import_module(self.module_name), self.name)


def named_like_ffns() -> list[FFNClass]:
    """Found in the source text, so that a sample imports only the files that it needs."""
    found = []
    for library, pattern in SOURCE_FILES.items():
        folder = Path(importlib.util.find_spec(library).origin).parent
        for file in sorted(folder.glob(pattern)):
            module_name = ".".join(file.relative_to(folder.parent).with_suffix("").parts)
            names = re.findall(r"^class (\w+)\(", file.read_text(encoding="utf-8"), re.MULTILINE)
            found += [FFNClass(module_name, name) for name in names if FFN_NAME.search(name)]
    return found


def required_inputs(cls: type[torch.nn.Module]) -> list[str]:
    _, *arguments = inspect.signature(cls.forward).parameters.values()
    return [one.name for one in arguments if is_required(one)]


def is_required(argument: inspect.Parameter) -> bool:
    is_variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    return argument.default is argument.empty and not is_variadic


def holds_two_matrices(module: torch.nn.Module) -> bool:
    """False for an activation or a lone projection that has an FFN's name."""
    return sum(weight.ndim >= 2 for weight in module.parameters()) >= 2


def is_mixture(module: torch.nn.Module) -> bool:
    return any(re.search("expert|router", name) for name, _ in module.named_parameters())
