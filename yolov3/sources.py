"""Loading a model from what users have: a cfg and weights, a run folder, or an official model's name."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import StrPath, protect_inputs, write_text
from yolov3.cfg import Cfg
from yolov3.cfg.layers import MaxPool
from yolov3.loading import official
from yolov3.loading.foreign import Checkpoint, read_checkpoint
from yolov3.loading.locate import find_cfg, find_files, names_beside
from yolov3.loading.names import numbered_names, read_anchors, read_names
from yolov3.loading.weights import (
    PJREDDIE,
    PYTORCH_YOLOV3,
    Header,
    check_length,
    check_values,
    classes_for,
    read_header,
    read_weights,
    write_weights,
)
from yolov3.nn.model import Model
from yolov3.nn.network import Darknet

log = logging.getLogger("yolo")


def load_model(
    source: StrPath,
    weights: StrPath | None = None,
    *,
    names: StrPath | None = None,
    anchors: StrPath | None = None,
    size: int | tuple[int, int] | None = None,
    fit: str | None = None,
) -> Model:
    """Load `source`, which is a cfg or an architecture's name (with `weights`), a run folder, or an official name.

    `size` is one side or (width, height). `fit` is letterbox or stretch; by default, the one used in training.
    """
    cfg = find_cfg(source).with_size(size)
    cfg_path, weights_path, labels = find_files(source, weights)
    names_path = Path(names) if names else names_beside(cfg_path)
    labels = read_names(names_path) if names_path else labels
    stored = read_checkpoint(weights_path) or read_header(weights_path, cfg)
    if not cfg_path:
        cfg = cfg.with_classes(stored_classes(cfg, stored) or cfg.classes)
    if isinstance(stored, Header):
        check_length(weights_path, cfg, stored)
    if labels and len(labels) != cfg.classes:
        raise YoloError(
            f"{names_path}: it has {len(labels)} names, but the model has {cfg.classes} classes; list them all"
        )
    cfg = _as_trained(cfg, weights_path, stored, described=not cfg_path)
    if anchors:
        cfg = cfg.with_anchors(read_anchors(Path(anchors)))
    cfg = _with_fit(cfg, stored, fit)

    network = Darknet(cfg).eval()
    if isinstance(stored, Header):
        read_weights(weights_path, network, stored)
    else:
        _fill(network, stored.convolutions, weights_path)
    if not labels:
        log.warning("names: none given, so classes are numbered; pass --names FILE")
    if kinds := {part.values.get("nms_kind", "default") for part in cfg.sections} - {"default"}:
        log.info("nms: the cfg's nms_kind=%s is replaced by plain greedy NMS", ", ".join(sorted(kinds)))
    files = tuple(Path(path) for path in (cfg_path, weights_path, names_path, anchors) if path)
    seen = stored.seen if isinstance(stored, Header) else 0
    return Model(cfg, network, labels or numbered_names(cfg.classes), files, seen)


def save_darknet(model: Model, path: StrPath, *, force: bool = False) -> list[Path]:
    """Write .cfg, .weights and .names files that share the stem of `path`. Only `force` replaces existing ones."""
    path = Path(path)
    stem = path.stem if path.suffix.lower() in (".cfg", ".weights") else path.name
    cfg, weights, names = paths = [path.with_name(stem + suffix) for suffix in (".cfg", ".weights", ".names")]
    protect_inputs(paths, model.files)
    existing = [file for file in paths if file.exists()]
    if existing and not force:
        raise YoloError(f"{existing[0]}: it already exists; choose another name, or replace it with --force")
    if "letter_box_fill" in model.cfg.net.values:
        log.warning("note: Darknet itself ignores the keys that record PyTorch-YOLOv3's black borders and zero padding")
    write_weights(weights, model.network, seen=model.seen)
    write_text(cfg, str(model.cfg))
    write_text(names, "".join(f"{name}\n" for name in model.names))
    return paths


def stored_classes(cfg: Cfg, stored: Header | Checkpoint) -> int | None:
    """How many classes a whole file of this network was trained for."""
    if isinstance(stored, Header):
        return classes_for(cfg, stored.floats)
    return classes_for(cfg, sum(array.numel() for arrays in stored.convolutions for array in arrays))


def _is_pytorch_yolov3(stored: Header | Checkpoint) -> bool:
    return (stored.version, stored.size) == (PYTORCH_YOLOV3, 20) if isinstance(stored, Header) else stored.kind == "pth"


def _as_trained(cfg: Cfg, path: Path, stored: Header | Checkpoint, *, described: bool) -> Cfg:
    """Record in the cfg what the trainer did that the cfg does not say."""
    masks = tuple(head.mask for head in cfg.heads)
    if masks == ((3, 4, 5), (0, 1, 2)):
        foreign = isinstance(stored, Checkpoint) or _is_pytorch_yolov3(stored)
        if official.is_official_tiny(path) or (described and foreign):
            log.info("anchors: the second head uses mask 1,2,3, which these weights were trained with")
            cfg = cfg.with_anchors(cfg.heads[0].all_anchors, official.TINY_MASKS)
        elif isinstance(stored, Checkpoint) and stored.kind == "h5":
            log.warning("anchors: the cfg says mask=0,1,2, but keras-yolo3 trains tiny models with 1,2,3; check it")
    if _is_pytorch_yolov3(stored):
        pools = [i for i, x in enumerate(cfg.layers) if isinstance(x, MaxPool) and (x.size, x.step) == (2, (1, 1))]
        cfg = cfg.with_layers({index: {"pad_with_zeros": 1} for index in pools}).with_net(letter_box_fill=0)
    own = stored.anchors if isinstance(stored, Checkpoint) else []
    if [len(head) for head in own] == [len(mask) for mask in masks] and own != [list(h.anchors) for h in cfg.heads]:
        log.info("anchors: taken from %s", path)
        ordered = sorted({anchor for head in own for anchor in head}, key=lambda anchor: anchor[0] * anchor[1])
        cfg = cfg.with_anchors(ordered, [[ordered.index(anchor) for anchor in head] for head in own])
    return cfg


def _with_fit(cfg: Cfg, stored: Header | Checkpoint, fit: str | None) -> Cfg:
    if fit not in (None, "letterbox", "stretch"):
        raise YoloError(f"fit: {fit!r} is unknown; use letterbox or stretch")
    if fit:
        letterbox, reason = fit == "letterbox", "as given"
    elif cfg.letterbox is not None:
        letterbox, reason = cfg.letterbox, "from the cfg's letter_box"
    elif isinstance(stored, Checkpoint):
        letterbox, reason = True, f"as .{stored.kind} models are trained"
    else:
        letterbox = stored.version in (PJREDDIE, PYTORCH_YOLOV3)
        reason = f"as the trainer that writes header {'.'.join(map(str, stored.version))} does; --fit overrides it"
    log.info("fit: %s, %s", "letterbox" if letterbox else "stretch", reason)
    return cfg.with_net(letter_box=letterbox)


def _fill(network: Darknet, convolutions: Sequence[Sequence[Tensor]], path: Path) -> None:
    way = "use the cfg that it was trained with"
    if len(convolutions) != len(network.blocks):
        raise YoloError(
            f"{path}: it has {len(convolutions)} convolutions, but the cfg has {len(network.blocks)}; {way}"
        )
    for (index, block), arrays in zip(network.blocks.items(), convolutions, strict=True):
        if not block.load(arrays):
            found, needed = tuple(arrays[-1].shape), tuple(block.conv.weight.shape)
            raise YoloError(f"{path}: layer {index} differs from the cfg's (kernel {found} against {needed}); {way}")
        check_values(path, index, block)
