"""Reading and changing a spec's FFN, whether or not a residual block is around it."""

from typing import Any

from blockforge.spec import BlockSpec, ResidualSpec, Spec


def with_ffn(spec: Spec, **changes: Any) -> Spec:
    return spec.replace(ffn=changes) if isinstance(spec, ResidualSpec) else spec.replace(**changes)


def out_dtype_of(spec: BlockSpec) -> str | None:
    return getattr(spec.ffn if isinstance(spec, ResidualSpec) else spec, "out_dtype", None)


def widened(spec: Spec) -> Spec:
    """A dense or residual spec with its last projection in float32."""
    return with_ffn(spec, out_dtype="float32")
