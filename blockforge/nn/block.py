"""What every block has: a spec that follows its weights, and ways to read and change them."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import cast
from weakref import WeakValueDictionary

from blockforge.backend import dtype_name, mx, nn, parameters_of, tree_unflatten
from blockforge.errors import BlockforgeError, shown
from blockforge.layouts.names import parent_of
from blockforge.nn.ffn import FFN
from blockforge.nn.finite import require_no_overflow
from blockforge.nn.layers import Router, packing_of, redraw, without_adapter
from blockforge.plain_mlx.tracing import in_transform
from blockforge.spec import Packing, Spec

_WIDE_RANGE = (mx.float32, mx.bfloat16)
_FLOATS = (*_WIDE_RANGE, mx.float16)
# The first weight of each float16 block that has been checked, by id. A cast replaces that weight.
_checked_weights: WeakValueDictionary[int, mx.array] = WeakValueDictionary()


class Block(nn.Module):
    """The base of plain, gated, moe and residual blocks."""

    _declared: Spec

    def __call__(self, x: mx.array) -> mx.array:
        raise NotImplementedError

    @property
    def spec(self) -> Spec:
        """The block as it is now, also after `set_dtype`, `nn.quantize` or loading."""
        return self.weights_spec

    @property
    def weights_spec(self) -> Spec:
        """`spec`, but also for a callable activation, which it gives as `identity`."""
        return self._in_current_dtype(self.requested_spec)

    @property
    def requested_spec(self) -> Spec:
        """The spec with the layers' quantization, but with a dtype only if one was asked for."""
        packings = {
            path: packing
            for path in self._declared.projections()
            if (packing := packing_of(without_adapter(self.projection(path))))
        }
        return self._declared.with_packings(packings)

    def layer_path(self, path: str) -> str:
        """Where the layer is that plays a role of the spec, such as `ffn.gate_proj`."""
        *parents, role = path.split(".")
        owner = reduce(getattr, parents, self)
        return ".".join([*parents, owner.roles[role]]) if isinstance(owner, FFN) else path

    def projection(self, path: str) -> nn.Module:
        """The layer that plays a role of the spec."""
        return reduce(getattr, self.layer_path(path).split("."), self)

    def weights(self) -> dict[str, mx.array]:
        """The arrays under the spec's weight keys, whatever the layers are called."""
        arrays = parameters_of(self)
        found: dict[str, mx.array] = {}
        for name, keys in self.keys_of_parameters().items():
            whole = arrays[name]
            parts = mx.split(whole, 2, _outputs_axis(name)) if len(keys) == 2 else [whole]
            found |= dict(zip(keys, parts, strict=True))
        return found

    def as_parameters(self, weights: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """The reverse of `weights`: the same arrays under the names of the block's parameters."""
        parts: dict[str, list[mx.array]] = {}
        for key in sorted(weights):  # gate before up
            path, _, tensor = key.rpartition(".")
            parts.setdefault(f"{self.layer_path(path)}.{tensor}", []).append(weights[key])
        return {
            name: mx.concatenate(arrays, _outputs_axis(name)) if len(arrays) == 2 else arrays[0]
            for name, arrays in parts.items()
        }

    def keys_of_parameters(self) -> dict[str, list[str]]:
        """The weight key of each parameter, or two for a fused layer. An activation's have none."""
        roles: dict[str, list[str]] = {}
        for path in dict.fromkeys(parent_of(key) for key in self._declared.tensors()):
            roles.setdefault(self.layer_path(path), []).append(path)
        return {
            name: [f"{role}.{tensor}" for role in roles.get(layer, [layer])]
            for name in parameters_of(self)
            for layer, _, tensor in [name.rpartition(".")]
            if layer in roles or "activation" not in layer.split(".")
        }

    def reset_parameters(self) -> None:
        """Draw fresh weights. Dtypes, quantization and what is frozen stay as they are."""
        reset_children(self)

    def set_dtype(
        self, dtype: mx.Dtype, predicate: Callable[[mx.Dtype], bool] | None = None
    ) -> None:
        """Cast the float weights, except those that the spec keeps in float32.

        Raises BlockforgeError, and changes nothing, for a dtype that is not a float or a weight
        that is too large for it.
        """
        if not (isinstance(dtype, mx.Dtype) and mx.issubdtype(dtype, mx.floating)):
            raise BlockforgeError(
                f"set_dtype takes a float dtype such as mx.bfloat16, not {shown(dtype)}; "
                "for integer weights, use nn.quantize"
            )
        name = dtype_name(dtype) if dtype in _FLOATS else None
        arrays = self.cast_parameters(dtype, predicate)
        if not in_transform():
            require_no_overflow(arrays)
        self.update(tree_unflatten(arrays) if arrays else {})
        self.redeclare(self._declared.replace(dtype=name))

    def cast_parameters(
        self, dtype: mx.Dtype, predicate: Callable[[mx.Dtype], bool] | None = None
    ) -> dict[str, mx.array]:
        """The float parameters as `set_dtype` would leave them, not yet evaluated."""
        pinned = self._float32_parameters(dtype)
        return {
            name: array.astype(mx.float32 if name in pinned else dtype)
            for name, array in parameters_of(self).items()
            if mx.issubdtype(array.dtype, mx.floating) and (not predicate or predicate(array.dtype))
        }

    def redeclare(self, spec: Spec) -> None:
        """Take on a spec that needs no other layers, here and in the blocks inside."""
        self._declared = spec
        for name, inner in spec.inner_specs().items():
            module = self["experts" if name == "expert" else name]
            if isinstance(module, Block):
                module.redeclare(cast(Spec, inner.replace(dtype=spec.dtype)))
            else:
                module._declared = inner

    def pack(self, packings: Mapping[str, Packing]) -> None:
        """Quantize the float projections at these paths, routers included."""
        for path, packing in packings.items():
            layer = self.projection(path)
            if "scales" in layer:
                continue
            if isinstance(layer, Router):
                layer = layer.quantized(packing)
            else:
                layer = layer.to_quantized(**packing._asdict())
            self.update_modules(tree_unflatten([(self.layer_path(path), layer)]))

    def first_layer(self) -> nn.Module:
        """The layer that the input meets first."""
        raise NotImplementedError

    def checked_input(self, x: mx.array) -> mx.array:
        """x in floats, provided that it fits the block and no cast has ruined the weights."""
        dim = self._declared.dim
        if not isinstance(x, mx.array):
            raise BlockforgeError(f"the input must be an mx.array, not {type(x).__name__}")
        if x.shape[-1:] != (dim,):
            raise BlockforgeError(f"the input has shape {x.shape}; its last axis must be {dim}")
        layer = without_adapter(self.first_layer())
        weight = layer.get("biases" if "scales" in layer else "weight")
        if weight is None:  # some modes of quantization store integers alone
            weight = layer.get("bias")
        if weight is not None and weight.dtype not in _WIDE_RANGE:
            self._check_cast(weight)
        if x.dtype in _FLOATS or x.dtype == mx.float64:
            return x
        if x.dtype == mx.complex64:
            raise BlockforgeError("the input is complex; a block takes real numbers")
        return x.astype(mx.float32)

    def _check_cast(self, weight: mx.array) -> None:
        """A parent module casts our weights without telling us, so the next call looks at them."""
        if not mx.issubdtype(weight.dtype, mx.floating):
            raise BlockforgeError(
                f"the weights were cast to {dtype_name(weight.dtype)}, which lost their values; "
                "load them again, and for integer weights use nn.quantize"
            )
        if id(weight) not in _checked_weights and not in_transform():
            require_no_overflow(parameters_of(self))
            _checked_weights[id(weight)] = weight

    def _in_current_dtype(self, spec: Spec) -> Spec:
        dtypes = {name: a.dtype for name, a in parameters_of(self).items() if a.dtype in _FLOATS}
        if dtypes.keys() <= self._float32_parameters(mx.float32):
            return spec  # the floating-point quantization modes store integers alone
        for dtype in set(dtypes.values()):
            pinned = self._float32_parameters(dtype)
            if {other for name, other in dtypes.items() if name not in pinned} == {dtype}:
                is_default = dtype == mx.float32 and spec.dtype is None
                return spec if is_default else spec.replace(dtype=dtype_name(dtype))
        return spec.replace(dtype=None)

    def _float32_parameters(self, dtype: mx.Dtype) -> set[str]:
        """Those that stay float32 when the others have this dtype."""
        spec = self._declared.replace(dtype="float16") if dtype == mx.float16 else self._declared
        return {key for key, tensor in spec.vectors().items() if tensor.dtype} | {
            f"{self.layer_path(path)}.{name}"
            for path, projection in spec.projections().items()
            if projection.dtype
            for name in ("weight", "scales", "biases", "bias")
        }


def _outputs_axis(name: str) -> int:
    return -1 if name.endswith(".bias") else -2


def reset_children(module: nn.Module) -> None:
    for name, child in module.children().items():
        if hasattr(child, "reset_parameters"):
            child.reset_parameters()
        elif parameters_of(child) and name != "activation":  # we can't draw a user's own module
            redraw(child)
