"""Against transformers and timm, with weights in the layouts that they save."""

import itertools
import runpy

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torchvision.ops import box_iou

from detr_yaml import DETR
from detr_yaml.losses.boxes import to_corners
from detr_yaml.losses.class_losses import Varifocal
from detr_yaml.losses.criteria import QualityCriterion
from detr_yaml.losses.structures import LossSettings, Output, TrainingOutput
from detr_yaml.nn import ViT
from tests.helpers import ROOT, TINY, built, built_from, distance, identical, random_targets, randomised, write


def assert_loads_from_memory_too(from_disk, model, theirs):
    detector = DETR(model, imgsz=128, pretrained=False)
    detector.load(theirs.state_dict())
    assert identical(detector.model.state_dict(), from_disk.model.state_dict())


@pytest.mark.parametrize(
    ("kind", "model", "bottleneck"),
    [("RTDetr", "rtdetr-r18", False), ("RTDetrV2", "rtdetrv2-r18", False), ("RTDetr", "rtdetr-r50", True)],
)
@torch.no_grad()
def test_rtdetr_matches_transformers(kind, model, bottleneck):
    widths = [width * (4 if bottleneck else 1) for width in (64, 128, 256, 512)]
    backbone = transformers.RTDetrResNetConfig(
        depths=[3, 4, 6, 3] if bottleneck else [2] * 4,
        hidden_sizes=widths,
        layer_type="bottleneck" if bottleneck else "basic",
        out_indices=[2, 3, 4],
    )
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=backbone,
        encoder_in_channels=widths[1:],
        hidden_expansion=1.0 if bottleneck else 0.5,
        decoder_layers=6 if bottleneck else 3,
        id2label={0: "cat", 1: "dog"},
    )
    theirs = randomised(getattr(transformers, f"{kind}ForObjectDetection")(config)).eval()
    for weight in (parameter for parameter in theirs.parameters() if parameter.dim() > 1):
        weight.normal_(0, weight[0].numel() ** -0.5)
    norms = [module for module in theirs.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:  # statistics that fit, or every cell would end up alike and the selection be all ties
        norm.train().momentum = 1.0
    theirs(torch.rand(2, 3, 160, 160))
    theirs.eval().save_pretrained("saved")
    detector, images = DETR(model, imgsz=128, pretrained="saved"), torch.rand(1, 3, 160, 160)
    expected, output = theirs(images), detector.model(images)
    assert detector.report.complete
    assert detector.names == {0: "cat", 1: "dog"}
    assert_loads_from_memory_too(detector, model, theirs)
    assert distance((output.logits[0], output.boxes[0]), (expected.logits[0], expected.pred_boxes[0])) < 1e-4


@pytest.mark.parametrize("position", ["sine", "learned"])
@torch.no_grad()
def test_detr_matches_transformers_on_a_padded_batch(position):
    backbone = transformers.TimmBackboneConfig(backbone="resnet50", out_indices=[1, 2, 3, 4])
    config = transformers.DetrConfig(backbone_config=backbone, position_embedding_type=position, num_labels=5)
    theirs = randomised(transformers.DetrForObjectDetection(config)).eval()
    theirs.save_pretrained("saved")
    model = write("detr.yaml", f"extends: detr-r50.yaml\nposition: {position.title()}Position\n")
    detector = DETR(model, imgsz=64, pretrained="saved")
    images, padding = torch.rand(2, 3, 128, 160), torch.zeros(2, 128, 160, dtype=torch.bool)
    padding[0, 70:], padding[1, :, 100:] = True, True
    expected = theirs(detector.model.rows[0](images, padding), (~padding).long())
    output = detector.model(images, padding_mask=padding)
    assert detector.report.complete
    assert_loads_from_memory_too(detector, model, theirs)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.boxes, expected.pred_boxes, atol=1e-4, rtol=0)


DLA46 = """
backbone:
  - [-1, 1, Normalize, []]
  - [-1, 1, Conv, [16, 7, {act: relu}]]
  - [-1, 1, Conv, [16, 3, {act: relu}]]
  - [-1, 1, Conv, [32, 3, 2, {act: relu}]]
  - [-1, 1, Tree, [64, BLOCK, 1]]
  - [-1, 1, Tree, [64, BLOCK, 2, 2, True]]
  - [-1, 1, Tree, [128, BLOCK, 2, 2, True]]
  - [-1, 1, Tree, [256, BLOCK, 1, 2, True]]
"""


