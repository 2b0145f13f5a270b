"""D-FINE and ViT models in every command. test_reference.py and test_oracles.py hold them to their originals."""

import pytest
import timm
import torch

from detr_yaml import DETR
from detr_yaml.hardware.device import Hardware
from detr_yaml.losses.criteria import Matches
from detr_yaml.losses.dfine import union_of_matches
from detr_yaml.losses.edges import BINS, bin_offsets, bins_around, expected_boxes
from detr_yaml.losses.structures import LossSettings
from detr_yaml.options.commands import StepOptions
from detr_yaml.training.flat import Role
from detr_yaml.training.groups import peak_lr
from detr_yaml.training.step import Step
from tests.helpers import identical, padded, random_targets, randomised, stopped_and_resumed, tensors_of, write


@pytest.mark.parametrize(("name", "row"), [("dfine-n", 6), ("rtdetr-dinov2-s", 2)])
def test_an_edited_model_trains_on_a_rectangle_resumes_and_is_cut(train, name, row):
    start = DETR(name, imgsz=288, pretrained=False).save("start.pt")
    model = write("m.yaml", f"extends: {name}.yaml\nfrozen: 8\ninsert_after: {{{row}: [-1, 1, CBAM, []]}}")
    report = DETR(model, pretrained=start).report
    assert [each.row.module for each in report.rows if each.status in ("new", "partial")] == ["CBAM"]
    options = {"pretrained": start, "imgsz": "64,128", "queries": 20, "epochs": 1}
    run = train(model, **options)
    assert identical(tensors_of(run.last), tensors_of(stopped_and_resumed(train, model, **options).last))
    image = torch.rand(3, 50, 90)
    cut, whole = (DETR(run.best).predict(image, conf=0, layers=layers)[0].boxes.data for layers in (1, 3))
    assert cut.shape == whole.shape == (20, 6) and not torch.equal(cut, whole)


@torch.no_grad()
def test_swapping_heads_keeps_what_means_the_same(tiny):
    detector = DETR(tiny)
    before = randomised(detector.model).rows[-1]
    swapped = DETR(detector.save("a.pt"), swap="RTDETRDecoder:DFINEDecoder")
    after = swapped.model.rows[-1]
    for key in (
        "input_proj.1.conv.weight",
        "layers.1.cross_attn.sampling_offsets.weight",
        "dec_bbox_head.0.layers.2.weight",
    ):
        assert torch.equal(before.get_parameter(key), after.get_parameter(key))
    assert not after.edge_head[1].layers[2].weight.any()
    back = DETR(swapped.save("b.pt"), swap="DFINEDecoder:RTDETRDecoder").model.rows[-1]
    assert torch.equal(back.dec_score_head[1].weight, before.dec_score_head[1].weight)
    assert torch.equal(back.layers[0].cross_attn.value_proj.weight, torch.eye(64))
    bundled = DETR("dfine-s", imgsz=128, swap="DFINEDecoder:RTDETRDecoder", pretrained=False)
    assert bundled.model.head.points == (3, 6, 3)


def test_the_bins_around_an_edge_average_to_it():
    offsets, reference = bin_offsets(torch.tensor([0.5]), torch.tensor([4.0])), torch.tensor([0.5, 0.5, 0.2, 0.3])
    boxes = reference + (torch.rand(200, 4) - 0.5) * 0.15
    bins, shares = bins_around(boxes, reference, offsets)
    probabilities = torch.zeros(200, 4, BINS).scatter(2, bins, shares)
    torch.testing.assert_close(expected_boxes(probabilities, reference, offsets), boxes)


def test_a_query_keeps_the_box_that_most_sets_gave_it():
    targets = random_targets([2], slots=3)
    union = union_of_matches(Matches(torch.tensor([[[0, 3, -1]], [[3, 1, -1]], [[0, 3, -1]]])), targets, queries=4)
    assert (union.mask.tolist(), union.normalizer) == ([[True, True, False, True]], 3)
    assert torch.equal(union.boxes[0, [0, 1, 3]], targets.boxes[0, [0, 1, 1]])


@pytest.mark.parametrize(
    "boxes", [[], [[0.999, 0.999, 1 / 640, 1 / 640]], [[0.5, 0.5, 0.1, 0.1]] * 30], ids=["none", "one pixel", "crowded"]
)
def test_hard_batches_are_finite_and_distributions_are_fp32(tiny, boxes):
    model = randomised(DETR(tiny, swap="RTDETRDecoder:DFINEDecoder").model).train()
    targets = padded([([0] * len(boxes), boxes), ([], [])], slots=30)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(torch.rand(2, 3, 96, 96), targets)
    terms = model.head.criterion(LossSettings())(output, targets)
    torch.cat(list(terms.values())).sum().backward()
    assert list(terms) == ["giou", "cls", "l1", "fgl", "ddf"]
    assert output.edges.logits.dtype == output.boxes.dtype == output.logits.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)


def test_a_vits_rates_fall_towards_its_input_and_its_embeddings_do_not_decay():
    torch.save(timm.create_model("vit_small_patch14_dinov2").state_dict(), "vit.pth")
    graph = DETR("rtdetr-dinov2-s", imgsz=128, pretrained="vit.pth").model
    kinds = Step(graph, StepOptions(), Hardware(torch.device("cpu"))).flat.kinds
    keys = ("blocks.8.attn.qkv.weight", "blocks.7.attn.qkv.weight", "pos_embed")
    rates = [peak_lr(kinds[f"rows.0.m.{key}"].group, StepOptions()) for key in keys]
    assert rates == pytest.approx([6e-5, 6e-5 * 0.8, 6e-5 * 0.8**9])
    assert (kinds["rows.0.m.pos_embed"].role, kinds["rows.0.m.patch_embed.proj.weight"].role) == (
        Role.VECTOR,
        Role.EDGE,
    )
