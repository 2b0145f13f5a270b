"""Rectangles, tiles, deep images, other channels and chosen classes, from training to the exported file."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch

from detr_yaml import DETR, UserError
from detr_yaml.data.demo import write_demo
from detr_yaml.inference.tiling import Tiling
from detr_yaml.nn.rtdetr import _anchor_logits
from tests.helpers import ROOT, built, identical, randomised, stopped_and_resumed, tensors_of, write


def changed(change, **counts):
    """The demo set, with each image changed."""
    folder = write_demo(Path("set"), **({"train": 16, "val": 6} | counts))
    for file in list(folder.rglob("*.jpg")):
        image = change(cv2.imread(str(file))[..., ::-1])
        tifffile.imwrite(
            file.with_suffix(".tif"), image, photometric="minisblack", planarconfig="contig" if image.ndim > 2 else None
        )
        file.unlink()
    return folder


def in_a_fourth_channel(image):
    return np.dstack([np.random.default_rng(image.sum()).integers(256, size=image.shape, dtype=np.uint8), image.max(2)])


CASES = {
    "rect": (lambda image: cv2.resize(image, (360, 160)), {"rect": True, "multi_scale": True}, {"imgsz": (64, 144)}),
    "tile": (lambda image: image, {"tile": 112, "mosaic": 0.3, "iou_crop": 0.3}, {"tile": 112}),
    "deep": (lambda image: 40_000 + image.astype(np.uint16), {}, {}),
    "channels": (
        lambda image: np.dstack([image, image[..., :2] * np.float32(9)]),
        {"ch": 5, "degrees": 9, "mixup": 0.5},
        {"ch": 5},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_resuming_is_exact_and_the_export_scores_as_the_checkpoint(case, train, trained):
    change, options, expected = CASES[case]
    data, start = changed(change), trained[0].best
    whole = train(start, data=data, **options, plots=True)
    assert identical(tensors_of(whole.last), tensors_of(stopped_and_resumed(train, start, data=data, **options).last))

    detector = DETR(whole.best)
    metrics, exported = detector.val(data, amp=False), DETR(detector.export())
    assert exported.val(data, plots=False)["map"] == pytest.approx(metrics["map"], abs=1e-4)
    assert metrics["map"] == pytest.approx(whole.metrics["map"], abs=0.05)
    assert metrics["map50"] > 0.3
    found, own = (
        model.predict(data / "val/images/0000.tif", amp=False, save=True)[0] for model in (exported, detector)
    )
    torch.testing.assert_close(found.boxes.data, own.boxes.data, atol=0.01, rtol=0)
    assert {key: getattr(detector.model.preprocessing, key) for key in expected} == expected


def test_objects_in_a_fourth_channel_are_learnt(train, cli, tiny):
    data = changed(in_a_fourth_channel, train=160, val=16)
    assert "has 4 channels, and the model takes 3" in cli("train", tiny, f"data={data}", status=2).err
    assert train(data=data, ch=4, epochs=6, batch=8, single_cls=True, val_period=6).metrics["map50"] > 0.5


def test_the_range_can_be_overridden_and_an_old_checkpoint_keeps_its_own(train, tiny):
    data = changed(lambda image: 128 * image.max(2).astype(np.uint16))
    best, file = train(data=data, epochs=1).best, data / "val/images/0000.tif"
    brightest = [DETR(model, **how).predict(file, **options)[0].orig_img.max() for model, how, options in (
        (best, {}, {}), (tiny, {"pretrained": best}, {}), (best, {}, {"pixel_range": "0,131070"}), (ROOT / "tests/weights/format_1.pt", {}, {}),
    )]  # fmt: skip
    assert brightest[0] == brightest[1] > 200
    assert 50 < brightest[2] < 65 and brightest[3] == tifffile.imread(file).max() >> 8


def test_a_stem_is_carried_over_and_two_streams_share_a_backbone(tmp_path):
    detector = DETR("rtdetr-r18", imgsz=128, pretrained=False)
    randomised(detector.model)
    saved, images = detector.save("r18.pt"), torch.rand(1, 4, 128, 128)
    stems = [DETR(saved, ch=ch).model.rows[0] for ch in (4, 1)]
    torch.testing.assert_close(stems[0](images), detector.model.rows[0](images[:, :3]))
    torch.testing.assert_close(stems[1](images[:, :1]), detector.model.rows[0](images[:, [0, 0, 0]]))
    both = DETR("rtdetr-r18-rgb-ir", pretrained=saved)
    assert [row.row.module for row in both.report.rows if row.status == "new"] == ["Fusion"] * 3
    assert all(identical(both.model.rows[row].state_dict(), detector.model.rows[7].state_dict()) for row in (8, 17))


def test_anchors_are_squares_in_a_rectangle(tiny):
    wide = _anchor_logits(torch.zeros(()), ((4, 12), (2, 6))).sigmoid()
    torch.testing.assert_close(wide[:, 2] * 3, wide[:, 3])
    assert [tuple(shape.size) for shape in built(tiny, imgsz=(64, 160)).traces[3].outputs] == [(64, 4, 10)]
    with pytest.raises(UserError, match=r"imgsz=64,150 does not fit.*try imgsz=64,144 or 64,160"):
        built(tiny, imgsz=(64, 150))


def test_chosen_classes(train, trained):
    run, data = trained
    everything, some = (DETR(run.best).val(data, plots=False, **options) for options in ({}, {"classes": "triangle,0"}))
    assert [entry["name"] for entry in some["classes"]] == ["circle", "triangle"]
    assert some["classes"][1]["map"] == pytest.approx(everything["classes"][2]["map"], abs=0.02)
    as_one = DETR(run.best).val(data, single_cls=True, plots=False)
    assert as_one["classes"][0]["boxes"] == sum(entry["boxes"] for entry in everything["classes"])
    assert as_one["map50"] > 0.6
    with pytest.raises(UserError, match="the data has no class 'cirle'; did you mean circle"):
        train(classes="cirle")


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"classes": "0,2"}, ["circle", "C++"]),
        ({"classes": "0,2", "single_cls": True}, ["circle+C++"]),
        ({"single_cls": True}, ["object"]),
    ],
)
def test_a_checkpoint_and_its_export_are_scored_on_the_classes_that_were_trained(train, trained, options, names):
    data = Path(shutil.copytree(trained[1], "set"))
    write(data / "data.yaml", (data / "data.yaml").read_text().replace("triangle", "C++"))
    run = train(trained[0].best, data=data, epochs=2, batch=8, amp=False, **options)
    assert run.metrics["map50"] > 0.3
    detector = DETR(run.best)
    for model in (detector, DETR(detector.export(format="torch"))):
        metrics = model.val(data, amp=False, plots=False)
        assert [entry["name"] for entry in metrics["classes"]] == names
        assert metrics["map"] == pytest.approx(run.metrics["map"], abs=1e-3)


def test_tiles_keep_every_object(trained, capsys):
    run, data = trained
    image = np.tile(cv2.imread(str(data / "val/images/0000.jpg")), (14, 14, 1))
    detector = DETR(run.best)
    assert len(detector.predict(image, tile=160, conf=0.2)[0]) > 300
    assert len(detector.predict(image[:480, :480], tile=160, max_det=5)[0]) == 5
    assert "more than max_det=5" in capsys.readouterr().err


def test_a_doubtful_box_does_not_displace_a_confident_piece():
    tiling = Tiling(100)
    found = [np.array([[60, 10, 150, 90, 0.01, 0]]), np.array([[70, 20, 100, 40, 0.9, 0]]), np.zeros((0, 6))]
    assert tiling.merge(found, tiling.regions(180, 100))[:, 4].tolist() == [0.9, 0.01]


def test_what_a_model_file_says_of_its_images_outranks_its_weights(trained, tiny):
    model = write("m.yaml", f"extends: {tiny}\ntile: 128\npixel_range: [0, 100]\nimgsz: [64, 96]")
    spec = DETR(model, pretrained=trained[0].best).model.spec
    assert (spec.preprocessing.tile, spec.preprocessing.pixel_range, spec.preprocessing.imgsz) == (
        128,
        (0, 100),
        (64, 96),
    )
    with pytest.raises(UserError, match="the network sees squares"):
        DETR(trained[0].best).val(trained[1], tile=96, rect=True)


def test_a_tiled_model_is_timed_on_all_tiles_of_an_image(train, shapes, cli, monkeypatch):
    runs = [train(epochs=1), train(epochs=1, tile=64)]
    monkeypatch.setattr("detr_yaml.inference.timing.time_in_turn", lambda calls: [[count(call)] for call in calls])

    def count(call):
        return sum(map(len, call())) / 2  # it gives two tensors for each batch of crops

    result = json.loads(cli("compare", *(run.folder for run in runs), "--json").out)
    size = cv2.imread(str(shapes / "val/images/0000.jpg")).shape[1::-1]
    assert [variant["latency_ms"] for variant in result["variants"]] == [1, len(Tiling(64).regions(*size))]
    assert result["settings"]["tile"] == [None, 64]
    assert (
        "for all tiles (tile=64)"
        in cli("benchmark", runs[1].best, "runtimes=pytorch", "layers=1", f"data={shapes}").out
    )
