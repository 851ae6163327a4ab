"""Which projections are quantized, and how their weights are packed."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from blockforge.errors import Problem, SpecError, invalid, shown
from blockforge.spec.scalars import AnyCase, Numeric
from blockforge.spec.strict_model import StrictModel

Mode = Annotated[Literal["affine", "mxfp4", "mxfp8", "nvfp4"], AnyCase]


class Choices(NamedTuple):
    """What a mode allows, with MLX's default first."""

    bits: tuple[int, ...]
    group_size: tuple[int, ...]


MODES: dict[str, Choices] = {
    "affine": Choices((4, 1, 2, 3, 5, 6, 8), (64, 32, 128)),
    "mxfp4": Choices((4,), (32,)),
    "mxfp8": Choices((8,), (32,)),
    "nvfp4": Choices((4,), (16,)),
}


class Packing(NamedTuple):
    """The settings of one quantized projection, named as MLX's functions take them."""

    group_size: int
    bits: int
    mode: str

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.mode} in groups of {self.group_size}"

    def misfit(self, width: int) -> str | None:
        """Why an input of this width can't be packed, and what would work."""
        if width % self.group_size == 0:
            return None
        sizes = [size for size in MODES[self.mode].group_size if width % size == 0]
        smallest = min(MODES[self.mode].group_size)
        advice = f"use group_size: {max(sizes)}" if sizes else f"use a multiple of {smallest}"
        return f"group_size {self.group_size} does not divide the input width {width}; {advice}"


class QuantizationSettings(StrictModel):
    """How one projection is quantized. What is left out comes from the block's settings."""

    bits: Annotated[int, Numeric] | None = Field(
        None, description="Bits for each weight. Default: 4, or 8 in mxfp8."
    )
    group_size: Annotated[int, Numeric] | None = Field(
        None, description="Weights that share a scale. Default: 64, or what the mode fixes."
    )
    mode: Mode | None = Field(None, description="MLX's quantization mode. Default: affine.")

    def packing(self, inherited: Packing | None = None) -> Packing:
        mode = self.mode or (inherited.mode if inherited else "affine")
        if inherited is None or inherited.mode != mode:
            inherited = Packing(MODES[mode].group_size[0], MODES[mode].bits[0], mode)
        return Packing(
            inherited.group_size if self.group_size is None else self.group_size,
            inherited.bits if self.bits is None else self.bits,
            mode,
        )


def _read_override(value: Any) -> Any:
    if value is False:
        return None
    if value is True:
        return {}
    if not isinstance(value, Mapping | QuantizationSettings):
        raise invalid("wrong-type", f"expected settings, true or false, not {shown(value)}")
    return value


class QuantizationSpec(QuantizationSettings):
    """Quantized weights, as MLX defines them."""

    # None stands for `false`: a union with bool would report each mistake twice.
    overrides: dict[
        str, Annotated[QuantizationSettings | None, BeforeValidator(_read_override)]
    ] = Field(
        {},
        description="Other settings for a projection, or false to keep it float. "
        "Routers stay float unless named here.",
    )

    @model_validator(mode="after")
    def _check_and_fill(self) -> Self:
        base = self.packing()
        problems = _unsupported(base) or [
            problem.under("overrides", name)
            for name, settings in self.overrides.items()
            if settings is not None
            for problem in _unsupported(settings.packing(base))
        ]
        if problems:
            raise SpecError(*problems)
        # With the defaults filled in, two ways to write the same settings compare equal.
        overrides = {
            name: settings
            and QuantizationSettings.model_construct(**settings.packing(base)._asdict())
            for name, settings in self.overrides.items()
        }
        return self._with(**base._asdict(), overrides=overrides)

    def __hash__(self) -> int:
        return hash((self.packing(), frozenset(self.overrides.items())))

    def override_for(self, path: str) -> str | None:
        """Of the overrides that name this projection or its holder: the longest, then innermost."""
        named = [name for name in self.overrides if names_part(name, path)]
        return max(named, key=lambda name: (name.count("."), path.rfind(name)), default=None)

    def packing_for(self, path: str, is_router: bool) -> Packing | None:
        name = self.override_for(path)
        if name is None or (is_router and not path.endswith(name)):
            return None if is_router else self.packing()
        settings = self.overrides[name]
        return None if settings is None else settings.packing()

    @model_serializer
    def _dump(self) -> dict[str, Any]:
        overrides = {
            name: False if settings is None else settings.model_dump()
            # In a saved file, `ffn` before another name is read as it once was; see metadata.py.
            for name, settings in sorted(self.overrides.items(), key=lambda one: one[0] == "ffn")
        }
        return self.packing()._asdict() | ({"overrides": overrides} if overrides else {})


def names_part(name: str, path: str) -> bool:
    return f".{name}." in f".{path}."


def _unsupported(packing: Packing) -> list[Problem]:
    return [
        Problem(
            (field,),
            "bad-quantization",
            f"{packing.mode} has no {field} of {shown(getattr(packing, field))}; "
            f"choose from {', '.join(map(str, sorted(allowed)))}",
        )
        for field, allowed in MODES[packing.mode]._asdict().items()
        if getattr(packing, field) not in allowed
    ]
