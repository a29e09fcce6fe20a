"""Tracing a Darknet model to one verified ONNX file."""

from typing import TYPE_CHECKING

from yolo_runtime.support.lazy import lazy_names

__all__ = ["ExportOptions", "export_engine", "export_onnx", "inspect", "verify", "verify_int8"]

if TYPE_CHECKING:
    from yolo_export.accuracy import verify_int8
    from yolo_export.export import export_onnx
    from yolo_export.inspection import inspect
    from yolo_export.options import ExportOptions
    from yolo_export.parity import verify
    from yolo_export.tensorrt_engine import export_engine
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "ExportOptions": "options",
            "export_engine": "tensorrt_engine",
            "export_onnx": "export",
            "inspect": "inspection",
            "verify": "parity",
            "verify_int8": "accuracy",
        },
    )
