"""`DETR.model`, edited by hand."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from detr_yaml import DETR, UserError, compare
from detr_yaml.inference.deploy import Deployed
from tests.helpers import TINY, built, identical, randomised, tensors_of, write


@pytest.fixture
def detector(trained):
    return DETR(trained[0].best)


@pytest.fixture
def ap(trained):
    return lambda detector: detector.val(data=trained[1], plots=False, save_json=False, amp=False)["map50"]


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


@pytest.mark.parametrize(
    "edit",
    [
        lambda conv: prune.l1_unstructured(conv, "weight", 0.9),
        lambda conv: conv.weight.data.mul_(conv.weight.abs() > conv.weight.abs().quantile(0.9)),
        lambda conv: conv.register_forward_hook(lambda module, inputs, output: output * 0.1),
        lambda conv: nn.utils.parametrize.register_parametrization(conv, "weight", nn.Hardshrink(0.2)),
    ],
    ids=["prune", "data", "hook", "parametrize"],
)
def test_the_edited_model_is_the_one_scored(detector, ap, edit):
    model = detector.model
    assert ap(detector) > 0.5
    for conv in convolutions(model):
        edit(conv)
    assert ap(detector) < 0.2


def test_a_pruned_model_is_saved_and_exported_pruned_but_not_trained(detector, ap, train):
    for conv in convolutions(detector.model):
        prune.l1_unstructured(conv, "weight", 0.3)
    saved = DETR(detector.save("pruned/model.pt"))
    assert (saved.model.rows[1].conv.weight == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert ap(saved) == ap(detector) == pytest.approx(ap(DETR(detector.export(format="torch"))), abs=1e-3)
    with pytest.raises(UserError, match=r"rows\.0\.conv is pruned"):
        train(detector)


def test_an_untouched_model_is_deployed_once(detector, monkeypatch):
    with mock.patch("detr_yaml.inference.runner.Deployed", wraps=Deployed) as deploying:
        for _ in range(3):
            detector.predict(torch.rand(3, 50, 50))
    assert deploying.call_count == 1


@pytest.fixture
def with_default(tiny, trained):
    """A model file with default weights, whose classes are not the file's."""
    return write("default.yaml", f"extends: {tiny}\nnc: 80\npretrained: {trained[0].best}")


def test_the_first_read_fetches_the_default_weights_and_edits_go_on_top(with_default, trained, train, ap):
    detector, expected = DETR(with_default), tensors_of(trained[0].best)
    model = detector.model
    assert identical(model.state_dict(), DETR(trained[0].best).model.state_dict())
    assert (detector.names[0], ap(detector)) == ("circle", ap(DETR(trained[0].best)))
    model.rows[4].fc1.bias.data[3] = expected["4.fc1.bias"][3] = 7
    found = tensors_of(train(detector, lr0=0, epochs=1).last)
    assert all(
        torch.equal(found[key], expected[key]) for key in expected if "running" not in key and "tracked" not in key
    )
    assert model is detector.model
    assert torch.equal(model.rows[4].fc1.bias, expected["4.fc1.bias"])


def test_nothing_is_fetched_before_it_is_needed(tiny):
    detector = DETR(write("m.yaml", f"extends: {tiny}\npretrained: nobody/nothing"))
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError("offline")) as download:
        assert (detector.info()["parameters"] > 0, len(detector.names), download.call_count) == (True, 3, 0)
        with pytest.raises(UserError, match="pretrained=false"):
            _ = detector.model
        assert DETR("m.yaml", pretrained=False).model.head.nc == 3


def test_a_model_that_the_user_has_filled_can_detect(tiny, trained, ap):
    detector = DETR(tiny)
    detector.model.load_state_dict(DETR(trained[0].best).model.state_dict())
    assert ap(detector) == ap(DETR(trained[0].best)) > 0.5


def test_values_that_only_change_places_are_an_edit(detector, train):
    first, second = (layer.linear1.weight for layer in detector.model.head.layers)
    first.data, second.data = second.data, first.data
    expected = first.detach().clone()
    assert torch.equal(tensors_of(train(detector, lr0=0, epochs=1).last)["8.layers.0.linear1.weight"], expected)


def test_looking_at_the_model_changes_no_run(tiny, train):
    looked_at = DETR(tiny)
    assert looked_at.model.head.nc == 3
    assert identical(tensors_of(train(looked_at, epochs=1).last), tensors_of(train(epochs=1).last))


