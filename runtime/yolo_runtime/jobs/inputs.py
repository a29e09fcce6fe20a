"""Turning what the user typed (files, folders, globs, cameras and URLs) into a list of sources."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from yolo_runtime import images
from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Media
from yolo_runtime.support.files import StrPath

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv"}
)
# Formats that Pillow cannot read are listed too, so that they are reported instead of passed over.
LISTED = images.SUFFIXES | VIDEO_SUFFIXES | {".heic", ".heif"}
CAMERA = re.compile(r"\d{1,2}|/dev/video\d+|/dev/v4l/.+|video=.+")


def list_sources(inputs: StrPath | Iterable[StrPath]) -> list[Media]:
    """In the order given, with folders searched recursively in name order. An input that matches nothing is refused."""
    sources, uses = [], dict[str, int]()
    for given in map(str, [inputs] if isinstance(inputs, str | os.PathLike) else inputs):
        for kind, location, name in _expand(given):
            stem, suffix = os.path.splitext(name)  # noqa: PTH122
            suffix = ".mp4" if kind != "image" else suffix if suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"
            name = wanted = stem + suffix
            while name.casefold() in uses:  # some file systems ignore case
                uses[wanted.casefold()] += 1
                name = f"{stem}-{uses[wanted.casefold()]}{suffix}"
            uses[name.casefold()] = 1
            sources.append(Media(kind, location, name))
    return sources


def _expand(given: str) -> Iterator[tuple[str, str, str]]:
    path = Path(given)
    if re.match(r"[A-Za-z][\w+]+://", given):
        last = urlsplit("//host/" + Media("url", given, "").label.partition("://")[2].partition("/")[2]).path
        yield "url", given, re.sub(r"[^\w.-]", "_", last.rpartition("/")[2]).strip(".") or "stream"
    elif path.is_file():
        yield _kind(path), given, path.name
    elif path.is_dir():
        files = (file for file in images.visible_files(path) if file.suffix.lower() in LISTED)
        if (first := next(files, None)) is None:
            raise YoloError(f"{given}: no images or videos in this folder; check the path")
        for group in ([first], files):
            yield from ((_kind(file), str(file), str(file.relative_to(path))) for file in group)
    elif CAMERA.fullmatch(given):
        yield "camera", given, "camera"
    else:
        matches = [Path(match) for match in sorted(glob.glob(given, recursive=True))]  # noqa: PTH207
        if not (matches := [match for match in matches if match.suffix.lower() in LISTED and match.is_file()]):
            raise YoloError(f"{given}: no such file or folder, and no image or video matches it; check the path")
        yield from ((_kind(match), str(match), match.name) for match in matches)


def _kind(path: Path) -> str:
    """The content decides where the extension is not an image's."""
    if path.suffix.lower() in LISTED - VIDEO_SUFFIXES:
        return "image"
    try:
        images.image_size(path)
    except YoloError:
        return "video"
    return "image"
