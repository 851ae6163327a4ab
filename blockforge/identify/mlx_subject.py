"""An MLX module as the subject of trials: a copy of it, with stand-ins for its linear layers."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from blockforge.backend import mx, nn, parameters_of, tree_flatten
from blockforge.identify.trials import (
    Matrix,
    NeedsMoreInputs,
    NotExpressible,
    StandIn,
    group_experts,
    grouped_shapes,
    required_arguments,
    split_experts,
)
from blockforge.nn.kernel_linears import KernelLinear, KernelQuantizedLinear
from blockforge.nn.layers import ExpertLinear, Router, input_width, without_adapter
from blockforge.plain_mlx.copies import with_parameters
from blockforge.plain_mlx.random_state import current_key, draws_replace_the_key, rewind_to
from blockforge.spec.base import Shape
from blockforge.spec.quantization import MODES

# By name, because importing mlx-lm takes seconds and a module may not come from it.
_SWITCH_CLASSES = ("SwitchLinear", "QuantizedSwitchLinear")
_SWITCH_MODULES = ("mlx_lm.models.switch_layers", "mlx_vlm.models.switch_layers")
_LINEAR_CALLS: tuple[Any, ...] = (
    nn.Linear.__call__,
    nn.QuantizedLinear.__call__,
    ExpertLinear.__call__,
    KernelLinear.__call__,
    KernelQuantizedLinear.__call__,
)
_TOP_K = 2


def is_switch_layer(layer: nn.Module) -> bool:
    """Whether it is a stacked layer of mlx-lm or mlx-vlm that computes what ours does."""
    is_known = type(layer).__module__ in _SWITCH_MODULES and type(layer).__name__ in _SWITCH_CLASSES
    return is_known and layer.get("global_scale") is None


def as_expert_linear(layer: nn.Module) -> ExpertLinear:
    """Our layer on the arrays of one of mlx-lm's stacked layers."""
    ours = ExpertLinear.__new__(ExpertLinear)
    dict.update(ours, layer)
    ours.__dict__.update(vars(layer))
    if "scales" in ours:  # `nn.quantize` leaves mlx-lm's layers with None for a default
        ours.bits = ours.bits or MODES[ours.mode].bits[0]
        ours.group_size = ours.group_size or MODES[ours.mode].group_size[0]
    return ours


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """With those in lists and dicts."""
    return list(dict(tree_flatten(module.children(), is_leaf=nn.Module.is_module)).items())


def linear_layers(module: nn.Module, subclasses: bool = False) -> dict[str, Matrix]:
    """The linear layers at any depth, by path: quantized, stacked and adapted ones too.

    A subclass with its own `__call__` may compute anything, and counts only with `subclasses`.
    """
    found = {}
    for path, child in _children(module):
        layer = without_adapter(child)
        layer = as_expert_linear(layer) if is_switch_layer(layer) else layer
        is_subclass = subclasses and isinstance(layer, nn.Linear | nn.QuantizedLinear)
        if is_subclass or inspect.getattr_static(layer, "__call__", None) in _LINEAR_CALLS:
            *stack, outputs, _ = layer["weight"].shape
            bias = f"{path}.bias" if "bias" in layer else None
            found[path] = Matrix(f"{path}.weight", input_width(layer), outputs, sum(stack), bias)
        elif not isinstance(layer, Router):
            for name, one in linear_layers(child, subclasses).items():
                bias = one.bias and f"{path}.{one.bias}"
                found[f"{path}.{name}"] = one._replace(name=f"{path}.{one.name}", bias=bias)
    return found


def weight_shapes(module: nn.Module, layers: Mapping[str, Matrix]) -> dict[str, Shape]:
    """The float weights, with each linear layer as one unpacked matrix and its bias."""
    inside = tuple(f"{path}." for path in layers)
    shapes = {
        name: array.shape
        for name, array in parameters_of(module).items()
        if not name.startswith(inside) and mx.issubdtype(array.dtype, mx.floating)
    }
    for one in layers.values():
        rows = (one.experts, one.outputs) if one.experts else (one.outputs,)
        shapes |= {one.name: (*rows, one.inputs)} | ({one.bias: rows} if one.bias else {})
    return shapes


class _Called(nn.Module):
    """A layer that does what a function says."""

    def __init__(self, function: Callable[..., mx.array]) -> None:
        super().__init__()
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        result: mx.array = self.function(*args, **kwargs)
        return result


