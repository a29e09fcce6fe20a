"""What `Detector` needs from a provider, and the part that they all share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.detections import Detections
from yolo_runtime.images import Pixels, swap_red_and_blue
from yolo_runtime.metadata import RESULTS, ModelInfo
from yolo_runtime.nms import greedy_nms

Arrays = Sequence[NDArray[Any]]
Pending = Callable[[], list[Detections]]  # waits for a request that has been started
BATCH_BYTES = 256 << 20  # of pixels in one request


class DeviceArray(NamedTuple):
    """Contiguous uint8 pixels in GPU memory."""

    address: int
    shape: tuple[int, ...]
    owner: object  # keeps the memory alive


class Input(NamedTuple):
    """A checked frame of (height, width, 3)."""

    pixels: Pixels | DeviceArray
    bgr: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """(height, width)"""
        return self.pixels.shape[0], self.pixels.shape[1]

    def rgb(self) -> Pixels:
        assert isinstance(self.pixels, np.ndarray)
        return swap_red_and_blue(self.pixels) if self.bgr else self.pixels


class Selection(NamedTuple):
    """Which detections to keep."""

    conf: float
    iou: float
    class_ids: tuple[int, ...] = ()  # empty for all
    agnostic: bool = False


class Request(NamedTuple):
    frames: Sequence[Input]  # of one `Engine.batch_key`
    selection: Selection

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.frames), *self.frames[0].pixels.shape

    def images(self) -> Pixels:
        """The frames as the file's `images` input."""
        if len(self.frames) == 1:
            return np.ascontiguousarray(self.frames[0].rgb())[None]
        return np.stack([frame.rgb() for frame in self.frames])


@dataclass(frozen=True)
class EngineOptions:
    path: Path
    info: ModelInfo
    max_detections: int
    threads: int | None = None
    device: int = 0


class Engine(ABC):
    max_batch = 4
    in_flight = 1  # how many requests a stream should keep started

    def __init__(self, options: EngineOptions) -> None:
        self.path = options.path
        self.info = options.info
        self.max_detections = options.max_detections
        self.outputs = [*RESULTS, "exact"] if self.info.fixed_nms else list(RESULTS)

    @abstractmethod
    def run(self, request: Request) -> list[Detections]: ...

    def start(self, request: Request) -> Pending:
        """Begin a request. Its frames may be reused once this returns."""
        found = self.run(request)
        return lambda: found

    def warm(self, request: Request) -> None:
        """Do now whatever later requests of this shape would wait for."""
        self.run(request)

    def batch_key(self, frame: Input) -> Hashable:
        """Frames with equal keys can share a request."""
        return frame.size

    def batch_limit(self, frame: Input) -> int:
        """How many frames like this one a request may hold."""
        if self.info.frame:
            return 1
        return max(1, min(self.max_batch, BATCH_BYTES // math.prod(frame.pixels.shape)))

    def frame_buffer(self, height: int, width: int) -> Pixels:
        return np.zeros((height, width, 3), np.uint8)

    def adopt(self, tensor: Any, *, bgr: bool) -> DeviceArray | None:
        """Take a frame that is in GPU memory, or return None where the provider cannot."""
        return None

    def thresholds(self, selection: Selection) -> dict[str, NDArray[np.float32]]:
        """The file's inputs besides `images`."""
        if self.info.fixed_thresholds:
            return {}
        return {"conf": np.array(selection.conf, np.float32), "iou": np.array(selection.iou, np.float32)}

    def finish(
        self, request: Request, outputs: Mapping[str, NDArray[Any]], decoded: Callable[[int], Arrays]
    ) -> list[Detections]:
        """Unpack `self.outputs`. Where the file's NMS cannot give the answer, redo it on a frame's `decoded` arrays."""
        found = []
        for index, frame in enumerate(request.frames):
            ours = {name: outputs[name][index] for name in self.outputs}
            picked = self._pick(request.selection, ours)
            if picked is None:
                picked = self._suppress(request.selection, frame, *decoded(index))
            found.append(self.detections(frame, *picked))
        return found

    def detections(
        self, frame: Input, boxes: NDArray[Any], scores: NDArray[Any], class_ids: NDArray[Any]
    ) -> Detections:
        """The arrays are copied, as they may be views of buffers that the next request overwrites."""
        capped = len(scores) == self.max_detections
        return Detections(boxes.copy(), scores.copy(), class_ids.astype(np.int64), self.info.names, capped, frame.bgr)

    def _pick(self, selection: Selection, outputs: Mapping[str, NDArray[Any]]) -> Arrays | None:
        """The selection's rows among the file's results, or None if some may be missing from them."""
        info = self.info
        other_thresholds = info.fixed_thresholds and (selection.conf, selection.iou) != (info.conf, info.iou)
        if selection.agnostic or other_thresholds or not outputs.get("exact", True):
            return None
        count = int(outputs["count"])
        columns = [outputs[name][:count] for name in ("boxes", "scores", "class_ids")]
        if selection.class_ids:
            wanted = np.isin(columns[2], selection.class_ids)
            columns = [column[wanted] for column in columns]
        if count == info.max_detections and len(columns[0]) < self.max_detections:
            return None
        return [column[: self.max_detections] for column in columns]

    def _suppress(self, selection: Selection, frame: Input, boxes: NDArray[Any], scores: NDArray[Any]) -> Arrays:
        conf, iou, wanted, agnostic = selection
        if wanted:
            scores = scores * np.isin(np.arange(scores.shape[1]), wanted)
        rows, class_ids = greedy_nms(boxes, scores, conf, iou, self.max_detections, agnostic=agnostic)
        height, width = frame.size
        corner = np.array([width, height, width, height], np.float32)
        return boxes[rows].clip(0, corner), scores[rows, class_ids], class_ids
