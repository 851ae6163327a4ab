"""A PyTorch module as the subject of trials: a copy of it, whose matrix products are intercepted.

PyTorch code multiplies by its weights in many ways, but all of them come down to a few operators.
The view of the weight that reaches one shows whether it is transposed, and which expert's it is.
"""

import copy
import mmap
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from blockforge.backend import mx
from blockforge.errors import BlockforgeError
from blockforge.identify.independence import DEPENDENT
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

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten._grouped_mm)
# What is done with the experts' biases, which together have the shape of a matrix.
_OF_BIASES = (aten.index, aten.index_select, aten.embedding, aten.gather, aten.add, aten.add_)
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python 3.11 lacks


def to_mlx(tensor: torch.Tensor) -> mx.array:
    """A copy, in the same dtype. float64 becomes float32."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return mx.array(tensor.view(torch.int16).numpy()).view(mx.bfloat16)
    return mx.array(tensor.numpy())


def read_weight(module: torch.nn.Module, name: str) -> mx.array:
    path, _, last = name.rpartition(".")
    tensor = getattr(module.get_submodule(path), last)
    if tensor.is_meta:
        raise BlockforgeError(f"{name} is on the meta device, and has no values")
    if tensor.layout != torch.strided:
        raise BlockforgeError(f"{name} is {tensor.layout}; make it dense first")
    if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise BlockforgeError(f"{name} is {tensor.dtype}; cast it to a float of 16 bits or more")
    return to_mlx(tensor)


def to_torch(array: mx.array) -> torch.Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32)))


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The float parameters, and the float buffers that a checkpoint would hold."""
    found: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    for path, child in module.named_modules(remove_duplicate=False):
        if isinstance(child, torch.jit.ScriptModule):
            raise NotExpressible(f"{path or 'it'} is TorchScript; give the module it was made from")
        for name, buffer in child._buffers.items():
            if buffer is not None and name not in child._non_persistent_buffers_set:
                found[f"{path}.{name}".lstrip(".")] = buffer
    if lazy := [name for name, tensor in found.items() if torch.nn.parameter.is_lazy(tensor)]:
        raise NotExpressible(f"{lazy[0]} has no shape yet; run the module once first")
    return {name: tensor for name, tensor in found.items() if tensor.is_floating_point()}


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a wrapper from `torch.compile`. Any other is as it is."""
    dynamo = sys.modules.get("torch._dynamo")  # it takes seconds to import
    return module._orig_mod if dynamo and isinstance(module, dynamo.OptimizedModule) else module


def _eagerly() -> AbstractContextManager[Any]:
    """Meanwhile, compiled code runs as it is written. PyTorch would compile our stand-ins too."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else nullcontext()


