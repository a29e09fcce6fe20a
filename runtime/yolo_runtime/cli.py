"""The `yolo-detect` command."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import click

from yolo_runtime.detections import CONF, IOU
from yolo_runtime.detector import Detector
from yolo_runtime.engines.providers import choose_provider
from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Failure, Media
from yolo_runtime.jobs import RECONNECT_SECONDS, Filter, Result, detect_sources, writers
from yolo_runtime.jobs.inputs import list_sources
from yolo_runtime.jobs.progress import progress_bar
from yolo_runtime.metadata import read_info
from yolo_runtime.support.commands import PATH, SETTINGS, provider_option, refusing, version_option
from yolo_runtime.support.threads import BackgroundWorker, usable_cores

EXAMPLES = """\b
Examples:
  yolo-detect model.onnx dog.jpg --draw out --json out.jsonl
  yolo-detect model.onnx photos/ 'more/**/*.png' --classes person,car --coco results.json
  yolo-detect model.onnx traffic.mp4 --draw out
  yolo-detect model.onnx rtsp://camera.example/live --json -
  yolo-detect model.onnx s3://bucket/photos --ray --parquet results/
"""


@dataclass
class _Tally:
    frames: int = 0
    detections: int = 0
    failures: int = 0
    interrupted: bool = False


@click.command(context_settings=SETTINGS, epilog=EXAMPLES)
@click.argument("model", type=PATH)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--json", "json_out", metavar="PATH", help="Write JSON Lines, one per image or frame; - for stdout.")
@click.option("--coco", type=PATH, help="Write COCO results JSON.")
@click.option("--draw", type=PATH, metavar="DIR", help="Write annotated images and videos here.")
@click.option("--conf", default=CONF, show_default=True, help="Keep scores above this.")
@click.option("--iou", default=IOU, show_default=True, help="Drop boxes that overlap a better one by more than this.")
@click.option("--classes", default="", metavar="A,B", help="Keep only these class names or ids.")
@provider_option
@click.option("--reconnect", default=RECONNECT_SECONDS, show_default=True, help="Seconds to wait for a lost stream.")
@click.option("--ray", is_flag=True, help="Run on Ray Data, writing a new folder: --json DIR or --parquet DIR.")
@click.option("--parquet", metavar="DIR", help="With --ray: write Parquet to this folder or bucket.")
@version_option
@refusing("cpu")
def main(
    model: Path,
    inputs: tuple[str, ...],
    json_out: str | None,
    coco: Path | None,
    draw: Path | None,
    classes: str,
    provider: str | None,
    reconnect: float,
    ray: bool,
    parquet: str | None,
    conf: float,
    iou: float,
) -> None:
    """Find objects in images, folders, globs, video files, cameras (0, 1...) and stream URLs."""
    keep = Filter(conf, iou, [name for name in classes.split(",") if name.strip()])
    if ray or parquet:
        if not ray or coco or draw or bool(json_out) == bool(parquet):
            raise YoloError("--ray writes either --json DIR or --parquet DIR, and --parquet needs --ray")
        _run_on_ray(model, inputs, keep, provider, str(parquet or json_out), bool(parquet))
        return
    provider, sources = choose_provider(provider, read_info(model)), list_sources(inputs)
    json_path = Path(json_out) if json_out else None
    writers.check_outputs([path for path in (json_path, coco) if path], draw, model, sources)
    workers = _workers(provider, sources)
    detector = Detector(model, provider, threads=max(1, usable_cores() - workers + 1) if workers > 1 else None)
    began, tally = time.monotonic(), _Tally()

    def open_writers(stack: ExitStack) -> list[writers.Writer]:
        opened = [stack.enter_context(writers.json_lines(json_path))] if json_path else []
        opened += [stack.enter_context(writers.coco_results(coco, detector.names, sources))] if coco else []
        opened += [stack.enter_context(writers.drawings(draw))] if draw else []
        return opened or [writers.summary]

    with (
        closing(detect_sources(detector, sources, keep, reconnect, workers)) as results,
        progress_bar(sources) as advance,
    ):
        _write_all(results, open_writers, advance, tally)
    if tally.frames:
        rate = tally.frames / (time.monotonic() - began)
        failed = f"; {tally.failures} unreadable" if tally.failures else ""
        done = f"{tally.detections} detections in {tally.frames} frame{'s' * (tally.frames != 1)}"
        click.echo(f"{done}, {rate:.1f} frames/s on {detector.provider}{failed}", err=True)
    sys.exit(130 if tally.interrupted else 1 if tally.failures else 0)


def _workers(provider: str, sources: Sequence[Media]) -> int:
    """How many frames to detect at once. Threads that share one frame stall whenever a decoder takes a core."""
    kinds = {source.kind for source in sources}
    if provider != "cpu" or kinds & {"camera", "url"}:
        return 1
    return min(8, usable_cores(), 8 if "video" in kinds else len(sources))


def _write_all(
    results: Iterator[Result | Failure],
    open_writers: Callable[[ExitStack], list[writers.Writer]],
    advance: Callable[[], None],
    tally: _Tally,
) -> None:
    """Outputs open at the first result. Writing has its own thread, where Ctrl-C cannot cut a record in two."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        opened: list[writers.Writer] = []

        def write(result: Result) -> None:
            opened[:] = opened or open_writers(stack)
            for writer in opened:
                writer(result)

        with closing(BackgroundWorker(depth=4)) as behind:
            try:
                for result in results:
                    if isinstance(result, Failure):
                        tally.failures += 1
                        click.echo(f"Error: {result.message}", err=True)
                    else:
                        behind.call(write, result)
                        tally.frames += 1
                        tally.detections += len(result.found)
                    advance()
            except KeyboardInterrupt:
                tally.interrupted = True


def _run_on_ray(
    model: Path, inputs: Sequence[str], keep: Filter, provider: str | None, out: str, parquet: bool
) -> None:
    from yolo_runtime.distributed import detect_on_ray, write_results

    logging.getLogger("ray.data").setLevel(logging.WARNING)
    failures = write_results(detect_on_ray(model, inputs, keep, provider=provider), out, parquet=parquet)
    for message in failures:
        click.echo(f"Error: {message}", err=True)
    click.echo(f"wrote {out}", err=True)
    sys.exit(1 if failures else 0)
