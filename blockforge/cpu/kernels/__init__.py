"""Fast CPU arithmetic on raw memory. It knows nothing of specs, and nothing of MLX."""
