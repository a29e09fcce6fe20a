"""The outputs of `yolo-detect`. Each is a context manager that yields a function to call with every result."""

import itertools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from yolo_runtime.coco import category_ids
from yolo_runtime.draw import draw
from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Media
from yolo_runtime.jobs import Result
from yolo_runtime.jobs.inputs import LISTED
from yolo_runtime.support.files import protect_inputs, replacing

Writer = Callable[[Result], None]
STDOUT = Path("-")


def check_outputs(files: Sequence[Path], draw: Path | None, model: Path, sources: Sequence[Media]) -> None:
    if draw and draw.is_file():
        raise YoloError(f"{draw}: is a file; --draw takes a folder")
    if len({path.resolve() for path in files}) < len(files):
        raise YoloError(f"{files[0]}: --json and --coco would overwrite each other; give each its own file")
    for path in files:  # `--json *.jpg` makes the first photo the output
        if path.suffix.lower() in LISTED | {".onnx"}:
            raise YoloError(f"{path}: this would put JSON in place of an image, video or model; name a .json or .jsonl")
    drawn = (draw / source.name for source in sources) if draw else ()
    protect_inputs(itertools.chain(files, drawn), itertools.chain([model], (Path(s.location) for s in sources)))


@contextmanager
def json_lines(path: Path) -> Iterator[Writer]:
    with _text_output(path) as file:
        yield lambda result: print(json.dumps(result.record()), file=file, flush=path == STDOUT)


@contextmanager
def coco_results(path: Path, names: Sequence[str], sources: Sequence[Media]) -> Iterator[Writer]:
    """Image ids are the numbers in the file names, as in COCO, if all have distinct ones; else they count from 1."""
    categories, stems = category_ids(names), [Path(source.location).stem.rpartition("_")[2] for source in sources]
    numbered = all(source.kind == "image" and stem.isdecimal() for source, stem in zip(sources, stems, strict=True))
    numbered = numbered and len(set(map(int, stems))) == len(stems)
    count, separator = 0, "\n"

    def write(result: Result) -> None:
        nonlocal count, separator
        count += 1
        label = result.frame.source.label
        image = {"image_id": int(Path(label).stem.rpartition("_")[2]) if numbered else count, "file_name": label}
        for item in result.found.records():
            x1, y1, x2, y2 = item["box"]
            entry = {
                "category_id": categories[item["class_id"]],
                "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
            }
            file.write(separator + json.dumps(image | entry | {"score": item["score"]}))
            separator = ",\n"

    with _text_output(path) as file:
        file.write("[")
        yield write
        file.write("\n]\n")


@contextmanager
def drawings(folder: Path) -> Iterator[Writer]:
    """An annotated image for each image, and an annotated video for each other source."""
    with ExitStack() as open_video:
        current, append = None, None

        def write(result: Result) -> None:
            nonlocal current, append
            source, image = result.frame.source, draw(result.frame.pixels, result.found)
            if source.kind == "image":
                with replacing(folder / source.name) as scratch:
                    image.save(scratch, quality=90, compress_level=1)
                return
            if append is None or source is not current:
                from yolo_runtime.jobs.video_writer import video_writer

                open_video.close()
                current, append = source, open_video.enter_context(video_writer(folder / source.name, result.frame))
            append(result.frame, image)

        yield write


def summary(result: Result) -> None:
    """Print one line for people."""
    frame, counts = result.frame, Counter(result.found.names).most_common()
    place = frame.source.label + ("" if frame.source.kind == "image" else f" frame {frame.index}")
    print(f"{place}: {', '.join(f'{count} {name}' for name, count in counts) or 'nothing found'}", flush=True)


@contextmanager
def _text_output(path: Path) -> Iterator[TextIO]:
    if path == STDOUT:
        yield sys.stdout
        return
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield file
