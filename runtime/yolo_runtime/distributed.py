"""The same detection job on Ray Data, with one `Detector` per actor."""

import atexit
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

# Ray reads both as it is imported. Without a cluster to join, it then listens on loopback alone.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if not os.environ.get("RAY_ADDRESS"):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import pyarrow as pa
import pyarrow.fs
import ray

from yolo_runtime.detector import Detector
from yolo_runtime.errors import YoloError
from yolo_runtime.images import SUFFIXES, read_image
from yolo_runtime.jobs import Filter
from yolo_runtime.jobs.inputs import list_sources
from yolo_runtime.metadata import read_info
from yolo_runtime.support.files import StrPath

DETECTION = pa.struct(
    [("box", pa.list_(pa.float64())), ("score", pa.float64()), ("class_id", pa.int64()), ("name", pa.string())]
)
SCHEMA = pa.schema(
    [("source", pa.string()), ("frame", pa.int64()), ("detections", pa.list_(DETECTION)), ("error", pa.string())]
)


def detect_on_ray(
    model: StrPath, inputs: Iterable[StrPath], keep: Filter | None = None, *, provider: str | None = None
) -> Any:
    """A lazy Ray dataset of `source`, `frame`, `detections` and `error` rows, one per image, in no set order.

    Inputs are local files, folders and globs, or bucket URLs. It joins `RAY_ADDRESS`, or else starts a local Ray.
    """
    keep = keep or Filter()
    keep.class_ids(read_info(Path(model)).names)
    paths = [path for given in map(str, inputs) for path in ([given] if "://" in given else _local_images(given))]
    start_ray()
    resources = ray.cluster_resources()
    gpus = 0 if provider in ("cpu", "openvino") else int(resources.get("GPU", 0))
    if provider in ("cuda", "tensorrt") and not gpus:
        raise YoloError(
            f"provider {provider}: Ray has no GPU; start its workers on GPU machines, or use the cpu provider"
        )
    # A reader and a worker share one core, so that workers on every core cannot starve the readers.
    extensions = [suffix[1:] for suffix in SUFFIXES]
    files = ray.data.read_binary_files(paths, include_paths=True, file_extensions=extensions, num_cpus=0.25)
    return files.map_batches(
        _Worker,
        fn_constructor_args=(ray.put(Path(model).read_bytes()), provider, keep),
        batch_size=16,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=gpus or int(resources["CPU"])),
        **({"num_gpus": 1} if gpus else {"num_cpus": 0.75}),
    )


def write_results(results: Any, out: str, *, parquet: bool) -> list[str]:
    """Write Parquet or JSON Lines files into a new folder or bucket prefix. Returns the unreadable images' errors."""
    filesystem, folder = pyarrow.fs.FileSystem.from_uri(out if "://" in out else Path(out).absolute())
    taken = filesystem.get_file_info(folder).is_file
    if taken or filesystem.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True)):
        raise YoloError(f"{out}: it already exists, and old results would mix with the new; name a new folder")
    done = results.materialize()
    if parquet:
        done.write_parquet(folder, filesystem=filesystem)
    else:
        done.write_json(folder, filesystem=filesystem)
    batches = done.select_columns(["error"]).iter_batches(batch_size=None, batch_format="pyarrow")
    return [error for batch in batches for error in batch["error"].drop_null().to_pylist()]


def start_ray() -> None:
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init()
        return
    with _described_as_local():
        ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="warning")


@contextmanager
def _described_as_local() -> Iterator[None]:
    """Ray probes the cloud metadata addresses, even with reporting off, unless its home describes the cluster."""
    home = Path(tempfile.mkdtemp(prefix="yolo-ray-"))
    atexit.register(shutil.rmtree, home)  # not sooner: Ray reads the file some time after it has started
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for entry in Path.home().glob(".*"):  # workers still find the user's bucket credentials and caches
        (home / entry.name).symlink_to(entry)
    with patch.dict(os.environ, HOME=str(home)):
        yield


def _local_images(given: str) -> list[str]:
    sources = list_sources(given)
    if others := [source for source in sources if source.kind != "image"]:
        raise YoloError(f"{others[0].label}: Ray jobs take images only; leave it out, or run without --ray")
    return [str(Path(source.location).absolute()) for source in sources]


class _Worker:
    """Ray starts another in its place if it dies, and gives that one the unfinished batches."""

    def __init__(self, model: Any, provider: str | None, keep: Filter) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "model.onnx").write_bytes(ray.get(model))
            self.detector = Detector(path, provider, threads=1)
        self.keep, self.class_ids = keep, keep.class_ids(self.detector.names)

    def __call__(self, batch: Any) -> Any:
        return pa.Table.from_pylist([self._row(item["path"], item["bytes"]) for item in batch.to_pylist()], SCHEMA)

    def _row(self, path: str, content: bytes) -> dict[str, Any]:
        try:
            found = self.detector(read_image(io.BytesIO(content), path), self.keep.conf, self.keep.iou)
        except YoloError as error:
            return {"source": path, "frame": 0, "detections": [], "error": str(error)}
        return {"source": path, "frame": 0, "detections": found.only(self.class_ids).records()}
