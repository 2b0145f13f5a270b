"""RF-DETR against transformers' and in every command. test_reference.py holds it to the official package."""

import argparse
import os

import pytest
import torch
import transformers

from detr_yaml import DETR, UserError
from detr_yaml.graph import build
from detr_yaml.nn import ViT
from detr_yaml.training.pruning.cuts import Cutter
from detr_yaml.training.pruning.sensitivity import flops_of
from detr_yaml.utils.classes import COCO_BY_ID
from tests.helpers import distance, identical, randomised, stopped_and_resumed, tensors_of, write

# Two of the ViT's blocks, one of each kind, under a narrow head.
SMALL = """\
extends: rfdetr-nano.yaml
pretrained: false
imgsz: 96
replace:
  0: [-1, 1, ViT, [vit_small_patch14_dinov2, [0, 1], {patch: 16, grid: 6, ffn_width: 256, split: 2, global_blocks: [1]}]]
  1: [-1, 2, C2f, [64, {norm: layer}]]
  3: [[-1], 1, RFDETRDecoder, [nc, 64, 20, {heads: 4, sampling_heads: 4, layers: 2, ffn_width: 128}]]
"""


def with_varied_weights(model):
    for weight in (parameter for parameter in randomised(model).parameters() if parameter.dim() > 1):
        weight.data.normal_(0, weight[0].numel() ** -0.5)
    return model.eval()


@torch.no_grad()
def test_it_matches_transformers():
    backbone = transformers.RfDetrDinov2Config(
        hidden_size=384, num_attention_heads=6, image_size=384, patch_size=16, num_windows=2, out_indices=[3, 6, 9, 12]
    )
    sizes = {"decoder_layers": 2, "decoder_n_points": 2, "num_queries": 50, "group_detr": 3, "layer_norm_eps": 1e-6}
    config = transformers.RfDetrConfig(backbone_config=backbone, id2label={0: "cat", 1: "dog"}, **sizes)
    theirs = with_varied_weights(transformers.RfDetrForObjectDetection(config))
    theirs.save_pretrained("saved")
    model = write(
        "m.yaml", "extends: rfdetr-nano.yaml\nreplace: {3: [[-1], 1, RFDETRDecoder, [nc, 256, 50, {layers: 2}]]}"
    )
    detector, images = DETR(model, imgsz=128, pretrained="saved"), torch.rand(1, 3, 160, 160)
    vit, output = detector.model.rows[0], detector.model(images)
    expected = theirs((images - vit.input_mean) / vit.input_std)
    assert detector.report.complete and detector.names == {0: "cat", 1: "dog"}
    assert distance((output.logits[0], output.boxes[0]), (expected.logits[0], expected.pred_boxes[0])) < 1e-4
    from_memory = DETR(model, imgsz=128, pretrained=False).load(theirs.state_dict())
    assert identical(from_memory.model.state_dict(), detector.model.state_dict())


@torch.no_grad()
def test_dinov2_loads_with_its_patches_and_positions_resampled():
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, num_hidden_layers=2, image_size=518)
    theirs = with_varied_weights(transformers.Dinov2Model(config))
    theirs.save_pretrained("saved")
    rows = SMALL.replace("ffn_width: 256, split: 2", "split: 1")
    resampled, exact = (
        DETR(write("m.yaml", text), pretrained="saved").model.rows[0]
        for text in (rows, rows.replace("patch: 16, grid: 6, ", ""))
    )
    images = torch.nn.functional.interpolate(torch.rand(1, 3, 6, 6), 96, mode="bicubic")
    assert torch.cosine_similarity(resampled(images), exact(images)).min() > 0.98


@torch.no_grad()
def test_windows_that_do_not_divide_the_map_overlap():
    vit = with_varied_weights(ViT(3, taps=[0], split=2, patch=16, grid=4))
    images = torch.rand(1, 3, 48, 80)
    changed = images.clone()
    changed[..., :16, :16] = 0
    differs = (vit(images) - vit(changed)).abs().amax(1)[0] > 1e-6
    assert differs.tolist() == [[True] * 3 + [False] * 2] * 2 + [[False] * 5]


@torch.no_grad()
def test_a_tap_past_the_kept_layers_reads_the_last():
    vit = with_varied_weights(ViT(3, taps=[0, 1, 5], layers=2, split=2, patch=16, grid=4))
    first, second, third = vit(torch.rand(1, 3, 64, 64)).chunk(3, 1)
    assert len(vit.m.blocks) == 2 and torch.equal(second, third) and not torch.equal(first, second)


def test_prune_can_halve_the_bundled_file():
    graph = DETR("rfdetr-nano", pretrained=False, imgsz=96).model
    cutter = Cutter(graph)
    cuts = [cut for cuts in cutter.choices() for cut in cuts if cut.position == 0]
    assert flops_of(build(cutter.apply(cuts))) < 0.5 * flops_of(graph)


def test_an_official_file_may_hold_options_but_no_code():
    torch.save({"model": {"a": torch.ones(1)}, "args": argparse.Namespace(call=os.getcwd)}, "official.pth")
    with pytest.raises(UserError, match="holds code"):
        DETR("rfdetr-nano", imgsz=64, pretrained="official.pth")
    assert (COCO_BY_ID[1], COCO_BY_ID[18], COCO_BY_ID[90]) == ("person", "dog", "toothbrush")


def test_it_learns_and_goes_through_every_command(trained, train, cli):
    _, data = trained
    run = train(write("small.yaml", SMALL), data=data, epochs=4, batch=8)
    assert run.metrics["map50"] > 0.3

    edited = write("edited.yaml", "extends: small.yaml\ninsert_after: {0: [-1, 1, CBAM, []]}")
    options = {"data": data, "pretrained": run.best, "imgsz": "80,112", "epochs": 1, "fraction": 0.2}
    tuned = train(edited, **options)
    assert tuned.metrics["map50"] > 0.5 * run.metrics["map50"]
    assert identical(tensors_of(tuned.last), tensors_of(stopped_and_resumed(train, edited, **options).last))

    pruned = DETR(DETR(run.best).prune(data, flops=0.9))
    assert pruned.info()["gflops"] <= 0.9 * DETR(run.best).info()["gflops"]
    assert pruned.val(data)["map50"] > 0.7 * run.metrics["map50"]
    exported = DETR(DETR(run.best).export(int8=True, data=data))
    assert exported.val(data)["map50"] > 0.8 * run.metrics["map50"]
    cli("explain", run.best, f"source={next(data.glob('val/images/*'))}", "conf=0.05")
