"""onnxruntime's CPU provider."""

from yolo_runtime.detections import Detections
from yolo_runtime.engines.engine import Engine, EngineOptions, Request
from yolo_runtime.engines.onnx_file import read_model
from yolo_runtime.engines.sessions import open_session, session_options
from yolo_runtime.metadata import DECODED_OUTPUTS
from yolo_runtime.support.heap import release_freed_memory


class CpuEngine(Engine):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self._session = open_session(read_model(self.path), options=session_options(options.threads), name=self.path)
        release_freed_memory()  # enlarging the Winograd kernels leaves as much freed as kept
        self._fetched = [*self.outputs, *DECODED_OUTPUTS]

    def run(self, request: Request) -> list[Detections]:
        feed = {"images": request.images()} | self.thresholds(request.selection)
        outputs = dict(zip(self._fetched, self._session.run(self._fetched, feed), strict=True))
        return self.finish(request, outputs, lambda index: [outputs[name][index] for name in DECODED_OUTPUTS])
