"""A dataset's class names: finding the files that list them, and matching one list to another."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from yolo_runtime.coco import canonical
from yolo_runtime.errors import YoloError
from yolov3.loading.names import read_names

MAX_CLASSES = 100_000
NAMES_FILE = re.compile(r"(?i)[^.].*\.(names|labels)|(?!\.).*classes\.txt")
NAMES_FOLDERS = ("model_data", "data", "labels", "images")


def match_names(wanted: Sequence[str], known: Sequence[str]) -> list[int]:
    """The index in `known` of each wanted name, or -1.

    Exact names come first. Among the rest, a loose spelling (`sofa` for `couch`) counts where it fits one name alone.
    """
    wanted = [unicodedata.normalize("NFC", name) for name in wanted]
    known = [unicodedata.normalize("NFC", name) for name in known]
    if wanted == known:
        return list(range(len(known)))
    exact = {name: known.index(name) for name in set(wanted) & set(known)}
    wanted_left = Counter(map(canonical, set(wanted) - exact.keys()))
    known_left = Counter(map(canonical, set(known) - exact.keys()))
    loose = {
        spelling: index
        for index, name in enumerate(known)
        if name not in exact and wanted_left[spelling := canonical(name)] == known_left[spelling] == 1
    }
    return [exact.get(name, loose.get(canonical(name), -1)) for name in wanted]


def classes_by_folder(
    folders: Iterable[Path], root: Path, given: Sequence[str]
) -> tuple[Sequence[str], dict[Path, Sequence[int]]]:
    """The dataset's names, and for each folder of labels the class id that each of its numbers stands for.

    A folder's numbers follow the nearest names file in it or above it, so folders may list their classes differently.
    """
    seen: dict[Path, tuple[str, ...]] = {}
    lists = {folder: tuple(given) or _nearest_names(folder, root, seen) for folder in dict.fromkeys(folders)}
    distinct = list(dict.fromkeys(filter(None, lists.values())))
    if len(distinct) < 2:
        only = distinct[0] if distinct else ()
        return only, dict.fromkeys(lists, range(len(only) or MAX_CLASSES))
    names = tuple(dict.fromkeys(name for listed in distinct for name in listed))
    for folder, listed in lists.items():
        if not listed:
            raise YoloError(f"{folder}: the other folders list their classes differently; put a classes.txt here too")
    return names, {folder: [names.index(name) for name in listed] for folder, listed in lists.items()}


def _nearest_names(folder: Path, root: Path, seen: dict[Path, tuple[str, ...]]) -> tuple[str, ...]:
    above = [parent for parent in folder.parents if parent.is_relative_to(root)] or [root]
    for level in (folder, *above):
        for place in (level, *(level / name for name in NAMES_FOLDERS)):
            if place not in seen:
                seen[place] = _names_in(place)
            if seen[place]:
                return seen[place]
    return ()


def _names_in(folder: Path) -> tuple[str, ...]:
    entries = os.listdir(folder) if folder.is_dir() else ()  # noqa: PTH208  (a Path for each of 100,000 names is slow)
    files = [folder / name for name in sorted(filter(NAMES_FILE.fullmatch, entries))]
    lists = {read_names(file): file.name for file in files if file.is_file()}
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise YoloError(f"{folder}: both {first} and {second} list classes; pick one with --names")
    return next(iter(lists), ())
