"""Greedy non-maximum suppression on the host, for frames that a GPU's fixed-shape NMS could not finish."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]


def greedy_nms(boxes: Floats, scores: Floats, conf: float, iou: float, limit: int) -> tuple[Indices, Indices]:
    """Return the (box, class) indices of the best `limit` survivors, best first.

    `boxes` is (n, 4) xyxy and `scores` is (n, classes). Each class is suppressed on its own.
    """
    class_ids, rows = np.nonzero(np.transpose(scores > np.float32(conf)))  # grouped by class
    starts = np.searchsorted(class_ids, np.arange(scores.shape[1] + 1))
    x1, y1, x2, y2 = np.ascontiguousarray(boxes[rows].T)
    areas = (x2 - x1) * (y2 - y1)
    suppressed = np.zeros(len(rows), bool)
    kept: list[int] = []
    for best in np.argsort(-scores[rows, class_ids], kind="stable"):
        if suppressed[best]:
            continue
        kept.append(best)
        if len(kept) == limit:
            break
        same = slice(starts[class_ids[best]], starts[class_ids[best] + 1])
        width = np.maximum(np.minimum(x2[same], x2[best]) - np.maximum(x1[same], x1[best]), 0)
        height = np.maximum(np.minimum(y2[same], y2[best]) - np.maximum(y1[same], y1[best]), 0)
        shared = width * height
        suppressed[same] |= shared > np.float32(iou) * (areas[same] + areas[best] - shared)
    return rows[kept], class_ids[kept]
