"""The progress bar of `yolo-detect`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from yolo_runtime.engines.diagnosis import installed_version
from yolo_runtime.frames import Media


@contextmanager
def progress_bar(sources: Sequence[Media]) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty() or [source.kind for source in sources] == ["image"]:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    counts = [_frame_count(source) for source in sources]
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("detecting", total=None if None in counts else sum(filter(None, counts)))
        yield lambda: bar.advance(task)


def _frame_count(source: Media) -> int | None:
    if source.kind != "video" or not installed_version("av"):
        return 1 if source.kind == "image" else None
    from yolo_runtime.jobs.video import frame_count

    return frame_count(source)
