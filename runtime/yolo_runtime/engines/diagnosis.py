"""Why a provider cannot run here, and the command that fixes it."""

import contextlib
import ctypes
import importlib
import importlib.metadata
import importlib.util
import io
import sys

from yolo_runtime.engines.gpu import cudart
from yolo_runtime.errors import YoloError

WINDOWS = sys.platform == "win32"
DRIVER_LIBRARY = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
TENSORRT_LIBRARY = "nvinfer_10.dll" if WINDOWS else "libnvinfer.so.10"
INSTALL = "in the yolov3-deploy checkout run: pip install '.[{}]'"
GPU_ONLY = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


def problem(provider: str) -> str | None:
    """The cause and the fix, or None where nothing is known to be wrong."""
    if provider == "openvino":
        return None if _importable("openvino") else f"OpenVINO is not installed; {INSTALL.format('openvino')}"
    if not _importable("onnxruntime"):
        return f"onnxruntime is not installed; {INSTALL.format('cpu' if provider == 'cpu' else 'gpu')}"
    if provider == "cpu":
        return None
    return _cuda_problem() or (_tensorrt_problem() if provider == "tensorrt" else None)


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _cuda_problem() -> str | None:
    if not _loads(DRIVER_LIBRARY):
        return (
            f"there is no NVIDIA driver ({DRIVER_LIBRARY}); install one until `nvidia-smi` works "
            "(in Docker, add --gpus all), or use the cpu provider"
        )
    from yolo_runtime.engines.sessions import ort

    if "CUDAExecutionProvider" not in ort.get_available_providers():
        both = installed_version("onnxruntime") and installed_version("onnxruntime-gpu")
        cause = "onnxruntime has overwritten onnxruntime-gpu" if both else "this onnxruntime is the CPU build"
        return f"{cause}; run: {GPU_ONLY}"
    with contextlib.redirect_stdout(io.StringIO()):  # it prints what it misses, and never raises
        ort.preload_dlls()
    major = cudart.cuda_major()
    for stem, version, package in (
        ("cudart", major, f"'nvidia-cuda-runtime~={major}.0'"),
        ("cublasLt", major, f"'nvidia-cublas~={major}.0'"),
        ("cublas", major, f"'nvidia-cublas~={major}.0'"),
        *([] if WINDOWS else [("curand", 10, "'nvidia-curand~=10.0'")]),
        ("cudnn", 9, f"'nvidia-cudnn-cu{major}~=9.0'"),
    ):
        if not _loads(library := cudart.library_name(stem, version)):
            return f"{library} is missing; run: pip install {package}"
    try:
        cudart.device_count()
    except YoloError as error:
        return f"{error}; check that `nvidia-smi` lists a GPU and CUDA {major}, and that CUDA_VISIBLE_DEVICES shows it"
    return None


def _tensorrt_problem() -> str | None:
    with contextlib.suppress(ImportError, OSError):
        importlib.import_module("tensorrt_libs")  # the wheel loads its libraries when imported
    if _loads(TENSORRT_LIBRARY):
        return None
    package = f"tensorrt-cu{cudart.cuda_major()}"
    newer = (installed_version(package) or "").startswith("11.") or _loads(TENSORRT_LIBRARY.replace("10", "11"))
    cause = "onnxruntime cannot load TensorRT 11" if newer else f"{TENSORRT_LIBRARY} is missing"
    return f"{cause}; run: pip install '{package}>=10,<11'"


def _importable(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
