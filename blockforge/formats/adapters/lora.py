"""One layer's low-rank update: its tensors by name, checked against each other and the config."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod

from blockforge.errors import BlockforgeError, listed
from blockforge.formats.adapters.settings import AdapterSettings
from blockforge.sources.headers import FLOATS
from blockforge.sources.tensors import Tensors

TWO_ADAPTERS = "to use the checkpoint's own LoRA layers, give the adapter_config.json alone"

# In a model that still has its wrappers, the adapter's name follows: lora_A.default.weight.
_NAMED = r"(?:\.(?!weight$)([^.]+))?"
_PARTS = {
    "A": rf"lora_(?:A|down){_NAMED}\.weight|lora_embedding_A{_NAMED}|lora_a",
    "B": rf"lora_(?:B|up){_NAMED}\.weight|lora_embedding_B{_NAMED}|lora_b",
    "bias": rf"lora_B{_NAMED}\.bias",
    "magnitude": rf"lora_magnitude_vector{_NAMED}(?:\.weight)?",
}
_PATTERNS = {part: re.compile(rf"(.+)\.(?:{pattern})") for part, pattern in _PARTS.items()}
# These names are an adapter's only beside its factors.
_COMPANIONS = {"magnitude": "m", "alpha": "alpha"}
_PEFT_ROOT = re.compile(r"^((_orig_mod|module)\.)*base_model\.model\.")
# The order in which transformers defines the experts' parameters, and so PEFT wraps them.
_PARAMETERS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


@dataclass
class Lora:
    source: Tensors
    layer: str  # as in the tensors' names
    settings: AdapterSettings | None = None  # without them, the scale is 1 or `alpha` over the rank
    root: str = ""  # what a pipeline put before the model's own paths
    names: dict[str, str] = field(default_factory=dict)  # by part: A, B, bias, magnitude, alpha
    adapters: set[str] = field(default_factory=set)  # their names, where the wrappers are still on
    parameter: str | None = None  # the one that it changes, if PEFT wrapped no layer but that
    twin: "Lora | None" = None  # the same update in another file, which must agree with it
    siblings: "dict[str, Lora]" = field(default_factory=dict)  # by parameter, in the same module

    @property
    def name(self) -> str:
        """One of its tensors, to stand for all."""
        return self.names.get("A") or next(iter(self.names.values()))

    @property
    def module(self) -> str:
        return self.layer.replace(".base_layer", "")

    @property
    def target(self) -> str:
        return f"{self.module}.{self.parameter or 'weight'}"

    @property
    def path(self) -> str:
        """What PEFT matches its patterns against."""
        path = self.target if self.parameter else self.module
        return _PEFT_ROOT.sub("", path.removeprefix(self.root))

    @property
    def is_mlx(self) -> bool:
        return self.name.endswith((".lora_a", ".lora_b"))

    def error(self, cause: str, part: str = "A") -> BlockforgeError:
        name = self.names.get(part, self.name)
        return BlockforgeError(f"{self.source.label_of(name)}: {listed([name])} {cause}")

    def shape(self, part: str) -> tuple[int, ...]:
        """With the factors' last axes as PEFT has them: A is (rank, in), and B (out, rank)."""
        shape = self.source.entry(self.names[part]).shape
        return shape[::-1] if self.is_mlx and len(shape) == 2 else shape

    @property
    def has_matrices(self) -> bool:
        shapes = [self.shape(part) for part in "AB" if part in self.names]
        return len(shapes) == 2 and all(len(shape) > 1 and all(shape) for shape in shapes)

    @property
    def update_shape(self) -> tuple[int, int]:
        return self.shape("B")[-2], self.shape("A")[-1]

    def check_sizes(self, experts: int) -> None:
        """`experts` is how many matrices it must update, or 0 if they are not a stack."""
        a, b = self.shape("A"), self.shape("B")
        stack = (experts,) if experts and self.is_mlx else ()
        if not (len(a) == len(b) == len(stack) + 2 and a[:-2] == b[:-2] == stack):
            wanted = f"a matrix for each of {experts} experts" if stack else "a linear layer's"
            raise self.error(f"and its B have the shapes {a} and {b}, which are not {wanted}")
        if a[-2] != b[-1]:
            raise self.error(f"has rank {a[-2]}, but {listed([self.names['B']])} has {b[-1]}")
        if self.settings:
            rank = self.settings.scaling(self.path).rank
            if a[-2] != rank * (1 if self.is_mlx else experts or 1):
                each = f" for each of {experts} experts" if experts else ""
                raise self.error(f"has rank {a[-2]}, but {self.settings.label} says {rank}{each}")
        for part in self.names.keys() & {"bias", "magnitude"}:
            if experts or self.shape(part) != (b[-2],):
                raise self.error(f"has shape {self.shape(part)}, not one value an output", part)
        if "alpha" in self.names and prod(self.shape("alpha")) != 1:
            raise self.error(f"has shape {self.shape('alpha')}, and is not one number", "alpha")

    def check_parts(self) -> None:
        if len(self.adapters) > 1:
            raise self.error(
                f"is one of several adapters ({listed(sorted(self.adapters))}), and nothing says "
                "which are active; save one with PEFT's save_pretrained()"
            )
        for part in "AB":
            if part not in self.names:
                raise self.error(f"is stored without the LoRA's {part}")
        if not self.has_matrices:
            raise self.error(f"and its B have the shapes {self.shape('A')} and {self.shape('B')}")
        for part, name in self.names.items():
            if (dtype := self.source.entry(name).dtype) not in FLOATS and part != "alpha":
                raise self.error(f"is {dtype}, not floats", part)
        if not (settings := self.settings):
            return
        if self.is_mlx == bool(settings.peft):
            raise self.error(f"is from another library than {settings.label}")
        has_bias = bool(settings.peft and settings.peft.lora_bias)
        wanted = {"magnitude": settings.is_dora, "bias": has_bias, "alpha": False}
        for part, is_wanted in wanted.items():
            if is_wanted and part not in self.names:
                raise self.error(f"is stored without the {part} that {settings.label} calls for")
            if part in self.names and not is_wanted:
                raise self.error(f"has no place in the adapter of {settings.label}", part)


