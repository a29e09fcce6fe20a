"""Count the operators that one training step calls, at the GPU recipe's settings. It needs no GPU.

The step runs on PyTorch's meta device, whose tensors have shapes and no values. Each call that computes there would
launch at least one kernel on a GPU. The casts of mixed precision are missing, so the step also runs on the CPU in bf16,
at a small size, where every call counts: views, and the making of the targets, too.

    python benchmarks/count_training_calls.py
"""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from yolov3 import Settings, load_dataset
from yolov3.synthetic.shapes import write_shapes
from yolov3.training.batches import Batches
from yolov3.training.learner import Learner
from yolov3.training.ranks import Ranks
from yolov3.training.recipes import choose_recipe
from yolov3.training.start import starting_model


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.every = 0
        self.on_device = 0
        self.copies = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        is_fused = operator.__name__.startswith("_fused")  # AdamW's has no meta form, and returns nothing
        result = None if is_fused else operator(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.every += 1
        computes = not operator.is_view and "empty" not in operator.__name__
        if computes and any(tensor.is_meta for tensor in inputs + outputs):
            self.on_device += 1
            self.copies += operator is torch.ops.aten._to_copy.default and not inputs[0].is_meta
        return result


def count(data, model_name, device, size, batch):
    settings = Settings(str(data), model_name, (size, size), batch=batch)
    dataset = load_dataset(data)
    model = starting_model(settings, dataset)
    recipe = choose_recipe(settings, model.cfg, gpu=True)
    ranks = Ranks(torch.device(device))
    batches = Batches(dataset.split("train"), model.cfg, recipe, ranks, seed=0, cache=0)
    with mock.patch.object(Ranks, "half_precision", lambda _: torch.bfloat16):
        learner = Learner(model, recipe, ranks)
    learner.freeze(None)
    learner.optimizers[-1].dtype = torch.bfloat16 if device == "meta" else torch.float32  # most CPUs crawl in bf16
    # The meta device has neither autocast nor a fused optimizer.
    autocast = mock.patch("torch.autocast", lambda *_, **__: nullcontext()) if device == "meta" else nullcontext()
    with autocast, mock.patch("torch.optim.adam._device_dtype_check_for_fused"):
        for step in (101, 102):  # the first makes the optimizers' state
            with Calls() as calls:
                learner.update(batches[step], step, 1.0)
    return calls


def main():
    with tempfile.TemporaryDirectory() as folder:
        data = write_shapes(Path(folder), train=32, val=1)
        for name in ("yolov3-tiny", "yolov3"):
            meta = count(data, name, "meta", size=416, batch=None)
            cpu = count(data, name, "cpu", size=64, batch=2)
            print(f"{name}: {meta.on_device} on the device, {meta.copies} of them copies to it; {cpu.every} in all")


if __name__ == "__main__":
    main()
