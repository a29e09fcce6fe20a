"""The network under training, with its optimizers and its moving average."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from yolov3.nn.model import Model
from yolov3.training.batches import Batch
from yolov3.training.losses import Terms, compute_loss
from yolov3.training.muon import Muon
from yolov3.training.ranks import Ranks
from yolov3.training.recipes import Recipe
from yolov3.training.start import frozen_layers

LONGEST_AVERAGE = 2000  # steps


class Learner:
    def __init__(self, model: Model, recipe: Recipe, ranks: Ranks) -> None:
        self.cfg, self.fit, self.recipe, self.ranks = model.cfg, model.fit, recipe, ranks
        self.network = model.network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.result = copy.deepcopy(self.network).requires_grad_(False) if recipe.average else self.network
        self.half = ranks.half_precision()
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.half == torch.float16)
        self.optimizers = self._optimizers()
        self.finite = torch.ones((), dtype=torch.bool, device=ranks.device)  # whether every loss so far was
        self.runner: nn.Module = self.network

    def freeze(self, which: str | None) -> None:
        """Freeze these layers, batch-norm statistics included, and thaw the rest."""
        frozen = frozen_layers(self.cfg, which)
        self.network.train()
        for index, block in self.network.blocks.items():
            block.train(index not in frozen).requires_grad_(index not in frozen)
        if self.ranks.size > 1:
            self.runner = DistributedDataParallel(self.network, gradient_as_bucket_view=True)

    def update(self, batch: Batch, step: int, lr_factor: float) -> Terms:
        """One update, accumulated over the recipe's subdivisions. Returns the last part's figures."""
        parts = batch.images.chunk(self.recipe.subdivisions)
        first = 0
        for images in parts:
            truths = batch.truths[(batch.truths[:, 0] >= first) & (batch.truths[:, 0] < first + len(images))]
            truths[:, 0] -= first
            first += len(images)
            waits = isinstance(self.runner, DistributedDataParallel) and first < len(batch.images)
            with self.runner.no_sync() if waits else nullcontext():  # type: ignore[operator]
                loss, figures = compute_loss(self.recipe.loss, self.cfg.heads, self._forward(images), truths)
                self.scaler.scale(loss * len(images) / len(batch.images)).backward()
            self.finite &= loss.detach().isfinite()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.recipe.lr * lr_factor
            if any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"]):
                self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        if self.recipe.average:
            self._average(step)
        return {"loss": loss.detach()} | figures

    def is_sound(self) -> bool:
        """Waits for the device."""
        return bool(self.finite) and all(bool(array.isfinite().all()) for array in _floats(self.network))

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        optimizers = {f"optimizer{index}": optimizer for index, optimizer in enumerate(self.optimizers)}
        return {"network": self.network, "average": self.result} | optimizers

    def _forward(self, images: Tensor) -> list[Tensor]:
        pixels = self.fit.normalise(images.to(self.ranks.device, non_blocking=True).permute(0, 3, 1, 2).float())
        with torch.autocast(self.ranks.device.type, self.half, enabled=self.half is not None):
            return [features.permute(0, 2, 3, 1) for features in self.runner(pixels)]

    @torch.no_grad()
    def _average(self, step: int) -> None:
        """Average over roughly the last twentieth of the steps so far, sampling every fourth."""
        if step % 4 == 0 or step < 100:
            torch._foreach_lerp_(
                _floats(self.result), _floats(self.network), min(1, 4 / min(1 + step / 20, LONGEST_AVERAGE))
            )

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        """Weight decay touches kernels only."""
        recipe, blocks = self.recipe, self.network.blocks.values()
        others = [parameter for parameter in self.network.parameters() if parameter.ndim == 1]
        hidden = [b.conv.weight for b in blocks if recipe.optimizer == "muon" and b.norm and b.conv.groups == 1]
        kernels = [block.conv.weight for block in blocks if not any(block.conv.weight is kernel for kernel in hidden)]
        groups = [{"params": kernels, "weight_decay": recipe.decay}, {"params": others, "weight_decay": 0}]
        if recipe.optimizer == "sgd":
            return [torch.optim.SGD(groups, recipe.lr, recipe.momentum, fused=True)]
        if recipe.optimizer == "adam":
            return [torch.optim.Adam(groups, recipe.lr, fused=True)]
        adamw = torch.optim.AdamW(groups, recipe.lr, (0.9, 0.99), fused=True)
        dtype = torch.bfloat16 if self.half == torch.bfloat16 else torch.float32
        return [adamw, Muon(hidden, recipe.lr, recipe.momentum, recipe.decay, dtype)] if hidden else [adamw]


def _floats(network: nn.Module) -> list[Tensor]:
    return [array for array in (*network.parameters(), *network.buffers()) if array.is_floating_point()]
