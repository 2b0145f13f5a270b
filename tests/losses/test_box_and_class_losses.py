import math

import pytest
import torch
from hypothesis import given
from torchvision import ops

from detr_yaml.losses import box_losses
from detr_yaml.losses.boxes import to_corners
from detr_yaml.losses.class_losses import Focal, Varifocal
from detr_yaml.losses.criteria import Matches, QualityCriterion, box_terms
from detr_yaml.losses.structures import LossSettings, TrainingOutput
from detr_yaml.options.commands import LossOptions
from detr_yaml.training.parts import Parts
from tests.helpers import random_targets
from tests.losses.test_losses import BOX, prediction

NAMES = [prefix + name for prefix in ("", *box_losses.PREFIXES) for name in box_losses.BOX_LOSSES]
# They overlap by 0.3 x 0.1 in a union of 0.15, and their hull is 0.5 x 0.35.
PREDICTED, TARGET = torch.tensor([[0.4, 0.4, 0.4, 0.2]]), torch.tensor([[0.5, 0.525, 0.4, 0.25]])
IOU = 0.03 / 0.15


def made(choice):
    return Parts([]).loss_settings(LossOptions.parse({"box_loss": choice})).box_loss or box_losses.giou


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("giou", ops.generalized_box_iou_loss), ("diou", ops.distance_box_iou_loss), ("ciou", ops.complete_box_iou_loss)],
)
@given(BOX, BOX)
def test_values_and_gradients_match_torchvision(name, theirs, first, second):
    first = (first + torch.tensor([1e-5, 2e-5, 3e-5, 5e-5])).requires_grad_()  # equal edges have no one gradient
    found, expected = made(name)(first, second), theirs(1e4 * to_corners(first), 1e4 * to_corners(second), eps=1e-15)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, first)[0] for loss in (found, expected)))


def siou_as_in_its_paper():
    angle = 1 - 2 * math.sin(math.asin(0.125 / math.hypot(0.1, 0.125)) - math.pi / 4) ** 2
    distance = sum(1 - math.exp(-(2 - angle) * rho) for rho in ((0.1 / 0.5) ** 2, (0.125 / 0.35) ** 2))
    return 1 - IOU + (distance + (1 - math.exp(-0.05 / 0.25)) ** 4) / 2


def wiou_as_in_its_paper():
    outlier_degree = (1 - IOU) / (0.99 + 0.01 * (1 - IOU))
    return outlier_degree / (3 * 1.9 ** (outlier_degree - 3)) * math.exp(CENTRES) * (1 - IOU)


def shape_iou_as_in_its_paper(ww, hh):
    return 1 - IOU + (hh * 0.1**2 + ww * 0.125**2) / (0.5**2 + 0.35**2) + (1 - math.exp(-ww * 0.2)) ** 4 / 2


