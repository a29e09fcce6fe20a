"""What a user chooses about an export."""

from dataclasses import dataclass

from yolo_runtime.detections import MAX_DETECTIONS
from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import StrPath

CHOICES = {
    "precision": ("fp32", "fp16", "int8"),
    "target": ("cpu", "cuda", "tensorrt"),
    "outputs": ("detections", "decoded", "raw"),
}
MOST_DETECTIONS = 100_000


@dataclass(frozen=True)
class ExportOptions:
    precision: str = "fp32"
    target: str | None = None  # None: cuda where CUDA works and the precision suits it, else cpu
    outputs: str = "detections"
    max_detections: int = MAX_DETECTIONS
    calibrate: StrPath | None = None  # for int8: a folder of images, or a labelled dataset
    max_drop: float = 1.0  # for int8: the AP50 points that may be lost

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices and (name, self.target) != ("target", None):
                raise YoloError(f"{name}: {getattr(self, name)!r} is unknown; use {', '.join(choices)}")
        if not 1 <= self.max_detections <= MOST_DETECTIONS:
            raise YoloError(f"max-detections: {self.max_detections} is out of range; use 1 to {MOST_DETECTIONS}")
        if (self.precision == "int8") != (self.calibrate is not None):
            raise YoloError(
                "int8 takes its ranges from your images; pass --precision int8 and --calibrate DIR together"
            )
        if self.precision == "int8" and self.target == "cuda":
            raise YoloError(
                "target: onnxruntime's CUDA provider has no int8 convolution; use fp16, or --target tensorrt"
            )
        if not 0 <= self.max_drop <= 100:
            raise YoloError(f"max-drop: {self.max_drop} is out of range; use 0 to 100 points of AP50")
