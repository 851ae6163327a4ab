"""Where a block lies in a checkpoint: a prefix, a layout, and the names of its norms."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from blockforge.errors import BlockforgeError, shown
from blockforge.families.layouts import OWN_LAYOUT, Layout, Slot, all_layouts, bare, joined
from blockforge.spec import BlockSpec, ResidualSpec

_GAMMA_NAMES = {"weight": "gamma", "bias": "beta"}
_ATTENTION = re.compile(r"\w*(attn|attention)\w*")
# Not just any norm: one inside the FFN, such as `ffn_layernorm`, must not be passed over.
_LAYERS_NORM = re.compile(r"(ln|norm|layer_?norm)_?(\d|before|after)|(input|final)_layer_?norm")


class Site(NamedTuple):
    prefix: str  # of the FFN, with no final dot
    layout: Layout
    norms: tuple[str, ...] = ()  # full paths of `norm` and, in a sandwich, `out_norm`
    has_gamma: bool = False  # a norm's tensors are `gamma` and `beta`, as in early BERT checkpoints

    def slots(self, spec: BlockSpec) -> dict[str, Slot]:
        """The place of every key of `spec.tensors()`, under its full name."""
        slots = {}
        for key in spec.tensors():
            if (slot := self.slot(spec, key)) is None:
                what = f"quantized weights ({key})" if key.endswith(".scales") else key
                raise BlockforgeError(f"layout {self.layout.name!r} has no place for {what}")
            slots[key] = slot
        return slots

    def slot(self, spec: BlockSpec, key: str) -> Slot | None:
        if isinstance(spec, ResidualSpec):
            part, _, key = key.partition(".")
            if part != "ffn":
                norm = dict(zip(spec.norm_names, self.norms, strict=False)).get(part)
                tensor = _GAMMA_NAMES[key] if self.has_gamma else key
                return Slot((f"{norm}.{tensor}",)) if norm else None
        slot = self.layout.slot(bare(spec), key)
        start = _start(self.prefix)
        return slot and slot._replace(names=tuple([start + name for name in slot.names]))

    def packed(self, spec: BlockSpec, names: Collection[str]) -> dict[str, str]:
        """The projections that are stored quantized, each with its path in the checkpoint."""
        return {
            path: slot.names[0].removesuffix(".scales")
            for path in spec.projections()
            if (slot := self.slot(spec, f"{path}.scales")) and slot.names[0] in names
        }

    def with_norms(self, norms: tuple[str, ...], names: Collection[str]) -> "Site":
        return self._replace(norms=norms, has_gamma=any(f"{n}.gamma" in names for n in norms))

    def owned(self, names: Iterable[str]) -> list[str]:
        """The names that belong to the block, whether or not its spec has a place for them."""
        start, norms = _start(self.prefix), tuple(map(_start, self.norms))
        near = [name for name in names if name.startswith((start, *norms))]
        children = {name.removeprefix(start).partition(".")[0] for name in near}
        others = [child for child in children if _ATTENTION.fullmatch(child)]
        if others:  # the prefix is a whole layer's, and the FFN has no module of its own
            others += filter(_LAYERS_NORM.fullmatch, children)
        siblings = tuple(_start(start + name) for name in [*others, *self.layout.siblings])
        return [name for name in near if name.startswith(norms) or not name.startswith(siblings)]


def own_site(spec: BlockSpec, prefix: str = "") -> Site:
    """The block under blockforge's own keys."""
    layout = all_layouts()[OWN_LAYOUT]
    if not isinstance(spec, ResidualSpec):
        return Site(prefix, layout)
    return Site(joined(prefix, "ffn"), layout, tuple(joined(prefix, n) for n in spec.norm_names))


def best_sites(spec: BlockSpec, sites: Iterable[Site], names: Collection[str]) -> list[Site]:
    """The sites with the most of the FFN's tensors present, less those that read them alike."""
    ffn = bare(spec)
    ranked: dict[tuple[Slot, ...], tuple[int, Site]] = {}
    for site in sorted(sites, key=lambda site: not has_norms(site.norms, names)):
        if site.layout.holds(ffn):
            slots = tuple(site.slots(ffn).values())
            present = sum(name in names for slot in slots for name in slot.names)
            ranked.setdefault(slots, (present, site))
    most = max((present for present, _ in ranked.values()), default=0)
    return [site for present, site in ranked.values() if present == most > 0]


def has_norms(norms: Iterable[str], names: Collection[str]) -> bool:
    return all(f"{norm}.weight" in names or f"{norm}.gamma" in names for norm in norms)


def is_complete(spec: BlockSpec, site: Site, names: Collection[str]) -> bool:
    return all(name in names for slot in site.slots(bare(spec)).values() for name in slot.names)


def ffn_prefixes(names: Collection[str]) -> list[str]:
    """The prefixes that hold an FFN in any layout, with layers in the order of their numbers."""
    found: set[str] = set()
    settled: tuple[str, ...] = ()
    for name in names:
        if name.startswith(settled):  # as are most names of a large mixture
            continue
        for prefix in _parents(name):
            lasts = _landmarks().get(name.removeprefix(_start(prefix)), ())
            if any(joined(prefix, last) in names for last in lasts):
                found.add(prefix)
                settled = (_start(prefix),)
                break
    outermost = [prefix for prefix in found if not found.intersection(_parents(prefix))]
    return sorted(
        outermost, key=lambda prefix: [p.zfill(9 * p.isdigit()) for p in prefix.split(".")]
    )


@cache
def _landmarks() -> dict[str, set[str]]:
    """The name of a first projection, and those of the last that may go with it."""
    partners: dict[str, set[str]] = {}
    for layout in all_layouts().values():
        for first, second in layout.landmarks():
            partners.setdefault(first, set()).add(second)
    return partners


def nothing_at(spec: BlockSpec, prefix: str, names: Collection[str]) -> BlockforgeError:
    """The error for a prefix that holds none of the block's tensors."""
    wanted = ", ".join(bare(spec).tensors())
    where = f"under the prefix {shown(prefix)}" if prefix else "without a prefix"
    message = f"found none of this {bare(spec).type} block's tensors ({wanted}) {where}"
    others = ffn_prefixes(names)
    if others and prefix not in others:
        return BlockforgeError(f"{message}; the FFN prefixes here are {_listed(others)}")
    if there := sorted(name for name in names if name.startswith(_start(prefix))):
        advice = "check the spec's type, or name the tensors with key_map="
        return BlockforgeError(f"{message}, which has {_listed(there)}; {advice}")
    return BlockforgeError(f"{message}; the checkpoint has {_listed(sorted(names)) or 'nothing'}")


def _listed(names: Sequence[str]) -> str:
    few = [shown(name) for name in (names if len(names) <= 8 else [*names[:4], *names[-3:]])]
    if len(few) < len(names):
        few.insert(4, f"... ({len(names) - len(few)} more)")
    return ", ".join(few)


def _parents(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts))]


def _start(prefix: str) -> str:
    """How the names under a prefix begin."""
    return f"{prefix}." if prefix else ""
