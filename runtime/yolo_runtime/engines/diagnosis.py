"""Why a provider cannot run here, and the command that fixes it."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import io
import sys
from collections.abc import Callable

from yolo_runtime.choices import Provider
from yolo_runtime.errors import YoloError

WINDOWS = sys.platform == "win32"
DRIVER_LIBRARY = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")
INSTALL = "in the yolov3-deploy checkout run: pip install '.[{}]'"
GPU_ONLY = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


@functools.cache
def problem(provider: Provider) -> str | None:
    """The cause and the fix, or None where nothing is known to be wrong."""
    checks: dict[Provider, list[Callable[[], str | None]]] = {
        "cpu": [lambda: _missing("onnxruntime", "cpu")],
        "openvino": [lambda: _missing("openvino", "openvino")],
        "cuda": [lambda: _driver_problem("gpu"), lambda: _missing("onnxruntime", "gpu"), _onnxruntime_problem],
        "fused": [lambda: _driver_problem("gpu"), _triton_problem],
        "tensorrt": [lambda: _driver_problem("tensorrt"), tensorrt_problem],
    }
    return next(filter(None, (check() for check in checks[provider])), None)


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def tensorrt_module() -> str | None:
    """The installed one of TensorRT and TensorRT-RTX, which have the same API."""
    return next(filter(_importable, TENSORRT_MODULES), None)


def tensorrt_problem() -> str | None:
    """Building an engine needs only this, as TensorRT-RTX builds without a GPU."""
    return None if tensorrt_module() else f"TensorRT is not installed; {INSTALL.format('tensorrt')}"


def _driver_problem(extra: str) -> str | None:
    if not _loads(DRIVER_LIBRARY):
        return (
            f"there is no NVIDIA driver ({DRIVER_LIBRARY}); install one until `nvidia-smi` works "
            "(in Docker, add --gpus all), or use the cpu provider"
        )
    if missing := _missing("cuda.bindings", extra):
        return missing
    from yolo_runtime.engines.gpu.driver import device_count

    try:
        device_count()
    except (YoloError, RuntimeError) as error:  # cuda-bindings raises the second for a driver that is too old
        cause = str(error).partition(";")[0]
        return f"{cause}; check that `nvidia-smi` lists a GPU and CUDA 13, and that CUDA_VISIBLE_DEVICES shows it"
    return None


def _triton_problem() -> str | None:
    return _missing("triton", "gpu") if sys.platform == "linux" else "it needs Linux; use the cuda provider"


def _onnxruntime_problem() -> str | None:
    from yolo_runtime.engines.sessions import ort

    if "CUDAExecutionProvider" not in ort.get_available_providers():
        both = installed_version("onnxruntime") and installed_version("onnxruntime-gpu")
        cause = "onnxruntime has overwritten onnxruntime-gpu" if both else "this onnxruntime is the CPU build"
        return f"{cause}; run: {GPU_ONLY}"
    with contextlib.redirect_stdout(io.StringIO()):  # it prints what it misses, and never raises
        ort.preload_dlls()
    major = int((getattr(ort, "cuda_version", "") or "13").partition(".")[0])
    for stem, version, wheel in _cuda_libraries(major):
        library = f"{stem}64_{version}.dll" if WINDOWS else f"lib{stem}.so.{version}"
        if not _loads(library):
            return f"{library} is missing; run: pip install '{wheel}~={version}.0'"
    return None


def _cuda_libraries(major: int) -> list[tuple[str, int, str]]:
    """Each library's stem, version and wheel. From CUDA 13 on, only cuDNN's wheel has the CUDA version in its name."""
    suffix = f"-cu{major}" if major < 13 else ""
    libraries = [
        ("cudart", major, f"nvidia-cuda-runtime{suffix}"),
        ("cublasLt", major, f"nvidia-cublas{suffix}"),
        ("cublas", major, f"nvidia-cublas{suffix}"),
        ("cudnn", 9, f"nvidia-cudnn-cu{major}"),
    ]
    return libraries if WINDOWS else [*libraries, ("curand", 10, f"nvidia-curand{suffix}")]


def _missing(module: str, extra: str) -> str | None:
    return None if _importable(module) else f"{module.replace('.', '-')} is not installed; {INSTALL.format(extra)}"


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is absent
        return False


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
