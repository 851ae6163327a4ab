"""The table against upstream's source: no field that an FFN, router, norm or layer reads is missed.

When this fails after an upgrade, read how the new field is used. Then make the entry read it, add
it to field_names.yaml under the property that it states, or list it as having no bearing.
"""

import ast
import inspect
import re
from functools import cache
from pathlib import Path
from textwrap import dedent

import diffusers
import mlx_lm
import pytest
import transformers
from mlx_lm.utils import MODEL_REMAPPING
from transformers.models.auto import configuration_auto, modeling_auto

from blockforge.families.catalog import all_families, find_family
from blockforge.families.model_classes import foreign_classes
from blockforge.families.unread_fields import bearing_of, fields_read_by

OF_THE_BLOCK = re.compile(
    r"(MLP|Mlp|FeedForward|FFN?|Mo[eE]|Experts?|Router|Gate|Gating|GLU|Dense|Intermediate"
    r"|(?<!Self)Output|Norm\w*|Layer|Block)$"
)
OF_OTHER_PARTS = re.compile("Vision|Audio|Mamba|Recurrent(Gemma)?RecurrentBlock|ModelOutput|Conv")
NO_BEARING = re.compile(
    "|".join(
        [
            r".*(dropout|pdrop|jitter).*|chunk_size_feed_forward",  # training, and memory
            # Attention and what stands in for it, and which layers have which.
            r".*(attention|attn|_heads?|head_dim|rope|sliding_window|kda|ssm).*|multi_query",
            r"is_decoder|layer_types|layers_block_type|layer_group_size|position_embedding_type",
            r"qk_norm|qk_layernorm|added_kv_proj_dim",
            r"time_embed_dim|zero_cond_t",  # they go into a modulation, which is the caller's
            # Gemma 3n and 4 mix these into the stream outside the FFN's block.
            r"altup_\w+|laurel_rank|hidden_size_per_layer_input",
            # Properties of the config class, made from fields that the table reads.
            r"kv_sharing_modes|layers_num_experts|limit_after_act|is_moe|use_moe",
            r"per_layer_config",  # its overrides are judged like any other field
            r"ffn|no_op|replace_with_linear",  # read from Nemotron-NAS's `block_configs`
            r"vocab_size",
            # Vision and speech: training, positions, and the parts before and after the layers.
            r"drop_path_rate|layerdrop|use_relative_position_bias|patch_size|.*bucket.*",
            r"adapter_\w+|tdnn_\w+|output_hidden_size|sscp_\w+|projector_\w+|pixel_shuffle_ratio",
        ]
    )
)
FAMILIES = {name: family for name, family in all_families().items() if "ffn" in family}


@cache
def fields_read_in(path, tower):
    found = set()
    for definition in ast.parse(path.read_text(encoding="utf-8")).body:
        name = definition.name if isinstance(definition, ast.ClassDef) else ""
        is_in_part = tower in name if tower else not OF_OTHER_PARTS.search(name)
        if OF_THE_BLOCK.search(name) and is_in_part:
            for node in ast.walk(definition):
                match node:
                    case ast.Attribute(owner, field, ast.Load()) | ast.Call(
                        ast.Name("getattr" | "hasattr"), [owner, ast.Constant(field), *_]
                    ) if getattr(owner, "id", getattr(owner, "attr", "")).endswith(
                        ("config", "args")
                    ):
                        found.add(field)
    return found


def fields_passed_to_blocks(model_class):
    """A diffusers model hands its config to its blocks as arguments."""
    calls = [
        node
        for node in ast.walk(ast.parse(dedent(inspect.getsource(model_class.__init__))))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Block")
    ]
    nodes = [node for call in calls for node in ast.walk(call)]
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    return names & set(inspect.signature(model_class.__init__).parameters) - {"self"}


def upstream_fields(name):
    if hasattr(diffusers, name):
        return fields_passed_to_blocks(getattr(diffusers, name))
    module = configuration_auto.model_type_to_module_name(name)
    files = [Path(transformers.__file__).parent / "models" / module / f"modeling_{module}.py"]
    for one in (name, name.removesuffix("_text")):
        files.append(
            Path(mlx_lm.__file__).parent / "models" / f"{MODEL_REMAPPING.get(one, one)}.py"
        )
    tower = next((word for word in ("Vision", "Audio") if word.lower() in name), None)
    return {field for file in files if file.exists() for field in fields_read_in(file, tower)}


def test_every_field_that_upstream_reads_is_accounted_for():
    missed = {}
    for name, family in FAMILIES.items():
        known = {*fields_read_by(family), *family.get("ignores", ())}
        for field in upstream_fields(name):
            is_nested = any(path.endswith(f".{field}") for path in known)
            is_compared_with_spec = bearing_of(field)[1] is not None
            if not (
                field in known or is_nested or is_compared_with_spec or NO_BEARING.fullmatch(field)
            ):
                missed.setdefault(field, []).append(name)
    assert missed == {}


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("kimi_linear", "moe_router_activation_func"),  # mlx-lm alone
        ("qwen3_5_moe_text", "shared_expert_intermediate_size"),
        ("granite", "residual_multiplier"),
        ("bert", "layer_norm_eps"),
        ("t5", "dense_act_fn"),
        ("LTX2VideoTransformer3DModel", "activation_fn"),
    ],
)
def test_the_search_finds_fields(name, field):
    assert field in upstream_fields(name)


def test_no_class_that_transformers_has_for_a_family_counts_as_another_model():
    unknown = set()
    for table, classes in vars(modeling_auto).items():
        for name in set(classes) & set(all_families()) if table.endswith("_MAPPING_NAMES") else ():
            names = [classes[name]] if isinstance(classes[name], str) else list(classes[name])
            config = {"model_type": name, "text_config": {"a": 1}, "architectures": names}
            unknown |= {one.name for one in foreign_classes(*find_family(config)) if not one.family}
    assert {name for name in unknown if "Vision" not in name} == set()
