import os
from pathlib import Path

import pytest
import torch

from detr_yaml import DETR, UserError
from detr_yaml.graph.model import TrainedOn
from detr_yaml.options.commands import ModelOptions
from detr_yaml.weights.checkpoint import checkpoint_of, save_checkpoint
from detr_yaml.weights.source import ModelSource
from tests.helpers import ROOT, TINY, built, built_from, identical, random_targets, randomised, write


def saved(graph, name="saved.pt", names=None):
    graph.trained_on = TrainedOn(names)
    save_checkpoint(checkpoint_of(graph), Path(name))
    return name


def numbered(graph):
    """The state dict as Ultralytics and its forks lay it out."""
    state = {key.replace("rows.", "model.", 1): value for key, value in graph.state_dict().items()}
    head = f"model.{len(graph.rows) - 1}."
    state[head + "denoising_class_embed.weight"] = state[head + "denoising_class_embed.weight"][:-1]
    return {key.replace(head + "layers.", head + "decoder.layers."): value for key, value in state.items()}


@pytest.fixture(scope="module")
def r18(tmp_path_factory):
    graph, folder = randomised(built("rtdetr-r18", imgsz=128)), tmp_path_factory.mktemp("r18")
    torch.save(numbered(graph), folder / "numbered.pt")
    return graph, {"ours": saved(graph, folder / "ours.pt"), "numbered": folder / "numbered.pt"}


def shifted(after, by):
    return {row: row + by * (row > after) for row in range(26)}


EDITS = {
    "insertion": ("insert_after: {7: [-1, 1, CBAM, []]}", shifted(7, 1)),
    "twin": ("insert_after: {10: [-1, 1, Conv, [256, 1, 1]]}", shifted(10, 1)),
    "twin fusion": ("insert_after: {19: [[[-1, -1], 1, Concat, [1]], [-1, 3, RepC3, [256, 0.5]]]}", shifted(19, 2)),
    "swapped AIFI": ("replace: {9: [-1, 1, C2PSA, [256]]}", {row: row for row in range(26) if row != 9}),
    "one fusion": ("replace: {22: [-1, 3, C2f, [256]]}", {row: row for row in range(26) if row != 22}),
    "removal": ("remove: [9]", {old: new for old, new in shifted(9, -1).items() if old != 9}),
    "P2": ((ROOT / "cfg/rtdetr-r18-p2.yaml").read_text().partition("extends: rtdetr-r18.yaml")[2], shifted(19, 8)),
}


@pytest.mark.parametrize("layout", ["ours", "numbered"])
@pytest.mark.parametrize("edit", EDITS)
def test_every_unchanged_row_keeps_its_weights(r18, edit, layout):
    """The edit is flattened first, as if typed into a copy of the file, so nothing marks the new rows."""
    (old, files), (text, places) = r18, EDITS[edit]
    flat = write(
        "flat.yaml",
        ModelSource.open(write("m.yaml", f"extends: rtdetr-r18.yaml\n{text}"), ModelOptions()).spec.to_yaml(),
    )
    new = DETR(flat, imgsz=128, pretrained=files[layout]).model
    assert [
        row for row, place in places.items() if not identical(old.rows[row].state_dict(), new.rows[place].state_dict())
    ] == []
    assert torch.equal(new.head.layers[2].linear1.weight, old.head.layers[2].linear1.weight)


def test_the_decoder_keeps_its_levels_when_one_is_added(r18):
    old, files = r18
    detector = DETR("rtdetr-r18-p2", imgsz=128, pretrained=files["ours"])
    new = detector.model.head
    assert all(identical(old.head.input_proj[i].state_dict(), new.input_proj[i + 1].state_dict()) for i in range(3))
    offsets = [head.layers[0].cross_attn.sampling_offsets.weight.view(8, -1, 8 * 256) for head in (old.head, new)]
    assert torch.equal(offsets[0], offsets[1][:, 1:])
    statuses = {report.row.index: report.status for report in detector.report.rows}
    assert [statuses[row] for row in (19, 20, 28, 34)] == ["loaded", "new", "moved", "partial"]


@pytest.mark.parametrize(
    ("edit", "sources"),
    [
        ("26: [[19, 1, nn.Upsample, [None, 2]], [[-1, 19, 22], 1, RTDETRDecoder, [nc, {layers: 3}]]]", [None, 0, 1]),
        ("26: [[25, 22, 19], 1, RTDETRDecoder, [nc, {layers: 3}]]", [2, 1, 0]),
        ("3: [-1, 1, nn.MaxPool2d, [3, 1, 1]]", [0, 1, 2]),
    ],
    ids=["P2 for P5", "reversed", "every stride halved"],
)
def test_as_many_levels_at_other_strides_keep_their_projections(r18, edit, sources):
    old, files = r18
    model = write("m.yaml", f"extends: rtdetr-r18.yaml\nreplace: {{{edit}}}")
    stored = [projection.state_dict() for projection in old.head.input_proj]
    found = [
        next((level for level, each in enumerate(stored) if identical(each, projection.state_dict())), None)
        for projection in DETR(model, imgsz=128, pretrained=files["ours"]).model.head.input_proj
    ]
    assert found == sources


