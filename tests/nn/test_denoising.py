import pytest
import torch

from detr_yaml.losses.boxes import to_corners
from detr_yaml.nn.denoising import noised_queries
from tests.helpers import random_targets


@pytest.mark.parametrize(("counts", "groups"), [([7, 3], 14), ([1, 0], 100), ([60], 1), ([150, 2], 1)])
def test_groups(counts, groups):
    targets, most = random_targets(counts, slots=200), max(counts)
    labels, _, visible, plan = noised_queries(targets, 3, 300, 100, 0.5, 1.0)
    slots = len(plan.live) // 2
    assert plan.live.sum() == 2 * most * groups
    assert plan.targets.mask.sum(1).tolist() == [count * groups for count in counts]
    assert plan.targets.normalizer == sum(counts) * groups
    assert torch.equal(labels == 3, ~plan.targets.mask.repeat(1, 2))
    assert not visible[2 * slots :, : 2 * slots].any()
    assert visible[:, 2 * slots :].all()
    assert visible[0, : 2 * slots].nonzero().flatten().tolist() == [*range(most), *range(slots, slots + most)]


def test_denoising_is_capped_at_the_query_count_and_off_with_no_boxes():
    assert noised_queries(random_targets([400]), 3, 300, 100, 0.5, 1.0).plan.live.sum() == 600
    assert not noised_queries(random_targets([0, 0]), 3, 300, 100, 0.5, 1.0).plan.live.any()


def test_packed_slots_repeat_each_images_own_boxes():
    targets = random_targets([3, 0, 20], slots=20)
    labels, _, visible, plan = noised_queries(targets, 3, 10, 8, 0.5, 1.0, packed=True)
    assert torch.equal(plan.targets.boxes[0], targets.boxes[0, [0, 1, 2, 0, 1, 2, 0, 1]])
    assert torch.equal(plan.targets.labels[2], targets.labels[2, :8])
    assert plan.live.sum(1).tolist() == [16, 0, 16]
    assert plan.targets.normalizer == 16
    assert torch.equal(labels == 3, ~plan.live)
    assert visible[0, 0, 4, :16].nonzero().flatten().tolist() == [3, 4, 5, 11, 12, 13]
    assert visible[2, 0, :16].all()
    assert not visible[..., 16:, :16].any()
    assert visible[..., 16:].all()


def test_noise():
    targets = random_targets([1] * 40, nc=1)
    targets.boxes[:] = torch.tensor([0.5, 0.5, 0.2, 0.1])
    labels, box_logits, _, _ = noised_queries(targets, 1000, 300, 100, 0.5, 1.0)
    shift = (to_corners(box_logits.sigmoid()) - to_corners(targets.boxes)).abs() / torch.tensor([0.1, 0.05] * 2)
    upright = (box_logits.sigmoid()[..., 2:] > 1e-3).all(2)  # a negative's edges may cross, which is clamped
    assert (labels != 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert shift[:, :100].max() <= 1.001
    assert shift[:, :100].mean() == pytest.approx(0.5, abs=0.02)
    assert 0.999 <= shift[:, 100:][upright[:, 100:]].min() < shift[:, 100:][upright[:, 100:]].max() <= 2.001
