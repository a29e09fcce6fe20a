"""A fixed set of GPU buffers for one frame shape: one upload, one replay and one small download per request."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.engines.engine import Request
from yolo_runtime.engines.gpu import cudart
from yolo_runtime.engines.gpu.cudart import DeviceBuffer, Event, Stream
from yolo_runtime.engines.sessions import ort
from yolo_runtime.metadata import DECODED_OUTPUTS

ALIGNMENT = 256
Layout = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]  # each tensor's shape and type, by name


class DeviceFrame(NamedTuple):
    """A frame that is already in GPU memory."""

    value: Any  # the OrtValue that keeps it alive
    shape: tuple[int, ...]


class Streams(NamedTuple):
    upload: Stream
    compute: Stream


class Block:
    """Several tensors in one device allocation, so that one copy moves them all to or from pinned memory."""

    def __init__(self, layout: Layout, *, mirrored: bool) -> None:
        self.layout, self.offsets, self.size = layout, {}, 0
        for name, (shape, dtype) in layout.items():
            self.offsets[name] = self.size
            self.size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        self.device = DeviceBuffer(self.size)
        self.pinned = cudart.pinned_bytes(self.size) if mirrored else np.empty(0, np.uint8)
        self.host: dict[str, NDArray[Any]] = {
            name: np.ndarray(*layout[name], self.pinned, offset) for name, offset in self.offsets.items() if mirrored
        }

    def address(self, name: str) -> int:
        return self.device.address + self.offsets[name]

    def bind(self, bind: Any, device: int) -> None:
        for name, (shape, dtype) in self.layout.items():
            bind(name, "cuda", device, dtype.type, list(shape), self.address(name))


class Slot:
    """A captured graph ignores later bindings, so each slot binds once and has a graph id of its own."""

    def __init__(
        self, session: Any, request: Request, outputs: Layout, streams: Streams, device: int, graph_id: int
    ) -> None:
        self.session, self.streams = session, streams
        scalar = (), np.dtype(np.float32)
        self.inputs = Block(
            {"conf": scalar, "iou": scalar, "images": (request.shape, np.dtype(np.uint8))}, mirrored=True
        )
        self.results = Block(
            {name: item for name, item in outputs.items() if name not in DECODED_OUTPUTS}, mirrored=True
        )
        self.candidates = Block({name: outputs[name] for name in DECODED_OUTPUTS}, mirrored=False)
        self.binding = session.io_binding()
        self.inputs.bind(self.binding.bind_input, device)
        self.results.bind(self.binding.bind_output, device)
        self.candidates.bind(self.binding.bind_output, device)
        self.options = run_options(graph_id)
        self.options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.uploaded, self.done = Event(), Event()

    def launch(self, request: Request, copiers: Executor) -> None:
        """Queue the request and return without waiting for it."""
        inputs, results, (upload, compute) = self.inputs, self.results, self.streams
        inputs.host["conf"][...], inputs.host["iou"][...] = request.conf, request.iou
        on_device = isinstance(request.frames[0], DeviceFrame)
        if not on_device:  # one core copies more slowly than the GPU detects, so a batch is shared out
            list((copiers.map if len(request.frames) > 1 else map)(np.copyto, inputs.host["images"], request.frames))
        size = inputs.offsets["images"] if on_device else inputs.size
        upload.copy(inputs.device.address, inputs.pinned.ctypes.data, size, cudart.TO_DEVICE)
        if on_device:
            gather_frames(request.frames, inputs.address("images"), upload)
        upload.record(self.uploaded)
        compute.follow(self.uploaded)
        self.session.run_with_iobinding(self.binding, self.options)
        compute.copy(results.pinned.ctypes.data, results.device.address, results.size, cudart.TO_HOST)
        compute.record(self.done)

    def wait(self) -> list[NDArray[Any]]:
        """The results, as views that the next launch overwrites."""
        self.done.wait()
        return list(self.results.host.values())

    def fetch_candidates(self, index: int) -> list[NDArray[Any]]:
        arrays = []
        for name, (shape, dtype) in self.candidates.layout.items():
            arrays.append(array := np.empty(shape[1:], dtype))
            source = self.candidates.address(name) + index * array.nbytes
            self.streams.upload.copy(array.ctypes.data, source, array.nbytes, cudart.TO_HOST)
        self.streams.upload.wait()
        return arrays


def gather_frames(frames: Sequence[DeviceFrame], target: int, stream: Stream) -> None:
    """Copy frames side by side within the GPU, and wait, so that their owner may write to them again."""
    size = math.prod(frames[0].shape)
    for index, frame in enumerate(frames):
        stream.copy(target + index * size, frame.value.data_ptr(), size, cudart.ON_DEVICE)
    stream.wait()


def run_options(graph_id: int) -> Any:
    """A graph id of -1 runs without capturing."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
