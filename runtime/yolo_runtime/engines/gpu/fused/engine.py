"""Running plans on the GPU: one copy of the weights, one block of work memory, and a graph for each shape."""

import struct
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.detections import Detections
from yolo_runtime.engines.engine import DeviceArray, EngineOptions, Input, Pending, Request
from yolo_runtime.engines.gpu.driver import Chip, Gpu, Graph, Kernel, KernelCall, Memory
from yolo_runtime.engines.gpu.engine import GpuEngine
from yolo_runtime.engines.gpu.fused.header import Geometry, Header
from yolo_runtime.engines.gpu.fused.kernel_cache import SCRATCH_ARGUMENTS, load_binaries
from yolo_runtime.engines.gpu.fused.launches import HEADER, WARPS, WEIGHTS, Argument, Launch, Pointer, Variant
from yolo_runtime.engines.gpu.fused.layers import Network
from yolo_runtime.engines.gpu.fused.plan import RESULT_FIELDS, Plan, Program
from yolo_runtime.engines.gpu.fused.weights import Weights
from yolo_runtime.engines.gpu.slots import Buffers, Slot, Upload
from yolo_runtime.engines.onnx_file import OnnxFile
from yolo_runtime.engines.self_check import check_engine
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import ModelInfo
from yolo_runtime.placement import rows_read

LEAST_GENERATION = 80
KEPT_LANES = 128
WORK_SHARE = 0.25  # of the memory that is free at loading, the most that a batch may work in
INT32_VALUES = (1 << 31) - (1 << 24)  # with room for the masked cells of a last tile


class Lane(NamedTuple):
    """The graphs of one batch size and network input. The fit is apart, so that its end can be waited for."""

    fit: Graph
    network: Graph
    results: int  # their address
    limit: int  # the rows of each frame there


def make_program(info: ModelInfo, chip: Chip, max_detections: int) -> Program:
    classes = len(info.names)
    return Program(Network(info.layers), Weights(), Header(classes), chip, classes, info.fill, max_detections)


def load_kernels(gpu: Gpu, variants: set[Variant]) -> dict[Variant, Kernel]:
    if gpu.chip.generation < LEAST_GENERATION:
        raise YoloError(f"fused needs compute capability 8.0 or later, not the {gpu}; use the cuda provider")
    kernels = {}
    for variant, (cubin, shared_bytes) in load_binaries(variants, gpu.chip.generation).items():
        if shared_bytes > gpu.chip.shared_bytes:
            raise YoloError(f"fused needs more shared memory than the {gpu} has; use the cuda provider")
        kernels[variant] = Kernel(gpu, cubin, variant.kernel, WARPS, shared_bytes)
    return kernels


