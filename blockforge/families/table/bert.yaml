# Encoders.

bert:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =intermediate_size, activation: =hidden_act, bias: true}
  residual: {placement: post, norm: {type: layer, eps: =layer_norm_eps}}
  block: encoder.layer.{layer}
  module: ""
  norms: [output.LayerNorm]
  layout: bert
  roots: {bert: {}}
  classes: [ColBERT, HF_ColBERT, Contriever]
  family_by_class: {JinaBertModel: jina_bert, JinaBertForMaskedLM: jina_bert,
    JinaBertForSequenceClassification: jina_bert}
  defaults: {num_hidden_layers: 12, hidden_size: 768, intermediate_size: 3072, hidden_act: gelu,
    layer_norm_eps: 1.0e-12}
# Jina's code comes in two versions, which differ in the names and the order of the fused halves.
jina_bert:
  like: bert
  ffn:
    type: gated
    activation: ='relu' if feed_forward_type == 'reglu' else 'gelu'
    bias: false
    out_bias: true
  module: mlp
  norms: [mlp.layernorm]
  old_norms: [layer_norm_2]
  layout: [jina, jina-up-first]
  when:
    =feed_forward_type != 'geglu' and feed_forward_type != 'reglu':
      refuse: without a gate, the two versions of Jina's code compute different blocks
  defaults: {feed_forward_type: original}
  ignores: {hidden_act: a gated block takes its activation from feed_forward_type}
big_bird:
  like: bert
  defaults: {hidden_act: gelu_new}
  ignores: {use_bias: it is attention's}
roberta:
  like: bert
  roots: {roberta: {}}
camembert: {like: roberta}
xlm-roberta: {like: roberta}
deberta:
  like: bert
  roots: {deberta: {}}
  defaults: {layer_norm_eps: 1.0e-7}
deberta-v2:
  like: deberta
  defaults: {num_hidden_layers: 24, hidden_size: 1536, intermediate_size: 6144}
electra:
  like: bert
  roots: {electra: {}}
  defaults: {hidden_size: 256, intermediate_size: 1024}
ernie:
  like: bert
  roots: {ernie: {}}
  when:
    ? =rms_norm_eps is not None or moe_num_experts is not None
    : {refuse: "this is a training config of ERNIE 4.5, not of the encoder called `ernie`"}
  defaults: {rms_norm_eps: null, moe_num_experts: null}
longformer:
  like: bert
  roots: {longformer: {}}
mpnet:
  like: bert
  roots: {mpnet: {}}
rembert:
  like: bert
  roots: {rembert: {}}
  defaults: {num_hidden_layers: 32, hidden_size: 1152, intermediate_size: 4608}
roformer:
  like: bert
  roots: {roformer: {}}
megatron-bert:
  like: bert
  residual: {placement: pre}
  norms: [ln]
  defaults: {num_hidden_layers: 24, hidden_size: 1024, intermediate_size: 4096}
distilbert:
  layers: =n_layers
  dim: =dim
  ffn: {type: plain, inner_dim: =hidden_dim, activation: =activation, bias: true}
  residual: {placement: post, norm: {type: layer, eps: 1.0e-12}}
  block: transformer.layer.{layer}
  module: ffn
  norms: [output_layer_norm]
  layout: distilbert
  roots: {distilbert: {}}
  defaults: {n_layers: 6, dim: 768, hidden_dim: 3072, activation: gelu}
  aliases: {n_layers: num_hidden_layers, dim: hidden_size}
modernbert:
  like: llama
  ffn: {activation: =hidden_activation}
  residual: {norm: {type: layer, eps: =norm_eps, bias: =norm_bias}}
  norms: [mlp_norm]
  layout: modernbert
  defaults: {num_hidden_layers: 22, hidden_size: 768, intermediate_size: 1152,
    hidden_activation: gelu, norm_eps: 1.0e-5, norm_bias: false}
modernbert-decoder: {like: modernbert}
