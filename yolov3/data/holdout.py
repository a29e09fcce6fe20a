"""Which images validate where a dataset names none, and how a model knows the data that it was trained on."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

HeldOut = Literal["hash", "format-1"]
SHARE = 0.1
FEWEST_NAMES = 10
WITNESSES = 32
ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-f]{32}$")  # augmented copies of one photo differ only in this ending


def held_out_by_hash(paths: Sequence[Path], has_boxes: Sequence[bool]) -> list[bool]:
    """An image's own name decides, so adding or removing others never moves it from training to validation.

    In a set so small that chance leaves one side without a box, the image nearest to that side crosses over.
    """
    lots = [int(_digest(name.encode(errors="replace")), 16) / 16**8 for name in _names(paths)]
    labelled = sorted({lot for lot, boxes in zip(lots, has_boxes, strict=True) if boxes})
    if len(labelled) < 2:
        labelled = sorted(set(lots))
    lowest, highest = labelled[0], labelled[-1]
    return [lot != highest and (lot < SHARE or lot == lowest) for lot in lots]


def held_out_by_permutation(count: int) -> list[bool]:
    """The rule of format-1 runs, for images in name order."""
    order = np.random.RandomState(0).permutation(count)  # numpy keeps this generator's stream fixed
    chosen = set(order[: max(1, round(SHARE * count))].tolist())
    return [index in chosen for index in range(count)]


def witnesses(paths: Sequence[Path]) -> str:
    """Digests of the names and contents of a few images, which say nothing of where they lie or what they show."""
    by_name = {_name_digest(path): path for path in paths}
    return " ".join(f"{name}:{_digest(by_name[name].read_bytes())}" for name in sorted(by_name)[:WITNESSES])


def share_witnessed(record: Mapping[str, str], paths: Sequence[Path]) -> float:
    """How many of the images that a record of training names are among `paths`, as a fraction."""
    wanted = set(record.get("images", "").split())
    names = {witness.partition(":")[0] for witness in wanted}
    present = {f"{name}:{_digest(path.read_bytes())}" for path in paths if (name := _name_digest(path)) in names}
    return len(wanted & present) / max(1, len(wanted))


def _names(paths: Sequence[Path]) -> list[str]:
    """Stems; or, where every scene's folder repeats the same few names, paths within the dataset."""
    stems = [ROBOFLOW_COPY.sub("", path.stem) for path in paths]
    if len(set(stems)) < min(FEWEST_NAMES, len(set(paths))) and len({path.parent for path in paths}) > 1:
        root = os.path.commonpath([path.absolute() for path in paths])
        stems = [path.absolute().relative_to(root).with_suffix("").as_posix() for path in paths]
    return [unicodedata.normalize("NFC", stem) for stem in stems]


def _name_digest(path: Path) -> str:
    return _digest(unicodedata.normalize("NFC", path.name).encode(errors="replace"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
