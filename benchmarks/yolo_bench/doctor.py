"""Which providers really work here."""

from pathlib import Path

import numpy as np

from yolo_runtime.engines.diagnosis import problem
from yolo_runtime.engines.providers import PROVIDERS

ONNXRUNTIME_NAMES = {"cpu": "CPU", "cuda": "CUDA", "tensorrt": "Tensorrt"}


def examine() -> dict[str, str | None]:
    """Each provider's fault and its fix, or None where it has run a small model."""
    return {provider: problem(provider) or _trial(provider) for provider in PROVIDERS}


def _trial(provider: str) -> str | None:
    try:
        if provider == "openvino":
            from yolo_runtime.engines.openvino import import_openvino

            openvino = import_openvino()
            x = openvino.opset13.parameter([1], np.float32)
            result = openvino.Core().compile_model(openvino.Model([openvino.opset13.sigmoid(x)], [x]), "CPU")(
                np.zeros(1, np.float32)
            )[0]
        else:
            from yolo_runtime.engines.sessions import open_session, ort

            sample = Path(ort.__file__).parent / "datasets" / "sigmoid.onnx"  # it ships with onnxruntime
            session = open_session(sample, [(f"{ONNXRUNTIME_NAMES[provider]}ExecutionProvider", {})])
            (result,) = session.run(None, {"x": np.zeros((3, 4, 5), np.float32)})
    except Exception as error:  # whatever the library raises is the finding
        return f"{' '.join(str(error).split())[:400].partition('; run `')[0]}; reinstall it, and update the driver"
    return (
        None if np.allclose(result, 0.5) else "it loads, but computes wrong values; reinstall it, and update the driver"
    )
