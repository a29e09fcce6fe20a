"""The model that a run starts from: heads sized to the data, anchors, and any weights to fine-tune."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from yolo_runtime.errors import YoloError
from yolov3.cfg import Cfg
from yolov3.cfg.architectures import architecture
from yolov3.cfg.layers import Route, Shortcut
from yolov3.data.dataset import Dataset
from yolov3.loading import official
from yolov3.loading.foreign import read_checkpoint
from yolov3.loading.locate import architecture_name, find_cfg
from yolov3.loading.names import numbered_names, read_anchors
from yolov3.loading.weights import boundaries, check_values, classes_for, read_header, read_weights
from yolov3.nn.fit import Fit
from yolov3.nn.model import Model
from yolov3.nn.network import Darknet
from yolov3.sources import load_model
from yolov3.training.anchors import cluster_anchors, network_sizes
from yolov3.training.settings import Settings

log = logging.getLogger("yolo")
Convolutions = dict[int, Sequence[Tensor]]  # each one's arrays, by layer index


def starting_model(settings: Settings, dataset: Dataset) -> Model:
    name, given = architecture_name(settings.model), find_cfg(settings.model).with_size(settings.size)
    cfg = architecture(name, dataset.classes).with_size(settings.size) if name else given.with_classes(dataset.classes)
    cfg = cfg.with_net(letter_box=settings.fit == "letterbox" if settings.fit else cfg.letterbox is not False)
    donor, convolutions = _pretrained(settings.weights, given, cfg) if settings.weights else (given, {})

    anchors = settings.anchors or ("cfg" if settings.weights else "cluster")
    if anchors == "cluster":
        sizes = network_sizes(dataset.split("train"), Fit.of(cfg))
        cfg = cfg.with_anchors(cluster_anchors(sizes, len(cfg.heads[0].all_anchors)))
    elif anchors != "cfg":
        cfg = cfg.with_anchors(read_anchors(Path(anchors)))
    elif not settings.anchors and [len(h.mask) for h in donor.heads] == [len(h.mask) for h in cfg.heads]:
        cfg = cfg.with_anchors(donor.heads[0].all_anchors, [head.mask for head in donor.heads])
    log.info("anchors: %s", "  ".join(f"{width:g},{height:g}" for width, height in cfg.heads[0].all_anchors))

    torch.manual_seed(settings.seed)
    network = Darknet(cfg).eval()
    _expect_few_objects(cfg, network)
    if settings.weights:
        _transfer(settings.weights, convolutions, network)
    return Model(cfg, network, dataset.names or numbered_names(dataset.classes))


def frozen_layers(cfg: Cfg, freeze: str | None) -> set[int]:
    """The backbone ends at the last residual block before the first head, or the last layer that a later head taps."""
    if freeze == "all-but-heads":
        return set(cfg.convolutions) - {index - 1 for index in cfg.head_indices}
    if freeze != "backbone":
        return set()
    first = cfg.head_indices[0]
    ends = [index for index, layer in enumerate(cfg.layers[:first]) if isinstance(layer, Shortcut)]
    ends += [min(layer.inputs) for layer in cfg.layers[first:] if isinstance(layer, Route) and len(layer.inputs) > 1]
    last = max((end for end in ends if end < first), default=first - 3)
    return {index for index in cfg.convolutions if index <= last}


def _expect_few_objects(cfg: Cfg, network: Darknet) -> None:
    """Start each head near its anchors and sure of nothing, so that the first steps are not spent on background."""
    for index in cfg.head_indices:
        block = network.blocks.get(index - 1)
        if block is not None and block.conv.bias is not None:
            block.conv.weight.data *= 0.3
            bias = block.conv.bias.data.zero_().view(-1, 5 + cfg.classes)
            bias[:, 4], bias[:, 5:] = -4.5, -math.log(max(cfg.classes - 1, 0.1))


def _pretrained(weights: str, given: Cfg, cfg: Cfg) -> tuple[Cfg, Convolutions]:
    """The cfg that the weights were made for, as far as it is known, and their arrays."""
    path = Path(weights)
    if architecture_name(weights) or path.is_dir():
        model = load_model(weights)
        return model.cfg, {index: block.arrays() for index, block in model.network.blocks.items()}
    if checkpoint := read_checkpoint(path):
        return given, dict(zip(cfg.convolutions, checkpoint.convolutions, strict=False))
    header = read_header(path, given)
    # A partial file may hold heads too, so try the likely class counts as well as the one that fits a whole file.
    for classes in (classes_for(cfg, header.floats), cfg.classes, given.classes, 80):
        if classes and header.floats in boundaries(source := given.with_classes(classes)):
            if official.is_official_tiny(path):
                source = source.with_anchors(source.heads[0].all_anchors, official.TINY_MASKS)
            network = Darknet(source)
            return source, {index: network.blocks[index].arrays() for index in read_weights(path, network, header)}
    raise YoloError(
        f"{path}: its {header.floats:,} numbers do not end on a layer of {given.net.origin}, so it is cut short or "
        "another network's; check --model"
    )


def _transfer(weights: str, convolutions: Convolutions, network: Darknet) -> None:
    blocks = network.blocks
    loaded = [index for index, block in blocks.items() if index in convolutions and block.load(convolutions[index])]
    if min(blocks) not in loaded or 2 * len(loaded) < len(convolutions):
        raise YoloError(
            f"{weights}: only {len(loaded)} of its {len(convolutions)} layers fit this network; check --model"
        )
    for index in loaded:
        check_values(Path(weights), index, blocks[index])
    log.info("weights: %d of %d convolutions from %s", len(loaded), len(blocks), weights)
    if skipped := [index for index in blocks if index in convolutions and index not in loaded]:
        log.info("weights: skipped layers %s, whose shapes differ", ", ".join(map(str, skipped)))
