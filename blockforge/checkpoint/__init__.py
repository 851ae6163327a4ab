"""Safetensors in and out, and the proof that a block matches upstream."""