EDGES = (0.1 / 0.4 + 0.1 / 0.4 + 0.1 / 0.25 + 0.15 / 0.25) / 4
CENTRES = (0.1**2 + 0.125**2) / (0.5**2 + 0.35**2)
HALVED_IOU = 0.0  # at half their size, they do not touch
DOUBLED_IOU = 0.7 * 0.325 / (0.32 + 0.4 - 0.7 * 0.325)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("iou", 1 - IOU),
        ("EIoU", 1 - IOU + CENTRES + (0.05 / 0.35) ** 2),
        ("siou", siou_as_in_its_paper()),
        ("wiou", wiou_as_in_its_paper()),
        ("[nwd, {constant: 0.5}]", 1 - math.exp(-math.sqrt(0.1**2 + 0.125**2 + 0.025**2) / 0.5)),
        ("[InnerIoU, {ratio: 2}]", 1 - DOUBLED_IOU),
        ("[inner_diou, {ratio: 0.5}]", 1 - HALVED_IOU + CENTRES),
        ("MPDIoU", 1 - IOU + (0.1**2 + 0.1**2 + 0.1**2 + 0.15**2) / 2),
        ("Shape-IoU", 1 - IOU + CENTRES + (1 - math.exp(-0.2)) ** 4 / 2),
        ("[shape_iou, {scale: 1}]", shape_iou_as_in_its_paper(2 * 0.4 / 0.65, 2 * 0.25 / 0.65)),
        ("piou", 2 - IOU - math.exp(-(EDGES**2))),
        ("piou2", 3.9 * math.exp(-EDGES - (1.3 * math.exp(-EDGES)) ** 2) * (2 - IOU - math.exp(-(EDGES**2)))),
        ("[focaler_diou, {d: 0.1, u: 0.6}]", 1 - (IOU - 0.1) / 0.5 + CENTRES),
    ],
)
def test_worked_values(choice, expected):
    assert made(choice)(PREDICTED, TARGET).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_are_finite_on_tiny_equal_and_collapsed_boxes(name):
    pixel, usual = [0.9, 0.9, 1 / 8192, 1 / 8192], [0.5, 0.5, 0.2, 0.3]
    pairs = [(pixel, pixel), (usual, usual), (pixel, usual), (usual, pixel), ([0.5, 0.5, 0, 0], usual)]
    predicted, target = (torch.tensor(boxes) for boxes in zip(*pairs))
    loss = made(name)(predicted.requires_grad_(), target)
    assert torch.autograd.grad(loss.sum(), predicted)[0].isfinite().all()
    assert loss[:2].abs().max() < 1e-3


def test_a_box_loss_never_sees_padding():
    targets, seen = random_targets([3, 1], slots=50), []
    matches = Matches(torch.where(targets.mask, torch.arange(50), -1)[None])
    boxes = torch.rand(1, 2, 50, 4)

    def loss(predicted, target):
        seen.append(target)
        return box_losses.giou(predicted, target)

    terms = box_terms(boxes, matches, targets, LossSettings(box_loss=loss))[0]
    assert torch.equal(seen[0].unique(dim=0), targets.boxes[targets.mask].unique(dim=0))
    torch.testing.assert_close(terms["box"], box_terms(boxes, matches, targets, LossSettings())[0]["giou"])


def dense_varifocal(logits, quality, positive):
    weight = torch.where(positive > 0, quality, 0.75 * logits.sigmoid() ** 2)
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, quality, weight, reduction="none")


@pytest.mark.parametrize(
    ("ours", "dense"),
    [(Focal(), lambda logits, _, positive: ops.sigmoid_focal_loss(logits, positive)), (Varifocal(), dense_varifocal)],
)
def test_class_losses_equal_their_dense_forms(ours, dense):
    output, targets = TrainingOutput(None, None, prediction(2, 3, 10, 3)), random_targets([4, 0, 2])
    found, expected = (QualityCriterion(LossSettings(), loss)(output, targets)["cls"] for loss in (ours, dense))
    torch.testing.assert_close(found, expected)


def test_gains_scale_terms_and_costs_decide_the_match():
    output, targets = TrainingOutput(None, None, prediction(1, 1, 30, 3)), random_targets([1])
    usual = QualityCriterion(LossSettings(), Focal())(output, targets)
    scaled = QualityCriterion(LossSettings(box_gain=4, l1_gain=15, cls_gain=0.5), Focal())(output, targets)
    assert [(scaled[name] / usual[name]).item() for name in usual] == pytest.approx([2, 0.5, 3])
    by_class = QualityCriterion(LossSettings(giou_cost=0, l1_cost=0), Focal()).match(output.layers, targets)
    by_l1 = QualityCriterion(LossSettings(giou_cost=0, cls_cost=0), Focal()).match(output.layers, targets)
    assert by_class.item() == output.layers.logits[0, 0, :, targets.labels.item()].argmax()
    assert by_l1.item() == (output.layers.boxes[0, 0] - targets.boxes[0]).abs().sum(1).argmin()
