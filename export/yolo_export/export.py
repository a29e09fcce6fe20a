"""Exporting a model: trace, rewrite for the target, check against PyTorch, and only then write."""

import gc
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from yolo_export.graph.build import append_metadata, build_graph, write_graph
from yolo_export.int8.search import Int8Report, export_int8
from yolo_export.options import ExportOptions
from yolo_export.parity import Parity, verify
from yolo_export.quiet import muted
from yolo_runtime.engines.diagnosis import problem
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import ModelInfo
from yolo_runtime.support.files import StrPath, protect_inputs, replacing
from yolo_runtime.support.heap import release_freed_memory
from yolov3.loading.weights import checksum
from yolov3.nn.model import Model

log = logging.getLogger("yolo")


@dataclass(frozen=True)
class Exported:
    path: Path
    info: ModelInfo
    check: Parity | Int8Report


def export_onnx(model: Model, path: StrPath, options: ExportOptions | None = None) -> Exported:
    """Write one ONNX file, or raise `YoloError` and leave `path` as it was."""
    path, options = Path(path), options or ExportOptions()
    protect_inputs([path], model.files)
    info = describe(model, options)
    with replacing(path) as scratch:
        check: Parity | Int8Report
        if options.precision == "int8":
            check, body = export_int8(model, info, options, scratch)
        else:
            body = write_graph(scratch, build_graph(model, info), info)
            check = _verify_on_target(scratch, model, info)
            if not check.passed:
                way = "export with --precision fp32" if info.precision == "fp16" else "check the cfg and the weights"
                raise YoloError(f"{path}: not written, as it differs from the model ({check}); {way}")
        info = replace(info, parity=check.figures())
        os.truncate(scratch, body)
        append_metadata(scratch, info)
    return Exported(path, info, check)


def describe(model: Model, options: ExportOptions) -> ModelInfo:
    target = options.target or ("cpu" if options.precision == "int8" or problem("cuda") else "cuda")
    log.info("target: %s%s", target, "" if options.target else ", the best here; --target overrides it")
    return ModelInfo(
        names=list(model.names),
        width=model.cfg.width,
        height=model.cfg.height,
        fit="letterbox" if model.cfg.letterbox else "stretch",
        precision=options.precision,
        target=target,
        outputs=options.outputs,
        max_detections=options.max_detections,
        source_sha256=checksum(model.network),
        cfg=str(model.cfg),
    )


def _verify_on_target(path: Path, model: Model, info: ModelInfo) -> Parity:
    """CUDA stands in for TensorRT, whose engine would take minutes to build; without a GPU, the CPU for both."""
    provider = "cpu" if info.target == "cpu" or problem("cuda") else "cuda"
    if provider != info.target:
        log.info("check: on %s; where %s works, `yolo-export verify` checks it there", provider, info.target)
    gc.collect()  # the graph is full of cycles, and holds a copy of the weights
    release_freed_memory()
    with muted():
        return verify(path, model, provider=provider)
