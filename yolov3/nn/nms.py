"""The two forms of exact greedy per-class NMS: a data-dependent one for CPUs, and a fixed-shape one for GPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from yolo_runtime.nms import greedy_nms

TOP_K = 512
MAX_TOP_K = 3840  # TensorRT's limit for TopK
CLASSES_PER_BOX = 8
ROUNDS = 8


@torch.library.custom_op("yolov3::suppress", mutates_args=())
def suppress(boxes: Tensor, scores: Tensor, conf: Tensor, iou: Tensor, limit: int) -> Tensor:
    """Zero every score in (batch, n, classes) but those of the survivors. Exported as ONNX's NonMaxSuppression."""
    kept = torch.zeros_like(scores)
    for frame in range(len(scores)):
        found = greedy_nms(boxes[frame].cpu().numpy(), scores[frame].cpu().numpy(), float(conf), float(iou), limit)
        rows, class_ids = map(torch.from_numpy, found)
        kept[frame, rows, class_ids] = scores[frame, rows, class_ids]
    return kept


@suppress.register_fake
def _(boxes: Tensor, scores: Tensor, conf: Tensor, iou: Tensor, limit: int) -> Tensor:
    return torch.empty_like(scores)


def dynamic_nms(boxes: Tensor, scores: Tensor, conf: Tensor, iou: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return boxes, scores and class ids in `limit` rows, best first. Padding has a score of zero."""
    classes = scores.shape[2]
    best, pairs = F.pad(suppress(boxes, scores, conf, iou, limit).flatten(1), (0, limit)).topk(limit)
    pairs = pairs * (best > 0)
    return take(boxes, pairs // classes), best, pairs % classes


def fixed_nms(
    boxes: Tensor, scores: Tensor, conf: Tensor, iou: Tensor, limit: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Like `dynamic_nms`, with no shape that depends on data, plus a flag per frame: whether the result is exact.

    A box survives unless a better survivor overlaps it. Repeating that rule over the best candidates has one fixed
    point, the greedy result, so the answer is exact if it has settled and no candidate that matters was left out.
    """
    size = min(max(TOP_K, limit), MAX_TOP_K)
    boxes, best, class_ids, left_out = _best_candidates(boxes, scores, size)

    x1, y1, x2, y2 = boxes.unbind(2)
    shared = _overlap(x1, x2) * _overlap(y1, y2)  # (batch, size, size)
    area = (x2 - x1) * (y2 - y1)
    overlaps = shared > iou * (area[:, :, None] + area[:, None] - shared)
    rank = torch.arange(size, device=boxes.device)
    better = rank[:, None] < rank
    suppresses = (overlaps & (class_ids[:, :, None] == class_ids[:, None]) & better).float()

    keep = before = valid = (best > conf).float()[:, None]
    for _ in range(ROUNDS):
        before = keep
        keep = (valid - keep @ suppresses).relu()
    settled = (keep - before).abs().sum((1, 2)) < 0.5

    # The candidates are in order already, so the nth survivor comes after those with fewer than n survivors so far.
    so_far = keep + keep @ better.float()
    places = torch.arange(min(limit, size), device=boxes.device).float()[:, None]
    order = (so_far < places + 0.5).float().sum(2)
    real = order < size - 0.5
    order = (order * real).long()
    boxes = take(boxes, order)
    best = best.gather(1, order) * real
    class_ids = class_ids.gather(1, order)
    if spare := limit - min(limit, size):
        boxes = F.pad(boxes, (0, 0, 0, spare))
        best = F.pad(best, (0, spare))
        class_ids = F.pad(class_ids.float(), (0, spare)).long()  # CUDA pads floats only
    complete = (left_out > torch.maximum(conf, best[:, -1:])).float().sum(1) < 0.5
    return boxes, best, class_ids, settled & complete


def _best_candidates(boxes: Tensor, scores: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The boxes, scores and class ids of `size` (box, class) pairs, best first; and scores that bound all the others.

    CUDA's TopK gives each row to one block of threads, so its time goes with the rows' length. The best pairs lie in
    the boxes with the best top scores, and nearly always among each one's best few classes.
    """
    tops = scores.gather(2, scores.argmax(2, keepdim=True))[..., 0]  # ReduceMax would need cuDNN
    tops, rows = F.pad(tops, (0, size)).topk(size)  # padded, as a thin frame has few boxes
    rows = rows * (tops > 0)
    scores = take(scores, rows) * (tops > 0)[..., None]
    if scores.shape[2] <= CLASSES_PER_BOX:
        width = scores.shape[2]
        best, pairs = scores.flatten(1).topk(size)
        class_ids = pairs % width
        left_out = best[:, -1:]
    else:
        width = CLASSES_PER_BOX
        few, few_ids = scores.topk(width + 1)
        best, pairs = few[..., :width].flatten(1).topk(size)
        class_ids = few_ids[..., :width].flatten(1).gather(1, pairs)
        left_out = torch.cat([best[:, -1:], few[..., width]], 1)
    return take(boxes, rows.gather(1, pairs // width)), best, class_ids, left_out


def _overlap(starts: Tensor, ends: Tensor) -> Tensor:
    """The length that each pair of (batch, n) intervals shares."""
    return (torch.minimum(ends[:, :, None], ends[:, None]) - torch.maximum(starts[:, :, None], starts[:, None])).relu()


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Pick (batch, k) rows from (batch, n, width)."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))
