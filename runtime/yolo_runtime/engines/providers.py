"""Choosing where a model runs."""

import logging
from pathlib import Path

from yolo_runtime.engines.diagnosis import problem
from yolo_runtime.engines.engine import Engine
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import ModelInfo

log = logging.getLogger("yolo")
PROVIDERS = ("cpu", "cuda", "tensorrt", "openvino")


def choose_provider(asked: str | None, info: ModelInfo) -> str:
    """The provider asked for, which must work, or else the best that does."""
    if asked is None:
        preferred = ["tensorrt"] if info.target == "tensorrt" else []
        preferred += [] if info.precision == "int8" else ["cuda"]  # CUDA has no int8 convolution
        asked = next((provider for provider in preferred if not problem(provider)), "cpu")
    return require_provider(asked)


def require_provider(provider: str) -> str:
    if provider not in PROVIDERS:
        raise YoloError(f"provider: {provider!r} is unknown; use {', '.join(PROVIDERS)}")
    if cause := problem(provider):
        raise YoloError(f"provider {provider}: {cause}")
    return provider


def open_engine(path: Path, info: ModelInfo, provider: str, *, threads: int | None, device: int) -> Engine:
    """Each engine is imported only when chosen, so that none needs another's libraries."""
    if info.target != (best := "cpu" if provider == "openvino" else provider):
        log.warning(
            "%s: tuned for %s; on %s, a file exported with --target %s is faster", path, info.target, provider, best
        )
    if provider == "cpu":
        from yolo_runtime.engines.cpu import CpuEngine

        return CpuEngine(path, info, threads)
    if provider == "openvino":
        from yolo_runtime.engines.openvino import OpenVinoEngine

        return OpenVinoEngine(path, info, threads)
    from yolo_runtime.engines.gpu.cuda import CudaEngine
    from yolo_runtime.engines.gpu.tensorrt import TensorRtEngine

    return (CudaEngine if provider == "cuda" else TensorRtEngine)(path, info, device)
