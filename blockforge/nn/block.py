"""What every block has: a spec that follows its weights, and ways to change them."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from blockforge.backend import dtype_name, mx, nn, parameters_of, tree_unflatten
from blockforge.errors import BlockforgeError
from blockforge.nn.ffn import FFN
from blockforge.nn.layers import Router, packing_of, redraw
from blockforge.spec import Packing, Spec
from blockforge.spec.ffn import widened

_FLOATS = (mx.float32, mx.bfloat16, mx.float16)


class Block(nn.Module):
    """The base of plain, gated, moe and residual blocks."""

    _declared: Spec
    # Whether a dtype was asked for. If not, loaded weights keep the checkpoint's.
    has_own_dtype = False

    def __call__(self, x: mx.array) -> mx.array:
        raise NotImplementedError

    @property
    def spec(self) -> Spec:
        """The block as it is now, also after `set_dtype`, `nn.quantize` or loading."""
        return self.weights_spec

    @property
    def weights_spec(self) -> Spec:
        """`spec`, but also for a callable activation, which it gives as `identity`."""
        spec = self._declared
        packings = {
            path: packing
            for path in spec.projections()
            if (packing := packing_of(self.projection(path)))
        }
        spec = spec.with_packings(packings)
        dtype = self._common_dtype(spec)
        if dtype != spec.dtype:
            spec = spec.model_validate(spec.to_dict() | {"dtype": dtype})
        return spec

    def projection(self, path: str) -> nn.Module:
        """The layer at one of the spec's projection paths."""
        return reduce(getattr, path.split("."), self)

    def reset_parameters(self) -> None:
        """Draw fresh weights. Dtypes, quantization and what is frozen stay as they are."""
        reset_children(self)

    def set_dtype(
        self, dtype: mx.Dtype, predicate: Callable[[mx.Dtype], bool] | None = None
    ) -> None:
        """Cast the float weights, except those that the spec keeps in float32."""
        wanted = predicate or (lambda dtype: mx.issubdtype(dtype, mx.floating))
        if dtype == mx.float16:  # a preset that is known to overflow gains an `out_dtype`
            spec = self._declared
            _redeclare(self, spec.replace(dtype="float16").replace(dtype=spec.dtype))
        pinned = _pinned_keys(self._declared)
        cast = {
            key: array.astype(mx.float32 if key in pinned else dtype)
            for key, array in parameters_of(self).items()
            if wanted(array.dtype)
        }
        self.update(tree_unflatten(cast) if cast else {})
        for module in self.modules():
            if isinstance(module, Block):
                module.has_own_dtype = True

    def widen_output(self) -> None:
        """Give a dense block, or the one inside a residual block, `out_dtype: float32`."""
        _redeclare(self, widened(self._declared))
        for path, projection in self._declared.projections().items():
            if projection.dtype:
                self.projection(path).set_dtype(mx.float32)

    def pack(self, packings: Mapping[str, Packing]) -> None:
        """Quantize the float projections at these paths, routers included."""
        for path, packing in packings.items():
            layer = self.projection(path)
            if isinstance(layer, Router):
                layer = layer.quantized(packing)
            else:
                layer = layer.to_quantized(**packing._asdict())
            self.update_modules(tree_unflatten([(path, layer)]))

    def check_input(self, x: mx.array) -> None:
        dim = self._declared.dim
        if not isinstance(x, mx.array):
            raise BlockforgeError(f"the input must be an mx.array, not {type(x).__name__}")
        if x.ndim == 0 or x.shape[-1] != dim:
            raise BlockforgeError(f"the input has shape {x.shape}; its last axis must be {dim}")

    def _common_dtype(self, spec: Spec) -> str | None:
        pinned = _pinned_keys(spec)
        dtypes = {
            array.dtype
            for key, array in parameters_of(self).items()
            if key not in pinned and array.dtype in _FLOATS
        }
        if not dtypes:  # the floating-point quantization modes store integers alone
            return spec.dtype
        if len(dtypes) > 1 or (dtypes == {mx.float32} and not self.has_own_dtype):
            return None
        return dtype_name(dtypes.pop())


def reset_children(module: nn.Module) -> None:
    for name, child in module.children().items():
        if name.startswith("_"):  # MLX counts nothing in it as a parameter
            continue
        if hasattr(child, "reset_parameters"):
            child.reset_parameters()
        elif parameters_of(child):
            redraw(child)


def _redeclare(module: nn.Module, spec: Any) -> None:
    """Give a module, and those inside it, a spec that differs in `out_dtype` alone."""
    if isinstance(module, Block):
        module._declared = spec
    if isinstance(module, FFN):
        module.widens_output = spec.out_dtype is not None
    for name, inner in spec.inner_specs().items():
        _redeclare(module["experts" if name == "expert" else name], inner)


def _pinned_keys(spec: Spec) -> set[str]:
    keys = {key for key, tensor in spec.vectors().items() if tensor.dtype}
    return keys | {
        f"{path}.{name}"
        for path, projection in spec.projections().items()
        if projection.dtype
        for name in ("weight", "scales", "biases", "bias")
    }
