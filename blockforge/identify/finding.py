"""Finding the FFNs of a whole model, whichever framework it is written in."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from blockforge.backend import mx, nn
from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError
from blockforge.identify.hidden import UNKNOWN, have_ffn_widths, plain_wirings
from blockforge.identify.identifying import Identified, identify
from blockforge.identify.mlx_subject import MLXModel
from blockforge.identify.skips import NO_SKIP
from blockforge.identify.trials import (
    Call,
    Matrix,
    NeedsMoreInputs,
    NotExpressible,
    Subject,
    grouped_shapes,
    varied_values,
)
from blockforge.layouts.names import TensorNames, joined, parent_of, start_of
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.nn.block import Block
from blockforge.nn.residual import Residual
from blockforge.spec.base import Shape

if TYPE_CHECKING:
    from blockforge.identify.torch_subject import TorchModel

WholeModel: TypeAlias = "MLXModel | TorchModel"

# Names only say where to look. They never decide which spec a module has.
FFN_CLASS = re.compile(r"(MLP|FFN|FeedForward|SwitchGLU|ChannelMixing)(Block)?$", re.IGNORECASE)
ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
INLINE = "its projections are called by the layer around them, so it has no module of its own"
SHARED = "it shares a projection with attention"
UNROUTED = "its experts are in no mixture that takes one input and that a spec expresses"
_FFN_NAME = re.compile(r"mlp|ffn|(\b|_)ff(\b|_)|feed_?forward", re.IGNORECASE)
_EXPERTS_NAME = re.compile(r"expert|switch|moe", re.IGNORECASE)
_EXPERT_IN_LIST = re.compile(r"\w*experts\.(expert_)?\d+\.")
_WATCHED_ROWS = 8


class FoundFFN(NamedTuple):
    path: str  # of the module or, for an FFN that is written inline, of the layer that holds it
    identified: Identified | None  # with the names of the parameters from the model's root
    reason: str | None = None  # why there is no spec for it


class _WatchedCall(NamedTuple):
    matrix: Matrix
    call: Call
    shares_input: bool  # with the call before it, as gate and up do


def is_torch_module(value: object) -> bool:
    """It imports nothing: whoever has such a module has imported PyTorch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def _whole_model(model: Any) -> WholeModel:
    if isinstance(model, nn.Module):
        return MLXModel(model)
    if not is_torch_module(model):
        raise BlockforgeError(f"expected an MLX or PyTorch model, not {type(model).__name__}")
    from blockforge.identify.torch_subject import TorchModel

    return TorchModel(model)


def find_ffns(
    model: Any, run: Callable[[], Any] | None = None, everywhere: bool = False
) -> list[FoundFFN]:
    """Each FFN, and each whole mixture, in the model's order.

    A norm and a skip connection are left out, as another model may have them outside the module.
    Those that are written inline in a layer are identified by watching `run()`, a forward pass.
    `everywhere` also tries what is named like attention, or ends at another width than it starts.
    """
    whole = _whole_model(model)
    names = TensorNames(whole.shapes)
    found = list(_modules(whole, names, "", model, everywhere))
    taken = {name for one in found for name in names.under(one.path)}
    inline = {
        layers[-1]: FoundFFN(common_path(layers), None, reason)
        for layers, reason in without_modules(whole.layers, taken)
    }
    if run is not None:
        inline |= _watch(whole, run, taken, everywhere)
    order = {path: index for index, path in enumerate(_paths(whole, "", model))}
    return sorted([*found, *inline.values()], key=lambda one: order.get(one.path, len(order)))


def with_distinct_paths(ffns: list[FoundFFN]) -> list[FoundFFN]:
    """Those that are inline in one layer go by their first projections."""
    counts = Counter(one.path for one in ffns)
    return [
        one._replace(path=one.identified.layer_paths()[0])
        if one.identified and counts[one.path] > 1
        else one
        for one in ffns
    ]


def called_layers(model: Any, run: Callable[[], Any]) -> list[str]:
    """The paths of the linear layers that `run()` calls, in that order."""
    calls = _calls_of(_whole_model(model), run)
    return [one.matrix.name.removesuffix(".weight") for one in calls]


