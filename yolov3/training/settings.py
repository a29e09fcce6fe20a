"""What a user chooses about a training run. The run folder stores it, so that `--resume` needs nothing else."""

from dataclasses import dataclass

from yolo_runtime.errors import YoloError

CHOICES = {
    "recipe": ("default", "keras", "darknet"),
    "loss": ("iou", "darknet", "mse"),
    "freeze": ("backbone", "all-but-heads"),
    "fit": ("letterbox", "stretch"),
    "device": ("cpu", "cuda"),
}


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the recipe, the cfg or the machine."""

    data: str
    model: str = "yolov3-tiny"  # an architecture's name or a cfg file
    size: tuple[int, int] | None = None  # (width, height)
    epochs: int | None = None
    minutes: float | None = None  # in all, from indexing to the last validation
    weights: str | None = None
    freeze: str | None = None
    recipe: str = "default"
    loss: str | None = None
    anchors: str | None = None  # a file, `cfg` or `cluster`
    names: str | None = None
    images: str | None = None
    fit: str | None = None
    batch: int | None = None  # images per update, over all processes
    lr: float | None = None
    flip: bool = True  # turn off where left and right mean something
    seed: int = 0
    device: str | None = None
    workers: int | None = None
    cache_mb: int = 2048

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise YoloError(f"{name}: {getattr(self, name)!r} is unknown; use {' or '.join(choices)}")
        for name in ("epochs", "minutes", "batch", "lr"):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e9:
                raise YoloError(f"{name}: {value} is out of range; use a number above 0")
        if self.freeze and not self.weights:
            raise YoloError("freeze: random layers would stay random; pass --weights too")
