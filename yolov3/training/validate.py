"""Scoring a model on unaugmented images, with the fit, decoding and NMS that its export will have."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from yolo_runtime.detections import IOU, Detections
from yolo_runtime.images import read_image
from yolov3.data.dataset import Sample
from yolov3.nn.model import Model, as_batch
from yolov3.nn.network import fold_batch_norm
from yolov3.scoring import EVAL_CONF, Scores, score
from yolov3.training.losses import compute_loss


class Validation(NamedTuple):
    scores: Scores
    loss: float
    found: list[Detections]


def validate(model: Model, samples: Sequence[Sample], loss_name: str) -> Validation:
    model = replace(model, network=fold_batch_norm(model.network))
    found, total = [], 0.0
    for sample in samples:
        maps = model.maps(as_batch(read_image(sample.path)))
        found.append(model.finish(maps, sample.height, sample.width, EVAL_CONF, IOU))
        at = model.fit.place(sample.height, sample.width)
        scale = torch.tensor([at.width / sample.width, at.height / sample.height] * 2)
        boxes = torch.from_numpy(sample.boxes) * scale + torch.tensor([at.left, at.top] * 2)
        truths = torch.column_stack([torch.zeros(len(boxes)), torch.from_numpy(sample.class_ids), boxes])
        total += float(compute_loss(loss_name, model.cfg.heads, maps, truths[torch.from_numpy(~sample.ignored)])[0])
    return Validation(score(samples, found, model.names), total / len(samples), found)
