"""Finding the files that a dataset lists, often with paths from another computer."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from yolo_runtime.errors import YoloError
from yolo_runtime.images import image_files
from yolov3.loading.names import read_names


class Finder:
    """Resolves listed paths against `folders`, or by name under the user's `--images` folder."""

    def __init__(self, folders: Sequence[Path], images: Path | None) -> None:
        self.folders, self.images = list(folders), images

    @classmethod
    def near(cls, listing: Path, images: Path | None) -> "Finder":
        """Lists are relative to wherever their trainer ran: the list's folder, one above it, or here."""
        return cls([*listing.absolute().parents[:3], Path.cwd()], images)

    def existing(self, listed: str) -> Path | None:
        spellings = (listed, *(unicodedata.normalize(form, listed) for form in ("NFC", "NFD")))  # macOS parts accents
        paths = (folder / _portable(spelt) for spelt in dict.fromkeys(spellings) for folder in self.folders)
        return next(filter(os.path.exists, paths), None)

    def image(self, listed: str, place: str) -> Path:
        found = self._by_name(_portable(listed), place) if self.images else self.existing(listed)
        if found is None and self.images:
            raise YoloError(f"{place}: {listed[:200]} is not under {self.images}; add the image or remove the entry")
        if found is None:
            raise YoloError(f"{place}: no image at {listed[:200]}; if it has moved, pass its folder as --images DIR")
        return found

    def _by_name(self, listed: PurePosixPath, place: str) -> Path | None:
        """The image of that name whose folders agree longest with the listed ones."""
        matches = self._index.get(_folded(listed.name), [])
        for depth in range(1, len(listed.parts)):
            closer = [path for path in matches if path.parts[-1 - depth : -depth] == listed.parts[-1 - depth : -depth]]
            if len(matches) < 2 or not closer:
                break
            matches = closer
        if len(matches) > 1:
            raise YoloError(f"{place}: {listed.name} could be {matches[0]} or {matches[1]}; pass a narrower --images")
        return matches[0] if matches else None

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in image_files(self.images) if self.images else ():
            index[_folded(path.name)].append(path)
        return index


def entries(folder: Path, suffix: str) -> list[Path]:
    """A folder's visible entries with this suffix in any letter case, in name order."""
    names = os.listdir(folder) if folder.is_dir() else ()  # noqa: PTH208  (a Path for each of 100,000 names is slow)
    return [
        folder / name for name in sorted(name for name in names if name.lower().endswith(suffix) and name[0] != ".")
    ]


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(next(os.walk(folder), ("", [], []))[1])]


def child(folder: Path, *names: str) -> Path:
    """Step down through folders in any letter case."""
    for name in names:
        folder = next((path for path in subfolders(folder) if path.name.lower() == name.lower()), folder / name)
    return folder


def names_in(*folders: Path) -> tuple[str, ...]:
    """The class names kept beside a dataset, if any are."""
    for folder in folders:
        if found := entries(folder, ".names") + entries(folder, "classes.txt"):
            if len({read_names(path) for path in found}) > 1:
                raise YoloError(
                    f"{folder}: both {found[0].name} and {found[1].name} list classes; pick one with --names"
                )
            return read_names(found[0])
    return ()


def _portable(listed: str) -> PurePosixPath:
    return PurePosixPath(listed.strip('"').replace("\\", "/"))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
