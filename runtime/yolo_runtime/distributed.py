"""The same detection job on Ray Data, with one `Detector` per actor."""

import atexit
import io
import math
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

# Ray reads both as it is imported. Without a cluster to join, it then listens on loopback alone.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if not os.environ.get("RAY_ADDRESS"):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import pyarrow as pa
import pyarrow.fs
import ray
import ray.data

from yolo_runtime.choices import Provider, check_choice
from yolo_runtime.detector import Detector
from yolo_runtime.engines.providers import PROVIDERS
from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Frame, Media
from yolo_runtime.images import read_image
from yolo_runtime.jobs import Filter, Result
from yolo_runtime.jobs.inputs import IMAGE_SUFFIXES, list_sources
from yolo_runtime.metadata import read_info
from yolo_runtime.support.files import StrPath
from yolo_runtime.support.threads import map_ahead
from yolo_runtime.support.urls import is_url, without_secrets

DETECTION = pa.struct(
    [("box", pa.list_(pa.float64())), ("score", pa.float64()), ("class_id", pa.int64()), ("name", pa.string())]
)
SCHEMA = pa.schema(
    [
        ("source", pa.string()),
        ("frame", pa.int64()),
        ("time", pa.float64()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("detections", pa.list_(DETECTION)),
        ("error", pa.string()),
    ]
)
BATCH = 16  # images
MOST_BLOCKS = 1000
READERS = 4  # for each actor, as a bucket is slow to answer


def detect_on_ray(
    model: StrPath,
    inputs: Iterable[StrPath],
    keep: Filter | None = None,
    *,
    provider: Provider | None = None,
    tile: bool = False,
) -> Any:
    """A lazy Ray dataset with one row per image, in no set order: the keys of `yolo-detect --json`, and `error`.

    Inputs are local files, folders and globs, or bucket URLs. It joins `RAY_ADDRESS`, or else starts a local Ray.
    """
    arguments = (keep or Filter()).arguments(read_info(Path(model)).names)
    if provider is not None:
        check_choice("provider", provider, Provider)
    filesystems, files = _list_images(inputs)
    start_ray()
    resources = ray.cluster_resources()
    wants_gpu = provider is not None and PROVIDERS[provider].on_gpu
    gpus = int(resources.get("GPU", 0)) if wants_gpu or provider is None else 0
    if wants_gpu and not gpus:
        way = "start its workers on GPU machines, or use the cpu provider"
        raise YoloError(f"provider {provider}: Ray has no GPU; {way}")
    blocks = min(MOST_BLOCKS, math.ceil(len(files) / BATCH))
    return ray.data.from_items(files, override_num_blocks=blocks).map_batches(
        _Worker,
        fn_constructor_args=(ray.put(Path(model).read_bytes()), provider, arguments, tile, filesystems),
        batch_size=BATCH,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=gpus or int(resources["CPU"])),
        **({"num_gpus": 1} if gpus else {"num_cpus": 0.75}),  # what is left of each core serves later steps
    )


def write_results(results: Any, out: str, *, parquet: bool) -> list[str]:
    """Write Parquet or JSON Lines files into a new folder or bucket prefix. Returns the unreadable images' errors."""
    filesystem, folder = _filesystem(out) if is_url(out) else (pyarrow.fs.LocalFileSystem(), str(Path(out).absolute()))
    is_file = filesystem.get_file_info(folder).is_file
    if is_file or filesystem.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True)):
        raise YoloError(f"{folder}: it already exists, and old results would mix with the new; name a new folder")
    done = results.materialize()
    write = done.write_parquet if parquet else done.write_json
    write(folder, filesystem=filesystem)
    batches = done.select_columns(["error"]).iter_batches(batch_size=None, batch_format="pyarrow")
    return [error for batch in batches for error in batch["error"].drop_null().to_pylist()]


def start_ray() -> None:
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init()
    else:
        _start_local_ray()


def _start_local_ray() -> None:
    """Ray probes the clouds' metadata addresses, even with reporting off, unless a file in its home names the cloud.

    So its own processes get a home that holds only that file. Workers get the user's back, for buckets' credentials.
    """
    _keep_auth_token()
    home = Path(tempfile.mkdtemp(prefix="yolo-ray-"))
    atexit.register(shutil.rmtree, home)  # not sooner: Ray reads the file some time after it has started
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for_ray = {"HOME": str(home), "USERPROFILE": str(home), "PYTHONUSERBASE": site.getuserbase()}
    for_user = {name: os.environ.get(name) for name in for_ray}
    _set_variables(for_ray)
    try:
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level="warning",
            runtime_env={"worker_process_setup_hook": lambda: _set_variables(for_user)},
        )
    finally:
        _set_variables(for_user)


