"""Weights that other libraries have quantized: FP8, FP4, GPTQ, AWQ and compressed-tensors."""
