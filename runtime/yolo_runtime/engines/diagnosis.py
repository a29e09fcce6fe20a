"""Why a provider cannot run here, and the command that fixes it."""

import contextlib
import ctypes
import functools
import io
import sys
from collections.abc import Callable

from yolo_runtime.choices import Provider
from yolo_runtime.errors import YoloError
from yolo_runtime.support.packages import INSTALL, importable, installed_version, tensorrt_module

WINDOWS = sys.platform == "win32"
DRIVER_LIBRARY = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
GPU_ONLY = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


@functools.cache
def problem(provider: Provider) -> str | None:
    """The cause and the fix, or None where nothing is known to be wrong."""
    checks: dict[Provider, list[Callable[[], str | None]]] = {
        "cpu": [lambda: _missing("onnxruntime", "cpu")],
        "openvino": [lambda: _missing("openvino", "openvino"), lambda: _missing("onnxruntime", "cpu")],
        "cuda": [lambda: _driver_problem("gpu"), lambda: _missing("onnxruntime", "gpu"), _onnxruntime_problem],
        "fused": [lambda: _driver_problem("gpu"), _triton_problem],
        "tensorrt": [
            lambda: _driver_problem("tensorrt"),
            lambda: _missing(tensorrt_module() or "tensorrt", "tensorrt"),
        ],
    }
    return next(filter(None, (check() for check in checks[provider])), None)


def _driver_problem(extra: str) -> str | None:
    if not _loads(DRIVER_LIBRARY):
        return (
            f"there is no NVIDIA driver ({DRIVER_LIBRARY}); install one until `nvidia-smi` works "
            f"(in Docker, add --gpus all) and the {extra} extra, or use the cpu provider"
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
    return None if importable(module) else f"{module.replace('.', '-')} is not installed; {INSTALL.format(extra)}"


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
