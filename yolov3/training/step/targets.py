"""What a loss needs to know about a batch's objects, for all heads at once.

None of it depends on the network's output, so the loader's workers make it, and the device never reports back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolov3.cfg.layers import Pair, Yolo
from yolov3.training.step import LossName, assign

NO_OBJECT_WEIGHT = 100
POSITIVES = {"iou": assign.all_that_suit, "darknet": assign.best_of_all, "mse": assign.best_of_own}


class Columns(NamedTuple):
    """The parts of a table that has a row for each listed box."""

    boxes: Tensor  # (n, 4): the object, xyxy
    weight: Tensor  # (n, 1): above zero for a positive
    listed: Tensor  # (n, 1): one for a positive, and for a negative that is left out of the loss
    class_id: Tensor  # (n, 1)
    classes: Tensor  # (n, classes): one for each class of the objects that share the slot


class Targets(NamedTuple):
    """Zeros appended to `slots`, `table` or `objects` change no loss, so that all batches can have one shape."""

    slots: Tensor  # (n,) into the batch's boxes, flattened over (image, head, row, column, anchor)
    table: Tensor  # (n, 7 + classes), in one piece so that it is one copy
    background: Tensor  # (heads,): the weight of a negative's objectness
    objects: Tensor  # (batch, most, 4): each image's objects, for the `darknet` loss alone

    def columns(self) -> Columns:
        return Columns(*self.table.tensor_split((4, 5, 6, 7), 1))

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device, non_blocking=True) for tensor in self))


def make_targets(loss: LossName, heads: Sequence[Yolo], size: Pair, batch: int, truths: Tensor) -> Targets:
    """`size` is the input's (height, width). `truths` is (n, 6): the image's index, the class id, then xyxy."""
    grids = [(size[0] // head.stride[0], size[1] // head.stride[1]) for head in heads]
    counts = [rows * columns * len(head.mask) for head, (rows, columns) in zip(heads, grids, strict=True)]
    slots = []
    tables = []
    background = []
    for index, (head, grid) in enumerate(zip(heads, grids, strict=True)):
        first = sum(counts[:index])
        found = POSITIVES[loss](head, grid, truths)
        positives, which = _in_batch(found, first, sum(counts)).unique(return_inverse=True)
        left_out = positives[:0]
        if loss == "iou":
            weight = negative_weight = 1 / (max(len(truths), batch) * len(head.mask))
        elif loss == "darknet":
            weight = negative_weight = 1 / batch
        else:
            similar = _in_batch(assign.similar_shapes(head, grid, truths), first, sum(counts)).unique()
            left_out = similar[~torch.isin(similar, positives)]
            weight = 1 / max(1, len(positives))
            negative_weight = NO_OBJECT_WEIGHT / max(1, batch * counts[index] - len(positives) - len(left_out))
        slots += [positives, left_out]
        tables.append(_table(found, which, len(positives), len(left_out), weight, head.classes))
        background.append(negative_weight)
    objects = _by_image(truths, batch) if loss == "darknet" else torch.zeros(batch, 0, 4)
    return Targets(torch.cat(slots), torch.cat(tables), torch.tensor(background), objects)


def _in_batch(found: assign.Matches, first: int, per_image: int) -> Tensor:
    return found.images * per_image + first + found.slots


def _table(found: assign.Matches, which: Tensor, positives: int, left_out: int, weight: float, classes: int) -> Tensor:
    """`which` is each match's row. Where objects share one, the later box wins and all their classes are set."""
    table = torch.zeros(positives + left_out, 7 + classes)
    last = torch.zeros(positives, dtype=torch.int64).scatter_reduce(0, which, torch.arange(len(which)), "amax")
    table[:positives, :4] = found.boxes[last]
    table[:positives, 4] = weight
    table[:, 5] = 1
    table[:positives, 6] = found.class_ids[last]
    table[which, 7 + found.class_ids] = 1
    return table


def _by_image(truths: Tensor, batch: int) -> Tensor:
    return nn.utils.rnn.pad_sequence([truths[truths[:, 0] == image, 2:] for image in range(batch)], batch_first=True)
