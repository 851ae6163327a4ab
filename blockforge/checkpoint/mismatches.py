"""Every way in which stored names, shapes and dtypes differ from those that a spec needs."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from blockforge.errors import BlockforgeError, KeyPath, Problem, SpecError, listed
from blockforge.formats.quantized.settings import FORMAT_ADVICE
from blockforge.layouts.location import Location, is_inner_norm
from blockforge.layouts.names import TensorNames
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.sources.headers import FLOATS, Entry
from blockforge.sources.tensors import Tensors
from blockforge.spec import Spec, Tensor

LAYOUT_RULE = "checkpoint-layout"

_SPEC_FIELDS = {"ffn": "ffn", "experts": "expert", "shared": "shared", "norm": "norm"}
_SPEC_FIELDS |= {"inner_norm": "inner_norm"}


class CheckpointError(SpecError):
    """A checkpoint that doesn't fit a spec. Each message names the file."""

    def __str__(self) -> str:
        return "\n".join(problem.message for problem in self.problems)


@contextmanager
def errors_about(label: str) -> Iterator[None]:
    """Put a file's name in front of errors from code that doesn't know it."""
    try:
        yield
    except BlockforgeError as error:
        raise CheckpointError(Problem((), LAYOUT_RULE, f"{label}: {error}")) from None


def find_mismatches(
    spec: Spec,
    location: Location,
    tensors: Mapping[str, StoredTensor],
    checkpoint: Tensors,
    names: TensorNames,
) -> list[Problem]:
    """Opens only the shards that hold these tensors."""
    found: dict[object, Problem] = {}
    for key, tensor in spec.tensors().items():
        kinds: dict[object, str] = {}  # hundreds of experts are alike
        for name in filter(checkpoint.names.__contains__, tensors[key].names):
            kinds.setdefault(checkpoint.entry(name)[:2], name)
        for name in kinds.values():
            for problem in _misfits(spec, key, tensor, tensors[key], checkpoint.entry(name)):
                where = f"{checkpoint.label_of(name)}: {listed([name])}"
                # Report only one of the experts, and only one half of a fused tensor.
                found.setdefault(
                    (tensors[key].names, problem.rule),
                    problem._replace(message=f"{where} {problem.message}"),
                )
    unlisted = checkpoint.unlisted()
    claimed = location.claimed_names(spec, TensorNames([*names, *unlisted]) if unlisted else names)
    return [*found.values(), *_name_problems(tensors, claimed, checkpoint.names, checkpoint.label)]


def _name_problems(
    tensors: Mapping[str, StoredTensor], claimed: list[str], names: Collection[str], label: str
) -> Iterator[Problem]:
    keys = {name: key for key, stored in tensors.items() for name in stored.names}
    if missing := [name for name in keys if name not in names]:
        path, advice = _part_of(keys[missing[0]]), ""
        if all(keys[name].endswith(".bias") for name in missing):
            path, advice = (*path, "bias"), "; if the model has no bias there, set it to false"
            if all(keys[name].endswith(("proj_out.bias", "down_proj.bias")) for name in missing):
                advice = "; if the last projection has no bias, set `out_bias: false`"
        elif all(is_inner_norm(keys[name]) for name in missing):
            advice = "; if the model has another name for its inner norm, give it in key_map="
        yield Problem(path, "missing-tensor", f"{label}: missing {listed(missing)}{advice}")
    if extra := [name for name in claimed if name not in keys]:
        advice = ""
        if all(name.endswith(".bias") for name in extra):
            advice = "; if the model has a bias there, set it to true, or set `out_bias`"
        message = f"{label}: the block has no place for {listed(extra)}{advice}"
        yield Problem((), "extra-tensor", message)


def _misfits(
    spec: Spec, key: str, tensor: Tensor, stored: StoredTensor, entry: Entry
) -> Iterator[Problem]:
    if cause := _dtype_misfit("uint8" if stored.byte_blocks else tensor.dtype, entry.dtype):
        yield Problem((), "tensor-dtype", cause)
    elif entry.shape != (shape := stored.stored_shape(tensor.shape)):
        cause = f"has shape {entry.shape}, but the block's {key} needs {shape}"
        if entry.shape == (*shape[:-2], *shape[:-3:-1]):
            cause += "; if it is stored transposed, name its layout, or use `transposed`"
        yield Problem(_field_behind(spec, key, shape, entry.shape), "tensor-shape", cause)


def _dtype_misfit(wanted: str | None, stored: str) -> str | None:
    if wanted not in (None, *FLOATS):
        return None if stored == wanted else f"is {stored}, but this quantization has {wanted}"
    if stored in FLOATS:
        return None
    if stored.startswith("F"):
        return f"is {stored}, which is not read; {FORMAT_ADVICE}"
    return f"is {stored}, not floats, and no scale beside it decodes it; {FORMAT_ADVICE}"


def _part_of(key: str) -> KeyPath:
    """The path in the spec to the part that has this weight."""
    return tuple(_SPEC_FIELDS[part] for part in key.split(".") if part in _SPEC_FIELDS)


def _field_behind(spec: Spec, key: str, wanted: tuple[int, ...], found: tuple[int, ...]) -> KeyPath:
    """The field that most likely gives a wrong size, for a diagnostic to point at."""
    wrong = {size for size, other in zip(wanted, found, strict=False) if size != other}
    return (
        ("dim",) if spec.dim in wrong else (*_part_of(key.partition("inner_norm")[0]), "inner_dim")
    )
