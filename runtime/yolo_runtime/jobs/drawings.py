"""The annotated images and videos of `yolo-detect --draw`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image, PngImagePlugin

from yolo_runtime.draw import draw_array
from yolo_runtime.frames import Frame, Media
from yolo_runtime.images import Pixels
from yolo_runtime.jobs import Result
from yolo_runtime.support.files import replacing
from yolo_runtime.support.packages import installed_version

SIGNATURE = "Drawn by yolo-detect"  # in each file's comment, so that a later run can tell it from the user's own


@contextmanager
def drawings(folder: Path) -> Iterator[Callable[[Result], None]]:
    """An annotated image for each image, and an annotated video for each other source."""
    videos: dict[Media, Callable[[Frame, Pixels], None]] = {}
    with ExitStack() as open_videos:

        def write(result: Result) -> None:
            frame = result.frame
            pixels = draw_array(frame.pixels, result.found)
            if frame.time is None:
                _save_image(pixels, folder / frame.source.still_name)
                return
            if frame.source not in videos:
                from yolo_runtime.jobs.video_writer import video_writer

                if not frame.interleaved:  # the last video is over
                    open_videos.close()
                    videos.clear()
                writer = video_writer(folder / frame.source.name, frame, SIGNATURE)
                videos[frame.source] = open_videos.enter_context(writer)
            videos[frame.source](frame, pixels)

        yield write


def is_drawing_in(folder: Path, path: Path) -> bool:
    """Whether an earlier run drew this file into the folder."""
    if not path.resolve().is_relative_to(folder.resolve()):
        return False
    if path.suffix == ".mp4" and installed_version("av"):
        from yolo_runtime.jobs.video import comment

        return comment(path) == SIGNATURE
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            return image.info.get("comment") in (SIGNATURE, SIGNATURE.encode())
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _save_image(pixels: Pixels, path: Path) -> None:
    """Pillow takes the options of the format that the name asks for, JPEG or PNG."""
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", SIGNATURE)
    with replacing(path) as scratch:
        Image.fromarray(pixels).save(scratch, quality=90, comment=SIGNATURE, compress_level=1, pnginfo=text)
