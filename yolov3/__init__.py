"""Darknet files, the network in PyTorch, datasets, training and scoring."""

from typing import TYPE_CHECKING

from yolo_runtime.support.lazy import lazy_names

__all__ = ["Settings", "evaluate", "load_dataset", "load_model", "resume", "save_darknet", "train"]

if TYPE_CHECKING:
    from yolov3.data.formats import load_dataset
    from yolov3.evaluation import evaluate
    from yolov3.sources import load_model, save_darknet
    from yolov3.training.runs import resume, train
    from yolov3.training.settings import Settings
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Settings": "training.settings",
            "evaluate": "evaluation",
            "load_dataset": "data.formats",
            "load_model": "sources",
            "resume": "training.runs",
            "save_darknet": "sources",
            "train": "training.runs",
        },
    )
