"""Drawing boxes and labels that stay legible at any image size."""

import colorsys
import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yolo_runtime.detections import Detections
from yolo_runtime.images import Pixels

# Pillow's built-in font has ASCII only. These cover other scripts on Linux, macOS and Windows, widest first.
WIDE_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "DejaVuSans.ttf", "arial.ttf")


def draw(frame: Pixels, found: Detections, *, scores: bool = True) -> Image.Image:
    """Return a copy of the frame with each box and its label."""
    image = Image.fromarray(np.ascontiguousarray(frame))
    pen = ImageDraw.Draw(image)
    size = max(11, round((image.width + image.height) / 80))
    thickness, margin = max(1, round(size / 7)), max(1, size // 6)
    worst_first = list(zip(found.boxes.tolist(), found.scores, found.class_ids, found.names, strict=True))[::-1]
    for box, _, class_id, _ in worst_first:
        pen.rectangle(box, outline=_colour(class_id), width=thickness)
    for (left, top, _, _), score, class_id, name in worst_first:  # after all boxes, so that no line crosses a label
        text = f"{name} {score:.2f}" if scores else name
        font = _font(size, name.isascii())
        width, height = pen.textlength(text, font) + 2 * margin, size + 2 * margin
        x = max(0, min(left, image.width - width))
        y = top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), fill=_colour(class_id))
        pen.text((x + margin, y + height / 2), text, fill="black", font=font, anchor="lm")
    return image


def _colour(class_id: int) -> tuple[int, ...]:
    """Light enough for black text; golden-ratio steps keep neighbouring classes apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.25 + class_id * 0.618034) % 1, 0.6, 1))


@functools.lru_cache(maxsize=32)
def _font(size: int, ascii_only: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in () if ascii_only else WIDE_FONTS:
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