def _paths(whole: WholeModel, path: str, module: Any) -> Iterator[str]:
    yield path
    for name, child in whole.children(module):
        yield from _paths(whole, joined(path, name), child)


def _modules(
    whole: WholeModel, names: TensorNames, path: str, module: Any, everywhere: bool
) -> Iterator[FoundFFN]:
    """The innermost FFNs under a module, but the whole of a mixture."""
    if _is_as_we_built_it(whole, path, module):
        yield _own_block(path, module)
        return
    shapes = _shapes_under(whole, names, path)
    children = [(joined(path, name), child) for name, child in whole.children(module)]
    is_lowest = _is_mixture(shapes) and not any(
        _holds_a_mixture(whole, names, *c) for c in children
    )
    mixture = _identified(whole, path, module) if is_lowest else None
    # A whole layer that holds a router and experts is no FFN.
    if mixture and (mixture.identified or not any(map(ATTENTION.search, shapes))):
        yield mixture
        return
    # Each expert of a list is an FFN too, but that would leave the routing unaccounted for.
    if lists := {name.partition(".")[0] for name in shapes if _EXPERT_IN_LIST.match(name)}:
        yield from (FoundFFN(joined(path, name), None, UNROUTED) for name in sorted(lists))
        starts = tuple(f"{joined(path, name)}." for name in lists)
        children = [one for one in children if not f"{one[0]}.".startswith(starts)]
    inner = [one for child in children for one in _modules(whole, names, *child, everywhere)]
    yield from inner
    if inner or lists:
        return
    if _are_stacked_experts(path, shapes):
        yield FoundFFN(path, None, UNROUTED)
        return
    name = f"{path.rpartition('.')[2]} {type(module).__name__}"
    is_named = FFN_CLASS.search(type(module).__name__) and len(_matrices(shapes)) > 1
    has_shapes = _has_ffn_shapes(shapes, everywhere) and (everywhere or not ATTENTION.search(name))
    if (is_named or has_shapes) and (found := _identified(whole, path, module)):
        # A layer with a norm may do more than its FFN, which then counts as written inline.
        has_norm = any("Norm" in type(child).__name__ for _, child in children)
        if found.identified or _FFN_NAME.search(name) or not (has_norm or ATTENTION.search(name)):
            yield found


def _is_as_we_built_it(whole: WholeModel, path: str, module: Any) -> bool:
    """Whether it is a block whose spec can be trusted: with our code, and ordinary layers."""
    if not isinstance(module, Block) or isinstance(module, Residual):
        return False
    projections = module.requested_spec.projections()
    return type(module).__call__.__module__.startswith("blockforge.") and all(
        one.is_router or joined(path, module.layer_path(role)) in whole.layers
        for role, one in projections.items()
    )