@pytest.mark.parametrize("head", ["RTDETRDecoder", "DFINEDecoder", "RFDETRDecoder"])
def test_proposals_keep_their_size_when_a_level_is_put_in_front(head):
    rows = "backbone: [[-1, 1, Conv, [32, 4, 4, 0]], [-1, 1, Conv, [32, 3, 2]], [-1, 1, Conv, [32, 3, 2]]]"
    model = f"nc: 3\nimgsz: 64\n{rows}\nhead: [[LEVELS, 1, {head}, [nc, {{hidden: 32, queries: 336, layers: 1}}]]]"
    weights = saved(built_from(model.replace("LEVELS", "[1, 2]").replace("336", "80")))
    edited = DETR(write("m.yaml", model.replace("LEVELS", "[0, 1, 2]")), pretrained=weights).model.train()
    edited.head.denoising = 0
    proposals = edited(torch.rand(1, 3, 64, 64), random_targets([1])).layers.boxes[-1, 0]
    sides, counts = proposals[:, 2].detach().round(decimals=3).unique(return_counts=True)
    assert counts.tolist() == [16**2, 8**2, 4**2]
    assert sides[1:].tolist() == pytest.approx([0.05, 0.1], rel=0.07)


@pytest.mark.parametrize(
    "edit",
    [
        "insert_after: {5: [-1, 1, nn.Identity, []]}",
        f"imports: ['{ROOT}/models/local_aifi.py']\nswap: {{AIFI: LocalAIFI}}",
    ],
)
@torch.no_grad()
def test_an_edit_that_changes_nothing_gives_the_same_outputs(r18, edit):
    (old, files), images = r18, torch.rand(1, 3, 128, 128)
    new = DETR(write("m.yaml", f"extends: rtdetr-r18.yaml\n{edit}"), imgsz=128).load(files["ours"]).model
    assert all(map(torch.equal, old(images), new(images)))


def test_rows_that_change_places():
    text = "imgsz: 32\nbackbone:\n  - [-1, 1, Conv, [8]]\n  - [0, 1, Conv, [%d]]\n  - [0, 1, Conv, [%d]]\n  - [[1, 2], 1, Concat, []]\n"
    old = randomised(built_from(text % (16, 24)))
    assert DETR(write("new.yaml", text % (24, 16)), pretrained=saved(old)).report.complete


def test_the_backbone_alone(r18):
    report = DETR("rtdetr-r18", imgsz=128).load(r18[1]["ours"], backbone_only=True).report
    assert {(row.row.section, row.status) for row in report.rows} == {("backbone", "loaded"), ("head", "new")}


def test_an_official_imagenet_backbone(r18):
    state = {f"conv1.conv1_{i + 1}.{k}": v for i in range(3) for k, v in r18[0].rows[i].state_dict().items()}
    state |= {f"res_layers.{i}.{k}": v for i in range(4) for k, v in r18[0].rows[i + 4].state_dict().items()}
    torch.save(state, "vd.pth")
    assert identical(
        DETR("rtdetr-r18", imgsz=128, pretrained="vd.pth").model.rows[:8].state_dict(), r18[0].rows[:8].state_dict()
    )


def test_classes_are_carried_by_name(tiny):
    old = randomised(built(tiny))
    source = ModelSource.open(saved(old, names=["cat", "motorbike", "dog"]), ModelOptions())
    new, report = source.build(TrainedOn(["Dog", "yak", "motorcycle", "emu"]))
    for key in ("enc_score_head.weight", "dec_score_head.1.bias", "denoising_class_embed.weight"):
        assert torch.equal(new.head.get_parameter(key)[[0, 2]], old.head.get_parameter(key)[[2, 1]])
    assert new.head.dec_score_head[1].bias[[1, 3]].tolist() == pytest.approx([-4.595] * 2, abs=1e-3)
    assert "2 of 4 classes are new" in str(report)


