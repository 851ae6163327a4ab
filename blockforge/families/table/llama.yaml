# Decoders whose checkpoints are named like LLaMA's. README.md explains the fields.

llama:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: gated, inner_dim: =intermediate_size, activation: =hidden_act, bias: =mlp_bias}
  residual: {norm: {type: rms, eps: =rms_norm_eps}}
  block: layers.{layer}
  module: mlp
  norms: [post_attention_layernorm]
  layout: llama
  defaults: {num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 11008, hidden_act: silu,
    mlp_bias: false, rms_norm_eps: 1.0e-6}
# Mistral's params.json states the width. It comes before Meta's, whose fields it has too.
mistral-params:
  like: meta-params
  recognise: [[dim, n_layers, head_dim, hidden_dim, n_kv_heads]]
  ffn: {inner_dim: =hidden_dim}
  sparse: {if: =moe is not None, layout: mixtral}
  moe:
    num_experts: =get(moe, 'num_experts', None)
    top_k: =get(moe, 'num_experts_per_tok', None)
    expert: {}
    score: softmax
    renormalize: true
  when: {=hidden_dim is not None: null, =moe_args or moe: null}
  default_stack: text
  stacks:
    text: {}
    vision:
      layers: =get(vision_encoder, 'num_hidden_layers', 0)
      dim: =get(vision_encoder, 'hidden_size', None)
      ffn: {inner_dim: "=get(vision_encoder, 'intermediate_size', None)"}
      residual: {norm: {eps: 1.0e-5}}
      block: vision_encoder.transformer.layers.{layer}
      sparse: null
  defaults: {vision_encoder: null}
