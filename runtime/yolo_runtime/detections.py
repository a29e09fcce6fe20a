"""What was found in one frame."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.errors import YoloError

CONF = 0.25
IOU = 0.45
MAX_DETECTIONS = 300


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, best score first. Finding nothing gives arrays of length zero."""

    boxes: NDArray[np.float32]  # (n, 4): x1, y1, x2, y2 in the frame's pixels, clipped to it
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    class_names: Sequence[str] = field(repr=False)  # the model's whole list, by class id
    capped: bool = False  # the model's limit on detections was reached, so weaker ones may be missing

    def __post_init__(self) -> None:
        if self.boxes.shape != (len(self.scores), 4) or self.class_ids.shape != self.scores.shape:
            raise YoloError("Detections: boxes must be (n, 4), and scores and class_ids (n,)")

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[class_id] for class_id in self.class_ids]

    def only(self, class_ids: Iterable[int]) -> "Detections":
        """Keep the detections of these classes."""
        keep = np.isin(self.class_ids, list(class_ids))
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], class_ids=self.class_ids[keep])

    def records(self) -> list[dict[str, Any]]:
        """One JSON-ready dict per detection, with boxes to 0.001 px and scores to six places."""
        boxes = self.boxes.astype(float).round(3).tolist()
        scores = self.scores.astype(float).round(6).tolist()
        return [
            {"box": box, "score": score, "class_id": class_id, "name": name}
            for box, score, class_id, name in zip(boxes, scores, self.class_ids.tolist(), self.names, strict=True)
        ]


def unpad(outputs: Sequence[NDArray[Any]], class_names: Sequence[str]) -> list[Detections]:
    """Copy a model's `boxes`, `scores`, `class_ids` and `count` into one `Detections` per frame."""
    return [
        Detections(boxes[:n].copy(), scores[:n].copy(), ids[:n].astype(np.int64), class_names, bool(n == len(scores)))
        for boxes, scores, ids, n in zip(*outputs, strict=True)
    ]
