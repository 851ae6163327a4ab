"""What loading, saving and verifying require of the block that they are given."""

from blockforge.backend import nn
from blockforge.errors import BlockforgeError, listed
from blockforge.nn.block import Block
from blockforge.nn.layers import ExpertLinear, Router

_OWN_LAYERS = (nn.Linear, nn.QuantizedLinear, ExpertLinear, Router)


def require_block(block: object, action: str) -> None:
    if not isinstance(block, Block):
        raise BlockforgeError(f"cannot {action} a {type(block).__name__}: it is not a block")


def require_own_layers(block: Block, action: str) -> None:
    """Refuse a block whose spec does not account for its layers and weights."""
    require_block(block, action)
    spec = block.requested_spec
    for path in spec.projections():
        if (kind := type(block.projection(path))) not in _OWN_LAYERS:
            raise _not_its_own(action, f"{path} is a {kind.__name__}")
    wanted = spec.parameter_shapes()
    found = {key: array.shape for key, array in block.weights().items()}
    if differing := [key for key in wanted | found if wanted.get(key) != found.get(key)]:
        raise _not_its_own(action, f"its spec does not describe {listed(differing)}")


def _not_its_own(action: str, cause: str) -> BlockforgeError:
    return BlockforgeError(
        f"cannot {action} this block: {cause}. It is sharded, or its layers were replaced; "
        "do this before sharding or adding LoRA adapters, or fuse the adapters first"
    )
