"""onnxruntime's TensorRT provider, with shape profiles and an engine cache."""

import ctypes
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yolo_runtime.engines.diagnosis import TENSORRT_LIBRARY
from yolo_runtime.engines.gpu import cudart
from yolo_runtime.engines.gpu.cuda import CudaEngine, cuda_provider
from yolo_runtime.engines.sessions import open_session, ort, session_options
from yolo_runtime.metadata import ModelInfo

log = logging.getLogger("yolo")
LEAST_SIDE_LIMIT = 2048
KEPT_ENGINES = 4


def engine_options(info: ModelInfo, shape: tuple[int, ...]) -> dict[str, object]:
    """Build options whose profile covers `shape` and its like: an engine takes minutes, so each serves many sizes."""
    batch = 1 << (shape[0] - 1).bit_length()
    height, width = (max(LEAST_SIDE_LIMIT, 1 << (side - 1).bit_length()) for side in shape[1:3])
    return {
        "trt_fp16_enable": info.precision != "fp32",
        "trt_int8_enable": info.precision == "int8",
        "trt_profile_min_shapes": "images:1x1x1x3",
        "trt_profile_opt_shapes": f"images:{batch}x720x1280x3",
        "trt_profile_max_shapes": f"images:{batch}x{height}x{width}x3",
    }


def cache_folder(model: bytes, options: Mapping[str, object], versions: Mapping[str, object], gpu: str) -> Path:
    """onnxruntime would reuse an engine after any of these changed, so each combination gets its own folder."""
    key = json.dumps([hashlib.sha256(model).hexdigest(), options, versions, gpu], sort_keys=True)
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "yolov3-deploy" / "tensorrt" / hashlib.sha256(key.encode()).hexdigest()[:32]


class TensorRtEngine(CudaEngine):
    """It shares CUDA's buffers and streams, but captures no graph: the provider holds one per session, not per slot."""

    def _general_session(self, shape: tuple[int, ...]) -> Any:
        options = engine_options(self.info, shape)
        profile = options["trt_profile_max_shapes"]
        session = self._sessions.pop(profile, None) or self._build(options)
        self._sessions = dict([*self._sessions.items(), (profile, session)][-KEPT_ENGINES:])
        return session

    def _lasting_session(self, shape: tuple[int, ...]) -> Any:
        return self._general_session(shape)

    def _build(self, options: dict[str, object]) -> Any:
        versions = {"onnxruntime": ort.__version__, "tensorrt": ctypes.CDLL(TENSORRT_LIBRARY).getInferLibVersion()}
        folder = cache_folder(self._model, options, versions, cudart.device_identity(self.device))
        if not any(folder.glob("*.engine")):
            log.warning("%s: building a TensorRT engine, which can take minutes; it is kept in %s", self.path, folder)
        folder.mkdir(parents=True, exist_ok=True)
        stream = self.streams.compute.address
        options = options | {"device_id": self.device, "user_compute_stream": str(stream)}
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
        options |= {"trt_timing_cache_enable": True, "trt_timing_cache_path": str(folder)}
        providers = [
            ("TensorrtExecutionProvider", options),
            cuda_provider(self.info, self.device, stream, capture=False),
        ]
        return open_session(self._model, providers, session_options(threads=1))