meta-params:
  like: llama
  recognise: [[dim, multiple_of], [dim, n_layers, n_heads]]
  layers: =n_layers
  dim: =dim
  ffn:
    inner_dim: =round_up(int(8 * dim // 3 * (ffn_dim_multiplier or 1)), multiple_of)
    activation: silu
    bias: false
  residual: {norm: {eps: =norm_eps}}
  module: feed_forward
  norms: [ffn_norm]
  layout: meta
  when:
    =hidden_dim is not None: {refuse: "this params.json is neither Meta's nor Mistral's"}
    =moe_args or moe: {refuse: "this params.json describes experts; use config.json"}
  defaults: {dim: 4096, n_layers: 32, multiple_of: 256, ffn_dim_multiplier: null, norm_eps: 1.0e-5,
    hidden_dim: null, moe_args: null, moe: null}
bitnet:
  like: llama
  ffn: {bias: false, inner_norm: {type: rms, eps: =rms_norm_eps}}
  when:
    =get(quantization_config, 'quant_method', None) == 'bitnet':
      refuse: its layers round their weights and their inputs on each call, and no block does
  defaults: {num_hidden_layers: 30, hidden_size: 2560, intermediate_size: 6912, hidden_act: relu2,
    rms_norm_eps: 1.0e-5, quantization_config: null}
cwm:
  like: llama
  defaults: {num_hidden_layers: 64, hidden_size: 6144, intermediate_size: 21504,
    rms_norm_eps: 1.0e-5}
eurobert:
  like: llama
  defaults: {num_hidden_layers: 12, hidden_size: 768, intermediate_size: 3072, rms_norm_eps: 1.0e-5}
helium:
  like: llama
  defaults: {num_hidden_layers: 24, hidden_size: 2560, intermediate_size: 7040,
    rms_norm_eps: 1.0e-8}
internlm3:
  like: llama
  defaults: {num_hidden_layers: 48, intermediate_size: 10240, rms_norm_eps: 1.0e-5}
  aliases: {mlp_bias: bias}
iquestcoder:
  like: llama
  defaults: {num_hidden_layers: 80, hidden_size: 5120, intermediate_size: 27648,
    rms_norm_eps: 1.0e-5}
nemotron-nas:
  like: llama
  classes: [DeciLM]
  ffn:
    inner_dim: >-
      =round_up(int(2 * round(block_configs[layer]['ffn']['ffn_mult'], 6) * hidden_size / 3), 256)
  when:
    =get(block_configs[layer]['ffn'], 'no_op', False): {has_ffn: false}
    =get(block_configs[layer]['ffn'], 'replace_with_linear', False):
      refuse: this layer has a single linear layer in its place
  defaults: {num_hidden_layers: 80, hidden_size: 8192, rms_norm_eps: 1.0e-5, block_configs: null}
seed_oss:
  like: llama
  defaults: {num_hidden_layers: 64, intermediate_size: 27648}
smollm3:
  like: llama
  defaults: {num_hidden_layers: 36, hidden_size: 2048}
ultrabert:
  like: llama
  roots: {ultrabert: {}}
ernie4_5:
  like: llama
  ffn: {bias: =use_bias}
  defaults: {num_hidden_layers: 18, hidden_size: 1024, intermediate_size: 3072, use_bias: false,
    rms_norm_eps: 1.0e-5}
exaone:
  like: llama
  roots: {transformer: {block: "h.{layer}", norms: [ln_2], layout: exaone}}
  defaults: {intermediate_size: 14336, rms_norm_eps: 1.0e-5}
  aliases: {num_hidden_layers: num_layers, hidden_act: activation_function,
    rms_norm_eps: layer_norm_epsilon}
bamba:
  like: llama
  module: feed_forward
  norms: [pre_ff_layernorm]
  defaults: {intermediate_size: 14336, rms_norm_eps: 1.0e-5}
falcon_h1:
  like: bamba
  when:
    =mlp_multipliers not in [None, [1, 1]]: {refuse: it scales the gate and the output}
  defaults: {mlp_multipliers: null}
  ignores: {mlp_expansion_factor: intermediate_size gives the width,
    mamba_use_mlp: every layer has an FFN}
granite:
  like: llama
  residual: {scale: =residual_multiplier}
  defaults: {residual_multiplier: 1.0}
granite_swa:
  like: granite
  defaults: {num_hidden_layers: 24, hidden_size: 2560, intermediate_size: 8192,
    rms_norm_eps: 1.0e-5}
hyperclovax:
  like: granite
  when:
    =use_post_norm:
      residual: {placement: sandwich}
      norms: [post_attention_layernorm, post_norm2]
  defaults: {use_post_norm: true}
minicpm3:
  like: llama
  residual: {scale: =1 if scale_depth is None else scale_depth / num_hidden_layers ** 0.5}
  defaults: {num_hidden_layers: 62, hidden_size: 2560, intermediate_size: 6400,
    rms_norm_eps: 1.0e-5, scale_depth: 1.4}

# No biases, whatever the config says.
qwen2:
  like: llama
  ffn: {bias: false}
  defaults: {intermediate_size: 22016}
mistral:
  like: qwen2
  # As in consolidated.safetensors.
  other_names: [{module: feed_forward, norms: [ffn_norm], layout: meta}]
  defaults: {intermediate_size: 14336}
diffllama:
  like: qwen2
  defaults: {num_hidden_layers: 16, hidden_size: 2048, intermediate_size: 8192,
    rms_norm_eps: 1.0e-5}
hunyuan_v1_dense:
  like: qwen2
  classes: [HunYuanDenseV1]
  defaults: {intermediate_size: 11008, rms_norm_eps: 1.0e-5}
ministral: {like: mistral}
ministral3:
  like: mistral
  defaults: {num_hidden_layers: 34, rms_norm_eps: 1.0e-5}
mimo: {like: qwen2}
qwen2_vl_text:
  like: qwen2
  defaults: {num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 29568,
    rms_norm_eps: 1.0e-5}
qwen2_5_vl_text:
  like: qwen2
  defaults: {num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 29568,
    rms_norm_eps: 1.0e-5}
qwen3:
  like: qwen2
  defaults: {intermediate_size: 22016}
qwen3_vl_text:
  like: qwen2
  defaults: {intermediate_size: 22016}
youtu:
  like: qwen2
  defaults: {hidden_size: 2048, intermediate_size: 6144}
qwen3_5_text:
  like: qwen2
  residual: {norm: {offset: 1}}
  offset_stored_with_conv: linear_attn.conv1d.weight
  defaults: {intermediate_size: 12288}
cohere:
  like: qwen2
  no_residual: attention runs in parallel with the FFN
  defaults: {num_hidden_layers: 40, hidden_size: 8192, intermediate_size: 22528}
cohere2: {like: cohere}
stablelm:
  like: qwen2
  residual: {norm: {type: layer, eps: =layer_norm_eps}}
  when:
    =use_parallel_residual: {no_residual: attention runs in parallel with the FFN}
  defaults: {hidden_size: 2560, intermediate_size: 6912, layer_norm_eps: 1.0e-5,
    use_parallel_residual: false}
olmo:
  like: qwen2
  residual: {norm: {type: layer, eps: 1.0e-5, affine: false}}
  defaults: {intermediate_size: 11008}
olmo2:
  like: qwen2
  residual: {placement: output}
  norms: [post_feedforward_layernorm]
  defaults: {intermediate_size: 11008, rms_norm_eps: 1.0e-5}
olmo3: {like: olmo2}
exaone4:
  like: olmo2
  defaults: {intermediate_size: 16384}
olmo_hybrid:
  like: olmo2
  when:
    ? =layer_types[layer] == 'linear_attention' if layer_types
      else layer % 4 != 3 and (num_hidden_layers > 3 or layer < num_hidden_layers - 1)
    :
      residual: {placement: pre}
      norms: [post_attention_layernorm]
      old_norms: [feedforward_layer_norm]
  defaults: {hidden_size: 3840, rms_norm_eps: 1.0e-6, layer_types: null}
lfm2:
  like: qwen2
  ffn: {activation: silu}
  residual: {norm: {eps: =norm_eps}}
  module: feed_forward
  norms: [ffn_norm]
  layout: meta
  when:
    =block_auto_adjust_ff_dim:
      ffn: {inner_dim: =2 * intermediate_size // 3}
    =block_auto_adjust_ff_dim and block_ffn_dim_multiplier is not None:
      ffn:
        inner_dim: >-
          =round_up(int(2 * intermediate_size // 3 * block_ffn_dim_multiplier), block_multiple_of)
  aliases: {intermediate_size: block_ff_dim}
  defaults: {hidden_size: 2560, intermediate_size: 12288, norm_eps: 1.0e-5,
    block_auto_adjust_ff_dim: true, block_ffn_dim_multiplier: 1.0, block_multiple_of: 256}

# Gate and up in one tensor.
phi3:
  like: qwen2
  layout: phi3
  defaults: {hidden_size: 3072, intermediate_size: 8192, rms_norm_eps: 1.0e-5}
glm:
  like: phi3
  defaults: {num_hidden_layers: 40, hidden_size: 4096, intermediate_size: 13696,
    rms_norm_eps: 1.5625e-7}
glm4:
  like: phi3
  residual: {placement: sandwich}
  norms: [post_attention_layernorm, post_mlp_layernorm]
  defaults: {num_hidden_layers: 40, hidden_size: 4096, intermediate_size: 13696,
    rms_norm_eps: 1.5625e-7}
# ChatGLM2, ChatGLM3 and GLM-4, as their own code names them.
chatglm:
  like: llama
  layers: =num_layers
  ffn: {inner_dim: =ffn_hidden_size, activation: silu, bias: =add_bias_linear}
  residual: {norm: {eps: =layernorm_epsilon}}
  block: encoder.layers.{layer}
  layout: chatglm
  when:
    =not rmsnorm: {residual: {norm: {type: layer}}}
    =apply_residual_connection_post_layernorm: {no_residual: the skip starts after the norm}
    =inner_hidden_size is not None: {refuse: "this is the first ChatGLM, whose code is another"}
  ignores: {post_layer_norm: it is the norm after the last layer}
  defaults: {num_layers: 28, ffn_hidden_size: 13696, add_bias_linear: false, rmsnorm: true,
    layernorm_epsilon: 1.0e-5, apply_residual_connection_post_layernorm: false,
    inner_hidden_size: null}

gemma:
  like: qwen2
  # The released configs say `gelu`, but the models were trained with the tanh form.
  ffn: {activation: ='gelu_tanh' if hidden_act == 'gelu' else hidden_act}
  residual: {norm: {offset: 1}}
  defaults: {num_hidden_layers: 28, hidden_size: 3072, intermediate_size: 24576,
    hidden_act: gelu_pytorch_tanh}
vaultgemma:
  like: gemma
  ffn: {activation: =hidden_activation}
  norms: [pre_feedforward_layernorm]
  defaults: {num_hidden_layers: 26, hidden_size: 2304, intermediate_size: 9216,
    hidden_activation: gelu_pytorch_tanh}
gemma2:
  like: vaultgemma
  residual: {placement: sandwich}
  norms: [pre_feedforward_layernorm, post_feedforward_layernorm]
gemma3_text: {like: gemma2}
gemma3n_text:
  like: gemma2
  ffn: {inner_dim: "=at_layer(intermediate_size, layer)"}
  residual: {norm: {offset: 0}}
  when:
    ? =activation_sparsity_pattern[layer] > 0 if activation_sparsity_pattern
      else num_hidden_layers > 10 and layer < 10
    : {refuse: this layer keeps only the largest of its gate's values}
  defaults: {num_hidden_layers: 35, hidden_size: 2048, intermediate_size: 16384,
    activation_sparsity_pattern: null}
gemma4_text:
  like: gemma2
  residual: {norm: {offset: 0}}
  when:
    =use_double_wide_mlp and layer >= num_hidden_layers - num_kv_shared_layers:
      ffn: {inner_dim: =2 * intermediate_size}
    =enable_moe_block:
      refuse: its router, its experts and its dense FFN each have norms of their own
  defaults: {num_hidden_layers: 30, use_double_wide_mlp: false, num_kv_shared_layers: 0,
    enable_moe_block: false}
  ignores: {num_experts: &unused only enable_moe_block gives it an effect, top_k_experts: *unused,
    moe_intermediate_size: *unused, expert_intermediate_size: *unused}
gemma4_unified_text: {like: gemma4_text}
muse_glimmer_text:
  like: gemma2
  when:
    =post_norm_eps != rms_norm_eps: {no_residual: its two norms differ in eps}
  defaults: {num_hidden_layers: 52, hidden_size: 6656, intermediate_size: 19968,
    hidden_activation: silu, rms_norm_eps: 1.0e-5, post_norm_eps: 1.0e-8}
recurrent_gemma:
  like: vaultgemma
  ffn: {inner_dim: =intermediate_size // 2, bias: true}
  module: mlp_block
  norms: [channel_pre_norm]
  defaults: {hidden_size: 2560, intermediate_size: 7680}

# Plain blocks.
arcee:
  like: llama
  ffn: {type: plain}
  defaults: {hidden_size: 2560, intermediate_size: 18432, hidden_act: relu2, rms_norm_eps: 1.0e-5}
jais2:
  like: arcee
  residual: {norm: {type: layer, eps: =layer_norm_eps}}
  defaults: {hidden_size: 3328, intermediate_size: 26624, mlp_bias: true, layer_norm_eps: 1.0e-5}
nemotron:
  like: arcee
  residual: {norm: {type: layer, eps: =norm_eps, offset: 1}}
  defaults: {hidden_size: 6144, intermediate_size: 24576, norm_eps: 1.0e-5}
nanochat:
  like: arcee
  ffn: {bias: false}
  residual: {norm: {affine: false}}
  layout: fc
  roots: {transformer: {block: "h.{layer}", layout: gpt-bigcode}}
  defaults: {num_hidden_layers: 12, hidden_size: 768, intermediate_size: 8192, rms_norm_eps: 1.0e-6}
starcoder2:
  like: arcee
  ffn: {bias: =use_bias}
  residual: {norm: {type: layer, eps: =norm_epsilon}}
  layout: gpt-bigcode
  defaults: {num_hidden_layers: 30, hidden_size: 3072, intermediate_size: 12288,
    hidden_act: gelu_pytorch_tanh, use_bias: true, norm_epsilon: 1.0e-5}
  ignores: {activation_function: "the released configs keep it from StarCoder, beside hidden_act"}
persimmon:
  like: jais2
  ffn: {bias: true}
  layout: gpt-neox
  defaults: {num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 16384}
gpt_neox:
  like: persimmon
  roots: {gpt_neox: {}, model: {block: "h.{layer}"}}
  when:
    =use_parallel_residual: {no_residual: attention runs in parallel with the FFN}
  defaults: {num_hidden_layers: 44, hidden_size: 6144, intermediate_size: 24576, hidden_act: gelu,
    use_parallel_residual: true}
phi:
  like: persimmon
  layout: fc
  no_residual: attention runs in parallel with the FFN
  defaults: {num_hidden_layers: 24, hidden_size: 2048, intermediate_size: 8192,
    hidden_act: gelu_new}
