- id: blockforge-validate
  name: blockforge validate
  description: Check the feed-forward specs in YAML and JSON files. Needs no MLX.
  # The hook is given every changed YAML and JSON file, and most of those hold no spec.
  entry: blockforge validate --skip-unrelated
  language: python
  types_or: [yaml, json]
  require_serial: true