class _WithSkip:
    """A module that has a norm before its FFN, with the skip connection that its caller adds."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self.shapes, self.widths = subject, subject.shapes, subject.widths

    def run(self, *arguments: Any, **options: Any) -> tuple[mx.array, mx.array]:
        x, result = self._subject.run(*arguments, **options)
        return x, x + result if x.shape == result.shape else result


def _identify(subject: Subject) -> Identified:
    try:
        return identify(subject)
    except NotExpressible as reason:
        if NO_SKIP not in str(reason):
            raise
        return identify(_WithSkip(subject))


def _identified(whole: WholeModel, path: str, module: Any) -> FoundFFN | None:
    """None for a module that is no function of one input, as experts without a router are not."""
    if (trial_key := whole.trial_key(module)) not in whole.identified:
        whole.identified[trial_key] = _spec_or_reason(whole, module)
    if not isinstance(found := whole.identified[trial_key], Identified):
        return None if found is None else FoundFFN(path, None, found)
    is_bare_experts = found.spec.type != "moe" and any(
        len(whole.shapes.get(joined(path, one.names[0]), ())) == 3 and not one.unit_axes
        for one in found.tensors.values()
    )
    return None if is_bare_experts else FoundFFN(path, found.under(path))


def _spec_or_reason(whole: WholeModel, module: Any) -> Identified | str | None:
    try:
        found = _identify(whole.subject(module)).without_norms()
    except NeedsMoreInputs:
        return None
    except NotExpressible as reason:
        return str(reason)
    if found.spec.type == "moe" and is_torch_module(module) and _has_capacity(module):
        return "it drops the tokens that are beyond an expert's capacity"
    return found


def _has_capacity(mixture: Any) -> bool:
    """By a name, since a trial may have too few tokens to reach it."""
    return any("capacity" in name for module in mixture.modules() for name in vars(module))


def _own_block(path: str, block: Block) -> FoundFFN:
    try:
        spec = block.spec.replace(dtype=None, quantization=None)
    except BlockforgeError as reason:
        return FoundFFN(path, None, str(reason))
    tensors, layers = {}, [block.layer_path(role) for role in spec.projections()]
    for key in spec.tensors():
        role, _, name = key.rpartition(".")
        layer = block.layer_path(role) if role in spec.projections() else role
        half = int(role.endswith("up_proj")) if layers.count(layer) == 2 else None
        tensors[key] = StoredTensor(
            (f"{layer}.{name}",), half=half, axis=-1 if name == "bias" else -2
        )
    return FoundFFN(path, Identified(spec, tensors).under(path))


def _shapes_under(whole: WholeModel, names: TensorNames, path: str) -> dict[str, Shape]:
    return {name.removeprefix(start_of(path)): whole.shapes[name] for name in names.under(path)}


def _matrices(shapes: dict[str, Shape]) -> list[Shape]:
    """Without the unit axes of a pointwise convolution."""
    return [s[:2] if set(s[2:]) == {1} else s for s in shapes.values() if len(s) > 1]


def _has_ffn_shapes(shapes: dict[str, Shape], any_output: bool = False) -> bool:
    """Two or three matrices that can lead from one width to another and back."""
    matrices = _matrices(shapes)
    if len(matrices) not in (2, 3) or any(len(shape) != 2 for shape in matrices):
        return False
    for step in (1, -1):
        layers = [Matrix("", shape[::step][0], shape[::step][1]) for shape in matrices]
        for *inputs, last in permutations(layers):
            if have_ffn_widths(inputs, last) and (any_output or inputs[0].inputs == last.outputs):
                return True
    return False


def _are_stacked_experts(path: str, shapes: dict[str, Shape]) -> bool:
    stacks = {name: shape for name, shape in shapes.items() if len(shape) == 3 and shape[2] > 1}
    # Attention and recurrent gates have such stacks too, with a matrix for each head.
    is_square = all(shape[1] == shape[2] for shape in stacks.values())
    is_telling = _EXPERTS_NAME.search(path) or not (is_square or ATTENTION.search(path))
    is_one_count = len({shape[0] for shape in stacks.values()}) == 1
    matrices: dict[str, Shape] = {name: shape[1:] for name, shape in stacks.items()}
    return bool(is_telling) and is_one_count and _has_ffn_shapes(matrices)


def _is_mixture(shapes: dict[str, Shape]) -> bool:
    """Whether it has a stack of FFN matrices, and a matrix with a row for each of them."""
    weights = {name: shape for name, shape in shapes.items() if not name.endswith("bias")}
    # Without vectors, or the norms of a list of layers would stack up to a router's shape.
    matrices = _matrices(grouped_shapes({k: s for k, s in weights.items() if len(s) > 1}))
    stacks = [shape for shape in matrices if len(shape) == 3]
    routers = [shape for shape in matrices if len(shape) == 2]
    flat = [
        s
        for s in routers
        if routers.count(s) > 1
        and any(s[0] > r[0] > 1 and s[0] % r[0] == 0 and s[1] == r[1] for r in routers)
    ]
    is_stacked = any(
        count in r and set(r) & set(widths) for count, *widths in stacks for r in routers
    )
    return (2 <= len(stacks) <= 3 and is_stacked) or (len(flat) == 3 and len(matrices) == 4)


def _holds_a_mixture(whole: WholeModel, names: TensorNames, path: str, module: Any) -> bool:
    if isinstance(module, Block):
        return module.requested_spec.ffn_spec.type == "moe"
    if any(_holds_a_mixture(whole, names, joined(path, n), c) for n, c in whole.children(module)):
        return True
    return (
        _is_mixture(_shapes_under(whole, names, path))
        and _identified(whole, path, module) is not None
    )


def without_modules(layers: dict[str, Matrix], taken: set[str]) -> Iterator[tuple[list[str], str]]:
    """The layers of each FFN that has no module of its own, outside `taken`, and why not."""
    free = {path: one for path, one in layers.items() if one.name not in taken}
    yield from ((paths, INLINE) for paths in _inline_layers(free))
    yield from ((paths, SHARED) for paths in _shared_with_attention(free))


def _shared_with_attention(layers: dict[str, Matrix]) -> Iterator[list[str]]:
    """A layer named for an FFN, and one beside it that narrows more than that layer's result."""
    for path, first in layers.items():
        parent, _, name = path.rpartition(".")
        if not _FFN_NAME.search(name):
            continue
        for other, last in layers.items():
            is_narrowing = min(first.outputs, last.inputs) > first.inputs == last.outputs
            is_beside = parent_of(other) == parent
            if is_beside and is_narrowing and not have_ffn_widths([first], last):
                yield [path, other]


