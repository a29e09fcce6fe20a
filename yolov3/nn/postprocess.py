"""From channels-last head maps to a frame's detections. Validation runs this code and the exporter traces it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from yolov3.cfg import Cfg
from yolov3.nn.decode import all_rows, decode_boxes, decode_scores, priors, probability
from yolov3.nn.fit import Fit, clip
from yolov3.nn.nms import dynamic_nms, fixed_nms, take


class Postprocess(nn.Module):
    def __init__(self, cfg: Cfg, limit: int) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.fit = Fit.of(cfg)
        self.limit = limit
        for index, head in enumerate(cfg.heads):  # for the whole input; a letterboxed frame uses a corner of each
            self.register_buffer(f"priors_{index}", priors(head, *cfg.grid(head.stride)))

    def decoded(self, maps: Sequence[Tensor], height: int, width: int) -> tuple[Tensor, Tensor]:
        """Every box (batch, n, 4), unclipped in frame pixels, and its scores (batch, n, classes)."""
        return self._decode(all_rows(self.heads, maps), self._priors(maps), height, width)

    def plain(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """As `decoded`, in network pixels."""
        rows = all_rows(self.heads, maps)
        return decode_boxes(self.heads[0], rows, self._priors(maps)[None]), decode_scores(self.heads[0], rows)

    def detections(self, maps: Sequence[Tensor], height: int, width: int, conf: Tensor, iou: Tensor) -> list[Tensor]:
        """`boxes`, `scores`, `class_ids` and `count`."""
        rows = all_rows(self.heads, maps)
        # A score is at most its objectness, so only the rows whose objectness passes need decoding.
        objectness = probability(self.heads[0], rows[..., 4])
        passing = (objectness > conf).sum(1).max().clamp(min=1).item()
        survivors = objectness.topk(passing).indices  # type: ignore[arg-type]
        boxes, scores = self._decode(take(rows, survivors), self._priors(maps)[survivors], height, width)
        return _finish(*dynamic_nms(boxes, scores, conf, iou, self.limit), height, width)

    def fixed_detections(
        self, maps: Sequence[Tensor], height: int, width: int, conf: Tensor, iou: Tensor
    ) -> list[Tensor]:
        """Those of `detections`, then `exact`, and the decoded boxes and scores for finishing an inexact frame."""
        all_boxes, all_scores = self.decoded(maps, height, width)
        boxes, scores, class_ids, exact = fixed_nms(all_boxes, all_scores, conf, iou, self.limit)
        return [*_finish(boxes, scores, class_ids, height, width), exact, all_boxes, all_scores]

    def _priors(self, maps: Sequence[Tensor]) -> Tensor:
        tables = [self.get_buffer(f"priors_{index}") for index in range(len(maps))]
        return torch.cat([t[: x.shape[1], : x.shape[2]].reshape(-1, 6) for t, x in zip(tables, maps, strict=True)])

    def _decode(self, rows: Tensor, prior: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
        boxes = decode_boxes(self.heads[0], rows, prior)
        return self.fit.to_frame(boxes, height, width), decode_scores(self.heads[0], rows)


def _finish(boxes: Tensor, scores: Tensor, class_ids: Tensor, height: int, width: int) -> list[Tensor]:
    real = scores > 0
    return [clip(boxes, height, width) * real[..., None], scores, (class_ids * real).int(), real.float().sum(1).int()]
