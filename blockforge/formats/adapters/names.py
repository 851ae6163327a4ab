"""Finding the base tensors that an adapter's names mean, where the two were written differently."""

import re
from collections.abc import Collection
from typing import NamedTuple

from blockforge.errors import BlockforgeError, listed

# Parts of a path that one library has and another leaves out.
_WRAPPERS = {"base_model", "model", "_orig_mod", "module", "language_model"}
_WRAPPERS |= {"transformer", "diffusion_model"}
_SYNONYMS = dict.fromkeys(("layer", "h", "blk", "block", "blocks"), "layers")
_SYNONYMS |= {"enc": "encoder", "dec": "decoder"}
_SIDE_STACK = re.compile(r"vis(?=ion|ual)|audio|decoder|mtp|text_encoder")

# From what follows a layer's number to one spelling. Attention has none, since Meta and llama.cpp
# also reorder its rows.
_RESPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in {
        r"^ffn_gate_inp\.": "mlp.gate.",
        r"^ffn_(gate|up|down|gate_up)_exps\.": r"mlp.experts.\1_proj.",
        r"^ffn_(gate|up|down)_shexp\.": r"mlp.shared_experts.\1_proj.",
        r"^ffn_(gate|up|down)\.": r"mlp.\1_proj.",
        r"^layer\.\d\.DenseReluDense\.wi_0\.": "mlp.gate_proj.",
        r"^layer\.\d\.DenseReluDense\.wi(_1)?\.": "mlp.up_proj.",
        r"^layer\.\d\.DenseReluDense\.wo\.": "mlp.down_proj.",
        r"^intermediate\.dense\.": "mlp.fc1.",
        r"^output\.dense\.": "mlp.fc2.",
        # Under `mlp`, Qwen and EVA-02 use these three names in other orders.
        r"(^feed_forward|\bexperts\.\d+)\.w1\.": r"\1.gate_proj.",
        r"(^feed_forward|\bexperts\.\d+)\.w3\.": r"\1.up_proj.",
        r"(^feed_forward|\bexperts\.\d+)\.w2\.": r"\1.down_proj.",
        r"^block_sparse_moe\.input_linear\.": "mlp.experts.gate_up_proj.",
        r"^block_sparse_moe\.output_linear\.": "mlp.experts.down_proj.",
        r"^(block_sparse_moe|feed_forward)\.": "mlp.",
        r"^mlp\.router(\.layer)?\.": "mlp.gate.",
        r"\.switch_mlp\.fc1\.": ".experts.up_proj.",
        r"\.switch_mlp\.fc2\.": ".experts.down_proj.",
        r"\.switch_mlp\.": ".experts.",
        r"\.shared_expert\.": ".shared_experts.",
        r"^(ffn|(?:audio_)?ff)\.(0|proj_in)\.": r"\1.net.0.proj.",
        r"^(ffn|(?:audio_)?ff)\.(2|proj_out)\.": r"\1.net.2.",
    }.items()
]
_NUMBERED = re.compile(r"((?:[^.]*\.)*?)(\d+)\.(.*)", re.DOTALL)
_PROJECTION = re.compile(
    r"(.*?)(?:(?<=experts)\.(\d+))?\.(gate_up|gate|up|down)_proj(?:\.weight|_blocks)?"
)
_FFN = re.compile(r"mlp|ffn|\bff\b|feed_?forward", re.IGNORECASE)
_ATTENTION = re.compile(r"(attn|attention)(?![^.]*norm)", re.IGNORECASE)
_AROUND_THE_LAYERS = re.compile(r"embed|wte|wpe|lm_head|score|classifier|pooler|adaln|patchify")


def is_outside_ffn(name: str) -> bool:
    """True only where the name leaves no doubt: attention, embeddings and heads."""
    if _FFN.search(name):
        return False
    if numbered := _NUMBERED.fullmatch(name):
        return bool(_ATTENTION.search(numbered[3]))
    return bool(_AROUND_THE_LAYERS.search(name) or _ATTENTION.search(name))


def is_in_a_layer(name: str) -> bool:
    return bool(_NUMBERED.fullmatch(name))


def may_hold_gate_too(name: str, names: Collection[str]) -> bool:
    """GGUF calls a fused gate and up `ffn_up`."""
    return name.endswith(".ffn_up.weight") and name.replace("ffn_up", "ffn_gate") not in names


class Place(NamedTuple):
    """Which of an FFN's matrices a tensor holds."""

    module: str
    expert: int | None = None  # None for all of them, or where there are none
    role: str | None = None  # gate, up, down, or gate_up for both

    @property
    def is_experts(self) -> bool:
        return self.module.endswith("experts") and not self.module.endswith("shared_experts")

    def overlaps(self, other: "Place") -> bool:
        roles = {self.role, other.role}
        is_same_expert = self.expert == other.expert or None in (self.expert, other.expert)
        return is_same_expert and (len(roles) == 1 or ("gate_up" in roles and "down" not in roles))


class _Path(NamedTuple):
    stack: frozenset[str]  # the words before the layer's number
    number: str  # of the layer. Outside the layers, the tensor's name and its module's
    rest: str


