"""Telling a user whether a call runs on the CPU kernels and, if not, why."""

from dataclasses import dataclass
from typing import Any

from blockforge.backend import mx, nn
from blockforge.cpu.choice import TOO_SMALL
from blockforge.dispatch import dry_run
from blockforge.errors import BlockforgeError, listed
from blockforge.plain_mlx.random_state import current_key, rewind_to

_MOST_NAMES = 4  # on one line


@dataclass(frozen=True, repr=False)
class KernelReport:
    """True if a call runs on the kernels, apart from any parts that are too small to gain."""

    # From each part's path in the block, to why it runs in plain MLX, or None if it doesn't.
    # The one part of a plain or gated block has the path "", unless it runs layer by layer.
    parts: dict[str, str | None]

    @property
    def reason(self) -> str | None:
        """Why the call doesn't run on the kernels, or None if it does."""
        if not self.parts:
            return "the call reaches no blockforge block; bf.patch swaps a model's own FFNs"
        groups = self._by_reason()
        if len(groups) == 1:
            return next(iter(groups))
        reasons = [f"{names}: {why}" for why, names in groups.items() if why and why != TOO_SMALL]
        return "; ".join(reasons) or None

    def __bool__(self) -> bool:
        return self.reason is None

    def __repr__(self) -> str:
        lines = [
            f"{names}: {_verdict(reason)}" if names else _verdict(reason)
            for reason, names in self._by_reason().items()
        ]
        return "\n".join(lines) or _verdict(self.reason)

    def _by_reason(self) -> dict[str | None, str]:
        paths: dict[str | None, list[str]] = {}
        for path, reason in self.parts.items():
            paths.setdefault(reason, []).append(path)
        return {reason: listed(found, _MOST_NAMES) for reason, found in paths.items()}


def uses_kernels(block: nn.Module, x: mx.array, **keywords: Any) -> KernelReport:
    """Say whether `block(x)` runs on the CPU kernels and, if not, why. It computes no result.

    Args:
        block: a block, or any module that holds blocks, such as a patched model.
        x: its input. The answer depends on the size and dtype, and on any transform around the
            call, so ask where you would make the call.
        **keywords: the rest of the call, such as a modulated block's `shift`, `scale` and `gate`.

    Returns:
        A report that is true or false. `reason` says why not, and `parts` has the answer for
        each router, stack of experts and dense block, or for its layers where they
        run one by one.

    Raises:
        BlockforgeError: if `block` is not a module, or `x` doesn't fit it.

    Example:
        >>> bf.uses_kernels(bf.SwiGLU(8), mx.ones((1, 8)))
        plain MLX, because the call is too small to gain from the kernels
    """
    if not isinstance(block, nn.Module) or not callable(block):
        raise BlockforgeError(f"uses_kernels takes a block, not {type(block).__name__}")
    key = current_key()
    try:
        with dry_run() as decisions:
            block(x, **keywords)
    finally:
        rewind_to(key)  # asking must not change the next dropout mask
    paths = {id(module): path for path, module in block.named_modules()}
    parts: dict[str, str | None] = {}
    for owner, reason in decisions:
        path = paths.get(id(owner), type(owner).__name__)
        parts[path] = parts.get(path) or reason  # a part may be called more than once
    return KernelReport(parts)


def _verdict(reason: str | None) -> str:
    return "the CPU kernels" if reason is None else f"plain MLX, because {reason}"