def find_loras(source: Tensors, names: Iterable[str]) -> list[Lora]:
    """The updates among these tensors, from their names alone."""
    loras: dict[str, Lora] = {}
    for name in [name for name in names if ".lora_" in name]:
        for part, pattern in _PATTERNS.items():
            if found := pattern.fullmatch(name):
                lora = loras.setdefault(found[1], Lora(source, found[1]))
                lora.adapters.update(filter(None, found.groups()[1:]))
                lora.names.setdefault(part, name)  # any second one is reported as left over
    for lora in loras.values():
        for part, suffix in _COMPANIONS.items():
            if f"{lora.layer}.{suffix}" in source.names:
                lora.names.setdefault(part, f"{lora.layer}.{suffix}")
    return list(loras.values())


def configure(loras: list[Lora], settings: AdapterSettings | None, root: str = "") -> None:
    """Give each its settings, and with `target_parameters` the parameter that it changes."""
    modules: dict[str, list[Lora]] = {}
    for lora in loras:
        lora.settings, lora.root = settings, root
        modules.setdefault(lora.module, []).append(lora)
    targets = settings.peft.target_parameters or [] if settings and settings.peft else []
    known = dict.fromkeys([*_PARAMETERS, *(target.rpartition(".")[2] for target in targets)])
    ends = tuple(f".{target}" for target in targets)
    for wrappers in modules.values():
        wrappers.sort(key=lambda lora: -len(lora.layer))  # the first parameter's is innermost
        path = wrappers[0].path
        # A bare `down_proj` is the experts' parameter, and elsewhere the name of a layer.
        names = known if path.endswith("experts") else [n for n in known if n not in _PARAMETERS]
        chosen = [name for name in names if f".{path}.{name}".endswith(ends)]
        is_ordered = len(chosen) < 2 or set(chosen) <= set(_PARAMETERS)
        if len(wrappers) != (len(chosen) or 1) or not is_ordered:
            raise wrappers[0].error(
                "is for one of its module's parameters, and `target_parameters` does not tell which"
            )
        siblings = dict(zip(chosen, wrappers, strict=False))
        for parameter, lora in siblings.items():
            lora.parameter, lora.siblings = parameter, siblings
