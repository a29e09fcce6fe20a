import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import plain_nms
from yolov3.nn.nms import CLASSES_PER_BOX, dynamic_nms, fixed_nms


def crowd(seed, count, classes):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (count, 2))
    sizes = rng.uniform(10, 60, (count, 2))
    scores = rng.permutation(count * classes).reshape(count, classes) / (count * classes)
    return torch.tensor(np.hstack([corners, corners + sizes])).float(), torch.tensor(scores).float()


def assert_greedy(result, boxes, scores, conf, iou, limit):
    kept = plain_nms(boxes, scores, conf, iou, limit)
    assert result[1][0].tolist() == [scores[pair].item() for pair in kept] + [0] * (limit - len(kept))
    assert result[0][0, : len(kept)].tolist() == [boxes[row].tolist() for row, _ in kept]
    assert result[2][0, : len(kept)].tolist() == [class_id for _, class_id in kept]


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.integers(1, 300),
    st.sampled_from([1, 2, 4, 12]),
    st.sampled_from([0, 0.5, 0.9]),
    st.floats(0.1, 0.9),
    st.sampled_from([5, 300]),
)
def test_both_forms_match_the_textbook_loop(seed, count, classes, conf, iou, limit):
    boxes, scores = crowd(seed, count, classes)
    arguments = boxes[None], scores[None], torch.tensor(float(conf)), torch.tensor(iou), limit
    assert_greedy(dynamic_nms(*arguments), boxes, scores, conf, iou, limit)
    *fixed, exact = fixed_nms(*arguments)
    assert exact.item() or count * classes * (1 - conf) > 100 or classes > CLASSES_PER_BOX
    if exact.item():
        assert_greedy(fixed, boxes, scores, conf, iou, limit)


@pytest.mark.parametrize(("length", "exact"), [(6, True), (40, False)])
def test_a_long_chain_of_overlaps_is_flagged(length, exact):
    boxes = torch.tensor([[2.0 * n, 0, 2 * n + 10, 10] for n in range(length)])
    scores = torch.linspace(0.9, 0.5, length)[None, :, None]
    assert fixed_nms(boxes[None], scores, torch.tensor(0.25), torch.tensor(0.5), 300)[3].item() is exact


@pytest.mark.parametrize(("passing", "exact"), [(CLASSES_PER_BOX, True), (CLASSES_PER_BOX + 1, False)])
def test_a_box_of_too_many_classes_is_flagged(passing, exact):
    boxes = torch.tensor([[0.0, 0, 9, 9]])
    scores = torch.linspace(0.9, 0.5, 20)[None] * (torch.arange(20).roll(5) < passing)
    *result, flag = fixed_nms(boxes[None], scores[None], torch.tensor(0.25), torch.tensor(0.5), 300)
    assert flag.item() is exact
    if exact:
        assert_greedy(result, boxes, scores, 0.25, 0.5, 300)


def test_too_many_candidates_are_flagged():
    boxes, scores = torch.tensor([0.0, 0, 9, 9]).expand(1, 600, 4), torch.linspace(0.9, 0.5, 600)[None, :, None]
    assert not fixed_nms(boxes, scores, torch.tensor(0.25), torch.tensor(0.5), 300)[3].item()
