"""The MLX modules, with each formula written once."""
