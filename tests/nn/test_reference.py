"""Against what the official implementation computes."""

import json
import runpy

import numpy as np
import pytest
import torch

from detr_yaml import DETR
from detr_yaml.inference.deploy import Deployed
from detr_yaml.losses.class_losses import Varifocal
from detr_yaml.losses.structures import LossSettings
from detr_yaml.weights.layouts import read_layout
from tests.helpers import distance, padded

LAYOUTS = {
    "rtdetr_r18vd": "rtdetr-r18",
    "rtdetr_r34vd": "rtdetr-r34",
    "rtdetr_r50vd": "rtdetr-r50",
    "rtdetr_r50vd_m": "rtdetr-r50-m",
    "rtdetr_r101vd": "rtdetr-r101",
    "rtdetrv2_r18vd": "rtdetrv2-r18",
    "dfine_n": "dfine-n",
    "dfine_s": "dfine-s",
    "dfine_m": "dfine-m",
    "rfdetr_nano": "rfdetr-nano",
    "rfdetr_small": "rfdetr-small",
}


@pytest.fixture
def official(shared):
    script = runpy.run_path(str(shared / "reference/official.py"))

    def load(name, seed=None):
        torch.save(script["checkpoint"](name), "official.pth")
        detector = DETR(LAYOUTS[name], imgsz=320, pretrained="official.pth")
        assert detector.report.complete
        expected = np.load(shared / f"reference/expected/{name}.npz")
        pixels = script["images"](int(expected.get("image_seed", 0)) if seed is None else seed)
        return detector.model, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, expected

    return load


@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_outputs(official, name):
    model, images, expected = official(name)
    for network in (model, Deployed(model).graph):
        output = network(images[:1])
        assert distance((output.logits[0], output.boxes[0]), (expected["logits"], expected["boxes"])) < 1e-4


@pytest.mark.parametrize(("layers", "suffix"), [(1, "_1_layers"), (2, "_2_layers"), (None, "")])
def test_the_deployed_graph_at_each_depth(official, layers, suffix):
    model, images, expected = official("rtdetr_r18vd")
    output = Deployed(model, layers).graph(images[:1])
    assert (
        distance((output.logits[0], output.boxes[0]), (expected[f"logits{suffix}"], expected[f"boxes{suffix}"])) < 1e-4
    )


SETS = {
    "rtdetr_r18vd": ("_aux_0", "_aux_1", "", "_aux_2"),
    "dfine_s": ("_aux_0", "_aux_1", "", "_pre", "_enc_0"),
}


@pytest.fixture
def one_thread():
    """Threads change how batch norm rounds, which is enough to swap two near-tied queries in D-FINE's reference."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", SETS)
def test_losses_and_gradients(official, shared, one_thread, name):
    model, images, _ = official(name, seed=0)
    expected = json.loads((shared / f"reference/expected/{name}_train.json").read_text())
    targets = padded([(target["labels"], target["boxes"]) for target in expected["targets"]])
    model.train().head.denoising = 0
    terms = model.head.criterion(LossSettings(class_loss=Varifocal()))(model(images, targets), targets)
    theirs = {"cls": "vfl", "l1": "bbox"}
    found = {
        f"loss_{theirs.get(term, term)}{suffix}": value
        for term, values in terms.items()
        for suffix, value in zip(SETS[name], values.tolist())
    }
    assert found == pytest.approx(expected["terms"], rel=1e-4)
    sum(values.sum() for values in terms.values()).backward()
    [norms] = read_layout(
        "norms", {key: torch.tensor([value]) for key, value in expected["gradient_norms"].items()}, {}
    )
    pairs = [
        (model.rows[row.index].get_parameter(key), norm) for row in norms.rows for key, norm in row.tensors.items()
    ]
    assert len(pairs) == len(expected["gradient_norms"])
    # A lone scale's gradient is a sum that nearly cancels, so noise of 1e-7 in the image moves it by up to 15%. The
    # others move by up to 1%. Lone values are therefore compared together, as one vector.
    tensors = [(parameter.grad.norm(), norm) for parameter, norm in pairs if parameter.numel() > 1 and norm > 1e-3]
    errors = [abs(ours / theirs - 1).item() for ours, theirs in tensors]
    assert len(errors) > 250 and max(errors) < 0.03 and np.median(errors) < 1e-3
    lone = [(parameter.grad.norm().item(), norm.item()) for parameter, norm in pairs if parameter.numel() == 1]
    ours, theirs = np.reshape(lone, (-1, 2)).T
    assert np.linalg.norm(ours - theirs) <= 0.01 * np.linalg.norm(theirs)
