"""MLX, imported in one place so that its absence is an error that says what to install."""

from blockforge.errors import BlockforgeError

try:
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten, tree_unflatten
except ImportError as error:
    raise BlockforgeError(
        f"building a block needs MLX, which did not import ({error}). On Linux, install one "
        'back end: pip install "mlx[cpu]" numba, which is the extra blockforge[cpu], or for a GPU '
        'pip install "mlx[cuda12]" or "mlx[cuda13]". macOS needs Apple silicon.'
    ) from None

__all__ = ["dtype_name", "mx", "nn", "parameters_of", "tree_flatten", "tree_unflatten"]


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


def parameters_of(module: nn.Module) -> dict[str, mx.array]:
    """A module's arrays by their dotted names."""
    return dict(tree_flatten(module.parameters()))
