"""The operating point, pre-labels, suspects, notebooks and the exported predict.py."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms

import detr_yaml
from detr_yaml import DETR
from detr_yaml.data.dataset import load_dataset
from detr_yaml.data.formats.discovery import discover
from detr_yaml.inference.merging import are_duplicates
from tests.helpers import write

ONLY_THREE_LIBRARIES = """
import runpy, sys
sys.modules |= dict.fromkeys(["torch", "scipy", "PIL", "tifffile", "tqdm", "yaml", "detr_yaml"])
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.1, 0.5, 0.7]))
def test_duplicates_are_those_that_torchvision_drops(seed, iou):
    random = np.random.default_rng(seed)
    count = random.integers(0, 200)
    starts, sizes = random.uniform(0, 100, (count, 2)), np.exp(random.uniform(-1, 5, (count, 2)))
    corners, scores, groups = np.hstack([starts, starts + sizes]), random.random(count), random.integers(0, 3, count)
    kept = batched_nms(*map(torch.from_numpy, (corners, scores, groups)), iou)
    assert np.flatnonzero(~are_duplicates(corners, scores, groups, iou)).tolist() == sorted(kept.tolist())


def test_predict_works_where_training_found_the_best_f1(trained, cli):
    run, data = trained
    point = run.metrics["operating_point"]
    scored = DETR(run.best).val(data)
    assert scored["operating_point"] == point and point["f1"] > DETR(run.best).val(data, conf=0.25)["f1"]
    asked = DETR(run.best).val(data, conf=point["conf"], iou=point["iou"])
    assert asked["f1"] == pytest.approx(point["f1"]) and asked["map"] == scored["map"]

    source = data / "val/images"
    default, told = (
        DETR(run.best).predict(source, **given) for given in ({}, {key: point[key] for key in ("conf", "iou")})
    )
    assert [len(result) for result in default] == [len(result) for result in told]
    assert min(result.conf.min() for result in default if len(result)) >= point["conf"]
    assert f"keeping boxes at conf={point['conf']:g}" in cli("predict", run.best, f"source={source}").err


def test_val_finds_the_confidence_for_a_wanted_recall(trained, cli):
    run, data = trained
    scored = DETR(run.best).val(data, recall=0.6)
    assert scored["recall"] >= 0.6 > DETR(run.best).val(data, conf=scored["conf"] + 0.001)["recall"]
    first = scored["classes"][0]
    assert DETR(run.best).val(data, conf=first["conf"])["classes"][0]["recall"] >= 0.6
    assert "recall reaches 0.6" in cli("val", run.best, f"data={data}", "recall=0.6").out
    assert "give only one" in cli("val", run.best, f"data={data}", "recall=0.6", "conf=0.5", status=2).err


@pytest.mark.parametrize("kind", ["voc", "yolo", "coco"])
def test_prelabels_are_a_data_set_that_nothing_removes(kind, trained, cli):
    run, data = trained
    for _ in range(2):
        cli("predict", run.best, f"source={data / 'val'}", f"prelabel={kind}")
    cli("predict", run.best, f"source={data / 'val'}", f"prelabel={kind}", "exist_ok=true", status=2)
    dataset, results = load_dataset("", discover("runs/prelabels2")), DETR(run.best).predict(data / "val")
    (split,) = dataset.splits.values()
    assert not dataset.left_out and split.samples.counts().tolist() == list(map(len, results))
    expected = torch.cat([result.boxes.data for result in results]).numpy()
    assert np.abs(split.samples.boxes - expected[:, :4]).max() <= (1 if kind == "voc" else 0.02)
    assert [dataset.names[label] for label in split.samples.labels] == [
        results[0].names[int(c)] for c in expected[:, 5]
    ]
    assert Path(split.samples.paths[0]).read_bytes() == Path(results[0].path).read_bytes()
    doubts = [float(row["doubt"]) for row in csv.DictReader(Path("runs/prelabels/review.csv").read_text().splitlines())]
    assert len(doubts) == 24 and doubts == sorted(doubts, reverse=True) and doubts[0] > doubts[-1]
    assert detr_yaml.check([data, "runs/prelabels"])["images"] == 200 + 24 + 24


