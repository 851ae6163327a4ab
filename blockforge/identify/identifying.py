"""From a module's behaviour to its spec, and to where its weights are among its parameters.

Names and configs decide nothing: what counts is what the module does.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blockforge.backend import dtype_name, mx
from blockforge.config.parse import parse_spec
from blockforge.errors import SpecError, listed
from blockforge.identify.hidden import Wiring, find_wiring
from blockforge.identify.independence import require_independent_tokens
from blockforge.identify.routing import Parts, find_routing
from blockforge.identify.skips import Skip, bare_difference, find_skip
from blockforge.identify.trials import (
    SCALED_TOKENS,
    Bench,
    Matrix,
    NotExpressible,
    Subject,
    Trial,
    scaled_values,
    varied_values,
)
from blockforge.layouts.names import joined, parent_of
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.spec import ResidualSpec, Spec
from blockforge.spec.base import under

_POINTS = 2**14  # hidden values in a trial
# From 64 rows on, mlx-lm sorts them by expert, and its layers no longer see the input as it came.
_MOST_TOKENS = 30
_UNMERGED = "it has LoRA layers; merge them first, as PEFT's merge_and_unload() does"


class Identified(NamedTuple):
    spec: Spec  # with no dtype or quantization
    tensors: dict[str, StoredTensor]  # by weight key, under the module's own parameter names

    def under(self, path: str) -> "Identified":
        """With the names as they are from a model that has the module at this path."""
        tensors = {
            key: one._replace(names=tuple(joined(path, name) for name in one.names))
            for key, one in self.tensors.items()
        }
        return Identified(self.spec, tensors)

    def without_norms(self) -> "Identified":
        """The FFN inside a residual block. Any other is as it is."""
        if not isinstance(self.spec, ResidualSpec):
            return self
        of_ffn = (key for key in self.tensors if key.startswith("ffn."))
        return Identified(self.spec.ffn, {k.removeprefix("ffn."): self.tensors[k] for k in of_ffn})

    def layer_paths(self) -> tuple[str, ...]:
        """The modules that hold its tensors, starting with its first projection."""
        return tuple(parent_of(name) for one in self.tensors.values() for name in one.names)


def identify(
    subject: Subject, in_training: bool = False, dtype: mx.Dtype = mx.float32
) -> Identified:
    """What a module computes in eval mode and float32. Raises NotExpressible if no spec does.

    With `in_training` or a 16-bit `dtype`, a dense module must compute the same there too. Stacked
    experts that are given their indices come out as the plain or gated spec of one expert.
    """
    bench = Bench(subject)
    try:
        if len({bool(matrix.experts) for matrix in bench.matrices}) > 1 or _raw_routers(bench):
            found = _mixture(bench)
        else:
            found = _dense(bench, in_training, dtype)
        require_independent_tokens(bench)
    except (NotExpressible, SpecError) as error:
        if any(".lora_A." in name for name in subject.shapes):
            raise NotExpressible(_UNMERGED) from None
        reasons = filter(None, [str(error), _leftovers(bench)])
        raise NotExpressible("; ".join(dict.fromkeys(reasons))) from None
    if reason := _leftovers(bench):
        raise NotExpressible(reason)
    return found


def _leftovers(bench: Bench) -> str | None:
    """Such a weight may have no effect yet, like a scale of 1 that training will change."""
    if not (names := bench.unexplained):
        return None
    if all(
        len(shape) == 2 and name.endswith("weight")
        for name, shape in names.items()
        if not name.endswith("bias")
    ) and any(name.endswith("weight") for name in names):
        return (
            f"it does not call each of its layers once: {listed(names, 3)} is never multiplied by"
        )
    return f"it has weights outside its linear layers: {listed(names, 3)}"


def _tokens_for(bench: Bench) -> int:
    widest = max(matrix.inputs for matrix in bench.matrices)
    if any(matrix.experts for matrix in bench.matrices):
        return 2 * min(max(_POINTS // widest // 2, 1), _MOST_TOKENS // 2)
    return 2 * max(_POINTS // widest // 2, 1)


def _varied_trial(bench: Bench, dtype: mx.Dtype = mx.float32, training: bool = False) -> Trial:
    trial = bench.run(_tokens_for(bench), varied_values(dtype), training=training)
    return _with_all_calls(bench, trial)


def _with_all_calls(bench: Bench, trial: Trial) -> Trial:
    if trial.calls.keys() != set(bench.matrices):
        raise NotExpressible("it does not call each of its layers once")
    return trial


def _dense(bench: Bench, in_training: bool, dtype: mx.Dtype) -> Identified:
    if not bench.matrices:
        raise NotExpressible("it multiplies by none of its weights as they are")
    first = _varied_trial(bench)
    wiring = find_wiring(bench, bench.matrices, first.calls)
    skip = find_skip(bench, wiring) if bare_difference(wiring, first) else None
    trials = {
        "for large or tiny values": first,
        "for a single token": _with_all_calls(bench, bench.run(1, varied_values())),
    }
    if not (skip or wiring.norm):  # a norm's squares would overflow
        extreme = bench.run(_tokens_for(bench), varied_values(powers=(-12, 12)))
        trials["for extreme values"] = _with_all_calls(bench, extreme)
    if in_training:
        trials["in training mode"] = _varied_trial(bench, training=True)
    if dtype != mx.float32 and not (skip or wiring.norm):
        trials[f"in {dtype_name(dtype)}"] = _varied_trial(bench, dtype)
    for when, trial in trials.items():
        if not skip and (difference := bare_difference(wiring, trial)):
            raise NotExpressible(f"{difference} {when}")
        if not wiring.explains(trial.calls) or (skip and not skip.explains(wiring, trial)):
            raise NotExpressible(f"it computes something else {when}")
    _check_with_large_norm_weights(bench, wiring, skip)
    _check_with_any_layer_scale(bench, wiring, skip)
    spec, tensors = parse_spec(wiring.fields(bench.biases)), wiring.tensors(bench.biases)
    if skip is None:
        return Identified(spec, tensors)
    residual = ResidualSpec.checked({"type": "residual", "ffn": spec, **skip.fields()})
    return Identified(residual, under("ffn", tensors) | skip.tensors())


def _check_with_large_norm_weights(bench: Bench, wiring: Wiring, skip: Skip | None) -> None:
    """A norm's result is only as large as its weights, so only they can reach a clamp after it."""
    inner, before, after = norms = [
        norm and norm.magnified(1e6)
        for norm in (wiring.norm, skip and skip.before, skip and skip.after)
    ]
    if not (vectors := {k: v for norm in norms if norm for k, v in norm.vectors().items()}):
        return
    trial = _with_all_calls(bench, bench.run(_tokens_for(bench), varied_values(), vectors))
    wiring, skip = wiring._replace(norm=inner), skip and skip._replace(before=before, after=after)
    if not wiring.explains(trial.calls) or (skip and not skip.explains(wiring, trial)):
        raise NotExpressible("it computes something else when its norm's weights are large")


