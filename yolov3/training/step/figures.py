"""The figures that are logged for each head. They wait for the device, so only a logged step computes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolov3.nn.boxes import box_iou
from yolov3.nn.decode import probability
from yolov3.training.step.losses import Loss
from yolov3.training.step.targets import Targets


@torch.no_grad()
def head_figures(loss: Loss, maps: Sequence[Tensor], targets: Targets) -> dict[str, float]:
    """Keyed like `head0/conf`. Means over the positives are NaN for a head with none, and the log leaves those out."""
    out = loss.outputs(maps, targets)
    terms = loss.terms(out)
    objectness = probability(out.head, out.objectness)
    confidence = objectness.flatten()[targets.slots]
    overlap = box_iou(out.boxes(), out.wanted.boxes)
    right_class = out.classes.argmax(1) == out.wanted.class_id[:, 0]
    found = right_class & (confidence > 0.5)

    # Masks of (heads, boxes) and (heads, n), whose products sum by head.
    owned = (out.layout.head_ids == torch.arange(len(maps), device=overlap.device)[:, None]).float()
    positives = owned[:, out.places] * (out.wanted.weight[:, 0] > 0)
    count = positives.sum(1)
    listed = positives @ terms.listed
    conf = owned @ terms.conf.sum(0)
    hits = positives @ (found & (overlap > 0.5)).float()
    figures = {"loss": listed.sum(1) + conf, "conf": conf} | dict(zip(terms.names, listed.T, strict=True))
    figures |= {
        "cls_acc": positives @ right_class.float() / count,
        "recall50": hits / count,
        "recall75": positives @ (found & (overlap > 0.75)).float() / count,
        "precision": hits / (owned @ (objectness > 0.5).float().sum(0)).clamp(min=1),
        "conf_obj": positives @ confidence / count,
        "conf_noobj": (owned @ objectness.sum(0) - positives @ confidence) / (len(objectness) * owned.sum(1) - count),
    }
    by_head = torch.stack(list(figures.values()), 1).tolist()
    return {
        f"head{index}/{name}": value
        for index, values in enumerate(by_head)
        for name, value in zip(figures, values, strict=True)
    }
