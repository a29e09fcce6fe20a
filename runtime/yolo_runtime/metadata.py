"""What an exported file says about itself."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import IO

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import require_file

FORMAT = 1
FORMAT_KEY = "yolov3_deploy_format"
METADATA_FIELD = 14  # ModelProto.metadata_props
GATHER_SETTING = "gather_from_ratio"  # a constant in CPU files that picks between two equal ways of resizing
RESULTS = ("boxes", "scores", "class_ids", "count")
DECODED_OUTPUTS = ("all_boxes", "all_scores")  # on GPU targets, for finishing a frame whose `exact` is false


@dataclass(frozen=True)
class ModelInfo:
    """Each field is one ONNX metadata entry, holding JSON."""

    names: list[str]
    width: int
    height: int
    fit: str
    precision: str
    target: str
    outputs: str
    max_detections: int
    source_sha256: str
    cfg: str = field(repr=False)  # the network's description, without comments
    parity: dict[str, float] = field(default_factory=dict)

    @property
    def fixed_nms(self) -> bool:
        return self.target != "cpu"

    def entries(self) -> dict[str, str]:
        return {FORMAT_KEY: str(FORMAT)} | {key: json.dumps(value) for key, value in asdict(self).items()}


def read_info(path: Path) -> ModelInfo:
    """Read the metadata alone. It decides how the session is built, so it cannot come from one."""
    size, way = require_file(path), "make one with `yolo-export onnx CFG WEIGHTS -o FILE`"
    try:
        with path.open("rb") as file:
            entries = dict(_entry(file, end) for number, end in _fields(file, size) if number == METADATA_FIELD)
    except (ValueError, IndexError) as error:
        raise YoloError(f"{path}: not a whole ONNX file; the model goes first, and you can {way}") from error
    if FORMAT_KEY not in entries:
        raise YoloError(f"{path}: not a file that yolo-export wrote, so its inputs and outputs are unknown; {way}")
    try:
        if int(entries[FORMAT_KEY]) > FORMAT:
            raise YoloError(f"{path}: a newer release wrote it (format {entries[FORMAT_KEY]}); upgrade yolov3-deploy")
        return ModelInfo(**{item.name: json.loads(entries[item.name]) for item in fields(ModelInfo)})
    except (KeyError, ValueError) as error:
        raise YoloError(f"{path}: its metadata is damaged; {way}") from error


def _entry(file: IO[bytes], end: int) -> tuple[str, str]:
    parts = {number: file.read(stop - file.tell()).decode() for number, stop in _fields(file, end)}
    return parts.get(1, ""), parts.get(2, "")


def _fields(file: IO[bytes], end: int) -> Iterator[tuple[int, int]]:
    """Yield (field number, end offset) with the file at each length-delimited protobuf field, seeking past the rest."""
    while file.tell() < end:
        number, kind = divmod(_varint(file), 8)
        value = _varint(file)
        if not number or kind not in (0, 2) or (kind == 2 and file.tell() + value > end):
            raise ValueError("not an ONNX message")
        if kind == 2:
            stop = file.tell() + value
            yield number, stop
            file.seek(stop, os.SEEK_SET)


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("over-long varint")
