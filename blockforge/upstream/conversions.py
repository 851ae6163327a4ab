"""Which stored tensors each parameter of a PyTorch model is loaded from.

transformers renames, stacks, fuses and transposes tensors as it loads them. Its own functions say
which names go to which parameter, and the steps on the way are undone here, one by one.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from blockforge.errors import BlockforgeError, listed
from blockforge.layouts.names import TensorNames, start_of
from blockforge.layouts.prefixes import wrapper_prefixes
from blockforge.layouts.stored_tensor import StoredTensor

ShapeOf = Callable[[str], tuple[int, ...]]


class _Origin(NamedTuple):
    converter: Any  # None if the tensor is only renamed
    names: dict[str | None, list[str]]  # by the converter's source pattern
    part: int  # which of the converter's results the parameter is


class Conversions:
    def __init__(self, model: Any, names: Iterable[str], shape_of: ShapeOf) -> None:
        self._state, self._shape_of = model.state_dict(keep_vars=True), shape_of
        stored = TensorNames(set(names))
        own = wrapper_prefixes(TensorNames(self._state))  # a model may have a `module` itself
        start = start_of([at for at in wrapper_prefixes(stored) if at not in own[1:]][-1])
        names = [name.removeprefix(start) for name in stored.under(start[:-1])]
        if _is_from_transformers(model):
            self._origins = _origins_by_transformers(model, names, self._state)
        else:
            self._origins = {n: _Origin(None, {None: [n]}, 0) for n in names if n in self._state}
        for origin in self._origins.values() if start else ():
            for source, some in origin.names.items():
                origin.names[source] = [n if n in stored else start + n for n in some]
        # The stored names that upstream loads into some parameter or buffer.
        self.used = {n for one in self._origins.values() for ns in one.names.values() for n in ns}
        self._tied = {id(self._state[name]): name for name in self._origins if name in self._state}

    def names_of(self, parameter: str) -> list[str]:
        """The stored names of a parameter. Empty if the checkpoint lacks it."""
        origin = self._origin(parameter)
        return [name for names in origin.names.values() for name in names] if origin else []

    def stored(self, tensor: StoredTensor) -> StoredTensor:
        """A tensor of a block as the checkpoint has it, from how the model's parameters do."""
        parts = [self._stored(tensor._replace(names=(name,))) for name in tensor.names]
        if len({one._replace(names=()) for one in parts}) > 1:
            raise BlockforgeError(f"the experts {listed(tensor.names)} are not stored alike")
        return parts[0]._replace(names=tuple(name for one in parts for name in one.names))

    def _origin(self, parameter: str) -> _Origin | None:
        # Of parameters that are tied, a checkpoint holds only one.
        tied = self._tied.get(id(self._state.get(parameter)), parameter)
        return self._origins.get(parameter) or self._origins.get(tied)

    def _stored(self, tensor: StoredTensor) -> StoredTensor:
        parameter = tensor.names[0]
        if (origin := self._origin(parameter)) is None:
            raise BlockforgeError(f"no stored tensor is loaded into upstream's {parameter}")
        sources = origin.converter.source_patterns if origin.converter else [None]
        shape, source = tuple(self._state[parameter].shape), 0
        undone: StoredTensor | None = tensor
        for step in reversed(origin.converter.operations if origin.converter else []):
            if type(step).__name__ == "Concatenate" and undone and undone.half is not None:
                source = undone.half
            # With `check_dims`, a tensor that has the parameter's shape already is left as it is.
            is_skipped = getattr(step, "check_dims", False) and all(
                self._shape_of(name) == shape for name in self.names_of(parameter)
            )
            if undone and not is_skipped:
                undone = _before(step, undone, len(shape), origin)
        names = origin.names.get(sources[min(source, len(sources) - 1)], [])
        is_stacked = bool(undone and undone.per_expert and not tensor.per_expert)
        if undone is None or len(names) != (shape[0] if is_stacked else 1):
            steps = origin.converter.operations if origin.converter else []
            how = f" by {', '.join(type(step).__name__ for step in steps)}" if steps else ""
            raise BlockforgeError(
                f"upstream makes {parameter} from {listed(self.names_of(parameter), 3)}{how}, "
                "which no layout describes"
            )
        return undone._replace(names=tuple(names))


def _before(step: Any, tensor: StoredTensor, ndim: int, origin: _Origin) -> StoredTensor | None:
    """How a block's tensor lies in a step's input, given how it lies in the output."""
    kind, is_half = type(step).__name__, tensor.half is not None
    if tensor.per_expert or tensor.flat or tensor.leading_axes:
        return None
    if kind == "MergeModulelist":
        return tensor._replace(per_expert=True) if step.dim == 0 else None
    if kind == "Transpose":
        is_of_matrix = tensor.axis == -2 and {step.dim0 % ndim, step.dim1 % ndim} == {
            ndim - 2,
            ndim - 1,
        }
        return tensor._replace(transposed=not tensor.transposed) if is_of_matrix else None
    outputs = (-1 if tensor.transposed else tensor.axis) % ndim
    if not hasattr(step, "dim") or step.dim % ndim != outputs or tensor.interleaved:
        return None
    if kind in ("Chunk", "Split") and not is_half and len(origin.converter.target_patterns) == 2:
        return tensor._replace(half=origin.part)
    if kind == "Concatenate" and is_half and len(origin.converter.source_patterns) == 2:
        return tensor._replace(half=None)
    if kind == "Interleave" and is_half and not step.inverse:
        return tensor._replace(interleaved=True)
    return None


def _is_from_transformers(model: Any) -> bool:
    return any(one.__name__ == "PreTrainedModel" for one in type(model).__mro__)


def as_saved(model: Any) -> dict[str, Any]:
    """The model's tensors as `save_pretrained` would name and arrange them."""
    if not _is_from_transformers(model):
        return dict(model.state_dict())
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, model.state_dict()))


def _origins_by_transformers(
    model: Any, names: Iterable[str], state: Mapping[str, Any]
) -> dict[str, _Origin]:
    """The same decisions as in its `convert_and_load_state_dict_in_model`, on names alone."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    mapping, root = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [one for one in mapping if isinstance(one, WeightRenaming)]
    converters = [one for one in mapping if isinstance(one, WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    origins: dict[str, _Origin] = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, root, state)
        if target not in state and name in state:
            target, pattern = rename_source_key(name, [], [], root, state)
        if target not in state:
            continue
        converter = by_pattern[pattern] if pattern else None
        results = converter.target_patterns if converter else [""]
        for part, result in enumerate(results):
            parameter = target.replace(results[0], result)
            if part == 0 or parameter != target:
                origin = origins.setdefault(parameter, _Origin(converter, {}, part))
                origin.names.setdefault(pattern, []).append(name)
    return origins
