"""How far an exported file is from the unfused PyTorch model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from yolo_export.graph.trace import head_names
from yolo_runtime import Detections, Detector, YoloError
from yolo_runtime.detections import CONF, IOU
from yolo_runtime.engines.sessions import open_session
from yolo_runtime.images import Pixels, as_pixels
from yolo_runtime.metadata import ModelInfo, read_info
from yolo_runtime.support.files import StrPath
from yolov3.loading.weights import checksum
from yolov3.nn.boxes import box_iou
from yolov3.nn.fit import clip
from yolov3.nn.model import Model
from yolov3.synthetic.shapes import draw_shapes

CANDIDATES_PER_FRAME = 100  # the threshold drops until this many pass, so a frame with no objects still tests
LEAST_CONF = 1e-5  # below this, a runtime's sigmoid is mostly rounding
LEAST_COMPARED = 20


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
    def passed(self) -> bool:
        within = all(
            getattr(self, name) <= getattr(self.limits, name) for name in ("box_px", "score", "relative_score")
        )
        return within and self.compared > 0 and not self.wrong

    def __add__(self, other: "Parity") -> "Parity":
        gaps = np.max([[one.box_px, one.score, one.relative_score] for one in (self, other)], 0).tolist()
        return Parity(self.limits, self.compared + other.compared, gaps[0], gaps[1], gaps[2], self.wrong + other.wrong)

    def __str__(self) -> str:
        text = (
            f"largest gap from PyTorch over {self.compared} boxes: {self.box_px:.2g} px "
            f"(limit {self.limits.box_px:g}), {self.score:.2g} in score (limit {self.limits.score:g})"
        )
        if not self.relative_score <= self.limits.relative_score:
            text += f", {self.relative_score:.0%} of a small score (limit {self.limits.relative_score:.0%})"
        return text + (f", {self.wrong} missing or repeated" if self.wrong else "")

    def figures(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if name != "limits"}


def verify(path: StrPath, model: Model, *, provider: str | None = None, frames: Iterable[Any] = ()) -> Parity:
    """Compare an fp32 or fp16 file with `model` on `frames`, or on generated ones. Look at the result's `passed`."""
    path, info = Path(path), read_info(Path(path))
    check_source(path, info, model)
    if info.precision not in LIMITS:
        raise YoloError(
            f"{path}: int8 is judged by its loss of AP50, not box by box; use yolo_export.accuracy.verify_int8"
        )
    frames, parity = list(frames) or list(check_frames(model)), Parity(LIMITS[info.precision])
    if info.outputs == "detections":
        detector = Detector(path, provider)
        for frame in map(as_pixels, frames):
            parity += _compare_detections(detector, model, frame, parity.limits)
        del detector
    if parity.compared < LEAST_COMPARED:
        session = _tapped_session(path, model)
        for frame in map(as_pixels, frames):
            parity += _compare_every_box(session, info, model, frame, parity.limits)
    return parity


def check_source(path: Path, info: ModelInfo, model: Model) -> None:
    if info.source_sha256 != checksum(model.network):
        raise YoloError(f"{path}: it was exported from other weights than these; pass the ones that it was made from")


def check_frames(model: Model) -> Iterator[Pixels]:
    """The network's own size, a wide frame large enough for the gathered resize, and a small odd tall one."""
    width, height = model.cfg.width, model.cfg.height
    for seed, size in enumerate(
        [(width, height), (4 * width + 3, 9 * height // 4), (width // 2 + 1, 3 * height // 4 + 1)]
    ):
        yield draw_shapes(seed, *size)[0]


def _compare_detections(detector: Detector, model: Model, frame: Pixels, limits: Limits) -> Parity:
    boxes, scores = model.decoded(frame)
    lowest = float(scores.flatten().topk(min(CANDIDATES_PER_FRAME, scores.numel())).values[-1])
    conf = min(CONF, max(lowest, LEAST_CONF))
    zoom = _zoom(model, frame)
    found = detector(frame, conf, IOU)
    return compare(found, boxes, scores, clip(boxes, *frame.shape[:2]), zoom, conf, limits)


def compare(
    found: Detections, boxes: Tensor, scores: Tensor, clipped: Tensor, zoom: Tensor, conf: float, limits: Limits
) -> Parity:
    """Judge detections against every box and score of the reference.

    Rounding may swap near ties, so this does not ask for the reference's own NMS result. It asks for a greedy result:
    each detection is a reference candidate, none overlaps another, and every other candidate has a reason to be absent.
    """
    own_boxes, own_scores, class_ids = map(torch.from_numpy, (found.boxes, found.scores, found.class_ids))
    rows, box_gaps = torch.zeros_like(class_ids), torch.zeros_like(own_scores)
    for n, (box, score, class_id) in enumerate(zip(own_boxes, own_scores, class_ids, strict=True)):
        distance = ((clipped - box).abs() * zoom).amax(1)
        rows[n] = (distance / limits.box_px + _relative(scores[:, class_id], score) / limits.relative_score).argmin()
        box_gaps[n] = distance[rows[n]]
    kept, kept_scores = boxes[rows], scores[rows, class_ids]
    same_class = class_ids[:, None] == class_ids
    repeated = ((box_iou(kept[:, None], kept) > IOU + limits.iou) & same_class).triu(1).any(0).sum()

    floor = float(own_scores[-1]) if found.capped else conf
    wanted, wanted_ids = (scores - _slack(scores, limits) > floor).nonzero(as_tuple=True)
    rivals = (wanted_ids[:, None] == class_ids) & (
        scores[wanted, wanted_ids, None] <= kept_scores + 2 * _slack(kept_scores, limits)
    )
    covered = (box_iou(boxes[wanted, None], kept) > IOU - limits.iou) | (wanted[:, None] == rows)
    missing = (~(rivals & covered).any(1)).sum()
    return _gaps(box_gaps, own_scores, kept_scores, limits) + Parity(limits, wrong=int(repeated + missing))


def _compare_every_box(session: Any, info: ModelInfo, model: Model, frame: Pixels, limits: Limits) -> Parity:
    names = ["boxes", "scores"] if info.outputs == "decoded" else head_names(model.cfg)
    outputs = [torch.from_numpy(array) for array in session.run(names, _feed(session, frame))]
    own_boxes, own_scores = (
        outputs if info.outputs == "decoded" else model.postprocess.decoded(outputs, *frame.shape[:2])
    )
    boxes, scores = model.decoded(frame)
    apart = (clip(own_boxes[0], *frame.shape[:2]) - clip(boxes, *frame.shape[:2])).abs() * _zoom(model, frame)
    return _gaps(apart.amax(1), own_scores[0], scores, limits)


def _feed(session: Any, frame: Pixels) -> dict[str, Any]:
    """Every input that the session lists. Only files with NMS take thresholds."""
    values = {
        "images": np.ascontiguousarray(frame)[None],
        "conf": np.array(CONF, np.float32),
        "iou": np.array(IOU, np.float32),
    }
    return {listed.name: values[listed.name] for listed in session.get_inputs()}


def _tapped_session(path: Path, model: Model) -> Any:
    """A session that also returns the head maps. Protobuf merges what is appended to a message."""
    taps = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=n) for n in head_names(model.cfg)]))
    return open_session(path.read_bytes() + taps.SerializeToString())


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
