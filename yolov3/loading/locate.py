"""Finding a source's files and reading its cfg. It needs no PyTorch, so commands can refuse before importing it."""

from collections.abc import Sequence
from pathlib import Path

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import StrPath
from yolov3.cfg import Cfg, read_cfg
from yolov3.cfg.architectures import ARCHITECTURES, architecture
from yolov3.loading import official
from yolov3.loading.names import COCO
from yolov3.loading.run_folder import RunFolder

WEIGHTS_SUFFIXES = (".weights", ".pth", ".pt", ".h5", ".backup")


def find_cfg(source: StrPath) -> Cfg:
    """The network that an architecture's name, a cfg file or a run folder describes."""
    path = Path(source)
    if name := architecture_name(source):
        return architecture(name)
    if path.suffix.lower() in WEIGHTS_SUFFIXES and not path.is_dir():
        raise YoloError(f"{path}: weights need their cfg, which goes first; write CFG {path.name}")
    if not path.exists():
        raise YoloError(f"{path}: no such file or folder; pass a cfg, a run, or one of {', '.join(ARCHITECTURES)}")
    if path.is_dir():
        RunFolder(path).read_settings()
    return read_cfg(RunFolder(path).cfg if path.is_dir() else path)


def find_files(source: StrPath, weights: StrPath | None) -> tuple[Path | None, Path, Sequence[str] | None]:
    """The cfg (None for an architecture's name), the weights, and the names that come with them."""
    path = Path(source)
    if name := architecture_name(source):
        return (None, Path(weights), None) if weights else (None, official.fetch(name), COCO)
    if path.is_dir():
        return RunFolder(path).cfg, Path(weights) if weights else RunFolder(path).weights(), None
    if not weights:
        raise YoloError(f"{path}: a cfg needs its weights; pass CFG WEIGHTS")
    return path, Path(weights), None


def names_beside(cfg: Path | None) -> Path | None:
    return cfg.with_suffix(".names") if cfg and cfg.with_suffix(".names").is_file() else None


def architecture_name(source: StrPath) -> str | None:
    """The architecture that `source` names, unless it is a file or a run of that name."""
    name, path = str(source).lower(), Path(source)
    return name if name in ARCHITECTURES and not path.is_file() and not RunFolder(path).settings.exists() else None