def _inline_layers(layers: dict[str, Matrix]) -> Iterator[list[str]]:
    """Neighbouring layers that widen and narrow as an FFN does, outside attention."""
    free = [path for path in layers if not ATTENTION.search(path)]
    used: set[str] = set()
    for size in (3, 2):
        for start in range(len(free) - size + 1):
            paths = free[start : start + size]
            if len({tuple(re.findall(r"\d+(?=\.)", path)) for path in paths}) > 1:
                continue  # they belong to different layers of the model
            for *inputs, last in permutations(paths) if size == 3 else [paths]:
                first, output = layers[inputs[0]], layers[last]
                is_ffn = have_ffn_widths([layers[p] for p in inputs], output)
                if (
                    is_ffn
                    and output.inputs > first.inputs == output.outputs
                    and used.isdisjoint(paths)
                ):
                    used.update(paths)
                    yield [*inputs, last]


def common_path(paths: list[str]) -> str:
    parts = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    common = []
    for names in parts:
        if len(set(names)) > 1:
            break
        common.append(names[0])
    return ".".join(common)


def _calls_of(whole: WholeModel, run: Callable[[], Any]) -> list[_WatchedCall]:
    """Each call of a linear layer, in order."""
    seen: list[_WatchedCall] = []
    values, last_input = varied_values(), None

    def stand_in(matrix: Matrix, x: Any, rows: mx.array) -> mx.array:
        nonlocal last_input
        result = values(matrix, (len(rows), matrix.outputs))
        seen.append(_WatchedCall(matrix, Call(rows, None, result), x is last_input))
        last_input = x
        return result

    with whole.watched(stand_in, _WATCHED_ROWS):
        try:
            run()
        except Exception as error:  # the model's own code, which may raise anything
            raise BlockforgeError(
                f"the forward pass failed: {type(error).__name__}: {error}"
            ) from error
    return seen


def _watch(
    whole: WholeModel, run: Callable[[], Any], taken: set[str], everywhere: bool
) -> dict[str, FoundFFN]:
    """The FFNs among the layers that a forward pass calls in a row, by their last layer."""
    seen = _calls_of(whole, run)
    found: dict[str, FoundFFN] = {}
    for end in range(1, len(seen)):
        start = end - 2 if seen[end - 1].shares_input else end - 1
        calls = {one.matrix: one.call for one in seen[start : end + 1]}
        inputs, output = list(calls)[:-1], seen[end].matrix
        paths = [matrix.name.removesuffix(".weight") for matrix in calls]
        if not inputs or output.name in taken or paths[-1] in found:
            continue
        is_usual = inputs[0].inputs == output.outputs and not any(map(ATTENTION.search, paths))
        if not (have_ffn_widths(inputs, output) and (is_usual or everywhere)):
            continue
        wirings = (one for one in plain_wirings(inputs, output) if one.explains(calls))
        if wiring := next(wirings, None):
            biases = {matrix: matrix.bias for matrix in calls if matrix.bias}
            identified = Identified(parse_spec(wiring.fields(biases)), wiring.tensors(biases))
            found[paths[-1]] = FoundFFN(common_path(paths), identified)
        elif is_usual and output.inputs > output.outputs:
            found[paths[-1]] = FoundFFN(common_path(paths), None, UNKNOWN)
    return found
