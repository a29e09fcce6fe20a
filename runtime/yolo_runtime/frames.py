"""One picture of a source, or the reason that there is none."""

import re
from dataclasses import dataclass
from fractions import Fraction

from yolo_runtime.images import Pixels


@dataclass(frozen=True, slots=True)
class Media:
    kind: str  # image, video, camera or url
    location: str  # what to open
    name: str  # a relative path for what is made from it, which no other source shares

    @property
    def label(self) -> str:
        """How results and messages name it: a URL loses its password and query, which often hold secrets."""
        if self.kind != "url":
            return self.location
        scheme, _, rest = self.location.partition("://")
        return f"{scheme}://{re.split('[?#]', rest.rpartition('@')[2])[0]}"


@dataclass(frozen=True, eq=False)
class Frame:
    source: Media
    index: int  # 0 for an image; a live source's dropped frames leave gaps
    pixels: Pixels  # upright RGB
    time: Fraction | None = None  # seconds, for a video
    rate: Fraction | None = None  # the video's usual frames per second
    pixel_aspect: Fraction | None = None


@dataclass(frozen=True)
class Failure:
    """A source that could not be read, or not to its end."""

    source: Media
    message: str
