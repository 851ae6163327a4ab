# llama.cpp's names in a GGUF file. The FFN has no module of its own, so its prefix is the layer's:
# blk.0, or enc.blk.0. text.yaml explains the fields.

dense:
  gguf:
    in: ffn_up
    gate: ffn_gate
    up: ffn_up
    down: ffn_down
    inner_norm: ffn_sub_norm
    siblings: &siblings [ffn_norm, post_ffw_norm, layer_output_norm, layer_output_scale, nextn,
      indexer, shortconv, inp_gate, proj, post_norm, laurel_l, laurel_r, laurel_post_norm,
      altup_correct_coef, altup_correct_scale, altup_predict_coef, altup_router, altup_router_norm,
      ssm_a, ssm_alpha, ssm_b_norm, ssm_ba, ssm_beta, ssm_beta_alpha, ssm_c_norm, ssm_conv1d,
      ssm_conv1d_k, ssm_conv1d_q, ssm_conv1d_v, ssm_d, ssm_dt, ssm_dt_norm, ssm_f_a, ssm_f_b, ssm_g,
      ssm_g_a, ssm_g_b, ssm_in, ssm_norm, ssm_out, ssm_x]
  # The tensor's name doesn't show that it holds the gate too, nor which half that is.
  gguf-gate-in-up: {fused: ffn_up, down: ffn_down, siblings: *siblings, on_request: true}
  gguf-t5: {in: ffn_up, gate: ffn_gate, up: ffn_up, down: ffn_down, siblings: [ffn_norm],
    overflows_float16: true, on_request: true}

experts:
  gguf: {like: gguf, in: ffn_up_exps, gate: ffn_gate_exps, up: ffn_up_exps, down: ffn_down_exps}
  gguf-fused: {like: gguf, in: ffn_up_exps, fused: ffn_gate_up_exps, down: ffn_down_exps,
    distinctive: true}
  # Early conversions of Mixtral.
  gguf-separate: {like: gguf, in: "ffn_up.{expert}", gate: "ffn_gate.{expert}",
    up: "ffn_up.{expert}", down: "ffn_down.{expert}"}

moe:
  gguf:
    router: ffn_gate_inp
    selection_bias: exp_probs_b.bias
    shared: {like: gguf, in: ffn_up_shexp, gate: ffn_gate_shexp, up: ffn_up_shexp,
      down: ffn_down_shexp}
    shared_gate: ffn_gate_inp_shexp
    siblings: *siblings
    forms: {"": {experts: gguf}, fused: {experts: gguf-fused}, separate: {experts: gguf-separate}}
