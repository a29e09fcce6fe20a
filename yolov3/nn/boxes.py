"""Overlap between boxes, on tensors that broadcast."""

import torch
from torch import Tensor

TINY = 1e-9


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU of (..., 4) xyxy boxes."""
    shared = _area((torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).relu())
    return shared / (_area(sizes(a)) + _area(sizes(b)) - shared + TINY)


def iou_and_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """GIoU is IoU less the empty share of the enclosing box, which has a gradient even when the boxes are apart.

    It is written for a short backward pass: one split of each tensor, and one product for all four areas.
    """
    a_starts, a_ends = a.chunk(2, -1)
    b_starts, b_ends = b.chunk(2, -1)
    a_size = a_ends - a_starts
    b_size = b_ends - b_starts
    overlap = a_ends.clamp(max=b_ends) - a_starts.clamp(min=b_starts)  # negative where they are apart
    widths, heights = torch.stack([a_size, b_size, overlap.relu(), a_size + b_size - overlap]).unbind(-1)
    a_area, b_area, shared, hull = (widths * heights).unbind()
    union = a_area + (b_area + TINY) - shared
    iou = shared / union
    return iou, iou + union / (hull + TINY) - 1


def shape_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU of (..., 2) widths and heights, as if the boxes shared a centre."""
    shared = _area(torch.minimum(a, b))
    return shared / (_area(a) + _area(b) - shared + TINY)


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]