@pytest.mark.parametrize(
    ("name", "model", "backbone_rows"),
    [
        ("dla34", "rtdetr-dla34", 8),
        ("dla46_c", DLA46.replace("BLOCK", "DLABottleneck"), 8),
        ("dla46x_c", DLA46.replace("BLOCK", "DLABottleneckX"), 8),
        ("resnet50", "detr-r50", 6),
        ("resnet18", "rtdetr-timm-resnet18", 1),
        ("convnext_atto", "backbone: [[-1, 1, convnext_atto, []]]\n", 1),
    ],
    ids=lambda value: str(value)[:14].strip(),
)
@torch.no_grad()
def test_backbones_match_timm(name, model, backbone_rows):
    theirs = randomised(timm.create_model(name)).eval()
    save_file(theirs.state_dict(), "backbone.safetensors")
    ours = DETR(write("m.yaml", model) if "\n" in model else model, imgsz=128, pretrained="backbone.safetensors").model
    x = images = torch.rand(1, 3, 64, 96)
    for row in ours.rows[:backbone_rows]:
        x = row(x)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = theirs.forward_features((images - mean) / std)
    torch.testing.assert_close(x[-1] if isinstance(x, list) else x, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_no_size_leaves_a_trace_on_the_next(tiny):
    model = randomised(built(tiny))
    square, wide = torch.rand(1, 3, 128, 128), torch.rand(1, 3, 64, 256)  # as many cells
    with torch.inference_mode():
        first, second, third = model(square), model(wide), model(square)
    fresh = built(tiny)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(first.boxes, third.boxes)
    assert torch.equal(second.boxes, fresh(wide).boxes)


def test_the_sine_encoding_keeps_its_meaning_on_a_wide_map():
    from detr_yaml.nn.transformer import sine_grid

    cell = sine_grid(torch.zeros(1), 2, 5, 4).view(2, 5, 4)[1, 3]
    torch.testing.assert_close(cell, torch.tensor([1.0, 1, 3, 3]).add(torch.tensor([0, 0.5, 0, 0.5]) * torch.pi).sin())


def test_rtdetrs_losses_match_transformers():
    from transformers.loss.loss_rt_detr import RTDetrLoss

    targets, counts = random_targets([5, 0, 3], nc=4), [5, 0, 3]
    layers = Output(torch.randn(2, 3, 30, 4) - 2, torch.rand(2, 3, 30, 4) * 0.5 + 0.1)
    labels = [{"class_labels": targets.labels[i, :n], "boxes": targets.boxes[i, :n]} for i, n in enumerate(counts)]
    config = transformers.RTDetrConfig(num_labels=4)
    for part in layers:
        part.requires_grad_()
    named = QualityCriterion(LossSettings(), Varifocal())(TrainingOutput(None, None, layers), targets)
    ours = torch.stack([named[name] for name in ("giou", "cls", "l1")])
    terms = [RTDetrLoss(config)({"logits": logits, "pred_boxes": boxes}, labels) for logits, boxes in zip(*layers)]
    theirs = torch.stack(
        [torch.stack([layer[name] for layer in terms]) for name in ("loss_giou", "loss_vfl", "loss_bbox")]
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), layers) for loss in (ours, theirs)), rtol=1e-3, atol=1e-6
    )


def test_dfines_denoising_losses_match_transformers_and_a_plain_loop():
    """The loop is for ddf: transformers balances it by the denoising queries, and D-FINE by the matching ones."""
    from transformers.loss.loss_d_fine import DFineLoss

    counts, groups = [3, 0, 2], 6  # of the 20 positive slots and the 20 negative ones, the last two are left over
    text = TINY.replace("RTDETRDecoder, [nc, 64, 20, 4, 4, 2,", "DFINEDecoder, [nc, 64, 20, 4, 4, 3,")
    model, targets = randomised(built_from(text)).train(), random_targets(counts)
    model.head.up.data.fill_(0.5), model.head.reg_scale.data.fill_(4)
    for head in model.head.dec_score_head:  # at its start value, the background would cost next to nothing
        head.bias.data.zero_()
    output = model(torch.rand(3, 3, 96, 96), targets)
    ours = model.head.criterion(LossSettings(class_loss=Varifocal()))(output, targets)

    oracle = DFineLoss(transformers.DFineConfig(num_labels=3))
    labels = [{"class_labels": targets.labels[i, :n], "boxes": targets.boxes[i, :n]} for i, n in enumerate(counts)]
    positives = [torch.tensor([3 * g + box for g in range(groups) for box in range(n)]).long() for n in counts]
    pairs, live = [(slots, slots % 3) for slots in positives], [*range(18), *range(20, 38)]
    inputs = (*output.denoised, output.denoised_edges.logits)
    logits, boxes, edges = (part[:, :, live] for part in inputs)
    expected = {name: [] for name in ("giou", "cls", "l1", "fgl", "ddf")}
    for layer in range(4):  # the last set is the first layer's plain box, which has no distributions
        own = {"logits": logits[layer], "pred_boxes": boxes[layer]}
        if layer < 3:
            own |= {"pred_corners": edges[layer], "ref_points": output.denoised_edges.reference[:, live]}
            own |= {"teacher_corners": edges[2], "teacher_logits": logits[2].detach()}
        terms = {}
        for kind in oracle.losses:
            terms |= oracle.get_loss(kind, own, labels, pairs, sum(counts) * groups)
        for name, theirs, gain in (("giou", "giou", 2), ("cls", "vfl", 1), ("l1", "bbox", 5), ("fgl", "fgl", 0.15)):
            if f"loss_{theirs}" in terms:
                expected[name].append(gain * terms[f"loss_{theirs}"])

    matched = {
        (image, query)
        for own_logits, own_boxes in zip(*output.layers)
        for image, (queries, _) in enumerate(oracle.matcher({"logits": own_logits, "pred_boxes": own_boxes}, labels))
        for query in queries.tolist()
    }
    roots = torch.tensor([len(matched), 3 * 20 - len(matched)]).sqrt()
    for layer in range(2):
        teacher, student = (edges[2].detach() / 5).softmax(-1), (edges[layer] / 5).softmax(-1)
        divergence, with_box, without = 25 * (teacher * (teacher / student).log()).sum(-1).mean(-1), [], []
        for image, slot in itertools.product(range(3), range(36)):
            if slot in positives[image]:
                pair = torch.stack([boxes[layer, image, slot], targets.boxes[image, slot % 3]]).detach()
                with_box.append(box_iou(*to_corners(pair)[:, None]).item() * divergence[image, slot])
            else:
                without.append(logits[2, image, slot].sigmoid().max().item() * divergence[image, slot])
        means = torch.stack([torch.stack(with_box).mean(), torch.stack(without).mean()])
        expected["ddf"].append(1.5 * means @ roots / roots.sum())

    assert [len(ours[name]) for name in expected] == [5 + 4, 5 + 4, 5 + 4, 3 + 3, 2 + 2]
    for name, values in expected.items():
        both = ours[name][-len(values) :], torch.stack(values)
        assert both[1].min() > 0, name
        torch.testing.assert_close(*both, rtol=1e-3, atol=0, msg=lambda text, name=name: f"{name}: {text}")
        found, wanted = (
            torch.cat(
                [
                    part.flatten()
                    for part in torch.autograd.grad(loss.sum(), inputs, retain_graph=True, materialize_grads=True)
                ]
            )
            for loss in both
        )
        assert (found - wanted).norm() < 1e-3 * wanted.norm(), name


