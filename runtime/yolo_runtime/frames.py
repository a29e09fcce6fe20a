"""One picture of a source, or the reason that there is none."""

from dataclasses import dataclass
from fractions import Fraction

from yolo_runtime.images import Pixels
from yolo_runtime.inputs import Source


@dataclass(frozen=True, eq=False)
class Frame:
    source: Source
    index: int  # 0 for an image; a live source's dropped frames leave gaps
    pixels: Pixels  # upright RGB
    time: Fraction | None = None  # seconds, for a video
    rate: Fraction | None = None  # the video's usual frames per second
    pixel_aspect: Fraction | None = None


@dataclass(frozen=True)
class Failure:
    """A source that could not be read, or not to its end."""

    source: Source
    message: str
