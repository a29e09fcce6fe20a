"""Which split a file or folder belongs to, by its name and those around it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}
# Words that say what kind of file lies in a folder, and nothing of which pictures.
KIND_WORDS = re.compile(
    r"(image|img|jpegimage|picture|photo|label|annotation|ann|anno|instance|xml|txt|json|obj|data|dataset|set|list"
    r"|split|main|imageset|coco|voc|yolo|darknet)s?"
)
EDITION_WORDS = ("v", "dev")  # train_v2, test-dev2017


def plain_split(name: str) -> str | None:
    """The split that a name such as `2007_val` or `obj_train_data` names beyond doubt. `test_tube` names none."""
    words = [word for word in _words(name) if not KIND_WORDS.fullmatch(word) and word not in EDITION_WORDS]
    return SPLIT_WORDS.get("".join(words).removesuffix("set"))


def splits_among(names: Collection[str]) -> dict[str, str]:
    """The splits of some siblings. A name with words of its own, such as `birds_val`, needs a sibling to confirm it."""
    spoken = {name: split for name in names if (split := _spoken_split(name))}
    families = defaultdict(set)
    for name, split in spoken.items():
        families[family(name)].add(split)
    paired = {"train", "val"} <= set(spoken.values())
    confirmed = {
        name: split for name, split in spoken.items() if len(families[family(name)]) > 1 or (paired and split != "test")
    }
    return confirmed | {name: split for name in names if (split := plain_split(name))}


def path_splits(paths: Iterable[Path], root: Path) -> dict[Path, str | None]:
    """Each path's split: from the outermost level at which splits part ways, or else the innermost that names one."""
    steps = {path: path.relative_to(root).parts for path in paths}
    children = defaultdict(set)
    for parts in steps.values():
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part)
    levels = {above: splits_among(names) for above, names in children.items()}

    def split_of(parts: tuple[str, ...]) -> str | None:
        found = None
        for depth, part in enumerate(parts):
            level = levels[parts[:depth]]
            found = level.get(part, found)
            if part in level and len(set(level.values())) > 1:
                break
        return found

    return {path: split_of(parts) for path, parts in steps.items()}


def file_splits(files: Collection[Path], root: Path) -> dict[Path, str | None]:
    splits = path_splits((file.with_suffix("") for file in files), root)
    return {file: splits[file.with_suffix("")] for file in files}


def family(name: str) -> tuple[str, ...]:
    """What `2007_train` and `2007_val` have in common."""
    return tuple("*" if word in SPLIT_WORDS else word for word in re.findall(r"[^\W\d_]+|\d+", name.casefold()))


def _spoken_split(name: str) -> str | None:
    return plain_split(name) or next((SPLIT_WORDS[w] for w in reversed(_words(name)) if w in SPLIT_WORDS), None)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.casefold())
