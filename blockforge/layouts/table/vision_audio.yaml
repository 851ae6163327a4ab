# Vision and speech models. text.yaml explains the fields.

dense:
  timm: {gate: fc1_g, up: fc1_x, down: fc2, inner_norm: norm}
  # Its projections have Meta's names in another order, so only the norm shows which it is.
  eva-02: {in: fc1, out: fc2, gate: w1, up: w2, down: w3, inner_norm: ffn_ln, on_request: true}
