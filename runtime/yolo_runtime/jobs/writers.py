"""The outputs of `yolo-detect`. Each is a context manager that yields a function to call with every result."""

import itertools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from yolo_runtime.coco import category_ids
from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Media
from yolo_runtime.jobs import Result
from yolo_runtime.jobs.drawings import drawings, is_drawing_in
from yolo_runtime.jobs.inputs import LISTED
from yolo_runtime.support.files import protect_inputs, replacing

Writer = Callable[[Result], None]
STDOUT = Path("-")


@dataclass(frozen=True)
class Outputs:
    """Where `--json`, `--coco` and `--draw` write."""

    json: Path | None
    coco: Path | None
    draw: Path | None

    def made(self, path: Path) -> bool:
        """Whether this file is an earlier run's drawing, and so no input."""
        return self.draw is not None and is_drawing_in(self.draw, path)

    def check(self, model: Path, sources: Sequence[Media]) -> None:
        """Refuse outputs that would replace each other or an input."""
        files = [path for path in (self.json, self.coco) if path]
        if self.draw and self.draw.is_file():
            raise YoloError(f"{self.draw}: is a file; --draw takes a folder")
        if len({path.resolve() for path in files}) < len(files):
            raise YoloError(f"{files[0]}: --json and --coco would overwrite each other; give each its own file")
        for path in files:  # `--json *.jpg` makes the first photo the output
            if path.suffix.lower() in LISTED | {".onnx"}:
                way = "name a .json or .jsonl"
                raise YoloError(f"{path}: this would put JSON in place of an image, video or model; {way}")
        if self.draw:
            files += [self.draw / name for source in sources for name in {source.name, source.still_name}]
        protect_inputs(files, [model, *(Path(source.location) for source in sources if source.is_file)])

    def open(self, stack: ExitStack, names: Sequence[str], sources: Sequence[Media]) -> list[Writer]:
        writers = []
        if self.json:
            writers.append(stack.enter_context(json_lines(self.json)))
        if self.coco:
            writers.append(stack.enter_context(coco_results(self.coco, names, sources)))
        if self.draw:
            writers.append(stack.enter_context(drawings(self.draw)))
        return writers or [summary]


@contextmanager
def json_lines(path: Path) -> Iterator[Writer]:
    with _text_output(path) as file:
        yield lambda result: print(json.dumps(result.record()), file=file, flush=path == STDOUT)


@contextmanager
def coco_results(path: Path, names: Sequence[str], sources: Sequence[Media]) -> Iterator[Writer]:
    """Image ids are the numbers in the file names, as in COCO, if all have distinct ones; else they count from 1."""
    categories = category_ids(names)
    numbers = set(map(_number_in_name, sources))
    numbered = None not in numbers and len(numbers) == len(sources)
    counter = itertools.count(1)
    separators = itertools.chain(["\n"], itertools.repeat(",\n"))

    def write(result: Result) -> None:
        source = result.frame.source
        image_id = _number_in_name(source) if numbered else next(counter)
        for item in result.found.records():
            x1, y1, x2, y2 = item["box"]
            entry = {
                "image_id": image_id,
                "file_name": source.label,
                "category_id": categories[item["class_id"]],
                "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
                "score": item["score"],
            }
            file.write(next(separators) + json.dumps(entry))

    with _text_output(path) as file:
        file.write("[")
        yield write
        file.write("\n]\n")


def summary(result: Result) -> None:
    """Print one line for people."""
    frame = result.frame
    place = frame.source.label if frame.time is None else f"{frame.source.label} frame {frame.index}"
    counts = ", ".join(f"{count} {name}" for name, count in Counter(result.found.names).most_common())
    print(f"{place}: {counts or 'nothing found'}", flush=True)


def _number_in_name(source: Media) -> int | None:
    digits = Path(source.location).stem.rpartition("_")[2]
    return int(digits) if source.kind == "image" and digits.isdecimal() else None


@contextmanager
def _text_output(path: Path) -> Iterator[TextIO]:
    if path == STDOUT:
        yield sys.stdout
        return
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield file
