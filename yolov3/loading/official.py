"""The official COCO weights: fetching them, and recognising the tiny ones."""

import hashlib
import os
from pathlib import Path

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import cache_folder
from yolov3.cfg.architectures import architecture

BASE_URL = "https://data.pjreddie.com/files"
MD5 = {"yolov3": "c84e5b99d0e52cd466ae710cadf6d84c", "yolov3-tiny": "3bcd6b390912c18924b46b26a9e7ff53"}
TINY_MASKS = ((3, 4, 5), (1, 2, 3))  # what the official tiny weights, and keras-yolo3, were trained with


def fetch(name: str) -> Path:
    """Download the named weights once into the user's cache, checking their size and, where known, their MD5."""
    import pooch

    url = f"{os.environ.get('YOLO_WEIGHTS_URL', BASE_URL)}/{name}.weights"
    download = pooch.HTTPDownloader(progressbar=True, timeout=60)

    def download_whole(url: str, target: str, cache: object) -> None:
        download(url, target, cache)
        if (size := Path(target).stat().st_size) != _size(name):
            raise ValueError(f"got {size:,} bytes instead of {_size(name):,}")

    try:
        known = f"md5:{MD5[name]}" if name in MD5 else None
        return Path(pooch.retrieve(url, known, f"{name}.weights", cache_folder(), downloader=download_whole))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0] if isinstance(error, ValueError) else type(error).__name__
        raise YoloError(f"{url}: download failed ({cause}); get the file another way and pass: {name} FILE") from error


def is_official_tiny(path: Path) -> bool:
    if path.stat().st_size != _size("yolov3-tiny"):
        return False
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() == MD5["yolov3-tiny"]


def _size(name: str) -> int:
    return 20 + 4 * architecture(name).floats
