"""Checkpoints as they are published, each shown as the tensors that MLX would store."""
