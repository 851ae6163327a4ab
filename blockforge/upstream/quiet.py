"""Keeping upstream's warnings from the user."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def quietly() -> Iterator[None]:
    """They are about running a model, which the user has not asked for."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # What it prints must not end up in the YAML that `import` writes.
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(before)
