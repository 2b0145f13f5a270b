"""What each worked example in models/ promises. Training and exporting them is tested with the other configs."""

import runpy

import numpy as np
import torch

from detr_yaml.losses import box_losses
from detr_yaml.losses.structures import LossSettings, Output, TrainingOutput
from tests.helpers import ROOT, built, random_targets


def example(name, row):
    return built(ROOT / f"models/{name}.yaml", imgsz=128).rows[row]


def test_squeeze_excite_starts_by_changing_nothing():
    x = torch.randn(2, 256, 4, 4)
    assert torch.equal(example("squeeze_excite", 7)(x), x)


def test_gated_mix_starts_as_an_average():
    mix, maps = example("gated_mix", 13), [torch.randn(2, 256, 4, 4) for _ in range(2)]
    torch.testing.assert_close(mix(maps), (mix.project[0](maps[0]) + mix.project[1](maps[1])) / 2)


def test_star_block_serves_a_stage_and_a_fusion():
    assert [type(block).__name__ for block in example("star_block", 7).blocks] == [
        "ConvNormLayer",
        "StarBlock",
        "StarBlock",
    ]
    assert [block.spread.in_channels for block in example("star_block", 25).m] == [128] * 3


def test_local_aifi_takes_over_aifis_arguments():
    aifi = example("local_aifi", 9)
    assert (type(aifi).__name__, aifi.fc1.out_features, aifi.ma.heads) == ("LocalAIFI", 1024, 8)


def test_alpha_iou_with_a_power_of_one_is_the_iou_loss():
    predicted, target = torch.rand(2, 200, 4)
    alpha_iou = runpy.run_path(str(ROOT / "models/alpha_iou.py"))["alpha_iou"]
    torch.testing.assert_close(alpha_iou(predicted, target, 1), box_losses.iou(predicted, target))


def test_fog_brightens_the_top_most():
    add_fog = runpy.run_path(str(ROOT / "models/fog.py"))["add_fog"]
    images = [add_fog(np.zeros((9, 9, 3), np.uint8), None, None, np.random.default_rng(seed))[0] for seed in range(20)]
    assert 0 < sum(image[0, 0, 0] > image[-1, 0, 0] for image in images) < 20


def test_the_counting_head_adds_a_term_that_is_zero_for_the_right_count():
    head, targets = example("counting_head", -1), random_targets([2])
    layers = Output(torch.tensor([30.0, 30, -30]).view(1, 1, 3, 1).expand(-1, -1, -1, 3), torch.rand(1, 1, 3, 4))
    terms = head.criterion(LossSettings())(TrainingOutput(layers.logits[0], layers.boxes[0], layers), targets)
    assert (list(terms), terms["count"]) == (["giou", "cls", "l1", "count"], 0)
