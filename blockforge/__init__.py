"""Feed-forward blocks for MLX: declared in YAML, validated, loaded and verified."""

import lazy_loader

__version__ = "0.1.0"

# The names in `__init__.pyi` are imported on first use, so validating a config never loads MLX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
