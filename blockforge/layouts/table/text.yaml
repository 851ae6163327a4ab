# How checkpoints name and arrange the tensors of an FFN, below its prefix. This file has the language
# models' layouts, and the others in this folder use the same fields.
#
#   in, gate, up, down  the projections; `in` is a plain block's first, and `out` its last where
#                       that is not named like `down`
#   inner_norm          the norm before the last projection, where known models give it a name of their own
#   fused               one tensor that holds gate and up, with `order` and `interleaved`
#   transposed          weights are stored (in, out): all, or those listed
#   flat                the experts' matrices lie one below another in a single matrix
#   suffixes            what follows a projection's name, where that is not `.weight`, `.bias`
#   distinctive         no model uses these names with another order or transposition
#   byte_blocks         packed weights are stored as bytes, 16 to a group
#   siblings            what lies under the same prefix but is no part of the FFN, beyond attention
#   overflows_float16   in float16, these models need `out_dtype: float32`
#   found_under         a pattern: names this common show an FFN only under a prefix that it matches
#   on_request          it is never chosen by the names, unless it names the spec's inner norm

dense:
  blockforge: {in: proj_in, out: proj_out, gate: gate_proj, up: up_proj, down: down_proj}
  llama: {in: up_proj, gate: gate_proj, up: up_proj, down: down_proj, inner_norm: ffn_sub_norm}
  meta: {gate: w1, up: w3, down: w2}
  t5: {in: wi, gate: wi_0, up: wi_1, down: wo, overflows_float16: true}
  megatron: {in: linear_fc1, fused: linear_fc1, down: linear_fc2}
  phi3: {fused: gate_up_proj, down: down_proj}
  bert: {in: intermediate.dense, down: output.dense, siblings: [output.LayerNorm, ln]}
  gpt2: {in: c_fc, down: c_proj, transposed: true}
  gpt-bigcode: {in: c_fc, down: c_proj}
  fc: {in: fc1, down: fc2, inner_norm: ffn_layernorm, siblings: [final_layer_norm]}
  gpt-neox: {in: dense_h_to_4h, down: dense_4h_to_h}
  chatglm: {fused: dense_h_to_4h, down: dense_4h_to_h}
  gptj: {in: fc_in, down: fc_out}
  distilbert: {in: lin1, down: lin2}
  modernbert: {fused: Wi, down: Wo}
  granite: {fused: input_linear, down: output_linear}
  exaone: {gate: c_fc_0, up: c_fc_1, down: c_proj}
  jina: {fused: gated_layers, down: wo, siblings: [layernorm]}
  jina-up-first: {fused: up_gated_layer, order: [up, gate], down: down_layer}
  # The arrangements that `verify` can name. With key_map=, they serve for any names.
  up-first: {fused: gate_up_proj, order: [up, gate], down: down_proj, on_request: true}
  interleaved: {fused: gate_up_proj, interleaved: true, down: down_proj, on_request: true}
  interleaved-up-first:
    {fused: gate_up_proj, order: [up, gate], interleaved: true, down: down_proj, on_request: true}
  transposed:
    {in: up_proj, gate: gate_proj, up: up_proj, down: down_proj, transposed: true, on_request: true}

# How the experts of a mixture are stored: a dense layout at a path, with {expert} for its number
# where each has tensors of its own. Otherwise they are stacked along a first axis.
experts:
  own: {at: experts, like: blockforge}
  separate: {at: "experts.{expert}", like: llama}
  separate-meta: {at: "experts.{expert}", like: meta}
  stacked: {at: experts, like: phi3, in: up_proj, suffixes: {weight: "", bias: _bias}}
  switch: {at: switch_mlp, like: llama}
  switch-fc: {at: switch_mlp, like: fc}
  granite: {like: granite}
  separate-granite:
    {like: granite, fused: "input_linear.experts.{expert}", down: "output_linear.experts.{expert}"}
  split: {at: experts, like: llama}
  split-in-place: {like: llama}
  dbrx:
    at: experts.mlp
    like: meta
    up: v1
    suffixes: {weight: ""}
    transposed: [down]
    flat: true
    distinctive: true
  separate-dbrx: {at: "experts.{expert}", like: meta, up: v1}
  stacked-transposed:
    {at: experts, like: phi3, suffixes: {weight: "", bias: _bias}, transposed: true}
  gpt-oss:
    at: experts
    like: phi3
    suffixes: {weight: "", bias: _bias}
    transposed: true
    interleaved: true
  gpt-oss-mxfp4:
    at: experts
    like: phi3
    suffixes: {weight: _blocks, scales: _scales, bias: _bias}
    interleaved: true
    byte_blocks: true
    distinctive: true

