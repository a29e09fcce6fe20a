"""onnxruntime's CPU provider."""

from pathlib import Path

from yolo_runtime.detections import Detections
from yolo_runtime.engines.engine import Engine, Request
from yolo_runtime.engines.sessions import open_session, session_options
from yolo_runtime.metadata import DECODED_OUTPUTS, ModelInfo
from yolo_runtime.support.heap import release_freed_memory


class CpuEngine(Engine):
    def __init__(self, path: Path, info: ModelInfo, threads: int | None) -> None:
        super().__init__(info)
        self._session = open_session(path, options=session_options(threads))
        release_freed_memory()  # enlarging the Winograd kernels leaves as much freed as kept
        self._fetched = [*self.outputs, *DECODED_OUTPUTS] if info.fixed_nms else self.outputs

    def run(self, request: Request) -> list[Detections]:
        outputs, n = self._session.run(self._fetched, request.feed()), len(self.outputs)
        return self.finish(request, outputs[:n], lambda index: [output[index] for output in outputs[n:]])
