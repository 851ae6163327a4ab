"""An FFN as a spec and arrays, whichever model it comes from."""

from typing import NamedTuple, Self

from blockforge.auditing.fingerprints import fingerprints
from blockforge.auditing.weights import HeldWeight
from blockforge.backend import mx, tree_unflatten
from blockforge.factory import build
from blockforge.layouts.names import parent_of
from blockforge.nn.block import Block
from blockforge.spec import MoESpec, Packing, Spec
from blockforge.verification.capture import Floats


class Contents(NamedTuple):
    spec: Spec  # without dtype and quantization
    weights: dict[str, HeldWeight]  # by weight key

    @classmethod
    def of(cls, block: Block) -> Self:
        spec, arrays = block.spec, block.weights()
        packings, floats = spec.packings(), spec.replace(dtype=None, quantization=None)
        weights = {key: HeldWeight((arrays[key],)) for key in floats.tensors()}
        for path, packing in packings.items():
            layer = {key.removeprefix(f"{path}."): array for key, array in arrays.items()}
            weights[f"{path}.weight"] = HeldWeight.of(layer, packing)
        return cls(floats, weights)

    def block(self) -> Block:
        arrays: dict[str, mx.array] = {}
        packings: dict[str, Packing] = {}
        for key, weight in self.weights.items():
            path = parent_of(key)
            arrays |= zip((key, f"{path}.scales", f"{path}.biases"), weight.arrays, strict=False)
            packings |= {path: weight.packing} if weight.packing else {}
        block = build(self.spec.with_packings(packings))
        block.update(tree_unflatten(block.as_parameters(arrays)))
        block.eval()
        return block

    @property
    def is_mixture(self) -> bool:
        return isinstance(self.spec, MoESpec)

    def fingerprints(self) -> Floats:
        """A router is left out: it is small enough to look like another by chance."""
        paths = [path for path, one in self.spec.projections().items() if not one.is_router]
        return fingerprints(self.weights[f"{path}.weight"] for path in paths)

    def shared(self) -> "Contents | None":
        """A mixture's shared expert, if it is simply added, as an FFN beside the mixture can be."""
        if not isinstance(self.spec, MoESpec) or not self.spec.shared or self.spec.shared_gate:
            return None
        keys = self.spec.shared.tensors()
        return Contents(self.spec.shared, {key: self.weights[f"shared.{key}"] for key in keys})

    def routed(self) -> "Contents":
        """A mixture without its shared expert."""
        spec = self.spec.replace(shared=None)
        return Contents(spec, {key: self.weights[key] for key in spec.tensors()})

    def with_shared(self, shared: "Contents") -> "Contents":
        weights = {f"shared.{key}": weight for key, weight in shared.weights.items()}
        return Contents(self.spec.replace(shared=shared.spec.to_dict()), self.weights | weights)
