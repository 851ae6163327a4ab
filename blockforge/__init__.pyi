# The public names. `__init__.py` reads this file too, and imports each name on first use.

from .auditing.whole_model import audit as audit
from .checkpoint.loading import load as load
from .checkpoint.loading import load_weights as load_weights
from .checkpoint.sanitizing import sanitize as sanitize
from .checkpoint.saving import save as save
from .config.loading import load_spec as load_spec
from .config.loading import load_specs as load_specs
from .config.parse import FFNSpec as FFNSpec
from .config.parse import preset as preset
from .errors import BlockforgeError as BlockforgeError
from .factory import build as build
from .identify.from_torch import from_torch as from_torch
from .kernel_report import uses_kernels as uses_kernels
from .nn.constructors import FeedForward as FeedForward
from .nn.constructors import GatedFFN as GatedFFN
from .nn.constructors import GeGLU as GeGLU
from .nn.constructors import SwiGLU as SwiGLU
from .patching.swapping import patch as patch
from .presets import list_presets as list_presets
from .pretrained import from_pretrained as from_pretrained
from .sharding.splitting import shard as shard
from .upstream.blocks import load_blocks as load_blocks
from .verification.verdict import verify as verify

__version__: str
