"""mlx-lm's LoRA layer, with its own two matrices on the CPU kernels too. It needs mlx-lm."""

from mlx_lm.tuner.lora import LoRALinear

from blockforge import dispatch
from blockforge.backend import mx
from blockforge.cpu.layers import plain_copy


class KernelLoRALinear(LoRALinear):  # type: ignore[misc]
    def __call__(self, x: mx.array) -> mx.array:
        return dispatch.project(plain_copy(self, LoRALinear), x, reported_as=self)
