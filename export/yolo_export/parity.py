"""How far an exported file is from the unfused PyTorch model."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from yolo_export.graph.trace import head_names
from yolo_runtime import Detections, Detector, YoloError
from yolo_runtime.choices import Provider
from yolo_runtime.detections import CONF, IOU
from yolo_runtime.engines.cpu.openvino import compile_options, import_openvino
from yolo_runtime.engines.onnx_file import read_model
from yolo_runtime.engines.providers import require_provider
from yolo_runtime.engines.sessions import CPU, cuda_provider, open_session
from yolo_runtime.images import Pixels, as_pixels
from yolo_runtime.metadata import ModelInfo, read_info
from yolo_runtime.support.files import StrPath
from yolov3.loading.weights import checksum
from yolov3.nn.boxes import box_iou
from yolov3.nn.fit import clip
from yolov3.nn.model import Model, as_batch
from yolov3.synthetic.shapes import draw_shapes

log = logging.getLogger("yolo")
PASSING_PER_FRAME = 100  # the threshold drops until this many scores pass, so a frame with no objects still tests
LEAST_CONF = 1e-5  # below this, a runtime's sigmoid is mostly rounding
LEAST_COMPARED = 20
ROUNDING_ALLOWANCE = 8  # another order of summing may round this many times worse than PyTorch's
WIDEST = 20  # a model that rounds worse than this many times the limits is too unstable to vouch for
BARE_PROVIDERS = ("cpu", "cuda", "openvino")  # those that run a graph as it is, and return any of its values
DECODING = ("decoded", "plain")  # the outputs that are every box and score
BareRun = Callable[[NDArray[Any]], list[NDArray[Any]]]


class Limits(NamedTuple):
    box_px: float  # in the network's pixels, so that it means the same on any frame
    score: float
    relative_score: float  # for scores too small for the absolute limit to say anything
    iou: float  # how near the NMS threshold an overlap must be for either decision to count as right


LIMITS = {"fp32": Limits(0.05, 1e-4, 0.01, 1e-3), "fp16": Limits(4, 0.03, 0.3, 0.05)}


@dataclass(frozen=True)
class Parity:
    """The largest gaps found. `wrong` counts detections that are missing or that NMS should have dropped."""

    limits: Limits
    compared: int = 0
    box_px: float = 0
    score: float = 0
    relative_score: float = 0
    wrong: int = 0

    @property
    def gaps(self) -> tuple[float, float, float]:
        return self.box_px, self.score, self.relative_score

    @property
    def passed(self) -> bool:
        within = all(gap <= limit for gap, limit in zip(self.gaps, self.limits, strict=False))
        return within and self.compared > 0 and not self.wrong

    def __add__(self, other: "Parity") -> "Parity":
        box_px, score, relative = np.maximum(self.gaps, other.gaps).tolist()  # unlike max(), it keeps a NaN
        return Parity(self.limits, self.compared + other.compared, box_px, score, relative, self.wrong + other.wrong)

    def __str__(self) -> str:
        reference = "PyTorch" if self.limits in LIMITS.values() else "PyTorch in float64"
        text = (
            f"largest gap from {reference} over {self.compared} boxes: {self.box_px:.2g} px "
            f"(limit {self.limits.box_px:.2g}), {self.score:.2g} in score (limit {self.limits.score:.2g})"
        )
        if not self.relative_score <= self.limits.relative_score:
            text += f", {self.relative_score:.0%} of a small score (limit {self.limits.relative_score:.0%})"
        return text + (f", {self.wrong} missing or repeated" if self.wrong else "")

    def figures(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if name != "limits"}


def verify(path: StrPath, model: Model, *, provider: Provider | None = None, frames: Iterable[Any] = ()) -> Parity:
    """Compare an fp32 or fp16 file with `model` on `frames`, or on generated ones. Look at the result's `passed`.

    PyTorch rounds too. So an fp32 file that misses the limits is judged again, against the network in float64, with
    limits widened by PyTorch's own gap from that. Few models need it, and it takes several times as long.
    """
    path = Path(path)
    info = read_info(path)
    check_source(path, info, model)
    if info.precision not in LIMITS:
        raise YoloError(
            f"{path}: int8 is judged by its loss of AP50, not box by box; use yolo_export.accuracy.verify_int8"
        )
    frames = list(frames) or list(check_frames(model))
    if info.frame:
        width, height = info.frame
        frames = [np.asarray(Image.fromarray(as_pixels(frame)).resize((width, height))) for frame in frames]
    parity = _judge(path, info, provider, model, frames, LIMITS[info.precision])
    if parity.passed or info.precision != "fp32":
        return parity
    exact = replace(model, network=copy.deepcopy(model.network).double())
    rounding = Parity(parity.limits)
    for frame in map(as_pixels, frames):
        rounding += _compare_every_box(*model.decoded(frame), exact, frame, parity.limits)
    return _judge(path, info, provider, exact, frames, _widened(rounding))


def check_source(path: Path, info: ModelInfo, model: Model) -> None:
    if info.source_sha256 != checksum(model.network):
        raise YoloError(f"{path}: it was exported from other weights than these; pass the ones that it was made from")


def check_frames(model: Model) -> Iterator[Pixels]:
    """The network's own size, a wide frame large enough for the gathered resize, and a small odd tall one."""
    width = model.cfg.width
    height = model.cfg.height
    sizes = [(width, height), (4 * width + 3, 9 * height // 4), (width // 2 + 1, 3 * height // 4 + 1)]
    for seed, size in enumerate(sizes):
        yield draw_shapes(seed, *size)[0]


def _widened(rounding: Parity) -> Limits:
    """`rounding` is how far PyTorch in fp32 is from itself in float64."""
    usual = np.array(rounding.limits[:3])
    box_px, score, relative = np.minimum(usual + ROUNDING_ALLOWANCE * np.array(rounding.gaps), WIDEST * usual).tolist()
    return Limits(box_px, score, relative, rounding.limits.iou * box_px / rounding.limits.box_px)


def _judge(
    path: Path, info: ModelInfo, provider: Provider | None, model: Model, frames: Sequence[Any], limits: Limits
) -> Parity:
    """By the detections and, where they are few or the file has no NMS, by every box."""
    parity = Parity(limits)
    if info.outputs == "detections":
        detector = Detector(path, provider)
        for frame in map(as_pixels, frames):
            parity += _compare_detections(detector, model, frame, limits)
        del detector
    if parity.compared >= LEAST_COMPARED:
        return parity
    run = _open_bare(path, info, _bare_provider(path, info, provider), model)
    for frame in map(as_pixels, frames):
        images = model.fit.to_network(as_batch(frame)) if info.outputs == "plain" else as_batch(frame)
        outputs = [torch.from_numpy(array) for array in run(images.contiguous().numpy())]
        boxes, scores = outputs if info.outputs in DECODING else model.postprocess.decoded(outputs, *frame.shape[:2])
        parity += _compare_every_box(boxes[0], scores[0], model, frame, limits)
    return parity


def _compare_detections(detector: Detector, model: Model, frame: Pixels, limits: Limits) -> Parity:
    boxes, scores = model.decoded(frame)
    if detector.info.fixed_thresholds:
        conf = detector.info.conf
        iou = detector.info.iou
    else:
        lowest = float(scores.flatten().topk(min(PASSING_PER_FRAME, scores.numel())).values[-1])
        conf = min(CONF, max(lowest, LEAST_CONF))
        iou = IOU
    clipped = clip(boxes, *frame.shape[:2])
    return compare(detector(frame, conf, iou), boxes, scores, clipped, _zoom(model, frame), conf, limits, iou)


def compare(
    found: Detections,
    boxes: Tensor,
    scores: Tensor,
    clipped: Tensor,
    zoom: Tensor,
    conf: float,
    limits: Limits,
    iou: float = IOU,
) -> Parity:
    """Judge detections against every box and score of the reference.

    Rounding may swap near ties, so this does not ask for the reference's own NMS result. It asks for a greedy result:
    each detection is a reference candidate, none overlaps another, and every other candidate has a reason to be absent.

    Boxes that overflow the frame look alike once clipped, though NMS saw them whole. So a fault counts only if it holds
    for every candidate that a detection may be.
    """
    own_boxes, own_scores, class_ids = map(torch.from_numpy, (found.boxes, found.scores, found.class_ids))
    rows = torch.zeros_like(class_ids)
    box_gaps = torch.zeros_like(own_scores)
    overflowing = (clipped != boxes).any(1)
    alike = []  # for each detection, the rows that it may be
    for n, (box, score, class_id) in enumerate(zip(own_boxes, own_scores, class_ids, strict=True)):
        distance = ((clipped - box).abs() * zoom).amax(1)
        class_scores = scores[:, class_id]
        rows[n] = (distance / limits.box_px + _relative(class_scores, score) / limits.relative_score).argmin()
        box_gaps[n] = distance[rows[n]]
        tied = (class_scores - score).abs() <= _slack(class_scores, limits)
        within = overflowing & overflowing[rows[n]] & tied & (distance <= limits.box_px)
        within[rows[n]] = True
        alike.append(within)
    kept = boxes[rows]
    kept_scores = scores[rows, class_ids]

    same_class = class_ids[:, None] == class_ids
    overlapping = ((box_iou(kept[:, None], kept) > iou + limits.iou) & same_class).triu(1)
    repeated = {
        later
        for earlier, later in overlapping.nonzero().tolist()
        if all((box_iou(box, boxes[alike[later]]) > iou + limits.iou).all() for box in boxes[alike[earlier]])
    }

    floor = float(own_scores[-1]) if found.capped else conf
    wanted, wanted_ids = (scores - _slack(scores, limits) > floor).nonzero(as_tuple=True)
    outscored = scores[wanted, wanted_ids, None] <= kept_scores + 2 * _slack(kept_scores, limits)
    rivals = (wanted_ids[:, None] == class_ids) & outscored
    covered = (box_iou(boxes[wanted, None], kept) > iou - limits.iou) | (wanted[:, None] == rows)
    unexplained = ~(rivals & covered).any(1)
    missing = sum(
        not any((box_iou(box, boxes[alike[n]]) > iou - limits.iou).any() for n in its_rivals.nonzero())
        for box, its_rivals in zip(boxes[wanted[unexplained]], rivals[unexplained], strict=True)
    )
    return _gaps(box_gaps, own_scores, kept_scores, limits) + Parity(limits, wrong=len(repeated) + missing)


def _compare_every_box(own_boxes: Tensor, own_scores: Tensor, model: Model, frame: Pixels, limits: Limits) -> Parity:
    boxes, scores = model.decoded(frame)
    apart = (clip(own_boxes, *frame.shape[:2]) - clip(boxes, *frame.shape[:2])).abs() * _zoom(model, frame)
    return _gaps(apart.amax(1), own_scores, scores, limits)


def _bare_provider(path: Path, info: ModelInfo, asked: Provider | None) -> Provider:
    if asked is None or asked in BARE_PROVIDERS:
        return require_provider(asked or "cpu")
    if info.outputs != "detections":
        raise YoloError(f"{path}: {asked} runs only files with NMS; check this one on {', '.join(BARE_PROVIDERS)}")
    log.warning("check: %s had few detections to compare, so the boxes under the threshold are checked on cpu", asked)
    return "cpu"


def _open_bare(path: Path, info: ModelInfo, provider: Provider, model: Model) -> BareRun:
    """A call that returns the file's decoded boxes and scores if it has them, and else its head maps."""
    names = ["boxes", "scores"] if info.outputs in DECODING else head_names(model.cfg)
    taps = [] if info.outputs in DECODING else [onnx.ValueInfoProto(name=name) for name in names]
    # Protobuf merges what is appended to a message.
    content = read_model(path) + onnx.ModelProto(graph=onnx.GraphProto(output=taps)).SerializeToString()
    if provider == "openvino":
        core = import_openvino().Core()
        compiled = core.compile_model(core.read_model(content), "CPU", compile_options())
        inputs = [port.any_name for port in compiled.inputs]

        def run(images: NDArray[Any]) -> list[NDArray[Any]]:
            results = compiled(_feed(inputs, images))
            return [results[name] for name in names]

        return run
    session = open_session(content, [CPU if provider == "cpu" else cuda_provider(info.precision)], name=path)
    inputs = [listed.name for listed in session.get_inputs()]
    return lambda images: list(session.run(names, _feed(inputs, images)))


def _feed(inputs: Sequence[str], images: NDArray[Any]) -> dict[str, Any]:
    """Only files with NMS take thresholds."""
    values = {"images": images, "conf": np.array(CONF, np.float32), "iou": np.array(IOU, np.float32)}
    return {name: values[name] for name in inputs}


def _gaps(box_gaps: Tensor, own: Tensor, reference: Tensor, limits: Limits) -> Parity:
    gaps: Sequence[Tensor] = box_gaps, (own - reference).abs(), _relative(reference, own)
    box_px, score, relative = (float(gap.max()) if gap.numel() else 0.0 for gap in gaps)
    return Parity(limits, len(box_gaps), box_px, score, relative)


def _relative(reference: Tensor, own: Tensor) -> Tensor:
    return (own - reference).abs() / (reference + 10 * LEAST_CONF)


def _slack(scores: Tensor, limits: Limits) -> Tensor:
    return (limits.relative_score * (scores + 10 * LEAST_CONF)).clamp(max=limits.score)


def _zoom(model: Model, frame: Pixels) -> Tensor:
    return torch.tensor(model.fit.scale(*frame.shape[:2]) * 2)
