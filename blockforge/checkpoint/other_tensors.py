"""What `sanitize` returns for the tensors that belong to no block."""

from blockforge.backend import mx, nn, parameters_of
from blockforge.checkpoint.arrays import kept_codes
from blockforge.errors import BlockforgeError, listed
from blockforge.layouts.names import joined, parent_of
from blockforge.nn.layers import packed, packing_of
from blockforge.sources.tensors import Tensors


def other_tensors(model: nn.Module, checkpoint: Tensors, used: set[str]) -> dict[str, mx.array]:
    """Each is as it is stored, unless the model or MLX can take it only decoded."""
    parameters, layers = parameters_of(model), dict(model.named_modules())
    names = [name for name in checkpoint.names if name not in used]
    dropped: set[str] = set()

    def arrays_for(name: str) -> dict[str, mx.array]:
        stored = checkpoint.as_stored(name)
        if stored and (name not in parameters or stored.keys() <= parameters.keys()):
            return stored
        if (entry := checkpoint.entry(name)).dtype.startswith("F"):
            raise BlockforgeError(
                f"{checkpoint.label_of(name)}: {listed([name])} is {entry.dtype}, which MLX lacks"
            )
        if not (encoding := checkpoint.encoding_of(name)):
            return {name: checkpoint.tensor(name)}
        path, bias = parent_of(name), joined(parent_of(name), "bias")
        is_spare = encoding.may_have_zero_bias and name in parameters and bias not in parameters
        if is_spare and bias in checkpoint.names and not checkpoint.tensor(bias).any():
            dropped.add(bias)
        if not (packing := packing_of(layers[path]) if path in layers else None):
            return {name: checkpoint.tensor(name)}
        if encoding.allows(packing) and encoding.is_exact():
            parts, dtype = kept_codes(encoding, packing.group_size), getattr(mx, entry.dtype)
            parts |= {n: one.astype(dtype) for n, one in parts.items() if one.dtype == mx.float32}
        else:
            parts = packed(checkpoint.tensor(name), packing)
        return {joined(path, part): array for part, array in parts.items()}

    # File by file, since only so many stay open.
    found = {name: arrays_for(name) for name in sorted(names, key=checkpoint.label_of)}
    kept = {key: one for name in names if name not in dropped for key, one in found[name].items()}
    return kept | checkpoint.unused_scales(parameters.keys() - kept.keys())
