# yaml-language-server: $schema=../../blockforge.schema.json
# A preset with overrides: T5 in float16 needs its last projection in float32.
preset: flan-t5-small
dtype: float16
out_dtype: float32
