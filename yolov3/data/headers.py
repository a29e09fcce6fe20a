"""What an image's header says, read quickly enough for 100,000 of them."""

import struct
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from yolo_runtime.images import MAX_PIXELS, image_size

HEAD_BYTES = 2048
EXIF_OR_XMP = 0xFFE1
START_OF_SCAN = 0xFFDA
BASELINE_OR_PROGRESSIVE = (0xFFC0, 0xFFC2)


def upright_size(path: Path) -> tuple[int, int]:
    """As `image_size`, but several times sooner for a JPEG with no EXIF, the commonest image in datasets."""
    size = None
    with suppress(OSError), path.open("rb", buffering=0) as file:  # `image_size` words the refusal
        size = _unrotated_jpeg_size(file.read(HEAD_BYTES))
    return size or image_size(path)


def exif_orientation(path: Path) -> object:
    """The EXIF value: 1 is upright, and 5 to 8 swap the sides."""
    with Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1)


def _unrotated_jpeg_size(head: bytes) -> tuple[int, int] | None:
    """None unless every segment before the pixels lies in `head`, and none of them could hold a rotation."""
    size = None
    offset = 2
    while head.startswith(b"\xff\xd8") and offset + 9 <= len(head):
        marker, length, bits, height, width = struct.unpack_from(">HHBHH", head, offset)
        if marker == START_OF_SCAN:
            return size
        if marker == EXIF_OR_XMP or not 0xFFC0 <= marker < 0xFFFF:
            break
        if marker in BASELINE_OR_PROGRESSIVE and bits == 8 and 0 < width * height <= MAX_PIXELS:
            size = width, height
        offset += 2 + length
    return None
