"""What `Detector` needs from a provider, and the part that they all share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.detections import Detections, unpad
from yolo_runtime.metadata import RESULTS, ModelInfo
from yolo_runtime.nms import greedy_nms

Arrays = Sequence[NDArray[Any]]


class Request(NamedTuple):
    frames: Sequence[Any]  # of one shape, and all on the host or all on the GPU
    conf: float
    iou: float

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.frames), *self.frames[0].shape

    def thresholds(self) -> dict[str, NDArray[np.float32]]:
        return {"conf": np.array(self.conf, np.float32), "iou": np.array(self.iou, np.float32)}

    def feed(self) -> dict[str, NDArray[Any]]:
        images = np.ascontiguousarray(self.frames[0])[None] if len(self.frames) == 1 else np.stack(self.frames)
        return {"images": images} | self.thresholds()


class Engine(ABC):
    max_batch = 4
    in_flight = 1  # how many requests a stream should keep started

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.outputs = [*RESULTS, "exact"] if info.fixed_nms else list(RESULTS)

    @abstractmethod
    def run(self, request: Request) -> list[Detections]: ...

    def start(self, request: Request) -> Callable[[], list[Detections]]:
        """Begin a request, and return the call that waits for it. The frames may be reused once this returns."""
        found = self.run(request)
        return lambda: found

    def adopt(self, frame: Any) -> Any:
        """Take a frame that is in GPU memory, or return None where the provider cannot."""
        return None

    def finish(self, request: Request, outputs: Arrays, candidates: Callable[[int], Arrays]) -> list[Detections]:
        """Unpack `self.outputs`. `candidates` fetches a frame's boxes and scores if its NMS was not exact."""
        found = unpad(outputs[: len(RESULTS)], self.info.names)
        _, height, width, _ = request.shape
        for index in np.flatnonzero(~outputs[-1]).tolist() if self.info.fixed_nms else ():
            boxes, scores = candidates(index)
            rows, class_ids = greedy_nms(boxes, scores, request.conf, request.iou, self.info.max_detections)
            clipped = boxes[rows].clip(0, np.array([width, height, width, height], np.float32))
            capped = len(rows) == self.info.max_detections
            found[index] = Detections(clipped, scores[rows, class_ids], class_ids, self.info.names, capped)
        return found
