"""The guarded int8 export: quantise, measure the loss, and return layers to float until it is within the budget."""

import logging
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from yolo_export.accuracy import Judge, find_images
from yolo_export.graph.assemble import assemble, runnable
from yolo_export.graph.build import surroundings, tuned, write_graph
from yolo_export.graph.editing import nodes_of
from yolo_export.graph.trace import output_shapes, trace_network
from yolo_export.int8.quantise import Floats, Observed, equalise, hidden_convolutions, observe, quantised
from yolo_export.options import ExportOptions
from yolo_export.quiet import muted
from yolo_runtime import Detector, YoloError
from yolo_runtime.engines.sessions import open_session
from yolo_runtime.images import read_image
from yolo_runtime.metadata import ModelInfo
from yolov3.nn.decode import all_rows, decode_scores
from yolov3.nn.model import Model, as_batch
from yolov3.scoring import EVAL_CONF

log = logging.getLogger("yolo")
FLOAT_SHARES = (
    0,
    0.03,
    0.06,
    0.1,
    0.15,
    0.2,
    0.3,
    0.4,
    0.5,
)  # of the hidden convolutions; past half, int8 is pointless
SENSITIVITY_FRAMES = 8


@dataclass(frozen=True)
class Int8Report:
    drop: float  # points of AP50
    max_drop: float
    method: str
    images: int
    int8_layers: int
    layers: int
    speedup: float | None  # over the fp32 export on this CPU; None for another target

    def __str__(self) -> str:
        if self.speedup is None:
            speed = "speed not measured: run yolo-bench on the GPU"
        else:
            speed = f"{self.speedup:.2f}x the speed of fp32 on this CPU"
            speed += ", so int8 is no faster for this model: use fp32" if self.speedup < 1.05 else ""
        return (
            f"loses {self.drop:.2f} points of AP50 (limit {self.max_drop:g}), {self.method} on {self.images} images; "
            f"{self.int8_layers} of {self.layers} convolutions in int8 ({self.int8_layers / self.layers:.0%}); {speed}"
        )

    def figures(self) -> dict[str, float]:
        return {"ap50_drop": self.drop, "max_drop": self.max_drop, "int8_share": self.int8_layers / self.layers}


def export_int8(model: Model, info: ModelInfo, options: ExportOptions, path: Path) -> tuple[Int8Report, int]:
    """Write the file with the most int8 layers that keeps the budget. Also returns the offset of its metadata."""
    images = find_images(Path(options.calibrate or ""))
    judge, tensorrt = Judge(model, images), info.target == "tensorrt"
    traced = trace_network(model)
    network = tuned(traced.clone(), info)
    observed = observe(network, _inputs(model, images.for_ranges))
    equalise(network, observed)
    detecting = replace(info, outputs="detections")
    ends = surroundings(model.cfg, detecting)

    def load(graph: ir.Graph, described: ModelInfo) -> Detector:
        write_graph(path, assemble(ends.clone(), graph, output_shapes(model.cfg, described)), described)
        return Detector(path, "cpu")

    order, least = hidden_convolutions(network), float("inf")
    for count in sorted({round(share * len(order)) for share in FLOAT_SHARES}):
        chosen = order[count:]
        with muted():
            detector = load(quantised(network, observed, chosen, tensorrt=tensorrt), detecting)
            drop = judge.drop(detector.stream(images.for_judging, EVAL_CONF))
        log.info("int8: %d convolutions lose %.2f points", len(chosen), drop)
        if (least := min(least, drop)) <= options.max_drop:
            break
        if not count:
            order = _most_sensitive_first(model, network, observed, order, images.for_ranges, tensorrt=tensorrt)
    else:
        raise YoloError(
            f"{options.calibrate}: int8 loses at least {least:.2f} points of AP50 with half the layers in float, over "
            f"the limit of {options.max_drop:g}; raise --max-drop, give more images, or use fp16 or fp32"
        )

    speedup = None
    if not tensorrt:
        fp32 = replace(detecting, precision="fp32")
        with muted():
            speedup = _speedup(detector, load(tuned(traced, fp32), fp32), images.for_judging[0])
    final = quantised(network, observed, chosen, tensorrt=tensorrt)
    ends = ends if info == detecting else surroundings(model.cfg, info)
    body = write_graph(path, assemble(ends, final, output_shapes(model.cfg, info)), info)
    layers = len(nodes_of(network, "Conv"))
    return Int8Report(drop, options.max_drop, judge.method, len(images.for_judging), len(chosen), layers, speedup), body


def _inputs(model: Model, paths: Sequence[Path]) -> Iterator[Floats]:
    return (model.fit.to_network(as_batch(read_image(path))).contiguous().numpy() for path in paths)


def _most_sensitive_first(
    model: Model,
    network: ir.Graph,
    observed: Observed,
    names: list[str | None],
    paths: Sequence[Path],
    *,
    tensorrt: bool,
) -> list[str | None]:
    """Quantise each convolution alone, and rank them by how far the scores move."""
    log.info("int8: finding the most sensitive layers")
    inputs = list(_inputs(model, paths[:SENSITIVITY_FRAMES]))

    def scores(chosen: Collection[str | None]) -> Tensor:
        session = open_session(runnable(quantised(network, observed, chosen, tensorrt=tensorrt)))
        maps = ([torch.from_numpy(x) for x in session.run(None, {"pixels": pixels})] for pixels in inputs)
        return torch.cat([decode_scores(model.cfg.heads[0], all_rows(model.cfg.heads, x)) for x in maps], 1).sqrt()

    reference = scores(())
    return sorted(names, key=lambda name: -float((scores([name]) - reference).square().sum()))


def _speedup(int8: Detector, fp32: Detector, image: Path) -> float:
    frame, times = read_image(image), {int8: list[float](), fp32: list[float]()}
    for _ in range(4):  # in turns, so that a change in the machine's load falls on both
        for detector, seconds in times.items():
            for _ in range(5):
                began = time.perf_counter()
                detector(frame)
                seconds.append(time.perf_counter() - began)
    return statistics.median(times[fp32]) / statistics.median(times[int8])