def test_requires_grad_is_honoured(detector, train):
    model = detector.model
    model.rows[7].requires_grad_(False)
    model.head.layers[0].linear1.weight.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for _ in range(2):
        train(detector, epochs=1)
    same = {name for name, tensor in model.state_dict().items() if torch.equal(tensor, before[name])}
    assert {name for name in before if name.startswith("rows.7.")} | {"rows.8.layers.0.linear1.weight"} <= same
    assert "rows.8.layers.0.linear2.weight" not in same


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda model: model.rows.__setitem__(4, nn.Identity()), r"rows\.4 "),
        (lambda model: setattr(model.rows[1], "bn", nn.GroupNorm(4, 32)), r"rows\.1\.bn "),
        (lambda model: setattr(model.rows[1].conv, "padding_mode", "circular"), r"rows\.1\.conv "),
    ],
    ids=["row", "norm", "setting"],
)
@torch.no_grad()
def test_a_replaced_module_is_run_but_refused_where_a_checkpoint_would_lose_it(detector, train, edit, named):
    edit(detector.model)
    image = torch.randint(256, (3, 96, 96), dtype=torch.uint8)
    expected = detector.model(image[None] / 255).logits.sigmoid().amax(2)[0].sort(descending=True).values
    torch.testing.assert_close(detector.predict(image, conf=0, amp=False)[0].conf, expected, atol=1e-4, rtol=0)
    for call in (lambda: train(detector), lambda: detector.save("model.pt")):
        with pytest.raises(UserError, match=named + "was replaced"):
            call()


@pytest.mark.parametrize("model", ["tiny", "rtdetr-timm-resnet18", "detr-r50"])
def test_its_own_state_dict_loads_and_so_does_what_it_saves(tiny, model):
    model = tiny if model == "tiny" else model
    state = randomised(built(model, imgsz=128, nc=5)).state_dict()
    torch.save(state, "state.pt")
    for weights in (state, "state.pt"):
        detector = DETR(model, imgsz=128).load(weights)
        assert identical(detector.model.state_dict(), state)
    assert identical(DETR(detector.save("saved.pt")).model.state_dict(), state)


def test_loading_its_own_state_dict_keeps_the_class_names(detector):
    assert detector.load(detector.model.state_dict()).names[2] == "triangle"


def test_declining_weights_never_discards_an_edit(tiny, with_default, train):
    without, loaded = DETR(tiny), DETR(with_default)
    for detector in (without, loaded):
        detector.model.rows[4].fc1.bias.data[3] = 7
    assert tensors_of(train(without, pretrained=False, lr0=0, epochs=1).last)["4.fc1.bias"][3] == 7
    with pytest.raises(UserError, match="would discard the edits"):
        train(loaded, pretrained=False)


def test_the_start_given_in_python_is_recorded_and_outranks_a_recipe(tiny, trained, train):
    recipe = train(pretrained=False, epochs=1).folder / "args.yaml"
    start = trained[0].best
    runs = [train(DETR(tiny).load(start, backbone_only=only), cfg=recipe, epochs=1) for only in (False, True)]
    assert runs[0].metrics["map50"] > 0.3
    assert compare(*(run.folder for run in runs))["settings"] == {"backbone_only": [False, True]}
    assert identical(tensors_of(train(cfg=runs[1].folder / "args.yaml", epochs=1).last), tensors_of(runs[1].last))
    with pytest.raises(UserError, match="swap decides what the model is"):
        train(cfg=write("swap.yaml", "swap: ['RepC3:C2f']"))


def test_a_loaded_state_dict_is_a_copy(tiny, detector, train):
    other, expected = DETR(tiny).load(detector.model.state_dict()), detector.model.rows[0].conv.weight.clone()
    detector.model.rows[0].conv.weight.data.zero_()
    assert torch.equal(tensors_of(train(other, freeze=1, epochs=1).last)["0.conv.weight"], expected)


def test_an_untrained_state_dict_is_not_taken_for_a_detectors(tiny, train, capsys):
    train(DETR(tiny).load(built(tiny).state_dict()), epochs=1)
    assert "a trained detector" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "edit",
    [
        lambda row: setattr(row, "gain", 0.0),
        lambda row: row.a.weight.register_hook(lambda gradient: gradient * 0),
        lambda row: setattr(row.b, "weight", row.a.weight),
    ],
    ids=["a drop-in's setting", "a gradient hook", "tied weights"],
)
def test_other_edits_that_training_would_lose_are_refused(train, edit):
    write(
        "mine.py",
        "from torch import nn\nclass Mine(nn.Sequential):\n    def __init__(self, c1):\n        super().__init__()\n        self.gain, self.a, self.b = 1.0, nn.Conv2d(c1, c1, 1), nn.Conv2d(c1, c1, 1)",
    )
    detector = DETR(write("m.yaml", "imports: [mine.py]\n" + TINY.replace("AIFI, [64, 4]", "Mine, []")))
    edit(detector.model.rows[4])
    with pytest.raises(UserError, match=r"rows\.4\S* was replaced, changed or hooked"):
        train(detector)


def test_save_does_not_overwrite_a_model_file(detector):
    with pytest.raises(UserError, match=r"ends in \.pt"):
        detector.save("model.yaml")