def _check_with_any_layer_scale(bench: Bench, wiring: Wiring, skip: Skip | None) -> None:
    """The other trials have it near 1, but a real one starts tiny and may take either sign."""
    if skip is None or (found := skip.layer_scale) is None:
        return
    for factor in (-1e4, -1e-6, 1e-6, 1e4):
        values = factor * found.values
        trial = bench.run(SCALED_TOKENS, scaled_values(), {found.name: values})
        if not skip._replace(layer_scale=found._replace(values=values)).explains(wiring, trial):
            raise NotExpressible("it computes something else for some values of its layer scale")


def _raw_routers(bench: Bench) -> list[str]:
    """Weights of a router's shape that no stand-in has seen, as when MLX code multiplies by one."""
    shapes = [(one.experts, bench.dim) for one in bench.matrices if one.experts]
    return list(bench.vectors_like(*shapes))


def _mixture(bench: Bench) -> Identified:
    count = max(one.experts for one in bench.matrices)
    bias = next(iter(bench.vectors_like((count,), (1, count))), None)
    bench.explain([bias] if bias else [])  # the routing either uses it or is refused
    calls = _varied_trial(bench).calls
    experts = find_wiring(bench, [one for one in bench.matrices if one.experts], calls)
    error = NotExpressible("it has experts, but no plain router")
    for router, gate, rest in _roles_of_others(bench, count):
        try:
            shared = find_wiring(bench, rest, calls) if rest else None
            return _routed(bench, Parts(experts, router, shared, gate, bias))
        except NotExpressible as reason:
            error = reason
    raise error


def _roles_of_others(
    bench: Bench, count: int
) -> Iterator[tuple[Matrix | str, Matrix | None, Sequence[Matrix]]]:
    """Each choice of a router, with the shared FFN's gate and the shared FFN's matrices."""
    single = [one for one in bench.matrices if not one.experts]
    layers = [one for one in single if (one.inputs, one.outputs) == (bench.dim, count)]
    routers: list[Matrix | str] = [*layers, *_raw_routers(bench)]
    for router in routers:
        gate = next((one for one in single if one.outputs == 1 and one != router), None)
        yield router, gate, [one for one in single if one not in (router, gate)]


def _routed(bench: Bench, parts: Parts) -> Identified:
    experts, router, shared, gate, bias = parts
    biases = bench.biases
    if gate in biases:
        raise NotExpressible("the gate of its shared FFN has a bias")
    fields = {
        "type": "moe",
        "num_experts": experts.output.experts,
        "expert": parse_spec(experts.fields(biases)),
        "shared": shared and parse_spec(shared.fields(biases)),
        "shared_gate": gate is not None,
        "router_bias": router in biases,
    }
    spec = find_routing(bench, parts, fields)
    tensors = under("experts", experts.tensors(biases))
    tensors |= under("shared", shared.tensors(biases) if shared else {})
    if isinstance(router, str):
        tensors["router.weight"] = StoredTensor((router,))
    for path, matrix in {"router": router, "shared_gate": gate}.items():
        if isinstance(matrix, Matrix):
            names = {"weight": matrix.name, "bias": biases.get(matrix)}
            tensors |= {f"{path}.{key}": matrix.stored(n) for key, n in names.items() if n}
    if bias:
        leading_axes = len(bench.subject.shapes[bias]) - 1
        tensors["router.selection_bias"] = StoredTensor((bias,), leading_axes=leading_axes)
    bench.explain([router] if isinstance(router, str) else [])
    return Identified(spec, tensors)
