"""From a model's config to the spec of one layer's FFN, and to where its weights lie."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import find_family
from blockforge.families.layers import ModelLayer, ShapeOf, layers_of
from blockforge.families.quantization import stored_packings
from blockforge.families.sites import Site, best_sites, nothing_at
from blockforge.spec import ResidualSpec, Spec


class Imported(NamedTuple):
    """One layer's block, as a config describes it."""

    spec: Spec
    layers: int
    config: Mapping[str, Any]
    layer: ModelLayer

    @property
    def family(self) -> str:
        return str(self.layer.entry["name"])

    @property
    def stacks(self) -> list[str]:
        """The model's stacks of layers, the default first. Empty where it has only one."""
        return list(self.layer.entry.get("stacks", ()))

    def locate(self, names: Collection[str], shape_of: ShapeOf) -> tuple[Spec, Site]:
        """Where the block lies among a checkpoint's names, and its spec as it is stored there."""
        spec, candidates = self.spec, list(self.layer.sites())
        found = best_sites(spec, candidates, names)
        if not found:
            raise nothing_at(spec, candidates[0].prefix, names)
        if len(prefixes := {site.prefix for site in found}) > 1:
            raise BlockforgeError(
                f"the layer is stored more than once ({', '.join(sorted(prefixes))}); "
                "choose one with load_weights and prefix="
            )
        is_residual = isinstance(spec, ResidualSpec)
        site = found[0].with_norms(found[0].norms if is_residual else (), names)
        is_offset_stored = is_residual and self.layer.has_offset_stored(names, shape_of)
        if is_offset_stored is None:
            raise BlockforgeError(
                "cannot tell whether mlx-lm has added 1 to the norm's weight, because no "
                f"{self.layer.entry['offset_stored_with_conv']} shows it; give the whole "
                "checkpoint, or write the spec with the right `norm.offset` and use load_weights"
            )
        if is_offset_stored:
            spec = spec.replace(norm={"offset": 0})
        return spec.with_packings(stored_packings(spec, site, names, self.config)), site


def import_block(
    config: Mapping[str, Any],
    layer: int | None = None,
    stack: str | None = None,
    residual: bool = False,
) -> Imported:
    """The block of one layer. `layer` may be left out where all layers are alike."""
    layers = layers_of(*find_family(config), stack)
    count = len(layers)
    if layer is None:
        _require_alike(layers, residual)
    elif isinstance(layer, bool) or not isinstance(layer, Integral) or layer not in range(count):
        raise BlockforgeError(
            f"no layer {shown(layer)}: this model has {count}, numbered 0 to {count - 1}"
        )
    chosen = layers[layer or 0]
    return Imported(chosen.spec(residual), count, config, chosen)


def _require_alike(layers: list[ModelLayer], residual: bool) -> None:
    kinds: dict[Spec | str, list[int]] = {}
    for layer in layers:
        try:
            kinds.setdefault(layer.spec(residual), []).append(layer.number)
        except BlockforgeError as error:
            kinds.setdefault(str(error), []).append(layer.number)
    # Where every layer is refused, the first one's reason says more than a list of layers.
    if len(kinds) > 1 and not all(isinstance(kind, str) for kind in kinds):
        parts = [f"{_numbers(numbers)}: {_summary(kind)}" for kind, numbers in kinds.items()]
        raise BlockforgeError(
            f"the layers differ ({'; '.join(parts[:4])}); choose one with --layer or layer="
        )


def _numbers(numbers: list[int]) -> str:
    few = numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]
    return ", ".join(map(str, few))


def _summary(kind: Spec | str) -> str:
    if isinstance(kind, str):
        return "not supported"
    if isinstance(kind, ResidualSpec):
        return f"{_summary(kind.ffn)}, {kind.placement} norm"
    return "moe" if kind.type == "moe" else f"{kind.type}, {kind.inner_dim} wide"
