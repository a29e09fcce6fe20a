"""OpenVINO on the CPU, running the same file at the file's own precision."""

import functools
import importlib
import sys
import threading
from typing import Any

from yolo_runtime.detections import Detections
from yolo_runtime.engines.engine import Engine, EngineOptions, Request
from yolo_runtime.engines.hot_shapes import HotShapes
from yolo_runtime.engines.onnx_file import read_model
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import DECODED_OUTPUTS, GATHER_SETTING

GATHER_FROM_RATIO = 2
CONVERTER = "openvino.tools.ovc"


def import_openvino() -> Any:
    """Import it without its model converter, which is optional and sends a usage event when imported."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[CONVERTER]


def compile_options(threads: int | None = None) -> dict[str, object]:
    # Left alone, OpenVINO computes fp32 models in bf16 wherever the CPU has it.
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return options | ({"INFERENCE_NUM_THREADS": threads} if threads else {})


class OpenVinoEngine(Engine):
    """One request uses every core, so calls from several threads take turns."""

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self._ov = import_openvino()
        self._options = compile_options(options.threads)
        self._core = self._ov.Core()
        self._lock = threading.Lock()
        self._fixed = HotShapes[Any]()
        try:
            self._model = self._core.read_model(read_model(self.path))
            self._adapt_constants()
            self._general = self._compile(None)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[-300:]
            raise YoloError(f"{self.path}: OpenVINO cannot load it ({cause}); use the cpu provider") from error

    def warm(self, request: Request) -> None:
        with self._lock:
            self._fixed.require(request.shape, functools.partial(self._compile, request.shape))
        self.run(request)

    def run(self, request: Request) -> list[Detections]:
        with self._lock:
            compiled = self._fixed.get(request.shape, functools.partial(self._compile, request.shape)) or self._general
            images = request.images()
            feed = {"images": images if images.flags.writeable else images.copy()} | self.thresholds(request.selection)
            outputs = compiled.infer(feed, share_inputs=True, share_outputs=True)
            return self.finish(request, outputs, lambda index: [outputs[name][index] for name in DECODED_OUTPUTS])

    def _adapt_constants(self) -> None:
        """OpenVINO is slow at resizing a whole frame."""
        for node in self._model.get_ops():
            if node.get_type_name() == "Constant" and node.get_friendly_name() == GATHER_SETTING:
                self._ov.utils.replace_node(node, self._ov.opset13.constant(GATHER_FROM_RATIO, self._ov.Type.i64))

    def _compile(self, shape: tuple[int, ...] | None) -> Any:
        model = self._model.clone()
        if shape:
            model.reshape({"images": list(shape)})
        return self._core.compile_model(model, "CPU", self._options).create_infer_request()
