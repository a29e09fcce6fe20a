"""One model against its peers: the cases, the check that all find the same boxes, and the ratios."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from yolo_bench.contenders import CONTENDERS, peers_for
from yolo_bench.setup import OURS, Contender, Setup
from yolo_bench.startup import measure_startup
from yolo_bench.timing import interleaved, summarise
from yolo_runtime import Detections, Detector
from yolo_runtime.detections import CONF
from yolo_runtime.images import Pixels, read_image
from yolo_runtime.metadata import read_info
from yolov3.synthetic.shapes import draw_shapes

if TYPE_CHECKING:
    from yolo_bench.peer_files import PeerFiles

Case = dict[str, Any]
CALIBRATION_FRAMES = 8
CHECKED = 20  # the threshold drops until the check has this many boxes
STREAMED = 16  # batches per timed call


@dataclass(frozen=True)
class Plan:
    provider: str
    batches: Sequence[int] = (1,)
    frames: Sequence[tuple[int, int]] = ((1280, 720),)  # (width, height)
    conf: float = CONF
    seconds: float = 2.0  # per row
    image: Path | None = None  # None: generated frames
    quick: bool = False  # leave out start-up, memory and the peers at our reduced shape
    profile: bool = False

    def picture(self, seed: int, width: int, height: int) -> Pixels:
        if self.image is None:
            return draw_shapes(seed, width, height)[0].copy()
        return np.array(Image.fromarray(np.roll(read_image(self.image), 7 * seed, axis=1)).resize((width, height)))


def benchmark(path: Path, label: str, plan: Plan) -> Iterator[Case]:
    """Yield a case per batch and frame size. A letterboxed model also gets a frame that fills its whole input."""
    info = read_info(path)
    sizes = [*plan.frames, (round(720 * info.width / info.height), 720)] if info.fit == "letterbox" else plan.frames
    with tempfile.TemporaryDirectory() as folder:
        for batch in plan.batches:
            field = _Comparison(Setup(path, plan.provider, info.precision, batch), Path(folder), plan)
            for size in dict.fromkeys(sizes):
                yield {"model": label, "precision": info.precision, "provider": plan.provider} | field.case(*size)


class _Comparison:
    """Our file and its peers at one batch size."""

    def __init__(self, ours: Setup, folder: Path, plan: Plan) -> None:
        info, lacking = read_info(ours.model), peers_for(ours)
        self.ours, self.plan, self.full = ours, plan, (info.height, info.width)
        self.skipped = {name: f"needs {', '.join(modules)}" for name, modules in lacking.items() if modules}
        self.peers = [name for name in lacking if name not in self.skipped]
        self.files: PeerFiles | None = None
        if self.peers:
            from yolo_bench import peer_files

            self.files = peer_files.PeerFiles(ours.model, folder)
        self.built: dict[tuple[str, tuple[int, int] | None], tuple[Setup, Contender]] = {}
        self.built[OURS, None] = ours, CONTENDERS[OURS](ours)
        self._build_peers(self.full)
        self.agreement, self.checked = self._check()
        self.startups: dict[str, dict[str, float]] = {}

    def case(self, width: int, height: int) -> Case:
        frames = [self.plan.picture(seed, width, height) for seed in range(self.ours.batch)]
        own = self.files.model.fit.input_size(height, width) if self.files else None
        if own and own != self.full and not self.plan.quick:
            self._build_peers(own)
        racing = {key: run for key, (_, run) in self.built.items() if key[1] in (None, self.full, own)}
        calls: dict[Any, Callable[[], object]] = {
            key: functools.partial(run, frames, self.plan.conf) for key, run in racing.items()
        }
        rows = []
        for (name, shape), times in interleaved(calls, self.plan.seconds).items():
            row = {"name": name, "input": _text(shape or own), **summarise(times, len(frames))}
            row |= {
                "detections": len(racing[name, shape](frames, self.plan.conf)[0]),
                "same_boxes": self.agreement[name],
            }
            rows.append(row | (self._startup(name, shape, frames) if shape in (None, self.full) else {}))
        case: Case = {"frame": f"{width}x{height}", "batch": len(frames), "conf": self.plan.conf, "rows": rows}
        case |= {"ratio_to_fastest_peer": _ratio(rows, self.full), "ratio_at_same_input": _ratio(rows, own)}
        case |= {"boxes_checked": self.checked, "skipped": self.skipped}
        if self.ours.on_gpu:
            case["stream_images_per_second"] = self._stream_rate(frames)
        elif self.plan.profile:
            from yolo_bench.stages import profile_stages

            case["stages"] = profile_stages(self.ours.model, frames, self.plan.conf, self.plan.seconds)
        return case

    def _build_peers(self, shape: tuple[int, int]) -> None:
        calibration = [self.plan.picture(100 + seed, *shape[::-1]) for seed in range(CALIBRATION_FRAMES)]
        for name in self.peers:
            if self.files and (name, shape) not in self.built and name not in self.skipped:
                setup = self.files.setup(self.ours, shape)
                try:
                    self.files.write(name, setup, calibration)
                    run = CONTENDERS[name](setup)
                    run(calibration[:1] * setup.batch, self.plan.conf)
                except Exception as error:  # a peer that cannot run this network must not end the benchmark
                    self.skipped[name] = f"failed: {' '.join(str(error).split())[-160:]}"
                else:
                    self.built[name, shape] = setup, run

    def _check(self) -> tuple[dict[str, float], int]:
        """Compare every peer with us on a frame at the network's size, which nobody resizes."""
        frames = [self.plan.picture(0, *self.full[::-1])] * self.ours.batch
        for probe in (self.plan.conf, 0.05, 0.01, 1e-3, 1e-4):
            if len(scores := self.built[OURS, None][1](frames, probe)[0].scores[:CHECKED]) == CHECKED:
                break
        conf = min(self.plan.conf, 0.99 * float(scores.min(initial=1)))
        found = {name: run(frames, conf)[0] for (name, _), (_, run) in self.built.items()}
        return {name: agreement(found[OURS], theirs, self.ours.precision) for name, theirs in found.items()}, len(
            found[OURS]
        )

    def _startup(self, name: str, shape: tuple[int, int] | None, frames: Sequence[Pixels]) -> dict[str, float]:
        if name not in self.startups and not self.plan.quick:
            self.startups[name] = measure_startup(name, self.built[name, shape][0], frames)
        return self.startups.get(name, {})

    def _stream_rate(self, frames: list[Pixels]) -> float:
        detector = Detector(self.ours.model, self.ours.provider)
        calls = {OURS: lambda: list(detector.stream(frames * STREAMED, self.plan.conf, batch=len(frames)))}
        return summarise(interleaved(calls, self.plan.seconds)[OURS], STREAMED * len(frames))["images_per_second"]


def agreement(ours: Detections, theirs: Detections, precision: str) -> float:
    """The share of boxes that both found, allowing for the precision's rounding."""
    if not len(ours) or not len(theirs):
        return float(len(ours) == len(theirs))
    pixels = {"fp32": 0.5, "fp16": 4, "int8": 8}[precision]
    same = (np.abs(ours.boxes[:, None] - theirs.boxes).max(2) <= pixels) & (ours.class_ids[:, None] == theirs.class_ids)
    return round(float(min(same.any(0).mean(), same.any(1).mean())), 3)


def _ratio(rows: Sequence[dict[str, Any]], shape: tuple[int, int] | None) -> float | None:
    peers = [row["p50_ms"] for row in rows[1:] if row["input"] == _text(shape)]
    return round(float(min(peers) / rows[0]["p50_ms"]), 3) if peers else None


def _text(shape: tuple[int, int] | None) -> str:
    return f"{shape[1]}x{shape[0]}" if shape else ""
