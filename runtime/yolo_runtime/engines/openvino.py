"""OpenVINO on the CPU, running the same file at the file's own precision."""

import importlib
import sys
import threading
from pathlib import Path
from typing import Any

from yolo_runtime.detections import Detections
from yolo_runtime.engines.engine import Engine, Request
from yolo_runtime.engines.hot_shapes import HotShapes
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import DECODED_OUTPUTS, GATHER_SETTING, ModelInfo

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

    def __init__(self, path: Path, info: ModelInfo, threads: int | None) -> None:
        super().__init__(info)
        self._ov, self._options = import_openvino(), compile_options(threads)
        self._core, self._lock, self._fixed = self._ov.Core(), threading.Lock(), HotShapes[Any]()
        try:
            self._model = self._core.read_model(path.read_bytes())
            self._adapt_constants()
            self._general = self._compile(None)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[-300:]
            raise YoloError(f"{path}: OpenVINO cannot load it ({cause}); use the cpu provider") from error

    def run(self, request: Request) -> list[Detections]:
        with self._lock:
            request = self._fixed.get(request.shape, lambda: self._compile(request.shape)) or self._general
            feed = {name: array if array.flags.writeable else array.copy() for name, array in request.feed().items()}
            outputs = request.infer(feed, share_inputs=True, share_outputs=True)
            results = [outputs[name] for name in self.outputs]
            return self.finish(request, results, lambda index: [outputs[name][index] for name in DECODED_OUTPUTS])

    def _adapt_constants(self) -> None:
        """OpenVINO reads an input that has a default as a constant, and is slow at resizing a whole frame."""
        for node in self._model.get_ops():
            name = node.get_friendly_name() if node.get_type_name() == "Constant" else None
            if name == GATHER_SETTING:
                self._ov.utils.replace_node(node, self._ov.opset13.constant(GATHER_FROM_RATIO, self._ov.Type.i64))
            elif name in ("conf", "iou"):
                parameter = self._ov.op.Parameter(self._ov.Type.f32, self._ov.Shape([]))
                for reader in node.output(0).get_target_inputs():
                    reader.replace_source_output(parameter.output(0))
                parameter.output(0).set_names({name})
                self._model.add_parameters([parameter])

    def _compile(self, shape: tuple[int, ...] | None) -> Any:
        model = self._model.clone()
        if shape:
            model.reshape({"images": list(shape)})
        return self._core.compile_model(model, "CPU", self._options).create_infer_request()
