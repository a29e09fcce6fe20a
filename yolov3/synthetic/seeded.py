"""Seeded weights that behave like trained ones, for timing and checking networks whose weights are not at hand."""

import torch
from torch import nn

from yolov3.cfg import Cfg
from yolov3.cfg.layers import Shortcut
from yolov3.loading.names import numbered_names
from yolov3.nn.model import Model, as_batch
from yolov3.nn.network import Darknet
from yolov3.synthetic.shapes import draw_shapes

DETECTIONS = 40  # about this many boxes pass the default threshold on a generated frame


@torch.no_grad()
def seeded_model(cfg: Cfg, seed: int = 0) -> Model:
    """Batch norm holds the statistics of real inputs, and the heads are shifted until some tens of boxes pass."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = Model(cfg, Darknet(cfg), numbered_names(cfg.classes))
        for index, block in model.network.blocks.items():
            if block.norm is not None:
                # Trained layers damp noise, where random ones at full gain amplify it, rounding errors included.
                nn.init.uniform_(block.norm.weight, *((0.1, 0.3) if _is_residual(cfg, index) else (0.5, 1)))
                nn.init.uniform_(block.norm.bias, 0, 1)
                block.norm.momentum = 1
    frames = torch.cat([as_batch(draw_shapes(seed + n, cfg.width, cfg.height)[0]) for n in range(2)])
    model.network.train()
    model.maps(frames)
    model.network.eval()
    outputs: dict[nn.Module, torch.Tensor] = {}
    convs = [model.network.blocks[index - 1].conv for index in cfg.head_indices]
    hooks = [conv.register_forward_hook(lambda conv, _, output: outputs.update({conv: output})) for conv in convs]
    model.maps(frames)
    for conv, hook in zip(convs, hooks, strict=True):
        hook.remove()
        _shape_head(conv, outputs[conv], cfg.classes, DETECTIONS / len(convs))
    return model


def _is_residual(cfg: Cfg, index: int) -> bool:
    return any(isinstance(layer, Shortcut) for layer in cfg.layers[index + 1 : index + 2])


def _shape_head(conv: nn.Conv2d, output: torch.Tensor, classes: int, passing: float) -> None:
    """Give each output channel a chosen spread and level: boxes near their anchors, few objects, few classes each."""
    assert conv.bias is not None
    mean = output.mean((0, 2, 3))
    spread = output.std((0, 2, 3)) + 1e-6
    standard = ((output.movedim(1, -1) - mean) / spread).reshape(-1, 5 + classes)
    gain = torch.tensor([1, 1, 0.3, 0.3, 2] + [1.5] * classes)
    level = torch.zeros(5 + classes)
    objects = standard[:, 4].topk(min(round(passing * len(output)), len(standard)))
    level[4] = -gain[4] * objects.values[-1]
    level[5:] = -gain[5] * standard[objects.indices, 5:].amax(1).median()
    anchors = len(mean) // (5 + classes)
    scale = gain.repeat(anchors) / spread
    conv.weight.mul_(scale[:, None, None, None])
    conv.bias.copy_((conv.bias - mean) * scale + level.repeat(anchors))
