"""How many FFN classes of transformers and diffusers `from_torch` reads right.

Run it as `python -m census`. docs/any-model.md has the method and the figures.
"""
