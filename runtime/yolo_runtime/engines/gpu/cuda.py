"""onnxruntime's CUDA provider: captured graphs for shapes that keep coming, and a general session for the rest."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from yolo_runtime.engines.engine import EngineOptions, Pending, Request
from yolo_runtime.engines.gpu.driver import Memory, Stream
from yolo_runtime.engines.gpu.slots import Layout, Slot
from yolo_runtime.engines.gpu.whole_file import WholeFileEngine
from yolo_runtime.engines.hot_shapes import HotShapes
from yolo_runtime.engines.onnx_file import read_model
from yolo_runtime.engines.self_check import check_request
from yolo_runtime.engines.sessions import cuda_provider, open_session, ort, session_options
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import DECODED_OUTPUTS

log = logging.getLogger("yolo")
T = TypeVar("T")
NO_GRAPH = -1  # onnxruntime's graph id for a run that captures nothing
GRAPH = 1
TYPES = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}
# onnxruntime uses a compute stream until its last session is collected, in no set order, so none is ever destroyed.
_compute_streams: list[Stream] = []


def fixed_shape_options(shape: tuple[int, ...]) -> Any:
    """With the sizes known, all shape arithmetic folds away, so any node left on the CPU is an error."""
    options = session_options(threads=1)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for name, size in zip(("batch", "height", "width"), shape, strict=False):
        options.add_free_dimension_override_by_name(name, size)
    return options


@dataclass
class Lane:
    """One shape's session. A captured graph ignores later bindings, so it is bound once, to memory of its own."""

    session: Any
    binding: Any
    inputs: Layout
    input_memory: Memory
    outputs: Layout
    output_memory: Memory
    captured: bool = False

    def replay(self) -> None:
        """The first call captures."""
        options = _run_options(GRAPH)
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.session.run_with_iobinding(self.binding, options)
        self.captured = True


class CudaEngine(WholeFileEngine):
    """Captured graphs belong to the thread that made them, so one owner thread runs every request. Another builds the
    lanes, while the general session goes on answering.
    """

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        _compute_streams.append(self.compute)
        ort.set_default_logger_severity(3)  # each CUDA session otherwise warns that no plugin provider is registered
        self._model = read_model(self.path)  # later sessions must be of this model, even if the file is replaced
        self._owner = ThreadPoolExecutor(1, "yolo-gpu")
        self._builder = ThreadPoolExecutor(1, "yolo-build")
        self._lanes = HotShapes[Future[Lane | None]]()
        self._last_build: Future[Lane | None] | None = None
        self._general = self.on_gpu(lambda: self._open(session_options(threads=1), capture=False))
        self.run(check_request(self.info, self.info.conf))  # cuDNN loads its kernels on first use, for seconds

    def on_gpu(self, work: Callable[[], T]) -> T:
        return self._owner.submit(super().on_gpu, work).result()

    def warm(self, request: Request) -> None:
        request = Request(request.frames[: self.batch_limit(request.frames[0])], request.selection)
        if self.info.fixed_nms:
            build = functools.partial(self._start_building, request.shape)
            self.on_gpu(lambda: self._lanes.require(request.shape, build)).result()
        super().warm(request)

    def enqueue(self, request: Request, slot: Slot) -> Pending:
        frames = self.upload(request, slot)
        lane = self._ready_lane(request.shape)
        if lane is None:
            return self._run_general(request, slot, frames)
        self.fill_inputs(request, slot, frames, lane.inputs, lane.input_memory.address)
        lane.replay()
        return self.fetch_outputs(request, slot, lane.outputs, lane.output_memory.address)

    def _ready_lane(self, shape: tuple[int, ...]) -> Lane | None:
        if not self.info.fixed_nms:  # a CPU file's NMS reads its counts back, which no capture allows
            return None
        building = self._lanes.get(shape, functools.partial(self._start_building, shape))
        lane = building.result() if building and building.done() else None
        # onnxruntime captures in a mode that the builder's allocations would break.
        may_capture = self._last_build is None or self._last_build.done()
        return lane if lane and (lane.captured or may_capture) else None

    def _start_building(self, shape: tuple[int, ...]) -> Future[Lane | None]:
        self.compute.wait()  # this may evict a lane that is still running
        self._last_build = self._builder.submit(self._build_lane, shape)
        return self._last_build

    def _build_lane(self, shape: tuple[int, ...]) -> Lane | None:
        try:
            with self.gpu:
                session = self._open(fixed_shape_options(shape), capture=True)
                inputs = self.input_layout(shape)
                input_memory = Memory(self.gpu, inputs.size)
                self.uploads.upload(input_memory.address, np.zeros(inputs.size, np.uint8))
                self.uploads.wait()
                trial = self._run_once(session, inputs, input_memory.address)  # it also has cuDNN pick its kernels
                outputs = Layout(
                    {name: (tuple(x.shape()), np.dtype(TYPES[x.data_type()])) for name, x in trial.items()}
                )
                output_memory = Memory(self.gpu, outputs.size)
                binding = session.io_binding()
                self._bind(binding.bind_input, inputs, input_memory.address)
                self._bind(binding.bind_output, outputs, output_memory.address)
        except YoloError as error:
            log.warning("%s: no CUDA graph for frames of %s, so they run more slowly (%s)", self.path, shape, error)
            return None
        return Lane(session, binding, inputs, input_memory, outputs, output_memory)

    def _run_general(self, request: Request, slot: Slot, frames: list[int]) -> Pending:
        inputs = self.input_layout(request.shape)
        address = slot.header.device(inputs.size)
        self.fill_inputs(request, slot, frames, inputs, address)
        self.compute.wait()  # binding copies at once an input that a node on the CPU reads
        values = self._run_once(self._general, inputs, address)
        self.compute.record(slot.done)
        on_host = functools.cache(lambda name: values[name].numpy())
        outputs = {name: on_host(name) for name in self.outputs}
        return lambda: self.finish(request, outputs, lambda index: [on_host(name)[index] for name in DECODED_OUTPUTS])

    def _run_once(self, session: Any, inputs: Layout, address: int) -> dict[str, Any]:
        """Run without capturing. The results come to the host, and DECODED_OUTPUTS stay on the GPU."""
        binding = session.io_binding()
        self._bind(binding.bind_input, inputs, address)
        for name in self.outputs:
            binding.bind_output(name, "cpu")
        for name in DECODED_OUTPUTS:
            binding.bind_output(name, "cuda", self.gpu.index)
        try:
            session.run_with_iobinding(binding, _run_options(NO_GRAPH))
        except Exception as error:  # onnxruntime's exception types share no other base
            cause = " ".join(str(error).split())[-400:]
            raise YoloError(f"{self.path}: CUDA cannot run it ({cause}); run `yolo-bench --doctor`") from error
        return dict(zip([*self.outputs, *DECODED_OUTPUTS], binding.get_outputs(), strict=True))

    def _open(self, options: Any, *, capture: bool) -> Any:
        provider = cuda_provider(self.info.precision, self.gpu.index, self.compute.address, capture=capture)
        return open_session(self._model, [provider], options, name=self.path)

    def _bind(self, bind: Callable[..., None], layout: Layout, address: int) -> None:
        for name, (shape, dtype) in layout.tensors.items():
            bind(name, "cuda", self.gpu.index, dtype.type, list(shape), address + layout.offsets[name])


def _run_options(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
