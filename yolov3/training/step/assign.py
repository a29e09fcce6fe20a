"""Which of a head's boxes answers for which object."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolov3.cfg.layers import Pair, Yolo
from yolov3.nn.boxes import centres, shape_iou, sizes

SIZE_RATIO = 4.0  # an anchor suits an object when no side differs by more than this
NEAR_BORDER = 0.25  # the next cell answers too if the centre is within this share of the object's size from it
SIMILAR_SHAPE = 0.5
# The centre's own cell comes last, so that it wins a slot that another object's neighbour shares.
DIRECTIONS = ((0, -1), (0, 1), (-1, 0), (1, 0), (0, 0))


class Matches(NamedTuple):
    """Parallel tensors, one entry per pair of a box and an object."""

    images: Tensor
    slots: Tensor  # among the head's boxes for that image, flattened over (row, column, anchor)
    boxes: Tensor  # the object, xyxy
    class_ids: Tensor


def best_of_all(head: Yolo, grid: Pair, truths: Tensor) -> Matches:
    """Darknet's rule: the best of all the anchors, if this head has it."""
    return _at_centres(head, grid, truths, _is_best_of_all(head, truths))


def best_of_own(head: Yolo, grid: Pair, truths: Tensor) -> Matches:
    best = _anchor_overlaps(head.anchors, truths).argmax(1)
    return _at_centres(head, grid, truths, best[:, None] == torch.arange(len(head.mask)))


def similar_shapes(head: Yolo, grid: Pair, truths: Tensor) -> Matches:
    return _at_centres(head, grid, truths, _anchor_overlaps(head.anchors, truths) > SIMILAR_SHAPE)


def all_that_suit(head: Yolo, grid: Pair, truths: Tensor) -> Matches:
    """Every anchor near the object's size, in its centre's cell and in a neighbour that the centre nearly touches."""
    size = sizes(truths[:, 2:])
    ratio = size[:, None] / torch.tensor(head.anchors)
    suits = (torch.maximum(ratio, 1 / ratio).amax(2) < SIZE_RATIO) | _is_best_of_all(head, truths)
    reach = torch.minimum(NEAR_BORDER * size, torch.tensor(head.stride[::-1]) / 2)
    cells = _cells(head, grid, centres(truths[:, 2:]) + torch.tensor(DIRECTIONS)[:, None] * reach)
    answers = cells != cells[-1]  # (direction, truth)
    answers[-1] = True
    direction, truth, anchor = (answers[..., None] & suits).nonzero(as_tuple=True)
    return _matches(head, truths[truth], cells[direction, truth], anchor)


def _at_centres(head: Yolo, grid: Pair, truths: Tensor, chosen: Tensor) -> Matches:
    """Turn `chosen`, a (truth, anchor) mask, into slots in the cell that holds each centre."""
    truth, anchor = chosen.nonzero(as_tuple=True)
    return _matches(head, truths[truth], _cells(head, grid, centres(truths[truth, 2:])), anchor)


def _matches(head: Yolo, truths: Tensor, cells: Tensor, anchors: Tensor) -> Matches:
    return Matches(truths[:, 0].long(), cells * len(head.mask) + anchors, truths[:, 2:], truths[:, 1].long())


def _anchor_overlaps(anchors: Sequence[tuple[float, float]], truths: Tensor) -> Tensor:
    """(truth, anchor) IoU of shapes."""
    return shape_iou(sizes(truths[:, None, 2:]), torch.tensor(anchors))


def _is_best_of_all(head: Yolo, truths: Tensor) -> Tensor:
    return _anchor_overlaps(head.all_anchors, truths).argmax(1)[:, None] == torch.tensor(head.mask)


def _cells(head: Yolo, grid: Pair, points: Tensor) -> Tensor:
    """The cell of each xy point, counted along the rows."""
    rows, columns = grid
    row = (points[..., 1] // head.stride[0]).long().clamp(0, rows - 1)
    column = (points[..., 0] // head.stride[1]).long().clamp(0, columns - 1)
    return row * columns + column
