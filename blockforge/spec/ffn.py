"""Reading and changing a spec's FFN, whether or not a residual block is around it."""

from typing import Any

from blockforge.spec import BlockSpec, ResidualSpec, Spec


def with_ffn(spec: Spec, **changes: Any) -> Spec:
    return spec.replace(ffn=changes) if isinstance(spec, ResidualSpec) else spec.replace(**changes)


def out_dtype_of(spec: BlockSpec) -> str | None:
    return getattr(spec.ffn if isinstance(spec, ResidualSpec) else spec, "out_dtype", None)


def overflows_float16(spec: BlockSpec) -> bool:
    """Whether the spec's plain or gated FFN has a float32 result when it is float16."""
    return out_dtype_of(spec.replace(dtype="float16")) is not None
