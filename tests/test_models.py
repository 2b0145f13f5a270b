"""What each worked example in models/ promises. Training and exporting them is tested with the other configs."""

import torch

from tests.helpers import ROOT, built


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
