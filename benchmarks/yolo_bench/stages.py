"""Where a call's time goes on the CPU: the fit, the network, and decoding with NMS, each cut out and timed alone."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from yolo_bench.timing import interleaved
from yolo_export.graph.editing import tidy
from yolo_runtime import Detector
from yolo_runtime.detections import IOU
from yolo_runtime.engines.sessions import open_session
from yolo_runtime.images import Pixels


def profile_stages(path: Path, frames: Sequence[Pixels], conf: float, seconds: float) -> dict[str, float]:
    """Median milliseconds. `outside_network` is the share of the whole call that the network alone does not explain."""
    graph = ir.load(path).graph
    known = {"images": np.stack(frames), "conf": np.array(conf, np.float32), "iou": np.array(IOU, np.float32)}
    maps = [name for name in ir.convenience.create_value_mapping(graph) if name.startswith("maps_")]
    detector = Detector(path, "cpu")
    calls: dict[str, Callable[[], object]] = {
        "fit_ms": _stage(graph, known, ["pixels"]),
        "network_ms": _stage(graph, known, maps),
        "decode_and_nms_ms": _stage(graph, known, [str(output.name) for output in graph.outputs]),
        "whole_ms": lambda: detector.batch(frames, conf),
    }
    medians = {name: round(float(np.median(times)), 3) for name, times in interleaved(calls, seconds).items()}
    return medians | {"outside_network": round(1 - medians["network_ms"] / medians["whole_ms"], 3)}


def _stage(whole: ir.Graph, known: dict[str, Any], outputs: Sequence[str]) -> Callable[[], object]:
    """The part of the graph from the `known` tensors to `outputs`, which then become known too."""
    graph = whole.clone()
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in outputs)
    for name in known:
        if name in values and values[name].producer():
            graph.inputs.append(given := ir.val(name, ir.DataType.FLOAT))
            values[name].replace_all_uses_with(given)
    session = open_session(ir.to_proto(tidy(graph)).SerializeToString())
    feed = {item.name: known[item.name] for item in (*session.get_inputs(), *session.get_overridable_initializers())}
    known |= dict(zip(outputs, session.run(None, feed), strict=True))
    return lambda: session.run(None, feed)
