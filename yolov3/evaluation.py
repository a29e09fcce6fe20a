"""Scoring an exported file or a run on a dataset."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from yolo_runtime.detections import IOU
from yolo_runtime.detector import Detector, check_thresholds
from yolo_runtime.images import read_image
from yolo_runtime.support.files import StrPath
from yolo_runtime.support.threads import map_ahead
from yolov3.data.dataset import Dataset
from yolov3.nn.network import fold_batch_norm
from yolov3.scoring import EVAL_CONF, Scores, match_classes, score
from yolov3.sources import load_model

log = logging.getLogger("yolo")


def evaluate(
    model: StrPath,
    dataset: Dataset,
    split: str | None = None,
    *,
    provider: str | None = None,
    conf: float = EVAL_CONF,
    iou: float = IOU,
) -> Scores:
    """`model` is an ONNX file, or a run folder, which PyTorch runs. `split` defaults to validation."""
    check_thresholds(conf, iou)
    split = split or ("val" if {"train", "val"} & dataset.splits.keys() else next(iter(dataset.splits)))
    samples = dataset.split(split)
    if split == "val" and "val" not in dataset.splits:
        log.info("split: the tenth of the images that yolo-train holds out; --split all scores every image")
    with closing(map_ahead(read_image, (sample.path for sample in samples), threads=1, depth=4)) as frames:
        if Path(model).is_dir():
            run = load_model(model)
            run = replace(run, network=fold_batch_norm(run.network))
            names, found = list(run.names), (run.detect(frame, conf, iou) for frame in frames)
        else:
            detector = Detector(model, provider)
            names, found = detector.names, (one for one in detector.stream(frames, conf, iou))
        return score(samples, found, *match_classes(names, dataset))
