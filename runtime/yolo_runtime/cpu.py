"""onnxruntime's CPU provider."""

from pathlib import Path

from yolo_runtime.detections import Detections
from yolo_runtime.engine import Engine, Job
from yolo_runtime.heap import release_freed_memory
from yolo_runtime.metadata import CANDIDATES, ModelInfo
from yolo_runtime.sessions import open_session, session_options


class CpuEngine(Engine):
    def __init__(self, path: Path, info: ModelInfo, threads: int | None) -> None:
        super().__init__(info)
        self._session = open_session(path, options=session_options(threads))
        release_freed_memory()  # enlarging the Winograd kernels leaves as much freed as kept
        self._fetched = [*self.outputs, *CANDIDATES] if info.fixed_nms else self.outputs

    def run(self, job: Job) -> list[Detections]:
        outputs, n = self._session.run(self._fetched, job.feed()), len(self.outputs)
        return self.finish(job, outputs[:n], lambda index: [output[index] for output in outputs[n:]])