def _split(name: str) -> _Path:
    if numbered := _NUMBERED.fullmatch(name):
        words, number, rest = numbered[1].split(".")[:-1], numbered[2], numbered[3]
    else:
        parts = name.split(".")
        words, number, rest = parts[:-2], ".".join(parts[-2:]), ""
    stack = frozenset(_SYNONYMS.get(word, word) for word in words if word not in _WRAPPERS)
    return _Path(stack, number, rest)


def _respelled(rest: str) -> str:
    for pattern, spelling in _RESPELLINGS:
        rest = pattern.sub(spelling, rest)
    return rest


def place_of(name: str) -> Place:
    rest = _respelled(_split(name).rest)
    if not (found := _PROJECTION.fullmatch(rest)):
        return Place(rest)
    return Place(found[1], int(found[2]) if found[2] else None, found[3])


class _Layer:
    """One layer's tensors, which are looked at only if the adapter changes that layer."""

    def __init__(self, names: list[str]) -> None:
        self.by_rest: dict[str, list[str]] = {}
        self.by_spelling: dict[str, list[str]] = {}
        self.by_module: dict[str, dict[int | None, dict[str, Place]]] = {}
        for name in names:
            rest, place = _split(name).rest, place_of(name)
            self.by_rest.setdefault(rest, []).append(name)
            self.by_spelling.setdefault(_respelled(rest), []).append(name)
            if place.role:
                experts = self.by_module.setdefault(place.module, {})
                experts.setdefault(place.expert, {})[name] = place
            if may_hold_gate_too(name, names):
                self.by_spelling["mlp.gate_up_proj.weight"] = [name]


class BaseNames:
    def __init__(self, names: Collection[str]) -> None:
        self._names: dict[str, dict[frozenset[str], list[str]]] = {}  # by number, then stack
        self._layers: dict[tuple[frozenset[str], str], _Layer] = {}
        self._stacks: set[frozenset[str]] = set()
        self._taken_by: dict[tuple[frozenset[str], str], frozenset[str]] = {}
        for name in names:
            stack, number, rest = _split(name)
            self._names.setdefault(number, {}).setdefault(stack, []).append(name)
            if rest:
                self._stacks.add(stack)

    def same_as(self, name: str) -> str | None:
        """The base's name for this very tensor."""
        layer, rest = self._layer_of(name), _split(name).rest
        found = layer.by_rest.get(rest) or layer.by_spelling.get(_respelled(rest), [])
        if len(found) > 1 and name not in found:
            raise BlockforgeError(f"{listed([name])} could be any of {listed(found)}")
        return name if name in found else next(iter(found), None)

    def overlapping(self, name: str) -> list[str]:
        """The base's weights that hold these matrices, fused or apart, stacked or one by one."""
        if same := self.same_as(name):
            return [same]
        place = place_of(name)
        experts = self._layer_of(name).by_module.get(place.module, {}) if place.role else {}
        numbers = experts if place.expert is None else (place.expert, None)
        places = (pair for number in numbers for pair in experts.get(number, {}).items())
        found = {other: where for other, where in places if where.overlaps(place)}
        roles = {where.role for where in found.values()}
        is_whole = roles in ({place.role}, {"gate_up"}, {"gate", "up"})
        return list(found) if is_whole else []

    def projections_beside(self, name: str) -> dict[str, Place]:
        """The base's weights in the same FFN, or of all the experts of the same mixture."""
        experts = self._layer_of(name).by_module.get(place_of(name).module, {})
        return {other: place for some in experts.values() for other, place in some.items()}

    def experts_beside(self, name: str) -> list[str]:
        """All of the base's tensors for the routed experts in this name's layer."""
        spellings = self._layer_of(name).by_spelling.items()
        return [one for rest, some in spellings if ".experts." in rest for one in some]

    def _layer_of(self, name: str) -> _Layer:
        stack, number, rest = _split(name)
        stacks = self._names.get(number, {})
        nearest = _nearest(stack, self._stacks if rest else stacks)
        if len(nearest) > 1:
            rivals = sorted(stacks[one][0] for one in nearest if one in stacks)
            raise BlockforgeError(f"{listed([name])} could be for any stack: {listed(rivals)}")
        key = nearest[0] if nearest else stack, number
        if self._taken_by.setdefault(key, stack) != stack:
            raise BlockforgeError(f"{listed([name])} is for a stack that the checkpoint lacks")
        if key not in self._layers:
            self._layers[key] = _Layer(stacks.get(key[0], []))
        return self._layers[key]


def _nearest(stack: frozenset[str], choices: Collection[frozenset[str]]) -> list[frozenset[str]]:
    """The stacks whose path is this one's with the fewest words added or left out."""
    if stack in choices:
        return [stack]

    def sides(words: frozenset[str]) -> set[str]:
        return set(_SIDE_STACK.findall(" ".join(words)))

    # A tower's adapter must not land on the language model, where the tower is not stored.
    near = [one for one in choices if stack < one or (one < stack and sides(one) == sides(stack))]
    fewest = min((len(one ^ stack) for one in near), default=0)
    return [one for one in near if len(one ^ stack) == fewest]
