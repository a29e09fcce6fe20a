"""The three losses, and the figures logged for each head. None of them makes the host wait for the device."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from yolov3.cfg.layers import Yolo
from yolov3.nn.boxes import box_iou, centres, generalised_iou, sizes
from yolov3.nn.decode import decode_boxes, priors, probability
from yolov3.training import assign

Terms = dict[str, Tensor]
NO_OBJECT_WEIGHT = 100
BOX_WEIGHT, CLASS_WEIGHT, CONF_WEIGHT = 10.0, 0.5, 1.0


class HeadOutput:
    """One head's boxes over a batch, flattened over (image, row, column, anchor), and the objects to find."""

    def __init__(self, head: Yolo, features: Tensor, truths: Tensor) -> None:
        self.head, self.truths, self.device = head, truths, features.device
        self.batch, self.grid = features.shape[0], features.shape[1:3]
        self.rows = features.float().reshape(-1, 5 + head.classes)
        self.priors = priors(head, *self.grid).reshape(-1, 6).to(self.device, non_blocking=True)

    def assign(self, found: assign.Matches) -> None:
        """Take these as the positives."""
        found, classes = assign.last_per_slot(found, self.head.classes)
        self.matches, self.class_targets = found.to(self.device), classes.to(self.device, non_blocking=True)
        self.positives = self.rows[self.matches.slots]
        self.positive_priors = self.priors[self.matches.slots % len(self.priors)]
        self.boxes = decode_boxes(self.head, self.positives, self.positive_priors)
        self.is_positive = self.spread(torch.ones_like(self.positives[:, 0]))

    def spread(self, values: Tensor) -> Tensor:
        """One value per box: these at the positives, and zero elsewhere."""
        return torch.zeros(len(self.rows), device=self.device).scatter(0, self.matches.slots, values)

    def bce(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.logit(1e-6) if self.head.new_coords else outputs
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")

    def box_targets(self) -> tuple[Tensor, Tensor]:
        """What the centre's sigmoid and the size's raw output should be."""
        prior, boxes = self.positive_priors, self.matches.boxes
        ratio = sizes(boxes) / prior[:, 4:]
        return (centres(boxes) - prior[:, :2]) / prior[
            :, 2:4
        ], ratio.sqrt() / 2 if self.head.new_coords else ratio.log()


def darknet_loss(out: HeadOutput) -> Terms:
    """The loss whose gradients Darknet writes, and keras-yolo3's: summed, then divided by the batch."""
    head = out.head
    out.assign(assign.matches(head, out.grid, out.truths, assign.best_of_all(head, out.truths)))
    centre, size = out.box_targets()
    input_area = out.grid[0] * head.stride[0] * out.grid[1] * head.stride[1]
    weight = 2 - sizes(out.matches.boxes).prod(1, keepdim=True) / input_area
    x, y = (weight * out.bce(out.positives[:, :2], centre)).sum(0)
    w, h = (weight * 0.5 * (out.positives[:, 2:4] - size) ** 2).sum(0)
    counted = torch.maximum(out.is_positive, (_best_overlap(out) <= head.ignore_thresh).float())
    conf = (counted * out.bce(out.rows[:, 4], out.is_positive)).sum()
    terms = {
        "x": x,
        "y": y,
        "w": w,
        "h": h,
        "conf": conf,
        "cls": out.bce(out.positives[:, 5:], out.class_targets).sum(),
    }
    return {name: term / out.batch for name, term in terms.items()}


def mse_loss(out: HeadOutput) -> Terms:
    """PyTorch-YOLOv3's of 2019: every object trains every head, and each term is a mean."""
    head = out.head
    out.assign(assign.matches(head, out.grid, out.truths, assign.best_of_own(head, out.truths)))
    count = max(1, len(out.positives))
    centre, size = out.box_targets()
    x, y = ((probability(head, out.positives[:, :2]) - centre) ** 2).sum(0) / count
    w, h = ((out.positives[:, 2:4] - size) ** 2).sum(0) / count
    similar = assign.matches(head, out.grid, out.truths, assign.anchor_overlaps(head.anchors, out.truths) > 0.5)
    negative = (1 - out.is_positive).index_fill(0, similar.to(out.device).slots, 0)
    objectness = out.bce(out.rows[:, 4], out.is_positive)
    conf = (objectness * out.is_positive).sum() / count
    conf = conf + NO_OBJECT_WEIGHT * (objectness * negative).sum() / negative.sum().clamp(min=1)
    cls = out.bce(out.positives[:, 5:], out.class_targets).sum() / (count * head.classes)
    return {"x": x, "y": y, "w": w, "h": h, "conf": conf, "cls": cls}


def iou_loss(out: HeadOutput) -> Terms:
    """GIoU on several anchors per object, with the IoU reached as the objectness target, so that scores rank boxes."""
    out.assign(assign.all_that_suit(out.head, out.grid, out.truths))
    count = max(len(out.truths), out.batch) * len(out.head.mask)
    quality = out.spread(box_iou(out.boxes.detach(), out.matches.boxes))
    return {
        "box": BOX_WEIGHT * (1 - generalised_iou(out.boxes, out.matches.boxes)).sum() / count,
        "conf": CONF_WEIGHT * out.bce(out.rows[:, 4], quality).sum() / count,
        "cls": CLASS_WEIGHT * out.bce(out.positives[:, 5:], out.class_targets).sum() / count,
    }


LOSSES: dict[str, Callable[[HeadOutput], Terms]] = {"iou": iou_loss, "darknet": darknet_loss, "mse": mse_loss}


def compute_loss(name: str, heads: Sequence[Yolo], maps: Sequence[Tensor], truths: Tensor) -> tuple[Tensor, Terms]:
    """The loss over channels-last head maps, and detached figures keyed like `head0/conf`. `truths` is on the CPU."""
    losses, figures = [], Terms()
    for index, (head, features) in enumerate(zip(heads, maps, strict=True)):
        out = HeadOutput(head, features, truths)
        terms = LOSSES[name](out)
        losses.append(torch.stack(list(terms.values())).sum())
        logged = {"loss": losses[-1]} | terms | _figures(out)
        figures |= {f"head{index}/{key}": value.detach() for key, value in logged.items()}
    return torch.stack(losses).sum(), figures


@torch.no_grad()
def _best_overlap(out: HeadOutput) -> Tensor:
    """Each decoded box's best IoU with any object of its image. One image at a time bounds the memory."""
    decoded = decode_boxes(out.head, out.rows.view(out.batch, len(out.priors), -1), out.priors)
    best = torch.zeros(decoded.shape[:2], device=out.device)
    for image in out.truths[:, 0].long().unique().tolist():
        objects = out.truths[out.truths[:, 0] == image, 2:].to(out.device, non_blocking=True)
        best[image] = box_iou(decoded[image, :, None], objects).amax(1)
    return best.flatten()


@torch.no_grad()
def _figures(out: HeadOutput) -> Terms:
    """Means over the positives are NaN for a batch with none, and the log leaves those out."""
    objectness = probability(out.head, out.rows[:, 4])
    confident, overlap = objectness[out.matches.slots], box_iou(out.boxes, out.matches.boxes)
    right_class = out.positives[:, 5:].argmax(1) == out.matches.class_ids
    found = right_class & (confident > 0.5)
    return {
        "cls_acc": right_class.float().mean(),
        "recall50": (found & (overlap > 0.5)).float().mean(),
        "recall75": (found & (overlap > 0.75)).float().mean(),
        "precision": (found & (overlap > 0.5)).sum() / (objectness > 0.5).sum().clamp(min=1),
        "conf_obj": confident.mean(),
        "conf_noobj": (objectness.sum() - confident.sum()) / (len(objectness) - len(confident)),
    }
