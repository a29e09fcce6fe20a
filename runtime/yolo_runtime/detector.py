"""The class that apps embed."""

import functools
import logging
import numbers
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from yolo_runtime.choices import Provider
from yolo_runtime.detections import Detections, class_ids_of
from yolo_runtime.engines.engine import Engine, EngineOptions, Input, Pending, Request, Selection
from yolo_runtime.engines.forking import EngineHolder
from yolo_runtime.errors import YoloError
from yolo_runtime.images import Pixels, as_pixels, check_shape
from yolo_runtime.metadata import read_info
from yolo_runtime.support.files import StrPath
from yolo_runtime.tiling import detect_tiled

log = logging.getLogger("yolo")
Classes = Iterable[str | int]
DLPACK_CUDA = 2
MOST_DETECTIONS = 100_000
OPEN_BATCHES = 8  # of different sizes; more would keep a long list of paths in memory at once


class Detector:
    """Finds objects with a file from `yolo-export onnx`. One instance is safe to share between threads.

    A frame is an RGB uint8 array of (height, width, 3), a Pillow image, a path, an encoded image's bytes or file, or on
    a GPU provider a tensor with DLPack. With `bgr=True`, arrays and tensors are in OpenCV's channel order. With no
    `provider`, the fastest that works is used. `threads` limits the CPU providers, `device` picks the GPU, and
    `max_detections` replaces the file's cap.
    """

    def __init__(
        self,
        model: StrPath,
        provider: Provider | None = None,
        *,
        bgr: bool = False,
        threads: int | None = None,
        device: int = 0,
        max_detections: int | None = None,
    ) -> None:
        self.path = Path(model)
        self.bgr = bgr
        self.info = read_info(self.path)
        if self.info.outputs != "detections":
            raise YoloError(
                f"{model}: it has {self.info.outputs} outputs, and no NMS; export it with --outputs detections"
            )
        self.max_detections = self.info.max_detections if max_detections is None else max_detections
        check_max_detections(self.max_detections)
        threads = None if threads in (None, 0) else _count("threads", threads)
        options = EngineOptions(self.path, self.info, self.max_detections, threads, device)
        self._holder = EngineHolder(provider, options)
        self._cap_reported = max_detections is not None  # a caller who sets the cap knows of it

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the path and the options, and opens the file again."""
        holder = self._holder
        reopen = functools.partial(
            type(self),
            bgr=self.bgr,
            threads=holder.options.threads,
            device=holder.options.device,
            max_detections=self.max_detections,
        )
        return reopen, (holder.options.path, holder.asked)

    @property
    def provider(self) -> Provider:
        return self._holder.provider

    @property
    def names(self) -> list[str]:
        """The class names, by class id."""
        return self.info.names

    def __call__(
        self,
        frame: Any,
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes = (),
        agnostic: bool = False,
    ) -> Detections:
        """Keep scores above `conf`, and drop a box that overlaps a better one of its class by more than `iou`.

        Both default to the file's. `classes` keeps only these names or ids. With `agnostic`, a better box of any class
        counts.
        """
        selection = self._selection(conf, iou, classes, agnostic)
        return self._reported(self._engine.run(Request([self._accept(frame)], selection)))[0]

    def batch(
        self,
        frames: Iterable[Any],
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes = (),
        agnostic: bool = False,
    ) -> list[Detections]:
        """The answers of single calls, for any mix of sizes. Frames of one size run together."""
        engine = self._engine
        selection = self._selection(conf, iou, classes, agnostic)
        found: dict[int, Detections] = {}
        waiting: defaultdict[Hashable, dict[int, Input]] = defaultdict(dict)

        def run(key: Hashable) -> None:
            group = waiting.pop(key)
            found.update(zip(group, engine.run(Request(list(group.values()), selection)), strict=True))

        for index, frame in enumerate(self._accept_all(frames, held=True)):
            key = engine.batch_key(frame)
            waiting[key][index] = frame
            if len(waiting[key]) >= engine.batch_limit(frame):
                run(key)
            elif len(waiting) > OPEN_BATCHES:
                run(next(iter(waiting)))
        for key in list(waiting):
            run(key)
        return self._reported([found[index] for index in range(len(found))])

    def stream(
        self,
        frames: Iterable[Any],
        conf: float | None = None,
        iou: float | None = None,
        *,
        batch: int = 1,
        classes: Classes = (),
        agnostic: bool = False,
    ) -> Iterator[Detections]:
        """Yield each frame's detections in order. On a GPU, one frame's upload overlaps the last one's compute.

        With `batch` over 1, up to that many consecutive frames of one size run together.
        """
        engine = self._engine
        selection = self._selection(conf, iou, classes, agnostic)
        started: deque[Pending] = deque()
        try:
            for group in self._consecutive_batches(frames, batch):
                started.append(engine.start(Request(group, selection)))
                if len(started) == engine.in_flight:
                    yield from self._reported(started.popleft()())
            while started:
                yield from self._reported(started.popleft()())
        finally:
            for wait in started:  # a stream that is left early must still hand its buffers back
                wait()

    def tiled(
        self,
        frame: Any,
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes = (),
        agnostic: bool = False,
    ) -> Detections:
        """For small objects in a large host frame: detect on overlapping tiles, and count each object once."""
        conf, iou, class_ids, _ = self._selection(conf, iou, classes, agnostic)
        pixels = as_pixels(frame)
        is_bgr = self.bgr and hasattr(frame, "__array__")
        if self.bgr and not is_bgr:  # its tiles are arrays, and so are taken for BGR
            pixels = pixels[..., ::-1]
        detect = functools.partial(self.batch, conf=conf, iou=iou, classes=class_ids, agnostic=agnostic)
        found = detect_tiled(detect, pixels, (self.info.width, self.info.height), conf, agnostic=agnostic)
        return replace(found, bgr=is_bgr)

    def warm(self, height: int, width: int, batch: int = 1) -> None:
        """Build now whatever frames of this size would wait for later: a compiled model, buffers or a CUDA graph."""
        engine = self._engine
        frame = self._accept(np.broadcast_to(np.uint8(128), _frame_shape(height, width)))
        engine.warm(
            Request(
                [frame] * min(_count("batch", batch), 1 if self.info.frame else engine.max_batch),
                self._selection(None, None, (), False),
            )
        )

    def frame_buffer(self, height: int, width: int) -> Pixels:
        """An array for a decoder to fill. On a GPU provider it is pinned, so the GPU reads it with no host copy."""
        return self._engine.frame_buffer(*_frame_shape(height, width)[:2])

    @property
    def _engine(self) -> Engine:
        return self._holder.engine

    def _selection(self, conf: float | None, iou: float | None, classes: Classes, agnostic: bool) -> Selection:
        info = self.info
        conf = info.conf if conf is None else conf
        iou = info.iou if iou is None else iou
        check_thresholds(conf, iou)
        if info.fixed_thresholds and (conf < info.conf or iou != info.iou):
            raise YoloError(
                f"{self.path}: its thresholds are fixed at conf {info.conf:g} and iou {info.iou:g}, so only conf can "
                "rise; export it again without --fixed-thresholds"
            )
        return Selection(conf, iou, tuple(class_ids_of(classes, info.names)), agnostic)

    def _consecutive_batches(self, frames: Iterable[Any], batch: int) -> Iterator[list[Input]]:
        engine = self._engine
        group: list[Input] = []
        for frame in self._accept_all(frames, held=batch > 1):
            if group and engine.batch_key(frame) != engine.batch_key(group[0]):
                yield group
                group = []
            group.append(frame)
            if len(group) >= min(batch, engine.batch_limit(frame)):
                yield group
                group = []
        if group:
            yield group

    def _accept_all(self, frames: Iterable[Any], *, held: bool) -> Iterator[Input]:
        """Arrays from an iterator are copied if they are `held` for a batch: it may refill one buffer each time."""
        is_one = isinstance(frames, str | bytes) or hasattr(frames, "read") or getattr(frames, "ndim", 4) != 4
        if is_one or not isinstance(frames, Iterable):
            raise YoloError("frames: this is one frame; put it in a list, or call the detector with it")
        copies = held and not isinstance(frames, Sequence | np.ndarray)
        for index, given in enumerate(frames):
            try:
                frame = self._accept(given)
            except YoloError as error:
                raise YoloError(f"frames[{index}]: {str(error).removeprefix('frame: ')}") from error
            if copies and isinstance(frame.pixels, np.ndarray):
                frame = Input(frame.pixels.copy(), frame.bgr)
            yield frame

    def _accept(self, frame: Any) -> Input:
        if hasattr(frame, "__dlpack_device__") and frame.__dlpack_device__()[0] == DLPACK_CUDA:
            on_device = self._engine.adopt(frame, bgr=self.bgr)
            if on_device is None:
                raise YoloError(
                    f"frame: it is on a GPU, but the provider is {self.provider}; copy it to the host first"
                )
            accepted = Input(on_device, self.bgr)
        else:
            accepted = Input(as_pixels(frame), self.bgr and hasattr(frame, "__array__"))  # files decode to RGB
        if cause := self.info.size_refusal(*accepted.size):
            raise YoloError(f"frame: {cause}")
        return accepted

    def _reported(self, found: list[Detections]) -> list[Detections]:
        if not self._cap_reported and any(one.capped for one in found):
            self._cap_reported = True
            advice = "raise conf, or export with a higher --max-detections"
            log.warning("%s: a frame reached the cap of %d detections; %s", self.path, self.max_detections, advice)
        return found


def _count(name: str, value: Any) -> int:
    """Whole floats will do, as OpenCV gives a video's size in those."""
    if not isinstance(value, numbers.Real) or not float(value).is_integer() or value < 1:
        raise YoloError(f"{name}: {value!r} is not a whole number of 1 or more")
    return int(float(value))


def _frame_shape(height: int, width: int) -> tuple[int, int, int]:
    shape = _count("height in pixels", height), _count("width in pixels", width), 3
    check_shape(shape, "uint8")
    return shape


def check_thresholds(conf: float | None, iou: float | None) -> None:
    for name, value in (("conf", conf), ("iou", iou)):
        if value is not None and (isinstance(value, str) or not 0 <= value <= 1):
            raise YoloError(f"{name}: {value!r} is out of range; use a fraction from 0 to 1")


def check_max_detections(count: int) -> None:
    if not 1 <= count <= MOST_DETECTIONS:
        raise YoloError(f"max-detections: {count} is out of range; use 1 to {MOST_DETECTIONS}")
