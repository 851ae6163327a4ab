"""What every type of spec shares: its width, its dtype, and the arithmetic of its weights."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from blockforge.errors import Problem, SpecError, invalid, shown, suggestion
from blockforge.spec.overrides import overridden
from blockforge.spec.quantization import Packing, QuantizationSpec, names_part
from blockforge.spec.scalars import DTYPE_BYTES, Dtype, Width
from blockforge.spec.strict_model import StrictModel, stated

if TYPE_CHECKING:
    from blockforge.spec import GatedSpec, MoESpec, PlainSpec

Shape = tuple[int, ...]
OUTERMOST_FIELDS = ("dtype", "quantization")


class Tensor(NamedTuple):
    """One stored array. `dtype` is set only where it doesn't follow the block's dtype."""

    shape: Shape
    dtype: str | None = None


class Projection(NamedTuple):
    """One linear layer, or a stack of them with one for each expert."""

    inputs: int
    outputs: int
    bias: bool
    stack: Shape = ()
    uses: int = 1  # matrices that each token passes through
    dtype: str | None = None
    is_router: bool = False

    def tensors(self, packing: Packing | None) -> dict[str, Tensor]:
        rows = (*self.stack, self.outputs)
        if packing is None:
            tensors = {"weight": Tensor((*rows, self.inputs), self.dtype)}
        else:
            tensors = {"weight": Tensor((*rows, self.inputs * packing.bits // 32), "uint32")}
            groups = (*rows, self.inputs // packing.group_size)
            if packing.mode == "affine":
                tensors["scales"] = tensors["biases"] = Tensor(groups, self.dtype)
            else:
                tensors["scales"] = Tensor(groups, "uint8")
        return tensors | ({"bias": Tensor(rows, self.dtype)} if self.bias else {})


class BlockSpec(StrictModel):
    """The base of the four types of spec."""

    inner_fields: ClassVar[tuple[str, ...]] = ()

    type: str
    dim: Width | None = Field(None, description="Input width. It may also be given at build time.")
    dtype: Dtype | None = Field(
        None,
        description="The dtype of the weights. Unset: fresh weights are float32, "
        "and loaded ones keep the checkpoint's.",
    )
    quantization: QuantizationSpec | None = Field(
        None, description="Quantized weights, as MLX defines them."
    )

    def projections(self) -> dict[str, Projection]:
        """The linear layers, by their path in the block."""
        self.require_dim()
        return self._projections()

    def _projections(self) -> dict[str, Projection]:
        """The linear layers, with 0 for a width that waits for `dim`."""
        raise NotImplementedError

    def vectors(self) -> dict[str, Tensor]:
        """The weights that are no part of a linear layer."""
        return {}

    @property
    def formula(self) -> str:
        """What the block computes, for people."""
        raise NotImplementedError

    @property
    def ffn_spec(self) -> "PlainSpec | GatedSpec | MoESpec":
        """The FFN inside a residual spec. Any other spec is its own."""
        return cast("PlainSpec | GatedSpec | MoESpec", self)

    def replace_in_ffn(self, **changes: Any) -> Self:
        """`replace`, for the fields of `ffn_spec`."""
        return self.replace(**changes)

    @property
    def norm_names(self) -> tuple[str, ...]:
        return ()

    @property
    def modulation_names(self) -> tuple[str, ...]:
        """The arrays that each call must be given beside x."""
        return ()

    @property
    def has_float32_result(self) -> bool:
        """Whether `out_dtype` keeps the FFN's last projection in float32."""
        return any(projection.dtype for projection in self._projections().values())

    def require_dim(self) -> int:
        if self.dim is None:
            advice = "set `dim` in the spec, or pass dim= (--dim on the command line)"
            raise invalid("missing-field", f"the input width is unknown; {advice}")
        return self.dim

    def packings(self) -> dict[str, Packing]:
        """How each quantized projection is packed."""
        if self.quantization is None:
            return {}
        return {
            path: packing
            for path, projection in self.projections().items()
            if (packing := self.quantization.packing_for(path, projection.is_router))
        }

    def with_packings(self, packings: Mapping[str, Packing]) -> Self:
        """This spec with just these projections quantized: the usual way, and the exceptions."""
        if packings == self.packings():
            return self
        if not packings:
            return self.replace(quantization=None)
        usual = Counter(packings.values()).most_common(1)[0][0]
        overrides = {
            path: packings[path]._asdict() if path in packings else False
            for path, projection in self.projections().items()
            if packings.get(path) != (None if projection.is_router else usual)
        }
        return self.replace(quantization=usual._asdict() | {"overrides": overrides})

    def tensors(self) -> dict[str, Tensor]:
        """Every stored array by weight key, packed where it is quantized."""
        packings = self.packings()
        return {
            f"{path}.{name}": tensor
            for path, projection in self.projections().items()
            for name, tensor in projection.tensors(packings.get(path)).items()
        } | self.vectors()

    def parameter_shapes(self) -> dict[str, Shape]:
        return {key: tensor.shape for key, tensor in self.tensors().items()}

    @property
    def num_parameters(self) -> int:
        """The number of weights, however they are packed."""
        return self._count(active=False)

    @property
    def num_active_parameters(self) -> int:
        """The number of weights that one token passes through."""
        return self._count(active=True)

    @property
    def num_bytes(self) -> int:
        return sum(
            prod(tensor.shape) * DTYPE_BYTES[tensor.dtype or self.dtype or "float32"]
            for tensor in self.tensors().values()
        )

    @property
    def flops_per_token(self) -> int:
        """Two for each multiply-add in the projections; elementwise work is not counted."""
        return sum(2 * p.uses * p.inputs * p.outputs for p in self.projections().values())

    def _count(self, active: bool) -> int:
        return sum(prod(tensor.shape) for tensor in self.vectors().values()) + sum(
            (p.uses if active else prod(p.stack)) * p.outputs * (p.inputs + p.bias)
            for p in self.projections().values()
        )

    def to_dict(self) -> dict[str, Any]:
        """The shortest plain mapping that reads back as this spec, with `bias` spelt out."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed. None unsets a field."""
        unset = {name: None for name, value in changes.items() if value is None}
        return self.checked(overridden(self.to_dict(), changes) | unset)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        # pydantic's own copy skips validation, which would leave widths unresolved.
        return self.replace(**(update or {}))

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def inner_specs(self) -> dict[str, "BlockSpec"]:
        return {name: spec for name in self.inner_fields if (spec := getattr(self, name))}

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        data = stated(dump(self))
        for name in self.inner_fields:
            data.get(name, {}).pop("dim", None)
        last = {key: data.pop(key) for key in OUTERMOST_FIELDS if key in data}
        return self._restated(data) | last

    def _restated(self, data: dict[str, Any]) -> dict[str, Any]:
        """A type's own changes to its dump."""
        return data

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        _raise_any(self._nesting_problems())
        dim = self.dim or next((spec.dim for spec in self.inner_specs().values() if spec.dim), None)
        resolved = self._resolved(dim, self.dtype == "float16")
        _raise_any(resolved._inner_problems())
        _raise_any(chain(resolved._problems(), resolved._quantization_problems()))
        return resolved

    def _resolved(self, dim: int | None, is_float16: bool) -> Self:
        """A copy in which this spec and those inside it follow the outermost's width and dtype."""
        inner = {name: spec._resolved(dim, is_float16) for name, spec in self.inner_specs().items()}
        return self._with(dim=dim, **inner)

    def _problems(self) -> Iterator[Problem]:
        """A type's own rules, checked once `dim` is shared."""
        return iter(())

    def _inner_problems(self) -> Iterator[Problem]:
        for name, spec in self.inner_specs().items():
            found = list(spec._inner_problems()) or spec._problems()
            yield from (problem.under(name) for problem in found)

    def _nesting_problems(self) -> Iterator[Problem]:
        owner, dim = "the outer spec", self.dim
        for name, inner in self.inner_specs().items():
            for field in OUTERMOST_FIELDS:
                if getattr(inner, field) is not None:
                    yield Problem((name, field), "misplaced-field", "move it to the outermost spec")
            if dim is None:
                owner, dim = repr(name), inner.dim
            elif inner.dim not in (None, dim):
                message = f"is {inner.dim}, but {owner} has dim {dim}; they must be the same"
                yield Problem((name, "dim"), "dim-mismatch", message)

    def _quantization_problems(self) -> Iterator[Problem]:
        if self.quantization is None:
            return
        paths = self._projections()
        for name in self.quantization.overrides:
            if not any(names_part(name, path) for path in paths):
                message = f"no projection {shown(name)}; {suggestion(name, paths)}"
                yield Problem(("quantization", "overrides", name), "bad-quantization", message)
        for path, projection in paths.items():
            packing = self.quantization.packing_for(path, projection.is_router)
            if packing and (misfit := packing.misfit(projection.inputs)):
                override = self.quantization.override_for(path)
                where = ("quantization", *(("overrides", override) if override else ()))
                message = f"{path}: {misfit}, or keep it float with `overrides: {{{path}: false}}`"
                yield Problem((*where, "group_size"), "bad-quantization", message)


def _raise_any(problems: Iterator[Problem]) -> None:
    if found := list(problems):
        raise SpecError(*found)


def under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in entries.items()}
