"""Turning what the user typed (files, folders, globs, cameras and URLs) into a list of sources."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from yolo_runtime import images
from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Media, MediaKind
from yolo_runtime.support.files import StrPath
from yolo_runtime.support.urls import is_url, without_secrets

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv"}
)
# Formats that Pillow cannot read are listed too, so that they are reported instead of passed over.
IMAGE_SUFFIXES = images.SUFFIXES | {".heic", ".heif"}
LISTED = IMAGE_SUFFIXES | VIDEO_SUFFIXES
CAMERA = re.compile(r"\d{1,2}|/dev/video\d+|/dev/v4l/.+|video=.+")
LONGEST_STEM = 100  # of a name made from a URL


def list_sources(
    inputs: StrPath | Iterable[StrPath], leave_out: Callable[[Path], bool] = lambda path: False
) -> list[Media]:
    """In the order given, with folders searched recursively in name order. An input that matches nothing is refused.

    `leave_out` is asked about each file that a folder or a glob holds.
    """
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    sources = [source for one in given for source in _expand(str(one), leave_out)]
    return _with_distinct_labels(_with_distinct_names(sources))


def _expand(given: str, leave_out: Callable[[Path], bool]) -> list[Media]:
    if is_url(given):
        return [_url(given)]
    path = Path(given)
    if path.is_file():
        return [_file(given, path.name)]

    def wanted(file: Path) -> bool:
        return file.suffix.lower() in LISTED and not leave_out(file)

    if path.is_dir():
        files = list(filter(wanted, images.visible_files(path)))
        if not files:
            raise YoloError(f"{given}: no images or videos in this folder; check the path")
        return [_file(str(file), str(file.relative_to(path))) for file in files]
    if CAMERA.fullmatch(given):
        return [Media("camera", given, "camera.mp4", given)]
    matches = map(Path, sorted(glob.glob(given, recursive=True)))  # noqa: PTH207
    files = [match for match in matches if match.is_file() and wanted(match)]
    if not files:
        raise YoloError(f"{given}: no such file or folder, and no image or video matches it; check the path")
    return [_file(str(file), file.name) for file in files]


def _url(url: str) -> Media:
    label = without_secrets(url)
    path = label.partition("://")[2].partition("/")[2]
    last_part = re.sub(r"[^\w.-]", "_", path.rpartition("/")[2]).strip(".")
    stem = Path(last_part).stem[:LONGEST_STEM] or "stream"
    return Media("url", url, f"{stem}.mp4", label)


def _file(location: str, name: str) -> Media:
    kind = _kind(Path(location))
    stem, suffix = os.path.splitext(name)  # noqa: PTH122
    if kind == "video":
        suffix = ".mp4"
    elif suffix.lower() not in (".jpg", ".jpeg", ".png"):
        suffix = ".png"
    return Media(kind, location, stem + suffix, location)


def _kind(path: Path) -> MediaKind:
    """The content decides where the extension is not an image's."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return "image"
    try:
        images.image_size(path)
    except YoloError:
        return "video"
    return "image"


def _with_distinct_names(sources: Iterable[Media]) -> list[Media]:
    """Names are compared without case, as some file systems do."""
    renamed = []
    taken: set[str] = set()
    clashes: Counter[str] = Counter()
    for source in sources:
        wanted = source.name
        while taken & (names := {source.name.casefold(), source.still_name.casefold()}):
            clashes[wanted.casefold()] += 1
            stem, _, suffix = wanted.rpartition(".")
            source = replace(source, name=f"{stem}-{clashes[wanted.casefold()] + 1}.{suffix}")
        taken |= names
        renamed.append(source)
    return renamed


def _with_distinct_labels(sources: list[Media]) -> list[Media]:
    """URLs that differ only in what their labels hide get #1, #2 and so on, in the order given."""
    uses = Counter(source.label for source in sources if source.kind == "url")
    numbers: Counter[str] = Counter()

    def numbered(source: Media) -> Media:
        numbers[source.label] += 1
        return replace(source, label=f"{source.label}#{numbers[source.label]}")

    return [numbered(source) if uses[source.label] > 1 else source for source in sources]
