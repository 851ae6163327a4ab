"""What to write instead: the wording for wrong and missing fields and types."""

from typing import Any

from blockforge.errors import closest, shown, suggestion
from blockforge.spec import SPEC_TYPES, GatedSpec, MoESpec, NormSpec, ResidualSpec
from blockforge.spec.activations import ACTIVATIONS, gated_advice
from blockforge.spec.model import Model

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
    "dropout": "dropout_rate hidden_dropout_prob",
    "dtype": "torch_dtype",
    "type": "kind",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts",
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

# Where a field goes that was written one level too high.
_HOMES: dict[type[Model], dict[str, tuple[type[Model], ...]]] = {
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
    "score": "choose from softmax, sigmoid",
    "renormalize": "true to divide the chosen scores by their sum, else false",
    "by": "choose from max, top2",
}


def unknown_field(key: Any, model: type[Model]) -> tuple[str, str | None]:
    """The message for a key that the model lacks, and the field that was probably meant."""
    fields, word = model.field_names(), str(key)[:80].strip().lower()
    word = _OUR_NAME.get(word, word)
    start = f"no field {shown(key)}"
    if word in fields:
        return f"{start}; did you mean {word!r}?", word
    if ":" in word or "=" in word:
        return f"{start}; write `field: value`, with a space after the colon", None
    for home, models in _HOMES.get(model, {}).items():
        if any(word in inner.field_names() for inner in models):
            return f"{start} here; {word!r} goes inside {home!r}", None
    owners = [name for name, other in SPEC_TYPES.items() if word in other.field_names()]
    if owners and model in SPEC_TYPES.values():
        return f"{start} in this type of spec; {word!r} belongs to {' and '.join(owners)}", None
    return f"{start}; {suggestion(word, fields)}", closest(word, fields)


def missing_field(name: str) -> str:
    return f"{name!r} is required" + (f"; {_EXAMPLES[name]}" if name in _EXAMPLES else "")


def unknown_type(word: Any, allowed: tuple[str, ...]) -> str:
    if isinstance(word, str) and word in SPEC_TYPES:
        return f"a {word} spec can't go here; choose from {', '.join(allowed)}"
    return f"no type {shown(word)}; {gated_advice(word) or suggestion(word, allowed)}"