def test_batch_norm_eps_comes_with_a_state_dict_and_stays_in_our_checkpoints(tiny):
    torch.save(numbered(built(tiny)), "theirs.pt")
    detector = DETR(tiny).load("theirs.pt")
    norms = [
        module for module in DETR(saved(detector.model)).model.modules() if isinstance(module, torch.nn.BatchNorm2d)
    ]
    assert detector.report.complete
    assert {norm.eps for norm in norms} == {1e-3}


def test_a_forks_timm_row_was_trained_on_raw_images():
    text = "imgsz: 64\nbackbone: [[-1, 1, resnet10t, []]]\nhead: [[4, 1, Conv, [8]]]"
    state = built_from(text).state_dict()
    torch.save(
        {k.replace("rows.", "model.").replace("0.m.", "0."): v for k, v in state.items() if "input_" not in k},
        "fork.pt",
    )
    row = DETR("model.yaml", pretrained="fork.pt").model.rows[0]
    assert torch.equal(row.m.conv1[0].weight, state["rows.0.m.conv1.0.weight"])
    assert row.input_mean.abs().sum() == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"encoder.weight": torch.zeros(3, 3)}, "nothing in bad.pt fits"),
        ([1, 2], "no state dict"),
        ({"format": "detr-yaml", "format_version": 99}, "upgrade"),
    ],
)
def test_a_file_that_fits_nothing(tiny, content, message):
    torch.save(content, "bad.pt")
    with pytest.raises(UserError, match=message):
        DETR(tiny).load("bad.pt")


@pytest.mark.parametrize("keep", [0, 5, 2000])
def test_a_file_cut_short(tiny, keep):
    path = saved(built(tiny), Path("cut.pt"))
    with pytest.raises(UserError, match="not a weights file"):
        DETR(write(path, path.read_bytes()[:keep]))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_with_code_is_refused(tiny, tmp_path):
    torch.save({"model": Payload()}, "theirs.pt")
    with pytest.raises(UserError, match=r"(?s)holds code.*state_dict\(\)"):
        DETR(tiny).load("theirs.pt")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_asks_for_its_drop_in_and_never_imports_it(tmp_path):
    write("mine.py", "import os, torch\nos.makedirs('imported', exist_ok=True)\nclass Mine(torch.nn.ReLU): pass")
    checkpoint = checkpoint_of(built_from("imports: [mine.py]\n" + TINY.replace("AIFI, [64, 4]", "Mine, []")))
    (tmp_path / "imported").rmdir()
    checkpoint["config"]["imports"] = [str(write("other.py", (tmp_path / "mine.py").read_text()).absolute())]
    torch.save(checkpoint, "saved.pt")
    with pytest.raises(UserError, match=r"needs the drop-in module Mine.*imports=PATH/TO/mine.py"):
        DETR("saved.pt")
    assert DETR("saved.pt", imports=["mine.py"]).report.complete
    assert not (tmp_path / "imported").exists()


def test_weights_that_cannot_be_downloaded_stop_the_run(cli, shapes, monkeypatch, tmp_path):
    def refuse(*arguments):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    message = cli("train", "rtdetr-r18", f"data={shapes}", status=2).err
    assert all(part in message for part in ("PekingU/rtdetr_r18vd", "pretrained=PATH", "pretrained=false"))
    assert not (tmp_path / "runs").exists()


def test_a_row_asks_for_its_librarys_weights_only_when_training_needs_them(shapes, tiny, monkeypatch):
    fetched = []
    monkeypatch.setattr("detr_yaml.nn.backbones.Timm.fetch_pretrained", lambda row: fetched.append(row.name))
    model = write(
        "m.yaml", f"extends: {tiny}\npretrained: {saved(built(tiny))}\nbackbone: [[-1, 1, resnet10t, [True]]]"
    )
    settings = {"data": shapes, "epochs": 1, "fraction": 0.2, "plots": False}
    DETR(model).train(pretrained=False, **settings)
    assert not fetched
    DETR(model).train(**settings)
    assert fetched == ["resnet10t"]
    DETR(model).train(pretrained="saved.pt", **settings)  # a path that lacks the backbone
    assert fetched == ["resnet10t"] * 2


def test_our_own_checkpoints_do_not_go_through_the_aligner(trained, monkeypatch):
    monkeypatch.setattr("detr_yaml.weights.alignment.align", None)
    assert DETR(trained[0].best).report.complete


@torch.no_grad()
def test_format_1_opens_whole():
    """The file was written by release 0.1.0, and must never be written again."""
    path = Path(__file__).with_name("format_1.pt")
    detector, expected = DETR(path), torch.load(path)["example"]
    assert detector.names == {0: "circle", 1: "square", 2: "triangle"}
    torch.testing.assert_close(tuple(detector.model(expected["images"] / 255)), expected["output"], atol=1e-4, rtol=0)
