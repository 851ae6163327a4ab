"""GGUF files, as llama.cpp and ComfyUI read them."""
