"""Starting a run and resuming one."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import StrPath, write_text
from yolov3.cfg import read_cfg
from yolov3.data.dataset import Dataset
from yolov3.data.formats import load_dataset
from yolov3.loading.locate import architecture_name
from yolov3.loading.names import numbered_names, read_names
from yolov3.loading.run_folder import RunFolder
from yolov3.nn.model import Model
from yolov3.nn.network import Darknet
from yolov3.training.loop import Loop, Progress
from yolov3.training.ranks import join_ranks
from yolov3.training.settings import Settings
from yolov3.training.start import starting_model

log = logging.getLogger("yolo")


def train(settings: Settings, out: StrPath, *, began: float | None = None) -> Iterator[Progress]:
    """Train into the new folder `out`, yielding after each step. `began` is the `time.monotonic()` to count from."""
    return _run(with_full_paths(settings), RunFolder(Path(out)), began or time.monotonic(), resuming=False)


def resume(out: StrPath, *, began: float | None = None) -> Iterator[Progress]:
    """Continue a run from its last checkpoint, with the settings that it stored."""
    run = RunFolder(Path(out))
    return _run(stored_settings(run), run, began or time.monotonic(), resuming=True)


def stored_settings(run: RunFolder) -> Settings:
    stored = run.read_settings()
    try:
        stored["size"] = stored["size"] and tuple(stored["size"])
        return Settings(**stored)
    except (TypeError, KeyError) as error:
        raise YoloError(f"{run.settings}: its settings are not valid ({error}); undo any edits to it") from error


def _run(settings: Settings, run: RunFolder, began: float, *, resuming: bool) -> Iterator[Progress]:
    if not resuming and run.path.exists() and (run.path.is_file() or any(run.path.iterdir())):
        raise YoloError(f"{run.path}: it already exists; continue it with --resume, or choose another --out")
    with join_ranks(settings.device) as ranks:
        if not ranks.leads:
            log.setLevel(logging.ERROR)
        dataset = load_dataset(settings.data, images=settings.images, names=settings.names)
        _check_and_describe(dataset)
        model = _stored_model(run, dataset) if run.checkpoint.exists() else starting_model(settings, dataset)
        loop = Loop(settings, run, model, dataset, ranks, began)
        if ranks.leads and not run.checkpoint.exists():
            run.write_settings(asdict(settings))
            write_text(run.cfg, str(model.cfg))
            write_text(run.names, "".join(f"{name}\n" for name in model.names))
        yield from loop


def _stored_model(run: RunFolder, dataset: Dataset) -> Model:
    cfg, names = read_cfg(run.cfg), read_names(run.names)
    if names != tuple(dataset.names or numbered_names(dataset.classes)):
        raise YoloError(
            f"{dataset.origin}: its classes are no longer the run's; start a new run with --weights {run.path}"
        )
    return Model(cfg, Darknet(cfg).eval(), names)


def _check_and_describe(dataset: Dataset) -> None:
    if len(dataset.split("train")) < 2 and "val" not in dataset.splits:
        raise YoloError(f"{dataset.origin}: one image is too few to train and validate on; add more")
    counts = {split: dataset.class_counts(split) for split in ("train", "val")}
    for split, boxes in counts.items():
        if not boxes.any():
            raise YoloError(f"{dataset.origin}: no {split} image has a box; add labelled images")
    training, validation = ({sample.path for sample in dataset.split(split)} for split in counts)
    origin = "" if "val" in dataset.splits else " (held out from training)"
    log.info("data: %d training and %d validation images%s", len(training), len(validation), origin)
    if shared := len(training & validation):
        log.warning("data: %d images are in both splits, so validation will flatter the model", shared)
    names = dataset.names or numbered_names(dataset.classes)
    width = max(5, *map(len, names))
    log.info("  %-*s %8s %8s", width, "boxes", "train", "val")
    for name, *row in zip(names, *counts.values(), strict=True):
        log.info("  %-*s %8d %8d", width, name, *row)


def with_full_paths(settings: Settings) -> Settings:
    """Let `resume` work from any folder. Names such as `yolov3` and `cluster` stay as they are."""
    paths = {key: getattr(settings, key) for key in ("data", "model", "weights", "anchors", "names", "images")}
    words = {"anchors": ("cfg", "cluster")}
    full = {
        key: str(Path(value).absolute())
        for key, value in paths.items()
        if value and value not in words.get(key, ()) and Path(value).exists() and not _names_a_model(key, value)
    }
    return replace(settings, **full)  # type: ignore[arg-type]


def _names_a_model(key: str, value: str) -> bool:
    return key in ("model", "weights") and architecture_name(value) is not None
