"""The class that apps embed."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolo_runtime.detections import CONF, IOU, Detections
from yolo_runtime.engines.engine import Request
from yolo_runtime.engines.providers import choose_provider, open_engine
from yolo_runtime.errors import YoloError
from yolo_runtime.images import as_pixels
from yolo_runtime.metadata import read_info
from yolo_runtime.support.files import StrPath

log = logging.getLogger("yolo")
DLPACK_CUDA = 2
BATCH_BYTES = 256 << 20  # of pixels in one run


class Detector:
    """Finds objects with a file from `yolo-export onnx`. One instance is safe to share between threads.

    A frame is an RGB uint8 array of (height, width, 3), a Pillow image, a path, or on a GPU provider any such tensor
    with DLPack. With `bgr=True`, arrays are in OpenCV's channel order. `provider` is cpu, cuda, tensorrt or openvino;
    omitted, the best that works. `threads` limits the CPU providers, and `device` picks the GPU.
    """

    def __init__(
        self,
        model: StrPath,
        provider: str | None = None,
        *,
        bgr: bool = False,
        threads: int | None = None,
        device: int = 0,
    ) -> None:
        self.path, self.bgr = Path(model), bgr
        self.info = read_info(self.path)
        if self.info.outputs != "detections":
            raise YoloError(
                f"{model}: it has {self.info.outputs} outputs, and no NMS; export it with --outputs detections"
            )
        self.provider = choose_provider(provider, self.info)
        self._engine = open_engine(self.path, self.info, self.provider, threads=threads, device=device)
        self._cap_reported = False

    @property
    def names(self) -> list[str]:
        """The class names, by class id."""
        return self.info.names

    def __call__(self, frame: Any, conf: float = CONF, iou: float = IOU) -> Detections:
        """Keep scores above `conf`, and drop a box that overlaps a better one of its class by more than `iou`."""
        check_thresholds(conf, iou)
        return self._reported(self._engine.run(Request([self._accept(frame)], conf, iou)))[0]

    def batch(self, frames: Iterable[Any], conf: float = CONF, iou: float = IOU) -> list[Detections]:
        """The answers of single calls, for any mix of sizes. Frames of one size run together."""
        check_thresholds(conf, iou)
        found: dict[int, Detections] = {}
        waiting: defaultdict[object, dict[int, Any]] = defaultdict(dict)

        def run(kind: object) -> None:
            group = waiting.pop(kind)
            found.update(zip(group, self._engine.run(Request(list(group.values()), conf, iou)), strict=True))

        for index, frame in enumerate(self._accept_all(frames, held=True)):
            waiting[_kind(frame)][index] = frame
            if len(waiting[_kind(frame)]) == self._most(frame, self._engine.max_batch):
                run(_kind(frame))
            elif len(waiting) > 8:  # so that a long list of paths is never all in memory at once
                run(next(iter(waiting)))
        for kind in list(waiting):
            run(kind)
        return self._reported([found[index] for index in range(len(found))])

    def stream(
        self, frames: Iterable[Any], conf: float = CONF, iou: float = IOU, *, batch: int = 1
    ) -> Iterator[Detections]:
        """Yield each frame's detections in order. On a GPU, one frame's upload overlaps the last one's compute.

        With `batch` over 1, up to that many consecutive frames of one size run together.
        """
        check_thresholds(conf, iou)
        started: deque[Callable[[], list[Detections]]] = deque()
        for group in self._runs_of_one_kind(frames, max(1, batch)):
            started.append(self._engine.start(Request(group, conf, iou)))
            if len(started) == self._engine.in_flight:
                yield from self._reported(started.popleft()())
        for wait in started:
            yield from self._reported(wait())

    def _runs_of_one_kind(self, frames: Iterable[Any], batch: int) -> Iterator[list[Any]]:
        group: list[Any] = []
        for frame in self._accept_all(frames, held=batch > 1):
            if group and _kind(frame) != _kind(group[0]):
                yield group
                group = []
            group.append(frame)
            if len(group) == self._most(frame, batch):
                yield group
                group = []
        if group:
            yield group

    def _accept_all(self, frames: Iterable[Any], *, held: bool) -> Iterator[Any]:
        """Arrays from an iterator are copied if they are `held` for a batch: it may refill one buffer each time."""
        if isinstance(frames, str) or not isinstance(frames, Iterable) or getattr(frames, "ndim", 4) != 4:
            raise YoloError("frames: this is one frame; put it in a list, or call the detector with it")
        copies = held and not isinstance(frames, Sequence | np.ndarray)
        for frame in map(self._accept, frames):
            yield frame.copy() if copies and isinstance(frame, np.ndarray) else frame

    def _accept(self, frame: Any) -> Any:
        if not hasattr(frame, "__dlpack_device__") or frame.__dlpack_device__()[0] != DLPACK_CUDA:
            return as_pixels(frame, bgr=self.bgr)
        if self.bgr:
            raise YoloError("frame: bgr=True is for host arrays; flip a GPU frame's channels where it is, and drop bgr")
        if (adopted := self._engine.adopt(frame)) is None:
            raise YoloError(f"frame: it is on a GPU, but the provider is {self.provider}; copy it to the host first")
        return adopted

    def _most(self, frame: Any, batch: int) -> int:
        return max(1, min(batch, BATCH_BYTES // math.prod(frame.shape)))

    def _reported(self, found: list[Detections]) -> list[Detections]:
        if not self._cap_reported and any(one.capped for one in found):
            self._cap_reported = True
            message = (
                "%s: a frame reached the cap of %d detections; raise conf, or export with a higher --max-detections"
            )
            log.warning(message, self.path, self.info.max_detections)
        return found


def check_thresholds(conf: float, iou: float) -> None:
    for name, value in (("conf", conf), ("iou", iou)):
        if not 0 <= value <= 1:
            raise YoloError(f"{name}: {value} is out of range; use a fraction from 0 to 1")


def _kind(frame: Any) -> object:
    return type(frame), frame.shape
