"""onnxruntime's CUDA provider: captured graphs for shapes that keep coming, and a general session for the rest."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from yolo_runtime.detections import Detections
from yolo_runtime.engines.engine import Engine, Request
from yolo_runtime.engines.gpu import cudart
from yolo_runtime.engines.gpu.slots import DeviceFrame, Layout, Slot, Streams, gather_frames, run_options
from yolo_runtime.engines.hot_shapes import HotShapes
from yolo_runtime.engines.sessions import Provider, open_session, ort, session_options
from yolo_runtime.errors import YoloError
from yolo_runtime.images import check_shape
from yolo_runtime.metadata import DECODED_OUTPUTS, ModelInfo
from yolo_runtime.support.threads import usable_cores

log = logging.getLogger("yolo")


def cuda_provider(info: ModelInfo, device: int, stream: int, *, capture: bool) -> Provider:
    return "CUDAExecutionProvider", {
        "device_id": device,
        "user_compute_stream": str(stream),
        "enable_cuda_graph": int(capture),
        # TF32 would break fp32's parity, but turning it off also bars tensor cores for fp16.
        "use_tf32": int(info.precision != "fp32"),
        "prefer_nhwc": int(info.precision == "fp16"),
        "fuse_conv_bias": int(capture),  # it may compile kernels, which only a lasting shape repays
        "cudnn_conv_algo_search": "EXHAUSTIVE" if capture else "HEURISTIC",
    }


def fixed_shape_options(shape: tuple[int, ...]) -> Any:
    """With the sizes known, all shape arithmetic folds away, so any node left on the CPU is an error."""
    options = session_options(threads=1)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for name, size in zip(("batch", "height", "width"), shape, strict=False):
        options.add_free_dimension_override_by_name(name, size)
    return options


@dataclass
class _Ticket:
    request: Request
    slot: Slot | None = None
    found: list[Detections] | None = None


@dataclass
class _Lane:
    """One shape's session and slots, with the latest request of each slot."""

    session: Any
    layout: Layout
    tickets: list[_Ticket] = field(default_factory=list)  # oldest first