class MLXSubject:
    """Stacked experts without a router are given indices of ours.

    `as_replaceable` is for `patch`, which keeps the layers and replaces what is around them: any
    linear layer will do, but the result must be one array. `keywords` go to each call.
    """

    def __init__(
        self,
        module: nn.Module,
        as_replaceable: bool = False,
        keywords: Mapping[str, mx.array] | None = None,
    ) -> None:
        self._module, self._as_replaceable, self._keywords = module, as_replaceable, keywords or {}
        self._layers = linear_layers(module, subclasses=as_replaceable)
        shapes = weight_shapes(module, self._layers)
        self._groups, self.shapes = group_experts(shapes), grouped_shapes(shapes)
        self.widths = [one.inputs for one in self._layers.values()]
        if not callable(module):
            raise NeedsMoreInputs("it only holds layers, which the model calls itself")
        more = [name for name in required_arguments(module)[1:] if name not in self._keywords]
        self._takes_indices = len(more) == 1 and all(one.experts for one in self._layers.values())
        if more and not (self._takes_indices and self._layers):
            raise NeedsMoreInputs(f"it takes more arguments: {', '.join(more)}")

    def run(
        self, x: mx.array, stand_in: StandIn, vectors: Mapping[str, mx.array], training: bool
    ) -> tuple[mx.array, mx.array]:
        twin = with_parameters(self._module, {})  # deepcopy fails on a compiled activation
        own = parameters_of(twin).keys() - {
            n for m in self._layers.values() for n in (m.name, m.bias)
        }
        for pattern, vector in vectors.items():
            for name, array in split_experts(pattern, vector).items():
                if name in own:
                    _put(twin, name, array)
        indices = None
        if self._takes_indices:
            count = min(one.experts for one in self._layers.values())
            indices = (
                mx.arange(x.size // x.shape[-1] * _TOP_K).reshape(*x.shape[:-1], _TOP_K) % count
            )
        for path, matrix in self._layers.items():
            _put(twin, path, _Called(self._layer_for(matrix, stand_in, indices)))
        twin.train(training)
        result = self._call(twin, *([x] if indices is None else [x, indices]))
        if result.shape[:-1] != (x.shape[:-1] if indices is None else indices.shape):
            raise NotExpressible("it changes the result of its last layer: it gives other tokens")
        rows = x.reshape(-1, x.shape[-1])
        rows = rows if indices is None else mx.repeat(rows, _TOP_K, axis=0)
        return rows, result.reshape(len(rows), -1)

    def _layer_for(
        self, matrix: Matrix, stand_in: StandIn, given: mx.array | None
    ) -> Callable[..., mx.array]:
        pattern, number = self._groups[matrix.name]
        if number is not None:
            bias = matrix.bias and self._groups[matrix.bias][0]
            matrix = matrix._replace(name=pattern, bias=bias, experts=self.shapes[pattern][0])

        def layer(
            x: mx.array, indices: mx.array | None = None, sorted_indices: bool = False
        ) -> mx.array:
            experts = None
            if indices is not None:
                if given is not None and not mx.array_equal(indices.flatten(), given.flatten()):
                    raise NotExpressible("it changes the choice of experts")
                shape = mx.broadcast_shapes(x.shape[:-1], (*indices.shape, 1))
                x = mx.broadcast_to(x, (*shape, x.shape[-1]))
                experts = mx.broadcast_to(indices[..., None], shape).flatten()
            rows = x.reshape(-1, x.shape[-1])
            experts = experts if number is None else mx.full(len(rows), number)
            return stand_in(matrix, rows, experts).reshape(*x.shape[:-1], matrix.outputs)

        return layer

    def _call(self, twin: nn.Module, *arguments: mx.array) -> mx.array:
        if not draws_replace_the_key():
            raise NotExpressible(
                "with this release of MLX, we can't tell whether it draws random numbers"
            )
        before, key = _state(twin), current_key()
        try:
            result = twin(*arguments, **self._keywords)
        except NotExpressible:
            raise
        except Exception as error:  # the module's own code, which may raise anything
            problem = f"{type(error).__name__}: {error}".splitlines()[0]
            raise NotExpressible(f"it needs more than its layers' results ({problem})") from None
        finally:
            draws = current_key() is not key
            rewind_to(key)
        after = _state(twin)
        if draws:
            raise NotExpressible("it draws random numbers, as dropout does")
        if len(after) != len(before) or any(a is not b for a, b in zip(after, before, strict=True)):
            raise NotExpressible("it keeps state from one call to the next")
        if isinstance(result, tuple) and result and not self._as_replaceable:
            result = result[0]
        if not isinstance(result, mx.array):
            raise NotExpressible(f"it returns a {type(result).__name__}, not one array")
        return result


def _put(module: Any, path: str, value: Any) -> None:
    *parents, last = path.split(".")
    for key in parents:
        module = module[int(key) if isinstance(module, list) else key]
    module[int(last) if isinstance(module, list) else last] = value


def _state(module: nn.Module) -> list[Any]:
    return list(dict(tree_flatten([module, *map(vars, module.modules())])).values())


class MLXModel:
    """A whole MLX model, in which to look for FFNs."""

    subject, children = MLXSubject, staticmethod(_children)
    trial_key = staticmethod(id)  # each module is tried by itself

    def __init__(self, model: nn.Module) -> None:
        self.identified: dict[Hashable, Any] = {}  # by trial_key
        self.root, self.layers = model, linear_layers(model)
        self.shapes = weight_shapes(model, self.layers)

    @contextmanager
    def watched(
        self, stand_in: Callable[[Matrix, Any, mx.array], mx.array], rows: int
    ) -> Iterator[None]:
        """Meanwhile, each single linear layer gives `stand_in` its input and its first rows."""
        layers = {
            id(one): (one, self.layers[path])
            for path, one in self.root.named_modules()
            if path in self.layers
        }

        def call(layer: nn.Module, x: mx.array) -> mx.array:
            matrix, flat = layers[id(layer)][1], x.reshape(-1, x.shape[-1])
            result = stand_in(matrix, x, flat[:rows])
            return result[mx.arange(len(flat)) % rows].reshape(*x.shape[:-1], matrix.outputs)

        classes = [(one, type(one)) for one, matrix in layers.values() if not matrix.experts]
        modes = [(one, one.training) for one in self.root.modules()]
        try:
            self.root.eval()  # dropout would hide an FFN
            for layer, cls in classes:
                object.__setattr__(
                    layer, "__class__", type(cls.__name__, (cls,), {"__call__": call})
                )
            yield
        finally:
            for module, was_training in modes:
                module._set_training_mode(was_training)
            for layer, cls in classes:
                object.__setattr__(layer, "__class__", cls)