def _keep_auth_token() -> None:
    """A process holds on to its first token, so the servers of every start need that one, whatever their home."""
    if "RAY_AUTH_TOKEN_PATH" in os.environ:
        return
    stored = Path.home() / ".ray" / "auth_token"
    os.environ.setdefault("RAY_AUTH_TOKEN", stored.read_text().strip() if stored.exists() else secrets.token_hex(32))


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _list_images(inputs: Iterable[StrPath]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Each input's file system (none for a local one), and a row for each image.

    Ray's own readers would pass over `_DSC0001.JPG` and any name with a `?`, and say nothing.
    """
    filesystems: list[Any] = []
    files = []
    for given in map(str, [inputs] if isinstance(inputs, str | os.PathLike) else inputs):
        filesystem, paths = _bucket_images(given) if is_url(given) else (None, _local_images(given))
        files += [{"filesystem": len(filesystems), "path": os.fsencode(path)} for path in paths]
        filesystems.append(filesystem)
    return filesystems, files


def _local_images(given: str) -> list[str]:
    sources = list_sources(given)
    if others := [source for source in sources if source.kind != "image"]:
        raise YoloError(f"{others[0].label}: Ray jobs take images only; leave it out, or run without --ray")
    return [str(Path(source.location).absolute()) for source in sources]


def _bucket_images(url: str) -> tuple[Any, list[str]]:
    filesystem, root = _filesystem(url)
    if filesystem.get_file_info(root).is_file:
        return filesystem, [root]
    paths = []
    for entry in filesystem.get_file_info(pyarrow.fs.FileSelector(root, allow_not_found=True, recursive=True)):
        inside = PurePosixPath(entry.path).relative_to(root)
        is_hidden = any(part.startswith(".") for part in inside.parts)
        if entry.is_file and not is_hidden and inside.suffix.lower() in IMAGE_SUFFIXES:
            paths.append(entry.path)
    if not paths:
        raise YoloError(f"{without_secrets(url)}: no images here; check the path")
    return filesystem, sorted(paths)


def _filesystem(url: str) -> tuple[Any, str]:
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(url)
    except pa.ArrowInvalid:  # whose message quotes the URL
        raise YoloError(
            f"{without_secrets(url)}: not a bucket that pyarrow knows; use s3://, gs:// or a path"
        ) from None
    return filesystem, path


class _Worker:
    """Ray starts another in its place if it dies, and gives that one the unfinished batches."""

    def __init__(
        self, model: Any, provider: Provider | None, arguments: dict[str, Any], tile: bool, filesystems: list[Any]
    ) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(ray.get(model))
            detector = Detector(path, provider, threads=1)
        self.detect = detector.tiled if tile else detector
        self.arguments = arguments
        self.filesystems = filesystems

    def __call__(self, batch: Any) -> Any:
        fetched = map_ahead(self._fetch, batch.to_pylist(), READERS, READERS)
        return pa.Table.from_pylist([self._row(name, content) for name, content in fetched], SCHEMA)

    def _fetch(self, file: dict[str, Any]) -> tuple[str, bytes | OSError]:
        filesystem = self.filesystems[file["filesystem"]]
        path = os.fsdecode(file["path"])
        name = file["path"].decode(errors="backslashreplace")
        try:
            with filesystem.open_input_file(path) if filesystem else Path(path).open("rb") as opened:
                return name, opened.read()
        except OSError as error:
            return name, error

    def _row(self, name: str, content: bytes | OSError) -> dict[str, Any]:
        try:
            if isinstance(content, OSError):
                raise YoloError(f"{name}: cannot be read ({content.strerror or content}); check it")
            pixels = read_image(io.BytesIO(content), name)
            frame = Frame(Media("image", name, name, name), 0, pixels)
            return Result(frame, self.detect(pixels, **self.arguments)).record()
        except YoloError as error:
            return {"source": name, "frame": 0, "detections": [], "error": str(error)}
