"""The file's table of layers, and how each layer's channels lie in memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from yolo_runtime.engines.gpu.fused.launches import round_up
from yolo_runtime.errors import YoloError

IMAGE = -1
KINDS = ("convolutional", "maxpool", "upsample", "route", "shortcut", "scale_channels", "avgpool", "dropout", "yolo")


@dataclass(frozen=True)
class Layer:
    """One row of the table. Each kind has only some of the keys; docs/onnx-file.md lists them."""

    kind: str
    inputs: Sequence[int]
    channels: int
    stride: Sequence[int]  # over the whole network so far; zeros after an [avgpool]
    activation: str = "linear"
    size: int = 1
    step: Sequence[int] = (1, 1)
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    in_channels: int = 0
    kernel: str = ""
    bias: str = ""
    pad_with_zeros: bool = False
    factor: int = 1
    scale: float = 1.0
    group_id: int = 0
    anchors: Sequence[Sequence[float]] = ()
    scale_x_y: float = 1.0
    new_coords: bool = False

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.channels and IMAGE not in self.inputs

    @property
    def joins(self) -> bool:
        return self.kind == "route" and self.groups == 1


class Channels(NamedTuple):
    """Kernels work on 16 channels at a time, so a map has spare ones, and a [route] joins those too."""

    width: int  # as stored
    slots: tuple[int, ...]  # where each of the layer's own channels lies

    @classmethod
    def dense(cls, count: int) -> "Channels":
        return cls(round_up(count, 16), tuple(range(count)))

    @property
    def is_dense(self) -> bool:
        return self.slots[-1] == len(self.slots) - 1


class Network:
    """The layers that do work and that some head reads, by index, with their inputs traced past those that do none."""

    def __init__(self, table: Sequence[Mapping[str, Any]]) -> None:
        known = {field.name for field in fields(Layer)}
        every = [Layer(**{key: value for key, value in row.items() if key in known}) for row in table]
        every = [replace(layer, inputs=[_origin(every, index) for index in layer.inputs]) for layer in every]
        needed = {index for index, layer in enumerate(every) if layer.kind == "yolo"}
        for index in reversed(range(len(every))):
            if index in needed:
                needed.update(every[index].inputs)
        self.layers = {index: layer for index, layer in enumerate(every) if index in needed}
        self.readers = Counter(source for layer in self.layers.values() for source in layer.inputs)
        self.following = dict(zip(self.layers, list(self.layers)[1:], strict=False))
        self.channels = {IMAGE: Channels.dense(3)}
        for index, layer in self.layers.items():
            if layer.kind not in KINDS or (IMAGE in layer.inputs and layer.kind != "convolutional"):
                place = "on the image itself" if layer.kind in KINDS else "at all"
                raise YoloError(f"layer {index}: fused cannot run [{layer.kind}] {place}; use the cuda provider")
            self.channels[index] = self._channels_of(layer)

    def _channels_of(self, layer: Layer) -> Channels:
        if layer.joins:
            width = 0
            slots: list[int] = []
            for source in layer.inputs:
                slots += [width + slot for slot in self.channels[source].slots]
                width += self.channels[source].width
            return Channels(width, tuple(slots))
        if layer.kind == "route" or (layer.kind == "convolutional" and not layer.is_depthwise):
            return Channels.dense(layer.channels)
        return self.channels[layer.inputs[-1 if layer.kind == "scale_channels" else 0]]


def _origin(layers: Sequence[Layer], index: int) -> int:
    """The layer whose output this one merely passes on."""
    while index != IMAGE and _passes_on(layers[index]):
        index = layers[index].inputs[0]
    return index


def _passes_on(layer: Layer) -> bool:
    return layer.kind == "dropout" or (layer.joins and len(layer.inputs) == 1)
