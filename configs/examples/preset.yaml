# yaml-language-server: $schema=../../blockforge.schema.json
# A preset with overrides.
preset: flan-t5-small
dtype: bfloat16
dropout: 0.1
