"""Overlap between boxes, on tensors that broadcast."""

import torch
from torch import Tensor

TINY = 1e-9


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU of (..., 4) xyxy boxes."""
    shared, union = _shared_and_union(a, b)
    return shared / union


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less the empty share of the enclosing box, which has a gradient even when the boxes are apart."""
    shared, union = _shared_and_union(a, b)
    hull = _area(torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])) + TINY
    return shared / union - (hull - union) / hull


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


def _shared_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    shared = _area((torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).relu())
    return shared, _area(sizes(a)) + _area(sizes(b)) - shared + TINY
