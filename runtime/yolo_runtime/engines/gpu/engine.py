"""What the GPU providers share: two streams, a pool of slots, frames from DLPack, and taking turns."""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from yolo_runtime.detections import Detections
from yolo_runtime.engines.engine import DeviceArray, Engine, EngineOptions, Pending, Request
from yolo_runtime.engines.gpu import dlpack
from yolo_runtime.engines.gpu.batching import Batcher
from yolo_runtime.engines.gpu.driver import Gpu, Stream, pinned_bytes
from yolo_runtime.engines.gpu.slots import Slot
from yolo_runtime.errors import YoloError
from yolo_runtime.images import Pixels
from yolo_runtime.support.threads import usable_cores

T = TypeVar("T")
IDLE_SLOTS = 4


class GpuEngine(Engine):
    """Frames go up on one stream while the other computes. Only one thread at a time queues work for the second."""

    max_batch = 32
    in_flight = 2

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self.gpu = Gpu(options.device)
        with self.gpu:
            self.uploads = Stream(self.gpu)
            self.compute = Stream(self.gpu)
        self.queueing = threading.Lock()
        self.copiers = ThreadPoolExecutor(min(8, usable_cores()), "yolo-copy")
        self._idle: deque[Slot] = deque(maxlen=IDLE_SLOTS)
        self._batcher = Batcher(self.in_flight)

    @abstractmethod
    def enqueue(self, request: Request, slot: Slot) -> Pending:
        """Queue the work, recording the slot's `frames_read` and `done`. Returns the call that unpacks the results."""

    def joins(self, batch: Request, other: Request) -> bool:
        """Whether another thread's request may be added to this batch."""
        return False

    def on_gpu(self, work: Callable[[], T]) -> T:
        with self.gpu:
            return work()

    def run(self, request: Request) -> list[Detections]:
        return self._batcher.run(request, self._run_alone, self.joins)

    def start(self, request: Request) -> Pending:
        def begin() -> tuple[Slot, Pending]:
            slot, unpack = self._launch(request)
            slot.frames_read.wait()
            return slot, unpack

        launched = self.on_gpu(begin)
        return lambda: self.on_gpu(lambda: self._collect(*launched))

    def warm(self, request: Request) -> None:
        """Twice at once, which gives both of a stream's slots their buffers."""
        frames = request.frames[: self.batch_limit(request.frames[0])]
        for wait in [self.start(Request(frames, request.selection)) for _ in range(self.in_flight)]:
            wait()

    def frame_buffer(self, height: int, width: int) -> Pixels:
        pixels = self.on_gpu(lambda: pinned_bytes(self.gpu, height * width * 3))
        pixels.fill(0)
        return pixels.reshape(height, width, 3)

    def adopt(self, tensor: Any, *, bgr: bool) -> DeviceArray:
        device = tensor.__dlpack_device__()[1]
        if device != self.gpu.index:
            raise YoloError(f"frame: it is on GPU {device}, but the detector is on GPU {self.gpu.index}; move either")
        return dlpack.borrow(tensor, self.uploads.address)

    def _run_alone(self, request: Request) -> list[Detections]:
        return self.on_gpu(lambda: self._collect(*self._launch(request)))

    def _launch(self, request: Request) -> tuple[Slot, Pending]:
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = Slot(self.gpu)
        try:
            return slot, self.enqueue(request, slot)
        except BaseException:  # the slot is about to be freed, with copies from it perhaps still queued
            self.uploads.wait()
            self.compute.wait()
            raise

    def _collect(self, slot: Slot, unpack: Pending) -> list[Detections]:
        slot.done.wait()
        found = unpack()
        self._idle.append(slot)
        return found
