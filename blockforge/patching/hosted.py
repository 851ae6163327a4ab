"""Our blocks, made of a host module's own layers under the host's names."""

from collections.abc import Sequence

from blockforge.backend import mx, nn
from blockforge.nn.dense import DenseBlock
from blockforge.nn.ffn import FFN
from blockforge.nn.moe import Experts
from blockforge.patching.host_layers import runnable
from blockforge.spec import GatedSpec, PlainSpec


class HostedBlock(DenseBlock):
    """A plain or gated block in a host's place."""

    def __init__(self, spec: PlainSpec | GatedSpec, host: nn.Module, names: Sequence[str]) -> None:
        _take_over(self, spec, host, names)


class HostedExperts(Experts):
    """Stacked experts in the place of a `SwitchGLU` or `SwitchMLP`. The host still routes."""

    def __init__(self, spec: PlainSpec | GatedSpec, host: nn.Module, names: Sequence[str]) -> None:
        _take_over(self, spec, host, names)

    def _layers(self) -> list[nn.Module]:
        # On each call, as the host's tools replace its layers and weights at any time.
        layers = super()._layers()
        return list(map(runnable, layers)) if mx.default_device() == mx.cpu else layers


def _take_over(
    ffn: FFN, spec: PlainSpec | GatedSpec, host: nn.Module, names: Sequence[str]
) -> None:
    FFN.__init__(ffn, spec, {name: host[name] for name in names})
    # All else stays too, in the host's order: the model may read a width from its FFN, and trees
    # of parameters or optimizer state that were taken earlier have a branch for every child.
    ffn.clear()
    dict.update(ffn, host)
    for name, value in vars(host).items():
        if not hasattr(type(ffn), name):
            ffn.__dict__.setdefault(name, value)
    ffn._training, ffn._no_grad = host.training, set(host._no_grad)
