import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torchvision import ops

from detr_yaml.losses.boxes import inverse_sigmoid, iou_and_giou, to_centres, to_corners
from detr_yaml.losses.class_losses import Matchability, Varifocal
from detr_yaml.losses.criteria import QualityCriterion, SoftmaxCriterion
from detr_yaml.losses.structures import LossSettings, Output, TrainingOutput
from detr_yaml.nn.denoising import noised_queries
from tests.helpers import built, padded, random_targets

BOX = st.tuples(st.floats(0, 1), st.floats(0, 1), st.floats(1e-3, 1), st.floats(1e-3, 1)).map(
    lambda box: torch.tensor([box], dtype=torch.float64)
)


@given(BOX, BOX)
def test_box_arithmetic(first, second):
    iou, giou = iou_and_giou(first, second)
    torch.testing.assert_close(iou, ops.box_iou(to_corners(first), to_corners(second))[0])
    torch.testing.assert_close(giou, ops.generalized_box_iou(to_corners(first), to_corners(second))[0])
    torch.testing.assert_close(to_centres(to_corners(first)), first)
    torch.testing.assert_close(inverse_sigmoid(first).sigmoid(), first, atol=2e-5, rtol=0)


def prediction(layers, images, queries, classes):
    return Output(torch.randn(layers, images, queries, classes), torch.rand(layers, images, queries, 4) * 0.5 + 0.1)


@pytest.mark.parametrize(("is_aware", "query"), [(False, 0), (True, 1)])
def test_iou_aware_matching_discounts_a_sure_query_with_a_poor_box(is_aware, query):
    targets = random_targets([1], nc=1)
    targets.boxes[:] = 0.2
    boxes = torch.tensor([[0.27, 0.27, 0.2, 0.2], [0.2, 0.2, 0.2, 0.2]])
    layers = Output(torch.tensor([3.0, 0.5]).view(1, 1, 2, 1), boxes[None, None])
    criterion = QualityCriterion(LossSettings(iou_aware_matching=is_aware), Matchability())
    assert criterion.match(layers, targets)[0, 0, 0] == query


def test_softmax_loss_against_a_plain_loop():
    targets, layers = random_targets([4, 0, 2]), prediction(1, 3, 10, 4)
    classes = torch.full((3, 10), 3)
    for image, count in enumerate([4, 0, 2]):
        boxes, labels, own = targets.boxes[image, :count], targets.labels[image, :count], layers.boxes[0, image]
        giou = ops.generalized_box_iou(to_corners(own), to_corners(boxes))
        queries, matched = linear_sum_assignment(
            5 * torch.cdist(own, boxes, p=1) - 2 * giou - layers.logits[0, image].softmax(1)[:, labels]
        )
        classes[image, queries] = labels[matched]
    expected = F.cross_entropy(layers.logits[0].mT, classes, torch.tensor([1, 1, 1, 0.1]))
    torch.testing.assert_close(
        SoftmaxCriterion(LossSettings())(TrainingOutput(None, None, layers), targets)["cls"][0], expected
    )


@pytest.mark.parametrize("matchability", [False, True])
def test_denoising_loss_against_the_dense_formula(matchability):
    targets = random_targets([3, 1])
    plan, denoised = noised_queries(targets, 3, 10, 10, 0.5, 1.0).plan, prediction(1, 2, 20, 3)
    quality, positive = torch.zeros(2, 20, 3), torch.zeros(2, 20, 3, dtype=torch.bool)
    for image, slot in plan.targets.mask.nonzero().tolist():
        place = image, slot, targets.labels[image, slot % 3]
        quality[place], positive[place] = (
            iou_and_giou(denoised.boxes[0, image, slot], targets.boxes[image, slot % 3])[0],
            True,
        )
    p = denoised.logits[0].sigmoid()
    aim, weight = (
        (quality**1.5, torch.where(positive, 1, p**1.5))
        if matchability
        else (quality, torch.where(positive, quality, 0.75 * p**2))
    )
    dense = F.binary_cross_entropy_with_logits(denoised.logits[0], aim, weight, reduction="none")
    terms = QualityCriterion(LossSettings(), Matchability() if matchability else Varifocal())(
        TrainingOutput(None, None, prediction(1, 2, 10, 3), denoised, plan), targets
    )
    torch.testing.assert_close(terms["cls"][1], dense[:, [*range(9), *range(10, 19)]].sum() / (4 * 3))


@pytest.mark.parametrize(
    "boxes",
    [[], [[0.999, 0.999, 1 / 640, 1 / 640]], [[0.5, 0.5, 0.1, 0.1]] * 30],
    ids=["none", "one pixel", "more than queries"],
)
def test_hard_batches_are_finite_in_half_precision(tiny, boxes):
    model, targets = built(tiny).train(), padded([([0] * len(boxes), boxes), ([], [])], slots=30)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(torch.rand(2, 3, 96, 96), targets)
    terms = torch.stack(list(model.head.criterion(LossSettings())(output, targets).values()))
    terms.sum().backward()
    assert output.boxes.dtype == output.logits.dtype == torch.float32
    assert terms.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    assert model.head.dec_score_head[-1].bias.grad.abs().sum() > 0
