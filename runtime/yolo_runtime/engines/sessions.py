"""Making onnxruntime sessions that never report home and never slip to another provider."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yolo_runtime.choices import Precision
from yolo_runtime.errors import YoloError
from yolo_runtime.support.threads import usable_cores

# onnxruntime's official builds send usage events unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

__all__ = ["CPU", "ExecutionProvider", "cuda_provider", "open_session", "ort", "session_options"]

ExecutionProvider = tuple[str, Mapping[str, object]]  # onnxruntime's name for it, and its options
CPU: ExecutionProvider = ("CPUExecutionProvider", {})
UNSAFE_REWRITES = ["Pad_Fusion"]  # before 1.32 it drops the zeros that pad a pool, which stored files may have


def cuda_provider(
    precision: Precision, device: int = 0, stream: int | None = None, *, capture: bool = False
) -> ExecutionProvider:
    # No `fuse_conv_bias`: cuDNN then compiles kernels for each shape, which takes up to 15 seconds.
    options = {
        "device_id": device,
        "enable_cuda_graph": int(capture),
        # TF32 would break fp32's parity, but turning it off also bars tensor cores for fp16.
        "use_tf32": int(precision != "fp32"),
        "prefer_nhwc": int(precision == "fp16"),
        "cudnn_conv_algo_search": "EXHAUSTIVE" if capture else "HEURISTIC",
    }
    return "CUDAExecutionProvider", options | ({"user_compute_stream": str(stream)} if stream else {})


def session_options(threads: int | None = None, *, one_shape_flat_out: bool = False) -> Any:
    """`one_shape_flat_out` is for a session that has one input shape and the cores to itself."""
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures are raised, and its warnings are about rewrites that it passes over
    options.enable_mem_pattern = one_shape_flat_out  # it keeps a plan for every frame size it has ever seen
    # Left at 0, onnxruntime starts a thread per physical core even when the process may not use them all.
    options.intra_op_num_threads = threads or (usable_cores() if usable_cores() < (os.cpu_count() or 1) else 0)
    # Idle workers otherwise spin on after a call, and take the cores from whatever decodes the next frame.
    options.add_session_config_entry("session.force_spinning_stop", str(int(not one_shape_flat_out)))
    return options


def open_session(
    model: Path | bytes,
    providers: Sequence[ExecutionProvider] = (CPU,),
    options: Any = None,
    *,
    name: Path | None = None,
) -> Any:
    """`name` is what messages call a model that is given as bytes."""
    place = model if isinstance(model, Path) else name or "model"
    wanted, _ = providers[0]
    try:
        session = ort.InferenceSession(
            model, options or session_options(), list(providers), enable_fallback=0, disabled_optimizers=UNSAFE_REWRITES
        )
    except Exception as error:  # onnxruntime's exception types share no other base
        cause = " ".join(str(error).split())[-400:]
        raise YoloError(f"{place}: {wanted} cannot load it ({cause}); run `yolo-bench --doctor`") from error
    if session.get_providers()[0] != wanted:
        raise YoloError(f"{place}: {wanted} did not start; run `yolo-bench --doctor` for the cause")
    session._model_bytes = None  # onnxruntime keeps them only to fall back on another provider
    return session
