"""yolov3, yolov3-tiny and yolov3-spp as short descriptions, from which cfgs are written for any classes."""

from collections.abc import Callable
from dataclasses import replace

from yolov3.cfg import Anchors, Cfg
from yolov3.cfg.sections import Section, section

FULL_ANCHORS = ((10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326))
TINY_ANCHORS = ((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))


class _Layers:
    """Appends sections; methods return the new layer's index, for routes to refer to."""

    def __init__(self, classes: int, anchors: Anchors) -> None:
        self.classes = classes
        self.anchors = anchors
        self.sections: list[Section] = []

    def add(self, name: str, **values: object) -> int:
        self.sections.append(section(name, **values))
        return len(self.sections) - 1

    def conv(self, filters: int, size: int, stride: int = 1) -> int:
        shape = {"filters": filters, "size": size, "stride": stride, "pad": 1}
        return self.add("convolutional", batch_normalize=1, **shape, activation="leaky")

    def bottleneck(self, filters: int) -> int:
        self.conv(filters // 2, 1)
        return self.conv(filters, 3)

    def head(self, filters: int, mask: tuple[int, ...]) -> None:
        self.conv(filters, 3)
        self.add("convolutional", filters=len(mask) * (5 + self.classes), size=1, stride=1, pad=1, activation="linear")
        anchors = {"mask": mask, "anchors": self.anchors, "num": len(self.anchors)}
        self.add("yolo", **anchors, classes=self.classes, jitter=0.3, ignore_thresh=0.7, truth_thresh=1, random=1)

    def merge(self, filters: int, skip: int) -> None:
        """Go back to the layer before the last head, double its size, and join the backbone's `skip`."""
        self.add("route", layers=-4)
        self.conv(filters, 1)
        self.add("upsample", stride=2)
        self.add("route", layers=(-1, skip))


def _tiny(classes: int) -> _Layers:
    net = _Layers(classes, TINY_ANCHORS)
    convs = {}
    for filters in (16, 32, 64, 128, 256, 512):
        convs[filters] = net.conv(filters, 3)
        net.add("maxpool", size=2, stride=1 if filters == 512 else 2)
    net.conv(1024, 3)
    net.conv(256, 1)
    net.head(512, (3, 4, 5))
    net.merge(128, convs[256])
    net.head(256, (0, 1, 2))
    return net


def _full(classes: int, *, spp: bool) -> _Layers:
    net = _Layers(classes, FULL_ANCHORS)
    net.conv(32, 3)
    stage_ends = {}
    for filters, blocks in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):  # Darknet-53
        net.conv(filters, 3, stride=2)
        for _ in range(blocks):
            net.bottleneck(filters)
            stage_ends[filters] = net.add("shortcut", **{"from": -3}, activation="linear")
    for filters, mask in ((1024, (6, 7, 8)), (512, (3, 4, 5)), (256, (0, 1, 2))):
        if filters < 1024:
            net.merge(filters // 2, stage_ends[filters])
        net.bottleneck(filters)
        if spp and filters == 1024:
            _pyramid(net, net.conv(512, 1))
        net.bottleneck(filters)
        net.conv(filters // 2, 1)
        net.head(filters, mask)
    return net


def _pyramid(net: _Layers, source: int) -> None:
    pools = [net.add("maxpool", size=5, stride=1)]
    for size in (9, 13):
        net.add("route", layers=source)
        pools.append(net.add("maxpool", size=size, stride=1))
    net.add("route", layers=(*reversed(pools), source))


ARCHITECTURES: dict[str, Callable[[int], _Layers]] = {
    "yolov3": lambda classes: _full(classes, spp=False),
    "yolov3-tiny": _tiny,
    "yolov3-spp": lambda classes: _full(classes, spp=True),
}


def architecture(name: str, classes: int = 80) -> Cfg:
    """The named network at 416 x 416, with COCO's anchors and Darknet's usual training settings."""
    batches = max(6000, 2000 * classes)
    net = section("net", width=416, height=416, channels=3, batch=64, subdivisions=16, momentum=0.9, decay=0.0005)
    net = net.edited(saturation=1.5, exposure=1.5, hue=0.1, learning_rate=0.001, burn_in=1000, max_batches=batches)
    net = net.edited(policy="steps", steps=(batches * 8 // 10, batches * 9 // 10), scales=(0.1, 0.1))
    return Cfg([replace(part, origin=name) for part in (net, *ARCHITECTURES[name](classes).sections)])