class CudaEngine(Engine):
    """Captured graphs belong to the thread that made them, so one owner thread does all the GPU's work."""

    max_batch = 32
    in_flight = 2

    def __init__(self, path: Path, info: ModelInfo, device: int) -> None:
        super().__init__(info)
        if not 0 <= device < cudart.device_count():
            raise YoloError(f"device: there is no GPU {device}; use 0 to {cudart.device_count() - 1}")
        self.path, self.device = path.absolute(), device
        self._model = path.read_bytes()  # later sessions must be of this model, even if the file is replaced
        self._lanes = HotShapes[_Lane]()
        self._owner = ThreadPoolExecutor(1, "yolo-gpu", cudart.call, ("cudaSetDevice", device))
        self._copiers = ThreadPoolExecutor(min(8, usable_cores()), "yolo-copy")
        self._owner.submit(self._open).result()

    def run(self, request: Request) -> list[Detections]:
        return self._owner.submit(lambda: self._collect(self._launch(request))).result()

    def start(self, request: Request) -> Callable[[], list[Detections]]:
        ticket = self._owner.submit(self._launch, request).result()
        return lambda: self._owner.submit(self._collect, ticket).result()

    def adopt(self, frame: Any) -> DeviceFrame:
        if (device := frame.__dlpack_device__()[1]) != self.device:
            raise YoloError(f"frame: it is on GPU {device}, but the detector is on GPU {self.device}; move either")
        try:
            # Naming our stream makes the frame's owner order its pending writes before our copy.
            value = ort.OrtValue.from_dlpack(frame.__dlpack__(stream=self.streams.upload.address))
        except Exception as error:  # each library has its own exception types
            raise YoloError(f"frame: DLPack cannot share it ({error}); pass a contiguous uint8 tensor") from error
        check_shape(tuple(value.shape()), value.data_type().removeprefix("tensor(").removesuffix(")"))
        return DeviceFrame(value, tuple(value.shape()))

    def _open(self) -> None:
        ort.set_default_logger_severity(3)  # each CUDA session otherwise warns that no plugin provider is registered
        self.streams = Streams(cudart.Stream(), cudart.Stream())
        self._sessions: dict[object, Any] = {}
        self._general_session((1, 1, 1, 3))

    def _general_session(self, shape: tuple[int, ...]) -> Any:
        """A session that takes this shape among many."""
        if not self._sessions:
            provider = cuda_provider(self.info, self.device, self.streams.compute.address, capture=False)
            self._sessions[None] = open_session(self._model, [provider], session_options(threads=1))
        return self._sessions[None]

    def _lasting_session(self, shape: tuple[int, ...]) -> Any:
        """The fastest session for this shape alone."""
        provider = cuda_provider(self.info, self.device, self.streams.compute.address, capture=True)
        try:
            return open_session(self._model, [provider], fixed_shape_options(shape))
        except YoloError as error:
            log.warning("%s: no CUDA graph for frames of %s, so they run more slowly (%s)", self.path, shape, error)
            return self._general_session(shape)

    def _launch(self, request: Request) -> _Ticket:
        lane = self._lanes.get(request.shape, lambda: self._new_lane(request)) if self.info.fixed_nms else None
        if lane is None:
            outputs, n = self._run_once(self._general_session(request.shape), request), len(self.outputs)
            rest = (
                [output.numpy() for output in outputs[n:]] if outputs[n:] and not outputs[n - 1].numpy().all() else []
            )
            results = [output.numpy() for output in outputs[:n]]
            return _Ticket(request, found=self.finish(request, results, lambda index: [array[index] for array in rest]))
        slot = self._free_slot(lane, request)
        lane.tickets.append(ticket := _Ticket(request, slot, found=[]))  # the slot stays usable if the launch fails
        slot.launch(request, self._copiers)
        ticket.found = None
        return ticket

    def _collect(self, ticket: _Ticket) -> list[Detections]:
        if ticket.found is None and ticket.slot:
            ticket.found = self.finish(ticket.request, ticket.slot.wait(), ticket.slot.fetch_candidates)
        return ticket.found or []

    def _free_slot(self, lane: _Lane, request: Request) -> Slot:
        """An idle slot, a new one, or else the oldest, whose result then waits in its ticket."""
        index = next((n for n, ticket in enumerate(lane.tickets) if ticket.found is not None), None)
        if index is None and len(lane.tickets) < self.in_flight:
            return Slot(lane.session, request, lane.layout, self.streams, self.device, graph_id=len(lane.tickets) + 1)
        ticket = lane.tickets.pop(index or 0)
        self._collect(ticket)
        assert ticket.slot
        return ticket.slot

    def _new_lane(self, request: Request) -> _Lane:
        session = self._lasting_session(request.shape)
        outputs = zip(
            [*self.outputs, *DECODED_OUTPUTS], self._run_once(session, request), strict=True
        )  # also warms up cuDNN
        types = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}
        return _Lane(session, {name: (tuple(x.shape()), np.dtype(types[x.data_type()])) for name, x in outputs})

    def _run_once(self, session: Any, request: Request) -> list[Any]:
        """Run without capturing. The results come to the host, and the candidates stay on the GPU."""
        binding, on_device = session.io_binding(), isinstance(request.frames[0], DeviceFrame)
        arrays = request.thresholds() if on_device else request.feed()
        inputs = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
        if on_device:
            inputs["images"] = ort.OrtValue.ortvalue_from_shape_and_type(request.shape, np.uint8, "cuda", self.device)
            gather_frames(request.frames, inputs["images"].data_ptr(), self.streams.upload)
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)  # bind_cpu_input does not know inputs that have defaults
        for name in self.outputs:
            binding.bind_output(name, "cpu")
        for name in DECODED_OUTPUTS if self.info.fixed_nms else ():
            binding.bind_output(name, "cuda", self.device)
        binding.synchronize_inputs()  # our stream does not wait for copies on the default one
        session.run_with_iobinding(binding, run_options(-1))
        return list(binding.get_outputs())
