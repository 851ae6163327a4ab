"""The norm of a residual block, or the one inside an FFN."""

from blockforge.backend import mx, nn
from blockforge.spec import NormSpec


def at_least_float32(array: mx.array) -> mx.array:
    """In float32, or in float64 if it is already."""
    return array if array.dtype == mx.float64 else array.astype(mx.float32)


class Norm(nn.Module):
    """An RMS or layer norm that multiplies by `weight + offset`."""

    def __init__(self, spec: NormSpec, dim: int) -> None:
        super().__init__()
        self.spec = spec
        if spec.affine:
            self.weight = mx.zeros(dim)
        if spec.bias:
            self.bias = mx.zeros(dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, start in {"weight": 1 - self.spec.offset, "bias": 0}.items():
            if name in self:
                self[name] = mx.full(self[name].shape, start, self[name].dtype)

    def __call__(self, x: mx.array) -> mx.array:
        weight, bias = self.get("weight"), self.get("bias")
        if weight is None or not self.spec.offset:
            return self._normalize(x, weight, bias)
        # In 16 bits, adding the offset would round away most of a small weight.
        normed = self._normalize(x, weight.astype(mx.float32) + self.spec.offset, bias)
        return normed.astype(mx.result_type(x, weight))

    def unrounded(
        self, x: mx.array, weight: mx.array | None = None, bias: mx.array | None = None
    ) -> mx.array:
        """The norm with these parameters, in float32: for arithmetic that comes before rounding."""
        x = at_least_float32(x)
        if weight is not None:
            weight = weight.astype(x.dtype) + self.spec.offset
        return self._normalize(x, weight, None if bias is None else bias.astype(x.dtype))

    def _normalize(self, x: mx.array, weight: mx.array | None, bias: mx.array | None) -> mx.array:
        if self.spec.type == "layer":
            return mx.fast.layer_norm(x, weight, bias, self.spec.eps)
        normed = mx.fast.rms_norm(x, weight, self.spec.eps)
        return normed if bias is None else normed + bias

    def _extra_repr(self) -> str:
        return f"{self.spec.type}, eps={self.spec.eps}"
