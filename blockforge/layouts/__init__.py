"""Where the tensors of a block lie in a checkpoint, and how they are arranged there."""
