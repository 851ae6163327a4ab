"""Putting our blocks in the place of the FFNs of a loaded MLX model."""