@pytest.mark.parametrize(("name", "parameters"), [("n", 3_782_693), ("s", 10_321_877), ("m", 19_590_064)])
def test_dfines_parameter_counts(name, parameters):
    assert DETR(f"dfine-{name}", imgsz=288).info()["parameters"] == parameters


@torch.no_grad()
def test_dfine_matches_transformers():
    theirs = randomised(runpy.run_path(str(ROOT / "scripts/peers.py"))["transformers_dfine"](num_labels=3))
    for norm in (module for module in theirs.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    for weight in (parameter for parameter in theirs.parameters() if parameter.dim() > 1):
        weight.normal_(0, weight[0].numel() ** -0.5)
    theirs.train()(torch.rand(2, 3, 160, 160))
    theirs.eval().save_pretrained("saved")
    detector, images = DETR("dfine-s", imgsz=128, pretrained="saved"), torch.rand(1, 3, 160, 160)
    expected, output = theirs(images), detector.model(images)
    assert detector.report.complete
    assert_loads_from_memory_too(detector, "dfine-s", theirs)
    assert distance((output.logits[0], output.boxes[0]), (expected.logits[0], expected.pred_boxes[0])) < 1e-4


VITS = [
    "vit_small_patch14_dinov2",
    "vit_small_patch14_reg4_dinov2",
    "vit_small_patch16_dinov3",
    "eva02_tiny_patch14_224",
    "vit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
]


@pytest.mark.parametrize("name", VITS)
@torch.no_grad()
def test_a_vit_row_matches_timm_on_a_rectangle(name):
    theirs = randomised(timm.create_model(name, dynamic_img_size=True)).eval()
    save_file(theirs.state_dict(), "vit.safetensors")
    model = write("m.yaml", f"backbone: [[-1, 1, ViT, [{name}, [0, 2]]]]")
    detector, images = DETR(model, imgsz=(48, 80), pretrained="vit.safetensors"), torch.rand(2, 3, 48, 80)
    row, patch = detector.model.rows[0], theirs.patch_embed.patch_size[0]
    resized = torch.nn.functional.interpolate(
        (images - row.input_mean) / row.input_std, (3 * patch, 5 * patch), mode="bilinear"
    )
    expected = theirs.forward_intermediates(resized, [0, 2], norm=True, intermediates_only=True)
    torch.testing.assert_close(detector.model(images), torch.cat(expected, 1), atol=1e-4, rtol=0)
    assert (detector.report.complete, detector.model.traces[0].stride) == (True, 16)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "vit_small_patch16_dinov3"])
@torch.no_grad()
def test_a_window_sees_only_its_own_cells(name):
    row = randomised(ViT(3, name, [1], window=4)).eval()
    row.m.blocks[1].attn.proj.weight.zero_()  # the tapped block, which is global, then mixes nothing
    images = torch.rand(1, 3, 7 * 16, 8 * 16)
    changed = images.clone()
    changed[..., -16:, :16] = 0
    moved = (row(images) - row(changed)).abs().amax(1)[0] > 1e-6
    expected = torch.zeros(7, 8, dtype=torch.bool)
    expected[4:, :4] = True
    assert torch.equal(moved, expected)