class FusedEngine(GpuEngine):
    def __init__(self, options: EngineOptions) -> None:
        _check_file(options)
        super().__init__(options)
        self._program = make_program(self.info, self.gpu.chip, self.max_detections)
        self._lanes: dict[tuple[int, int, int], Lane] = {}  # least recently used first
        self._work = Buffers(self.gpu)
        self._work_size = 0
        alone = Plan(self._program, 1, self.info.height, self.info.width)  # which also reserves every weight
        with self.gpu:
            self.max_batch = self._largest_batch(alone)
            self._header = Memory(self.gpu, self._program.header.size(self.max_batch))
            largest = Plan(self._program, self.max_batch, self.info.height, self.info.width)
            self._kernels = load_kernels(self.gpu, largest.variants())
            self._weights = self._upload_weights()
            self._reserve_work(alone.work_size)
        check_engine(self, f"fused on the {self.gpu}")

    def batch_key(self, frame: Input) -> Hashable:
        """Frames of any size share a batch, if the network runs at one size for them."""
        return self.info.place(*frame.size).input_size

    def joins(self, batch: Request, other: Request) -> bool:
        alike = batch.selection == other.selection and self.batch_key(batch.frames[0]) == self.batch_key(
            other.frames[0]
        )
        return alike and len(batch.frames) + len(other.frames) <= self.batch_limit(other.frames[0])

    def enqueue(self, request: Request, slot: Slot) -> Pending:
        batch = len(request.frames)
        header = slot.header.host(self._program.header.size(batch))
        self._program.header.write(header, request.selection, self._upload_frames(request, slot))
        read_in_place = any(isinstance(frame.pixels, DeviceArray) for frame in request.frames)
        if not read_in_place:
            self.uploads.record(slot.frames_read)
        with self.queueing:
            lane = self._lane(batch, *self.info.place(*request.frames[0].size).input_size)
            results = slot.results.host(4 * batch * (lane.limit * RESULT_FIELDS + 1))
            self.compute.upload(self._header.address, header)
            self.compute.follow(slot.uploaded)
            self.compute.launch(lane.fit)
            if read_in_place:
                self.compute.record(slot.frames_read)
            self.compute.launch(lane.network)
            self.compute.download(results, lane.results)
            self.compute.record(slot.done)
        return lambda: list(map(self._unpack, request.frames, results.view(np.float32).reshape(batch, -1)))

    def _upload_frames(self, request: Request, slot: Slot) -> list[Geometry]:
        placements = [self.info.place(*frame.size) for frame in request.frames]
        uploads = {
            index: Upload.of(frame.pixels, _rows_to_upload(frame.size[0], placements[index].height))
            for index, frame in enumerate(request.frames)
            if isinstance(frame.pixels, np.ndarray)
        }
        addresses = dict(zip(uploads, slot.upload(list(uploads.values()), self.uploads, self.copiers), strict=True))
        geometries = []
        for index, (frame, at) in enumerate(zip(request.frames, placements, strict=True)):
            address = frame.pixels.address if isinstance(frame.pixels, DeviceArray) else addresses[index]
            packed = index in uploads and uploads[index].rows is not None
            geometries.append(Geometry(address, *frame.size, at.top, at.left, at.height, at.width, packed, frame.bgr))
        return geometries

    def _unpack(self, frame: Input, results: NDArray[np.float32]) -> Detections:
        rows = results[: RESULT_FIELDS * int(results[-1])].reshape(-1, RESULT_FIELDS)
        return self.detections(frame, rows[:, :4], rows[:, 4], rows[:, 5])

    def _lane(self, batch: int, rows: int, columns: int) -> Lane:
        shape = batch, rows, columns
        lane = self._lanes.pop(shape, None) or self._new_lane(Plan(self._program, *shape))
        self._lanes[shape] = lane
        if len(self._lanes) > KEPT_LANES:
            del self._lanes[next(iter(self._lanes))]  # the driver frees a graph only once it has run
        return lane

    def _new_lane(self, plan: Plan) -> Lane:
        work = self._reserve_work(plan.work_size)
        bases = {buffer: work + offset for buffer, offset in plan.offsets.items()}
        bases |= {HEADER: self._header.address, WEIGHTS: self._weights.address}
        fit, *network = (self._kernel_call(launch, bases) for launch in plan.launches)
        graphs = Graph.of_kernels(self.gpu, [fit]), Graph.of_kernels(self.gpu, network)
        return Lane(*graphs, bases[plan.results.buffer], plan.limit)

    def _kernel_call(self, launch: Launch, bases: dict[int, int]) -> KernelCall:
        arguments = b"".join(_encoded(argument, bases) for argument in launch.arguments)
        return KernelCall(self._kernels[launch.variant], launch.grid, arguments + bytes(8 * SCRATCH_ARGUMENTS))

    def _reserve_work(self, size: int) -> int:
        """Every shape works in the same block, one request after another. Graphs hold addresses in the old one."""
        if size > self._work_size:
            self.compute.wait()
            self._lanes.clear()
            self._work_size = 0  # until the allocation has worked
            self._work.device(size)
            self._work_size = size
        return self._work.device(size)

    def _largest_batch(self, alone: Plan) -> int:
        pairs = alone.candidates * self._program.classes
        if max(alone.largest_map, pairs) > INT32_VALUES:
            raise YoloError(f"{self.path}: its maps are too large for fused; use the cuda provider")
        by_memory = int(WORK_SHARE * self.gpu.free_bytes()) // alone.work_size
        return max(1, min(GpuEngine.max_batch, by_memory, INT32_VALUES // alone.largest_map))

    def _upload_weights(self) -> Memory:
        weights = self._program.weights
        memory = Memory(self.gpu, weights.size)
        for offset, array in weights.arrays(OnnxFile(self.path).raw_data):
            self.uploads.upload(memory.address + offset, array)
            self.uploads.wait()
        return memory


def _check_file(options: EngineOptions) -> None:
    way = "export it with --target cuda --precision fp16, or use the cuda provider"
    if options.info.precision != "fp16":
        raise YoloError(f"{options.path}: fused runs fp16 files, and this one is {options.info.precision}; {way}")
    if not options.info.layers:
        raise YoloError(f"{options.path}: it is of format 1, which has no table of layers for fused; {way}")


def _rows_to_upload(height: int, resized_height: int) -> NDArray[np.int64] | None:
    """None for all, where picking would save nothing."""
    return rows_read(height, resized_height)[0] if 2 * resized_height < height else None


def _encoded(argument: Argument, bases: dict[int, int]) -> bytes:
    if isinstance(argument, Pointer):
        return struct.pack("<Q", bases[argument.buffer] + argument.offset)
    return struct.pack("<f4x" if isinstance(argument, float) else "<i4x", argument)
