"""Darknet's decoding of the head maps into boxes and scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolov3.cfg.layers import Yolo

MAX_LOG_SIZE = 16.0  # e**16 anchors is far past any frame, and its area still fits in fp32


def as_rows(head: Yolo, features: Tensor) -> Tensor:
    """(batch, rows, columns, channels) to (batch, boxes, 5 + classes), ordered by row, column, then anchor."""
    return features.reshape(features.shape[0], -1, 5 + head.classes)


def priors(head: Yolo, rows: int, columns: int) -> Tensor:
    """(rows, columns, anchors, 6): each box's least centre xy, the span of its centre, and its anchor, in pixels."""
    stride = torch.tensor(head.stride[::-1], dtype=torch.float32)
    cells = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"), -1)[:, :, None]
    origin = (cells - (head.scale_x_y - 1) / 2) * stride
    return torch.cat(torch.broadcast_tensors(origin, stride * head.scale_x_y, torch.tensor(head.anchors)), -1)


def probability(head: Yolo, values: Tensor) -> Tensor:
    """With `new_coords`, the convolution above the head has already applied the sigmoid."""
    return values if head.new_coords else values.sigmoid()


def decode_boxes(head: Yolo, rows: Tensor, prior: Tensor) -> Tensor:
    """(..., 4) xyxy in network pixels, from rows and their priors."""
    centre = prior[..., :2] + probability(head, rows[..., :2]) * prior[..., 2:4]
    size = rows[..., 2:4]
    half = (2 * size * size if head.new_coords else 0.5 * size.clamp(max=MAX_LOG_SIZE).exp()) * prior[..., 4:]
    return torch.cat([centre - half, centre + half], -1)


def decode_scores(head: Yolo, rows: Tensor) -> Tensor:
    """(..., classes): objectness times each class's own probability."""
    return probability(head, rows[..., 4:5]) * probability(head, rows[..., 5:])


def all_rows(heads: Sequence[Yolo], maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_rows(head, features) for head, features in zip(heads, maps, strict=True)], 1)
