"""What to write instead: the wording for wrong and missing fields and types."""

from collections.abc import Collection
from difflib import get_close_matches
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from blockforge.activations import ACTIVATIONS
from blockforge.errors import shown, suggestion
from blockforge.spec import (
    SPEC_TYPES,
    GatedSpec,
    GroupsSpec,
    MoESpec,
    NormSpec,
    QuantizationSpec,
    ResidualSpec,
)
from blockforge.spec.activations import gated_advice
from blockforge.spec.moe import SCORES
from blockforge.spec.strict_model import INNER_FIELDS, StrictModel

# What config.json files and other libraries call our fields.
_OTHER_NAMES = {
    "inner_dim": "intermediate_size d_ff hidden_dim ffn_dim ffn_hidden_size mlp_dim n_inner width "
    "dim_feedforward hidden_features moe_intermediate_size",
    "dim": "hidden_size d_model n_embd embed_dim model_dim in_features input_dim",
    "dim_out": "out_features output_dim out_dim",
    "mult": "mlp_ratio expansion expansion_factor ratio",
    "activation": "act act_fn hidden_act hidden_activation activation_fn activation_function "
    "gate_activation dense_act_fn",
    "bias": "use_bias mlp_bias",
    "out_bias": "bias_out output_bias",
    "inner_norm": "ffn_sub_norm sub_norm",
    "dropout": "dropout_rate hidden_dropout_prob",
    "dtype": "torch_dtype",
    "type": "kind",
    "num_experts": "experts num_local_experts n_routed_experts moe_num_experts",
    "top_k": "num_experts_per_tok moe_k k",
    "score": "scoring_func",
    "renormalize": "norm_topk_prob",
    "scale": "routed_scaling_factor",
    "shared": "shared_expert shared_experts",
    "eps": "epsilon norm_eps rms_norm_eps layer_norm_eps layer_norm_epsilon",
    "affine": "elementwise_affine",
    "count": "n_group",
}
_OUR_NAME = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}

# The fields that hold a mapping with fields of its own, other than an inner spec.
PARTS: dict[str, type[StrictModel]] = {
    "norm": NormSpec,
    "inner_norm": NormSpec,
    "groups": GroupsSpec,
    "quantization": QuantizationSpec,
}

# Where a field goes that was written one level too high.
_INNER_MODELS: dict[type[StrictModel], dict[str, tuple[type[StrictModel], ...]]] = {
    MoESpec: {"expert": (GatedSpec,)},
    ResidualSpec: {"ffn": (GatedSpec, MoESpec), "norm": (NormSpec,)},
}

_EXAMPLES = {
    "activation": f"a guessed one would be silently wrong, so choose from {', '.join(ACTIVATIONS)}",
    "type": "choose from rms, layer",
    "eps": "copy it from the model's config, such as 1.0e-5",
    "norm": "such as {type: rms, eps: 1.0e-5}",
    "ffn": "a spec or a preset name",
    "expert": "such as {type: gated, activation: silu, inner_dim: 1536}",
    "score": f"choose from {', '.join(SCORES)}",
    "renormalize": "true to divide the chosen scores by their sum, else false",
    "by": "choose from max, top2",
}


def near_spelling(word: Any, names: Collection[str], cutoff: float = 0.8) -> str | None:
    """The name that `word` is, or is a slip of the keyboard for.

    Stricter than `closest`, as we act on the answer: `inner_act` is no slip for `inner_dim`.
    """
    if not isinstance(word, str):
        return None
    return word if word in names else _near_spelling(word[:80], tuple(names), cutoff)


@lru_cache(maxsize=4096)
def _near_spelling(word: str, names: tuple[str, ...], cutoff: float) -> str | None:
    word = normalize("NFKC", word).strip().lower()  # full-width letters look the same
    # One wrong letter in four is still a slip, and so are the right letters in another order.
    near = get_close_matches(word, names, n=1, cutoff=0.75 if len(word) == 4 else cutoff)
    near = near or [name for name in names if sorted(name) == sorted(word)]
    return near[0] if near else None


def field_meant(key: Any, fields: Collection[str]) -> str | None:
    """The field that a key stands for: itself, another library's name for it, or a slip."""
    ours = _OUR_NAME.get(_normalized(key))
    return ours if ours in fields else near_spelling(_normalized(key), fields)


def _normalized(key: Any) -> str:
    return str(key)[:80].strip().lower().replace("-", "_")


def unknown_field(key: Any, value: Any, model: type[StrictModel]) -> tuple[str, str | None]:
    """The message for a key that the model lacks, and the field that was probably meant."""
    start, word = f"no field {shown(key)}", _OUR_NAME.get(_normalized(key), _normalized(key))
    # A field that could not hold this kind of value is not the one that was meant.
    fields = [name for name in model.field_names() if _could_hold(name, value)]
    if word in fields:
        return f"{start}; did you mean {word!r}?", word
    if ":" in word or "=" in word:
        return f"{start}; write `field: value`, with a space after the colon", None
    if word not in model.field_names():
        for home, models in _INNER_MODELS.get(model, {}).items():
            if any(word in inner.field_names() for inner in models):
                return f"{start} here; {word!r} goes inside {home!r}", None
        owners = [name for name, other in SPEC_TYPES.items() if word in other.field_names()]
        if owners and model in SPEC_TYPES.values():
            return f"{start} in this type of spec; {word!r} belongs to {' and '.join(owners)}", None
    if meant := field_meant(key, fields):
        return f"{start}; did you mean {meant!r}?", meant
    return f"{start}; choose from {', '.join(model.field_names())}", None


def _could_hold(field: str, value: Any) -> bool:
    if field in INNER_FIELDS:
        return not isinstance(value, int | float)
    return value is None or isinstance(value, dict) == (field in (*PARTS, "overrides"))


def missing_field(name: str) -> str:
    return f"{name!r} is required" + (f"; {_EXAMPLES[name]}" if name in _EXAMPLES else "")


def unknown_type(word: Any, allowed: tuple[str, ...]) -> str:
    if isinstance(word, str) and word in SPEC_TYPES:
        return f"a {word} spec can't go here; choose from {', '.join(allowed)}"
    return f"no type {shown(word)}; {gated_advice(word) or suggestion(word, allowed)}"
