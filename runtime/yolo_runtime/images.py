"""Turning files, Pillow images and arrays into upright RGB uint8 frames."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import StrPath

Pixels = NDArray[np.uint8]  # (height, width, 3)
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif", ".ppm", ".pgm"}
)
# Pillow opens some other formats (EPS) by running an interpreter on the file.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(source: StrPath | IO[bytes], name: str | None = None) -> Pixels:
    """Decode an image file as a viewer shows it. The format comes from the content, not the extension."""
    with _opened(source, name or str(source)) as image:
        return _from_pillow(image)


def image_size(path: Path) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, from the header alone."""
    with _opened(path, str(path)) as image:
        turned = _orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow turns TIFFs itself
        return (image.height, image.width) if turned else image.size


def image_files(folder: Path) -> list[Path]:
    """Every image under a folder, in name order."""
    return [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]


def visible_files(folder: Path) -> Iterator[Path]:
    """Walk a folder in name order, leaving out hidden entries such as macOS's `._photo.jpg`."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not here.is_relative_to((here / name).resolve())
        )
        yield from (Path(parent, name) for name in sorted(files) if name[0] != ".")


def as_pixels(frame: Any, *, bgr: bool = False) -> Pixels:
    """Accept a path, a Pillow image or a uint8 array. `bgr` describes arrays only."""
    if isinstance(frame, str | os.PathLike):
        return read_image(frame)
    if isinstance(frame, Image.Image):
        check_shape((frame.height, frame.width, 3), "uint8")
        return _from_pillow(frame)
    if not hasattr(frame, "__array__"):
        hint = " (cv2.imread returns None for a file it cannot read)" if frame is None else ""
        raise YoloError(f"frame: got {type(frame).__name__}{hint}; pass a uint8 array, a Pillow image or a path")
    array = np.asarray(frame)
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] == 1 and array.shape[0] != 3):
        array = np.broadcast_to(array.reshape(*array.shape[:2], 1), (*array.shape[:2], 3))
    check_shape(array.shape, array.dtype.name)
    return swap_red_and_blue(array) if bgr else array


def swap_red_and_blue(frame: Pixels) -> Pixels:
    """Copy plane by plane, which is several times faster than copying `frame[..., ::-1]`."""
    swapped = frame.copy(order="C")
    swapped[..., 0], swapped[..., 2] = frame[..., 2], frame[..., 0]
    return swapped


def check_shape(shape: tuple[int, ...], dtype: str) -> None:
    """Refuse anything but a (height, width, 3) uint8 frame within the limit."""
    if dtype != "uint8":
        raise YoloError(
            f"frame: its type is {dtype}; pass uint8 values 0 to 255, such as (frame * 255).astype('uint8')"
        )
    if len(shape) != 3 or shape[2] != 3:
        if len(shape) == 4:
            way = "pass several frames to Detector.batch"
        elif len(shape) == 3 and shape[0] in (1, 3):
            way = "for channels-first data pass frame.transpose(1, 2, 0)"
        else:
            way = "drop an alpha channel with frame[..., :3]"
        raise YoloError(f"frame: its shape is {shape}, not (height, width, 3); {way}")
    if not 0 < shape[0] * shape[1] <= MAX_PIXELS:
        raise YoloError(f"frame: it is {shape[1]} x {shape[0]}; pass one of 1 to {MAX_PIXELS:,} pixels")


@contextmanager
def _opened(source: StrPath | IO[bytes], name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise YoloError(f"{name}: over the limit of {MAX_PIXELS:,} pixels; shrink it or cut it into tiles") from error
    except FileNotFoundError as error:
        raise YoloError(f"{name}: no such file; check the path") from error
    except UnidentifiedImageError as error:
        raise YoloError(f"{name}: not an image in a known format; convert it to JPEG or PNG") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # what Pillow raises for damaged files
        raise YoloError(f"{name}: cannot be read ({error}); replace it with a whole copy") from error


def _orientation(image: Image.Image) -> int:
    # PNG's own getexif decodes the whole image to look for a late EXIF chunk.
    with suppress(SyntaxError, ValueError, struct.error):  # viewers show a photo whose EXIF block is damaged
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def _from_pillow(image: Image.Image) -> Pixels:
    turn = None if image.format == "TIFF" else UPRIGHT.get(_orientation(image))
    if turn is not None:
        image = image.transpose(turn)
    if image.mode == "F":
        raise YoloError("frame: the image holds floats, whose range is unknown; convert it to 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's convert would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
