"""LoRA adapters, merged into the weights as these are read."""
