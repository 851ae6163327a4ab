"""What makes formulas fast and lean in plain MLX: fusing, running in parts, derivative rules."""