# `forms` lists the variants of a layout. The one named "" has the layout's own name, and the others
# add theirs: qwen-moe, qwen-moe-stacked, qwen-moe-mlx. A form may restate any other field.
moe:
  blockforge:
    router: router
    selection_bias: router.selection_bias
    shared: {at: shared, like: blockforge}
    shared_gate: shared_gate
    forms: {"": {experts: own}}
  qwen-moe:
    router: gate
    shared: {at: shared_expert, like: llama}
    shared_gate: shared_expert_gate
    forms: &usual {"": {experts: separate}, stacked: {experts: stacked}, mlx: {experts: switch}}
  deepseek:
    router: gate
    selection_bias: gate.e_score_correction_bias
    shared: {at: shared_experts, like: llama}
    forms: {<<: *usual, split: {experts: split}}
  deepseek-v4:
    router: gate
    selection_bias: gate.bias
    shared: {at: shared_experts, like: meta}
    forms: {"": {experts: separate-meta}}
  ernie-moe:
    router: gate
    selection_bias: moe_statics.e_score_correction_bias
    selection_bias_is_row: true
    shared: {at: shared_experts, like: llama}
    forms:
      <<: *usual
      stacked: {experts: stacked, selection_bias: gate.moe_statics.e_score_correction_bias}
  mixtral:
    router: gate
    selection_bias: e_score_correction_bias
    forms: {<<: *usual, "": {experts: separate-meta}}
  llama4:
    router: router
    shared: {at: shared_expert, like: llama}
    forms: {"": {experts: stacked-transposed}, separate: {experts: separate}, mlx: {experts: split}}
  gpt-oss:
    router: router
    forms: {"": {experts: gpt-oss}, mxfp4: {experts: gpt-oss-mxfp4}, mlx: {experts: split}}
  qwen-vl-moe:
    router: gate
    forms: {"": {experts: stacked-transposed}, mlx: {experts: switch}}
  exaone-moe:
    router: gate
    selection_bias: e_score_correction_bias
    shared: {at: shared_experts, like: llama}
    forms: *usual
  kimi-linear:
    router: gate
    selection_bias: gate.e_score_correction_bias
    shared: {at: shared_experts, like: llama}
    forms: {<<: *usual, "": {experts: separate-meta}}
  nemotron-moe:
    router: gate
    selection_bias: gate.e_score_correction_bias
    shared: {at: shared_experts, like: llama}
    forms: {<<: *usual, mlx: {experts: switch-fc}}
  afmoe:
    router: router.gate
    selection_bias: expert_bias
    shared: {at: shared_experts, like: llama}
    forms: {<<: *usual, mlx: {experts: split}}
  laguna:
    router: gate
    selection_bias: gate.e_score_correction_bias
    shared: {at: shared_expert, like: llama}
    forms:
      "": {experts: separate, selection_bias: experts.e_score_correction_bias}
      stacked: {experts: stacked, shared: {at: shared_experts, like: llama}}
      mlx: {experts: switch, router: gate.proj}
  lfm2-moe:
    router: gate
    selection_bias: expert_bias
    forms: {<<: *usual, "": {experts: separate-meta}}
  hunyuan:
    router: gate.wg
    shared: {at: shared_mlp, like: llama}
    forms: *usual
  jamba:
    router: router
    forms: *usual
  # Quantizers store Granite's experts one by one, each in its own way.
  granite-moe:
    router: router.layer
    forms:
      "": {experts: granite}
      stacked: {experts: stacked, router: router}
      separate: {experts: separate}
      unstacked: {experts: separate, router: router}
      nested: {experts: separate-granite}
      mlx: {experts: switch}
  # The shared FFN lies beside the experts' module, so the prefix is the layer's.
  granite-shared:
    router: block_sparse_moe.router.layer
    experts_under: block_sparse_moe
    shared: {at: shared_mlp, like: granite}
    siblings: [mamba, input_layernorm, post_attention_layernorm]
    forms:
      "": {experts: granite}
      stacked: {experts: stacked, router: block_sparse_moe.router}
      separate: {experts: separate}
      unstacked: {experts: separate, router: block_sparse_moe.router}
      nested: {experts: separate-granite}
      mlx: {experts: switch}
  # Likewise as released. mlx-lm's form has the usual prefix.
  step:
    router: moe.gate
    selection_bias: moe.router_bias
    experts_under: moe
    shared: {at: share_expert, like: llama}
    siblings: [input_layernorm, post_attention_layernorm]
    forms:
      "": {experts: split-in-place}
      mlx:
        {experts: switch, experts_under: "", router: gate.gate, selection_bias: gate.router_bias}
  dbrx:
    router: router.layer
    forms: {"": {experts: dbrx}, mlx: {experts: separate-dbrx}}
  bailing:
    router: gate
    selection_bias: gate.expert_bias
    shared: {at: shared_experts, like: llama}
    forms: {"": {experts: separate}, mlx: {experts: switch, router: gate.gate_proj}}
  minimax-m3:
    router: gate
    selection_bias: e_score_correction_bias
    shared: {at: shared_experts, like: llama}
    forms:
      "": {experts: separate-meta}
      stacked:
        experts: stacked
        selection_bias: gate.e_score_correction_bias
        shared: {at: shared_experts, like: phi3}
      mlx: {experts: switch}
