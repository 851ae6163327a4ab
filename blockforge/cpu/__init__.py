"""The CPU kernels, and their bridge to MLX's arrays and transforms."""
