"""Greedy non-maximum suppression on the host, for frames that a file's own NMS could not finish."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]


def greedy_nms(
    boxes: Floats, scores: Floats, conf: float, iou: float, limit: int, *, agnostic: bool = False
) -> tuple[Indices, Indices]:
    """Return the (box, class) indices of the best `limit` survivors, best first.

    `boxes` is (n, 4) xyxy and `scores` is (n, classes). Each class is suppressed on its own, unless `agnostic`.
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
        rivals = slice(None) if agnostic else slice(starts[class_ids[best]], starts[class_ids[best] + 1])
        width = np.maximum(np.minimum(x2[rivals], x2[best]) - np.maximum(x1[rivals], x1[best]), 0)
        height = np.maximum(np.minimum(y2[rivals], y2[best]) - np.maximum(y1[rivals], y1[best]), 0)
        shared = width * height
        suppressed[rivals] |= shared > np.float32(iou) * (areas[rivals] + areas[best] - shared)
    return rows[kept], class_ids[kept]
