"""Muon for convolutions: momentum whose singular values are levelled before each step.

PyTorch's own takes only matrices, always iterates in bf16, and costs more than a CPU's forward and backward pass on
wide layers. This one levels blocks of output channels, in the type that the hardware is fast at.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

BLOCK = 128
ITERATIONS = 4
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the quintic published with Muon (Jordan and others, 2024)


class Muon(torch.optim.Optimizer):
    def __init__(self, kernels: Iterable[Tensor], lr: float, momentum: float, decay: float, dtype: torch.dtype) -> None:
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "weight_decay": decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for kernel in group["params"]:
                if kernel.grad is None:
                    continue
                if not self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(kernel)
                average = self.state[kernel]["momentum"].lerp_(kernel.grad, 1 - group["momentum"])
                ahead = kernel.grad.lerp_(average, group["momentum"]).permute(0, 2, 3, 1)  # channels-last: no copy
                rows = BLOCK if len(kernel) % BLOCK == 0 else len(kernel)
                blocks = levelled(ahead.reshape(len(kernel) // rows, rows, -1).to(self.dtype))
                size = 0.2 * math.sqrt(max(blocks.shape[1:]))  # gives steps the size of AdamW's
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.add_(blocks.reshape(ahead.shape).permute(0, 3, 1, 2), alpha=-group["lr"] * size)


def levelled(matrices: Tensor) -> Tensor:
    """(n, rows, columns) matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return levelled(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
