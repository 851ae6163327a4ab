"""One model, opened once: a plan for each block, and the loading, saving and checking it serves."""