def test_check_ranks_spoiled_labels_first(trained, cli):
    run, data = trained
    shutil.copytree(data, "set")
    spoiled = {}
    for number, result in enumerate(
        sorted(DETR(run.best).predict("set/train/images"), key=lambda r: -sum(r.conf[:1]))[:6]
    ):
        file = Path(result.path.replace("images", "labels")).with_suffix(".txt")
        rows = np.loadtxt(file, ndmin=2)
        surest = np.abs(rows[:, 1:] - result.boxes.xywhn[0].numpy()).sum(1).argmin()
        spoiled[file.stem] = kind = ("wrong class", "missing box", "misplaced box")[number % 3]
        rows[surest, 0] = (rows[surest, 0] + (kind == "wrong class")) % 3
        rows[surest, 1] += (kind == "misplaced box") * 0.5 * rows[surest, 3] * np.sign(0.5 - rows[surest, 1])
        np.savetxt(file, np.delete(rows, surest, 0) if kind == "missing box" else rows, "%g")
    report = json.loads(cli("check", "data=set", f"model={run.best}", "--json").out)
    first = {Path(each["image"]).stem: each["kind"] for each in report["suspects"][:12] if each["split"] == "train"}
    assert spoiled.items() <= first.items() and Path(report["suspects_sheet"]).is_file()
    assert " may be " in cli("check", "data=set", f"model={run.best}").out


def test_check_names_the_images_of_a_scarce_class(shapes, cli):
    shutil.copytree(shapes, "set")
    write("set/data.yaml", "train: train/images\nval: val/images\nnames: [circle, square, triangle, star]")
    label = min(Path("set/train/labels").iterdir())
    label.write_text("3 0.5 0.5 0.2 0.2")
    printed = cli("check", "data=set").out
    assert f"star has only 1 box to learn from:\n  {Path('set/train/images').absolute() / label.stem}" in printed
    assert "no box in val, so AP says nothing of star" in printed
    assert "train,1,1 star" in Path("runs/check/images.csv").read_text()


def test_results_and_runs_show_themselves(trained):
    run, data = trained
    result = DETR(run.best).predict(min((data / "val/images").iterdir()), conf=0.1)[0]
    assert cv2.imdecode(np.frombuffer(result._repr_jpeg_(), np.uint8), 1).shape == result.orig_img.shape
    assert result.to_df()[["x1", "y1", "x2", "y2"]].to_numpy().tolist() == result.boxes.xyxy.tolist()
    assert json.loads(result.to_json()) == result.summary() != []
    assert run._repr_html_().count("<img") == 2 and f"{run.metrics['map']:.4f}" in run._repr_html_()


def test_the_exported_script_gives_predicts_boxes_without_torch(trained):
    run, data = trained
    stored = torch.load(run.best)
    stored["config"] |= {"tile": 128, "pixel_range": [1000.0, 3550.0]}
    torch.save(stored, "tiled.pt")
    exported = DETR("tiled.pt").export()

    scene = np.hstack([cv2.imread(str(path)) for path in sorted((data / "val/images").iterdir())[:1] * 3])
    cv2.imwrite("large.jpg", cv2.resize(scene, None, fx=2, fy=2))
    for name in ("deep.png", "deep.tif"):
        cv2.imwrite(name, 1000 + 10 * scene.astype(np.uint16))
    turn = Image.Exif()
    turn[0x0112] = 6
    Image.fromarray(scene).save("turned.png", exif=turn)
    images = ["large.jpg", "deep.png", "deep.tif", "turned.png"]

    command = [sys.executable, "-c", ONLY_THREE_LIBRARIES, exported.with_name("predict.py"), *images, "absent.jpg"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "error: absent.jpg" in done.stderr, done.stderr
    for line, result in zip(done.stdout.splitlines(), DETR(exported).predict(images), strict=True):
        boxes = json.loads(line)["boxes"]
        assert [box["name"] for box in boxes] == [entry["name"] for entry in result.summary()] != []
        assert np.abs([box["box"] for box in boxes] - result.boxes.xyxy.numpy()).max() < 0.01
    assert result.orig_shape == scene.shape[1::-1]
