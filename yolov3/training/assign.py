"""Which of a head's boxes answers for which object. It runs on the CPU, so the device never has to report back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolov3.cfg.layers import Yolo
from yolov3.nn.boxes import centres, shape_iou, sizes

SIZE_RATIO = 4.0  # an anchor suits an object when no side differs by more than this
NEAR_BORDER = 0.25  # the next cell answers too if the centre is within this share of the object's size from it


class Matches(NamedTuple):
    """Parallel tensors, one entry per positive."""

    slots: Tensor  # into the head's boxes, flattened over (image, row, column, anchor)
    boxes: Tensor  # the object, xyxy
    class_ids: Tensor

    def to(self, device: torch.device) -> "Matches":
        return Matches(*(part.to(device, non_blocking=True) for part in self))


def matches(head: Yolo, grid: Sequence[int], truths: Tensor, chosen: Tensor, points: Tensor | None = None) -> Matches:
    """Turn `chosen`, a (truth, anchor) mask, into slots in the cell that holds each centre, or each of `points`."""
    truth, anchor = chosen.nonzero(as_tuple=True)
    boxes = truths[truth, 2:]
    row, column = _cells(head, grid, centres(boxes) if points is None else points[truth]).unbind(1)
    slots = ((truths[truth, 0].long() * grid[0] + row) * grid[1] + column) * len(head.mask) + anchor
    return Matches(slots, boxes, truths[truth, 1].long())


def anchor_overlaps(anchors: Sequence[tuple[float, float]], truths: Tensor) -> Tensor:
    """(truth, anchor) IoU of shapes."""
    return shape_iou(sizes(truths[:, None, 2:]), torch.tensor(anchors))


def best_of_all(head: Yolo, truths: Tensor) -> Tensor:
    """Darknet's rule: the best of all the anchors, if this head has it."""
    return anchor_overlaps(head.all_anchors, truths).argmax(1)[:, None] == torch.tensor(head.mask)


def best_of_own(head: Yolo, truths: Tensor) -> Tensor:
    return anchor_overlaps(head.anchors, truths).argmax(1)[:, None] == torch.arange(len(head.mask))


def all_that_suit(head: Yolo, grid: Sequence[int], truths: Tensor) -> Matches:
    """Every anchor near the object's size, in its centre's cell and in a neighbour that the centre nearly touches."""
    size, centre = sizes(truths[:, 2:]), centres(truths[:, 2:])
    ratio = size[:, None] / torch.tensor(head.anchors)
    chosen = (torch.maximum(ratio, 1 / ratio).amax(2) < SIZE_RATIO) | best_of_all(head, truths)
    parts, home = [matches(head, grid, truths, chosen)], _cells(head, grid, centre)
    reach = torch.minimum(NEAR_BORDER * size, torch.tensor(head.stride[::-1]) / 2)
    for direction in torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]]):
        points = centre + direction * reach
        moved = (_cells(head, grid, points) != home).any(1)
        parts.insert(0, matches(head, grid, truths, chosen & moved[:, None], points))
    return Matches(*map(torch.cat, zip(*parts, strict=True)))


def last_per_slot(found: Matches, classes: int) -> tuple[Matches, Tensor]:
    """Where objects share a slot the later box wins. Also returns (slot, class) targets with all their classes set."""
    slots, which = found.slots.unique(return_inverse=True)
    last = torch.zeros_like(slots).scatter_reduce(0, which, torch.arange(len(which)), "amax")
    targets = torch.zeros(len(slots), classes)
    targets[which, found.class_ids] = 1
    return Matches(slots, found.boxes[last], found.class_ids[last]), targets


def _cells(head: Yolo, grid: Sequence[int], points: Tensor) -> Tensor:
    """The (row, column) of xy points."""
    return torch.minimum((points.flip(1) // torch.tensor(head.stride)).long().relu(), torch.tensor(list(grid)) - 1)
