"""Scoring a model on unaugmented images, with the fit, decoding and NMS that its export will have."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from yolo_runtime.detections import IOU, Detections
from yolo_runtime.errors import YoloError
from yolo_runtime.images import read_image
from yolov3.data.dataset import Sample
from yolov3.nn.model import Model, as_batch
from yolov3.nn.network import fold_batch_norm
from yolov3.scoring import EVAL_CONF, Scores, detection_cap, score
from yolov3.training.step import LossName
from yolov3.training.step.losses import Loss
from yolov3.training.step.targets import Targets, make_targets


class Validation(NamedTuple):
    scores: Scores
    loss: float
    samples: list[Sample]  # those that could be read
    found: list[Detections]
    unreadable: list[str]  # the refusal of each of the others


def validate(model: Model, samples: Sequence[Sample], loss_name: LossName) -> Validation:
    model = replace(model, network=fold_batch_norm(model.network), max_detections=detection_cap(samples))
    loss = Loss(loss_name, model.cfg.heads)
    total = 0.0
    scored = []
    found = []
    unreadable = []
    for sample in samples:
        try:
            frame = read_image(sample.path)
        except YoloError as error:
            unreadable.append(str(error))
            continue
        maps = model.maps(as_batch(frame))
        scored.append(sample)
        found.append(model.finish(maps, sample.height, sample.width, EVAL_CONF, IOU))
        total += float(loss(maps, _targets(model, sample, loss_name)))
    if all(sample.ignored.all() for sample in scored):
        raise YoloError(f"no validation image with a box can be read, though last.weights is saved: {unreadable[0]}")
    return Validation(score(scored, found, model.names), total / len(scored), scored, found, unreadable)


def _targets(model: Model, sample: Sample, loss_name: LossName) -> Targets:
    at = model.fit.place(sample.height, sample.width)
    scale = torch.tensor(model.fit.scale(sample.height, sample.width) * 2)
    boxes = torch.from_numpy(sample.boxes[~sample.ignored]) * scale + torch.tensor([at.left, at.top] * 2)
    class_ids = torch.from_numpy(sample.class_ids[~sample.ignored])
    truths = torch.column_stack([torch.zeros(len(boxes)), class_ids, boxes])
    return make_targets(loss_name, model.cfg.heads, at.input_size, 1, truths)
