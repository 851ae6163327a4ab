"""A proved block for a PyTorch module."""

from typing import Any

import numpy as np

from blockforge.backend import mx
from blockforge.errors import BlockforgeError, listed
from blockforge.identify.blocks import block_of
from blockforge.identify.finding import is_torch_module
from blockforge.identify.identifying import identify
from blockforge.identify.norms import TOLERANCE, Rows, as_float64
from blockforge.identify.trials import NotExpressible
from blockforge.nn import routing
from blockforge.nn.block import Block
from blockforge.nn.finite import is_finite
from blockforge.plain_mlx.random_state import current_key, rewind_to
from blockforge.spec import MoESpec

_SIZES = np.geomspace(1e-4, 1e4, 9).repeat(2)[:, None]
_NUDGES = 2  # inputs that are one rounding away, which show how much rounding alone changes
_TIE_DRAWS = 16


def from_torch(module: Any) -> Block:
    """Read a block's spec and weights off a PyTorch module, by what the module does.

    The module is run in eval mode with stand-ins for its matrix products, and is left as it was.
    The block has then matched it on its own weights, in float32 at 1e-5, from tiny to huge inputs.

    Args:
        module: A `torch.nn.Module` that maps `(..., dim)` to `(..., dim_out)`.

    Returns:
        A plain, gated, moe or residual block in eval mode, in the module's dtype.

    Raises:
        BlockforgeError: If the module does something that no spec expresses. It says what.

    Example:
        >>> ffn = bf.from_torch(model.layers[3].mlp)
    """
    if not is_torch_module(module):
        raise BlockforgeError(f"from_torch() takes a PyTorch module, not {type(module).__name__}")
    from blockforge.identify.torch_subject import TorchSubject, uncompiled

    key = current_key()
    try:
        identified = identify(TorchSubject(module))
        # Before the block is made, so that it and the module's float32 copy are never both held.
        x, results = _run_module(module, identified.spec.require_dim())
        block = block_of(identified, module)
        with mx.stream(mx.cpu):  # a GPU may round float32 products to TF32
            _prove(block, x, results)
    except NotExpressible as reason:
        name = type(uncompiled(module)).__name__
        raise NotExpressible(f"no spec expresses this {name}: {reason}") from None
    finally:
        rewind_to(key)  # building a block draws weights, which are then replaced
    return block


def _run_module(module: Any, dim: int) -> tuple[mx.array, Rows]:
    """Some tokens, and the module's float32 results for them and for each nudged copy of them."""
    from blockforge.identify.torch_subject import result_of, to_mlx, to_torch, twin_of, weights_of

    if any(tensor.is_meta for tensor in weights_of(module).values()):
        raise BlockforgeError("the module is on the meta device, and has no weights to read")
    random = np.random.default_rng(0)
    x = random.normal(size=(len(_SIZES), dim)) * _SIZES
    nudged = [x * (1 + 2.0**-23 * random.choice([-1, 1], x.shape)) for _ in range(_NUDGES)]
    inputs = mx.array(np.stack([x, *nudged]).astype(np.float32))
    twin = twin_of(module, {n: t.detach().cpu().float() for n, t in weights_of(module).items()})
    try:
        result = result_of(twin, to_torch(inputs))
    except NotExpressible:  # it takes no batch axis
        result = result_of(twin, to_torch(inputs.flatten(0, 1)))
    return inputs[0], as_float64(to_mlx(result)).reshape(1 + _NUDGES, len(x), -1)


def _prove(block: Block, x: mx.array, results: Rows) -> None:
    if broken := [key for key, array in block.weights().items() if not is_finite(array, key)]:
        raise BlockforgeError(f"the module's weights hold NaN or inf: {listed(broken)}")
    theirs, *others = results
    # A saturated activation or a softmax magnifies the rounding of a huge input.
    noise = np.abs(np.stack(others) - theirs).max(axis=(0, -1))
    errors, sizes = np.abs(as_float64(block(x)) - theirs).max(axis=-1), np.abs(theirs).max(axis=-1)
    is_right = errors <= TOLERANCE * sizes + 8 * noise
    if not (is_right | _is_tied(block, x)).all() or is_right.mean() < 1 / 3:
        relative = np.where(is_right, 0, errors / (sizes + 1e-30))
        worst = int(np.argmax(relative))
        raise NotExpressible(
            f"on its own weights it differs from {block.spec.formula} by "
            f"{relative[worst]:.1e}, for an input of size {_SIZES[worst, 0]:g}"
        )


def _is_tied(block: Block, x: mx.array) -> Any:
    """The tokens for which two experts score the same in float32, so that either may be chosen."""
    if not isinstance(spec := block.spec, MoESpec):
        return False
    logits, bias = block["router"](x), block["router"].get("selection_bias", 0)
    draws = np.random.default_rng(0).uniform(-1e-6, 1e-6, (_TIE_DRAWS, 1, spec.num_experts))
    nudges = mx.array(draws.astype(np.float32))
    logits = mx.broadcast_to(logits, (_TIE_DRAWS, *logits.shape))
    chosen = mx.sort(routing.choose(spec, logits, nudges + bias * (1 + nudges))[0], axis=-1)
    return np.asarray((chosen != chosen[0]).any(axis=(0, -1)))