def twin_of(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
    """A copy in eval mode with these weights, which can run without changing the module."""
    twin = object.__new__(type(module))  # `copy` refuses a module with a parametrized weight
    # Through `vars`, since a wrapper from `torch.compile` passes assignments on to its module.
    vars(twin).update({name: _own_copy(value) for name, value in vars(module).items()})
    vars(twin).update(training=False, _compiled_call_impl=None)  # which would run the original
    twin._buffers.update({k: _own_copy(v) for k, v in module._buffers.items() if k not in weights})
    for name, child in module._modules.items():
        inside = {k[len(name) + 1 :]: v for k, v in weights.items() if k.startswith(f"{name}.")}
        twin._modules[name] = None if child is None else twin_of(child, inside)
    if (inner := uncompiled(twin)) is not twin:
        vars(twin)["forward"] = inner.__call__
    set_weights(twin, {name: tensor for name, tensor in weights.items() if "." not in name})
    return twin


def _own_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _counters(module: torch.nn.Module) -> list[Any]:
    """The numbers in which a module could count its calls."""
    numbers = [v for one in module.modules() for v in vars(one).values() if type(v) is int]
    integers = (one for one in module.buffers() if not (one.is_floating_point() or one.is_meta))
    return numbers + [int(one.sum()) for one in integers]


def set_weights(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in weights.items():
        path, _, last = name.rpartition(".")
        owner = module.get_submodule(path)
        (owner._parameters if last in owner._parameters else owner._buffers)[last] = tensor  # type: ignore[assignment]


def result_of(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """The module's result for x. Of several, such as a router's logits too, the first."""
    try:
        with (
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([]),
            _eagerly(),
        ):
            result = module(x.clone())  # it may work in place
    except NotExpressible:
        raise
    except Exception as error:  # the module's own code, which may raise anything
        problem = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise NotExpressible(f"it fails on an array of tokens by width ({problem})") from None
    result = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(result, torch.Tensor):
        raise NotExpressible(f"it returns a {type(result).__name__}, not a tensor")
    if result.is_meta:
        raise NotExpressible("it uses a constant that has no value on the meta device")
    return result


def unbacked_zeros(shape: tuple[int, ...]) -> torch.Tensor:
    """Zeros of any size that take no memory, as long as nothing is written to them."""
    memory = mmap.mmap(-1, 4 * max(prod(shape), 1), mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
    return torch.frombuffer(memory, dtype=torch.float32)[: prod(shape)].view(shape)


class TorchSubject:
    """It reads no weights, so the module may be on the meta device."""

    @torch.inference_mode(False)
    def __init__(self, module: torch.nn.Module) -> None:
        weights, written = weights_of(module), uncompiled(module)
        if type(written).forward is torch.nn.Module.forward:
            raise NeedsMoreInputs("it only holds layers, which the model calls itself")
        if more := required_arguments(written.forward)[1:]:
            raise NeedsMoreInputs(f"it takes more arguments: {', '.join(more)}")
        if len({id(tensor) for tensor in weights.values()}) < len(weights):
            raise NotExpressible("it uses one weight in two places")
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        self._groups, self.shapes = group_experts(shapes), grouped_shapes(shapes)
        matrices = [[n for n in shape if n > 1][-2:] for shape in shapes.values() if len(shape) > 1]
        self.widths = [size for sizes in matrices for size in sizes[::-1]] or [1]
        self._zeros = {name: unbacked_zeros(shape) for name, shape in shapes.items()}
        self._twin = twin_of(module, self._zeros)  # one for all trials, so that any state shows
        self._counters: dict[Hashable, list[Any]] = {}  # after the first call of each kind

    @torch.inference_mode(False)  # in which products arrive as other operators than `_PRODUCTS`
    def run(
        self, x: mx.array, stand_in: StandIn, vectors: Mapping[str, mx.array], training: bool
    ) -> tuple[mx.array, mx.array]:
        given = {
            name: to_torch(array)
            for pattern, vector in vectors.items()
            for name, array in split_experts(pattern, vector).items()
        }
        set_weights(self._twin, weights := self._zeros | given)
        self._twin.train(training)
        with _Intercepting(self, weights, stand_in, set(given)):
            result = result_of(self._twin, to_torch(x))
        counters = _counters(self._twin)
        if self._counters.setdefault((x.shape, training), counters) != counters:
            raise NotExpressible("it keeps state from one call to the next")
        if result.shape[:-1] != x.shape[:-1] and result.shape[:-1] != (prod(x.shape[:-1]),):
            raise NotExpressible("it changes the result of its last layer: it gives other tokens")
        return x.reshape(-1, x.shape[-1]), to_mlx(result.reshape(-1, result.shape[-1]))

    def matrix_of(
        self, name: str, whole: torch.Tensor, view: torch.Tensor
    ) -> tuple[Matrix, int | None]:
        """The matrix that a view of a weight is, as (inputs, outputs), and its expert's number."""
        inputs, outputs = view.shape
        pattern, number = self._groups[name]
        unit_axes = max(whole.ndim - 2, 0) if prod(whole.shape[2:]) == 1 else 0
        count, left_over = divmod(whole.numel(), view.numel())
        index, inside = divmod(int(view.storage_offset()), view.numel())
        is_transposed = not view.T.is_contiguous()
        width = outputs if is_transposed else inputs
        if (
            left_over
            or inside
            or not (view.is_contiguous() or view.T.is_contiguous())
            or whole.shape[whole.ndim - 1 - unit_axes] != width
        ):
            raise NotExpressible(f"it multiplies by a part of {pattern}")
        matrix = Matrix(pattern, inputs, outputs, transposed=is_transposed, unit_axes=unit_axes)
        if number is not None:
            return matrix._replace(experts=self.shapes[pattern][0]), number
        if count > 1 or whole.ndim - unit_axes == 3:
            return matrix._replace(experts=count, is_flat=whole.ndim == 2), index
        return matrix, None

    def grouped(self, name: str) -> str:
        return self._groups[name][0]


class _Intercepting(TorchDispatchMode):
    def __init__(
        self,
        subject: TorchSubject,
        weights: Mapping[str, torch.Tensor],
        stand_in: StandIn,
        with_values: set[str],
    ) -> None:
        super().__init__()
        self._subject, self._weights, self._stand_in = subject, weights, stand_in
        self._names = {t.untyped_storage().data_ptr(): name for name, t in weights.items()}
        self._with_values = with_values

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = [self._name_of(one) for one in args]
        operator, kwargs = func.overloadpacket, kwargs or {}
        if (
            operator in _PRODUCTS
            and any(names)
            and (product := self._product(operator, args, kwargs)) is not None
        ):
            return product
        for name, value in zip(names, args, strict=True) if not func.is_view else ():
            is_matrix = name and sum(size > 1 for size in value.shape) > 1
            if name and (
                name not in self._with_values or (is_matrix and operator not in _OF_BIASES)
            ):
                stored = self._subject.grouped(name)
                raise NotExpressible(f"it computes with {stored}, and does not just multiply by it")
        if operator == aten.cumsum and args[0].ndim > 1:  # no trial may be long enough to show it
            raise NotExpressible(DEPENDENT)
        return func(*args, **kwargs)

    def _name_of(self, value: Any) -> str | None:
        is_tensor = isinstance(value, torch.Tensor) and not value.is_meta and value.numel()
        return self._names.get(value.untyped_storage().data_ptr()) if is_tensor else None

    def _product(self, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if operator == aten.convolution:
            return self._convolution(*args)
        if operator == aten._grouped_mm:
            x, weights, ends = args[0], args[1], kwargs.get("offs", args[2] if args[2:] else None)
            rows = torch.tensor_split(x, ends.tolist())
            parts = [self._times(rows[n], weight, None) for n, weight in enumerate(weights)]
            return torch.cat([*parts, x.new_zeros(len(rows[-1]), weights.shape[-1])])
        bias, (left, right) = args[0] if len(args) == 3 else None, args[-2:]
        if any(value != 1 for value in kwargs.values()) or not (
            self._name_of(left) or self._name_of(right)
        ):
            return None
        if is_flipped := not self._name_of(right):
            left, right = right.mT, left.mT
        is_own_bias = bias is not None and bias.shape == right.shape[-1:] and not is_flipped
        own = bias if is_own_bias else None
        if right.ndim == 2 or right.stride(0) == 0 or len(right) == 1:
            result = self._times(left, right if right.ndim == 2 else right[0], own)
        else:
            result = torch.stack([self._times(x, w, own) for x, w in zip(left, right, strict=True)])
        result = result.mT if is_flipped else result
        return (result if bias is None or is_own_bias else result + bias).contiguous()

    def _convolution(self, x: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any) -> Any:
        stride, padding, _, is_transposed, _, groups = settings
        if prod(weight.shape[2:]) * prod(stride) * groups > 1 or any(padding) or is_transposed:
            raise NotExpressible("it has a convolution that mixes tokens or keeps channels apart")
        if not self._name_of(weight):
            return None
        return self._times(x.movedim(1, -1), weight.flatten(1).T, bias).movedim(-1, 1).contiguous()

    def _times(
        self, x: torch.Tensor, view: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        name = self._name_of(view) or ""
        matrix, expert = self._subject.matrix_of(name, self._weights[name], view)
        if not x.numel():
            return x.new_zeros(*x.shape[:-1], matrix.outputs)
        rows = to_mlx(x.reshape(-1, x.shape[-1]))
        experts = None if expert is None else mx.full(len(rows), expert)
        result = to_torch(self._stand_in(matrix, rows, experts)).reshape(*x.shape[:-1], -1)
        return result if bias is None else result + bias


class TorchModel:
    """A whole PyTorch model, in which to look for FFNs."""

    subject = TorchSubject

    def __init__(self, model: torch.nn.Module) -> None:
        self.root = model
        self.identified: dict[Hashable, Any] = {}  # by trial_key
        self.shapes = {name: tuple(tensor.shape) for name, tensor in weights_of(model).items()}
        self.layers = {
            path: matrix
            for path, module in model.named_modules()
            if (matrix := _as_matrix(path, module))
        }

    @staticmethod
    def trial_key(module: torch.nn.Module) -> Hashable:
        """Equal for modules that differ only in their weights' values, which no trial reads."""
        weights = {id(one) for one in weights_of(module).values()}
        seen: dict[int, int] = {}

        def of(value: Any) -> Hashable:
            if value is None or type(value) in (bool, int, float, str):
                return repr(value)
            if type(value) in (dict, OrderedDict):
                return tuple((of(key), of(item)) for key, item in value.items())
            if type(value) in (list, tuple, set):
                return type(value), *map(of, value)
            if type(value) is partial:
                return partial, of(value.func), of(value.args), of(value.keywords)
            if id(value) in seen:
                return "again", seen[id(value)]
            seen[id(value)] = len(seen)
            if isinstance(value, torch.nn.Module):
                return id(type(value)), of(vars(value))
            return (value.shape, value.dtype) if id(value) in weights else id(value)

        return of(module)

    @staticmethod
    def children(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
        return list(module.named_children())

    @contextmanager
    def watched(
        self, stand_in: Callable[[Matrix, Any, mx.array], mx.array], rows: int
    ) -> Iterator[None]:
        """Meanwhile, each linear layer gives `stand_in` its input and that input's first rows.

        The model runs in float32, with other values for its weights and for what is on meta.
        """

        def forward(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            flat = x.reshape(-1, x.shape[-1])
            result = to_torch(stand_in(matrix, x, to_mlx(flat[:rows])))
            return result[torch.arange(len(flat)) % rows].reshape(*x.shape[:-1], matrix.outputs)

        with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng([]), _eagerly():
            filler = torch.linspace(0.3, 0.7, 2**20, dtype=torch.float32, device="cpu")
            for path, module in self.root.named_modules():
                for place in (module._parameters, module._buffers, vars(module)):
                    undo.callback(_restore, place, dict(place))
                for place in (module._parameters, module._buffers):
                    place |= {
                        name: _for_watching(one, filler)
                        for name, one in place.items()
                        if one is not None
                    }
                vars(module)["training"] = False  # as in `twin_of`
                if path in self.layers:
                    vars(module)["forward"] = partial(forward, self.layers[path])
            yield


def _as_matrix(path: str, module: Any) -> Matrix | None:
    is_transposed = type(module).__name__ == "Conv1D"  # transformers' layer for GPT-2
    if not (is_transposed or type(module).forward is torch.nn.Linear.forward):
        return None
    inputs, outputs = module.weight.shape[:: 1 if is_transposed else -1]
    bias = None if module.bias is None else f"{path}.bias"
    return Matrix(f"{path}.weight", inputs, outputs, bias=bias, transposed=is_transposed)


def _for_watching(tensor: torch.Tensor, filler: torch.Tensor) -> Any:
    if not tensor.is_floating_point():
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.cpu()
    if tensor.is_meta or tensor.ndim > 1 or isinstance(tensor, torch.nn.Parameter):
        # Zeros would hide a step with weights inside an FFN: a PReLU would pass for a ReLU.
        if tensor.numel() <= len(filler):
            return filler[: tensor.numel()].view(tensor.shape)
        return unbacked_zeros(tuple(tensor.shape))
    return tensor.detach().to("cpu", torch.float32, copy=True)


def _restore(place: dict[str, Any], contents: dict[str, Any]) -> None:
    place.clear()
    place.update(contents)
