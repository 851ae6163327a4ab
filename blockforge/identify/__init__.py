"""Finding out what a module that is not ours computes, for MLX and PyTorch alike."""
