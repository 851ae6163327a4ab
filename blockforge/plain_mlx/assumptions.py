"""Checking, at first use, what we assume of MLX beyond its documentation."""

import warnings
from collections.abc import Callable
from functools import cache


def assumption(otherwise: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Make a check run once. If it fails or raises, warn of what happens `otherwise`."""

    def decorate(check: Callable[[], bool]) -> Callable[[], bool]:
        @cache
        def holds() -> bool:
            try:
                if check():
                    return True
            except Exception:  # another release of MLX may raise anything
                pass
            warnings.warn(f"this MLX is not as blockforge expects, so {otherwise}", stacklevel=1)
            return False

        return holds

    return decorate
