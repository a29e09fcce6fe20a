"""Images with their labels, hits, misses and false alarms drawn and named."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from PIL import Image

from yolo_runtime.images import read_image
from yolov3.data.dataset import Sample
from yolov3.report.markup import tag
from yolov3.report.tables import LETTERS
from yolov3.scoring.matching import Match
from yolov3.scoring.predictions import Predictions

Box = Sequence[float]  # xyxy
SIDE = 640  # of the drawing, in its own units, whatever the image's size
MOST_PIXELS = 1024
MOST_NAMED = 20  # more names would hide the picture; each box still gives its own when pointed at
LETTER_WIDTH = 8.5  # in style.css's font
LINE_HEIGHT = 15.0
KINDS = {"label": "label", "ignored": "crowd or difficult", "hit": "hit", "miss": "miss", "alarm": "false alarm"}


def legend() -> Element:
    keys = []
    for kind, meaning in KINDS.items():
        box = tag("g", tag("rect", x=3, y=3, width=20, height=10), class_=kind)
        keys.append(tag("span", tag("svg", box, width=26, height=16, class_="key"), f" {meaning}"))
    return tag("p", *keys, class_="legend")


def gallery(models: Sequence[Predictions], indices: Iterable[int], conf: float) -> Element:
    figures = []
    for index in indices:
        sample = models[0].samples[index]
        picture = _data_url(sample)
        name = models[0].dataset.short_path(sample.path)
        for letter, model in zip(LETTERS, models, strict=False):
            title = f"{letter}: {name}" if len(models) > 1 else name
            figures.append(_figure(title, picture, model.matches[index], model.names, conf))
    return tag("div", *figures, class_="gallery pairs" if len(models) > 1 else "gallery")


def _figure(title: str, picture: str, match: Match, names: Sequence[str], conf: float) -> Element:
    sample = match.sample
    missed = match.missed(conf)
    alarms = match.false_alarms(conf)
    boxes = []  # (kind, xyxy, name)
    for box, class_id, ignored, miss in zip(sample.boxes, sample.class_ids, sample.ignored, missed, strict=True):
        boxes.append(("ignored" if ignored else "miss" if miss else "label", box.tolist(), names[class_id]))
    for kind, found in (("hit", match.hits(conf)), ("alarm", alarms)):
        boxes += [(kind, one.box, f"{one.name} {one.score:.2f}") for one in found]
    boxes.sort(key=lambda one: -list(KINDS).index(one[0]))  # errors are named first, and drawn last

    scale = SIDE / max(sample.width, sample.height)
    width = scale * sample.width
    height = scale * sample.height
    written: list[Box] = []
    drawn = [_box(kind, [scale * x for x in box], name, (width, height), written) for kind, box, name in boxes][::-1]
    image = tag("image", href=picture, width=width, height=height, preserveAspectRatio="none")
    caption = tag(
        "figcaption",
        tag("b", title),
        _tally("missed", [names[class_id] for class_id in sample.class_ids[missed]]),
        _tally("false alarms", alarms.names),
    )
    return tag("figure", tag("svg", image, *drawn, viewBox=f"0 0 {width:.1f} {height:.1f}", class_="photo"), caption)


def _box(kind: str, box: Box, name: str, picture: tuple[float, float], written: list[Box]) -> Element:
    """Its name goes at the first of its edges that is clear of the names `written` so far, and joins them."""
    left, top, right, bottom = box
    length = LETTER_WIDTH * len(name)
    x = max(0.0, min(left, picture[0] - length))
    edges = (top, bottom + LINE_HEIGHT, top + LINE_HEIGHT, bottom)
    baselines = [min(max(edge, LINE_HEIGHT), picture[1]) for edge in edges]
    places = [(x, y - LINE_HEIGHT, x + length, y) for y in baselines]
    wants_name = kind not in ("label", "ignored") and len(written) < MOST_NAMED
    clear = [place for place in places if wants_name and not any(_touch(place, other) for other in written)]
    written += clear[:1]
    outline = tag("rect", x=left, y=top, width=right - left, height=bottom - top)
    text = tag("text", name, x=x, y=(clear or places)[0][3] - 4)
    return tag("g", tag("title", f"{KINDS[kind]}: {name}"), outline, text, class_=kind if clear else f"{kind} quiet")


def _touch(first: Box, second: Box) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def _tally(what: str, names: Sequence[str]) -> Element:
    counted = ", ".join(name if count == 1 else f"{name} \u00d7{count}" for name, count in Counter(names).most_common())
    return tag("div", f"{what}: {counted or 'none'}")


def _data_url(sample: Sample) -> str:
    image = Image.fromarray(read_image(sample.path))
    image.thumbnail((MOST_PIXELS, MOST_PIXELS))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
