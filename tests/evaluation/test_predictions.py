"""Other tools' predictions, and the kinds of error."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detr_yaml
from detr_yaml import DETR, UserError
from detr_yaml.data.table import Samples
from detr_yaml.evaluation.error_analysis import KINDS, Errors
from detr_yaml.evaluation.metrics import STATS, Detections, score
from detr_yaml.report.pictures import draw_boxes
from tests.evaluation.test_metrics import corners_of
from tests.helpers import write, write_coco, write_image

IDS = (3, 7, 20)


@pytest.fixture
def scene():
    """A COCO set whose ids are not its files' stems, and noisy predictions in those ids."""
    random, truth, results = np.random.default_rng(0), [], []
    for image in range(12):
        write_image(f"set/val/{100 + image:05}.jpg")
        for _ in range(8):
            box, category = [*random.uniform(0, 25, 2), *random.uniform(5, 35, 2)], IDS[random.integers(3)]
            truth.append((image, category, box, {"area": box[2] * box[3], "iscrowd": int(random.random() < 0.1)}))
            for _ in range(3):
                guess = category if random.random() < 0.8 else IDS[random.integers(3)]
                bbox, confidence = abs(box + random.normal(0, 2, 4)).tolist(), round(random.random(), 2)
                results.append({"image_id": image, "category_id": guess, "bbox": bbox, "score": confidence})
    images = [(image, f"{100 + image:05}.jpg") for image in range(12)]
    write_coco("set/val/annotations.json", images, truth, zip(IDS, "abc"))
    return [results[place] for place in random.permutation(len(results))]


def scored(results, **options):
    return detr_yaml.val(write("yolo/predictions.json", json.dumps(results)), "set", plots=False, **options)


def test_foreign_predictions_score_as_in_pycocotools(scene):
    metrics, truth = scored(scene), COCO("set/val/annotations.json")
    evaluation = COCOeval(truth, truth.loadRes("yolo/predictions.json"), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    np.testing.assert_allclose([metrics[key] for key in STATS], evaluation.stats, atol=1e-6)
    assert metrics.box.map == metrics["map"] == pytest.approx(metrics.box.maps.mean())


def test_other_ways_of_numbering_give_the_same_score(scene, capsys):
    def renumbered(order, first, **extra):
        return [
            entry
            | {"image_id": 100 + entry["image_id"], "category_id": order.index(entry["category_id"]) + first}
            | ({"file_name": f"{100 + entry['image_id']:05}.jpg"} if extra else {})
            for entry in scene
        ]

    expected = scored(scene)["map"]
    assert scored(renumbered(IDS, 1, named=True))["map"] == scored(renumbered(IDS, 0))["map"] == expected
    assert scored(renumbered(IDS[::-1], 1, named=True), names="c,b,a")["map"] == expected
    assert "lies on" not in capsys.readouterr().err
    ambiguous = [entry for entry in renumbered(IDS, 0) if entry["category_id"]]
    with pytest.raises(UserError, match="category_ids=from1 or category_ids=from0"):
        scored(ambiguous)
    classes = scored(ambiguous, category_ids="from0")["classes"]
    assert classes == scored([entry for entry in scene if entry["category_id"] != IDS[0]])["classes"]
    assert [min(entry[key] for key in ("map", "precision", "recall")) > 0.1 for entry in classes] == [False, True, True]


def test_classes_in_another_order_are_noticed(scene, capsys):
    truth = json.loads(Path("set/val/annotations.json").read_text())["annotations"]
    scored([entry | {"score": 1, "category_id": IDS[IDS.index(entry["category_id"]) - 1]} for entry in truth])
    assert "nearly every prediction of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": "elsewhere"}, "not in the val split"),
        ({"category_id": 99}, "category_id 99"),
        ({"bbox": [1, 2]}, "a bbox as"),
        ({"score": float("nan")}, "not a finite number"),
    ],
)
def test_bad_predictions(scene, change, message):
    with pytest.raises(UserError, match=message):
        scored([*scene, scene[0] | change])


def test_no_predictions_score_nothing(scene):
    metrics = detr_yaml.val(write("none.json", "[]"), "set")
    assert (metrics["map"], metrics["errors"]["missed"]["map50_lost"]) == (0, 1)


def test_our_own_files_score_as_the_model_does(trained, cli):
    run, data = trained
    metrics = DETR(run.best).val(data)
    assert detr_yaml.val(metrics.save_dir / "predictions.json", data, plots=False)["map"] == metrics.box.map
    cli("predict", run.best, f"source={data / 'val/images'}", "conf=0", "save=false", "--save_json")
    assert detr_yaml.val("runs/predict/predictions.json", data)["map"] == pytest.approx(metrics["map"], abs=0.03)
    lines = list(csv.DictReader((metrics.save_dir / "images.csv").read_text().splitlines()))
    wrong = [sum(int(line[kind]) for kind in KINDS) for line in lines]
    assert (len(lines), wrong) == (24, sorted(wrong, reverse=True))
    assert wrong[0] > wrong[-1]
    pictures = ("val_worst.jpg", "F1_curve.png", "confusion_matrix_normalized.png")
    assert all((metrics.save_dir / name).is_file() for name in pictures)


FIRST, SECOND, OTHER = [0, 0, 10, 10], [20, 0, 10, 10], [40, 0, 10, 10]
HALF = 51 / 101  # the AP of finding one box of two


@pytest.mark.parametrize(
    ("kind", "detections", "lost"),
    [
        ("class", [(0, FIRST), (1, OTHER), (1, SECOND)], (1 - HALF) / 2),
        ("position", [(0, FIRST), (0, [26, 0, 10, 10]), (1, OTHER)], (1 - HALF) / 2),
        ("duplicate", [(0, FIRST), (0, [1, 0, 10, 10]), (0, SECOND), (1, OTHER)], (1 - HALF) / 3 / 2),
        ("background", [(1, [70, 0, 10, 10]), (0, FIRST), (0, SECOND), (1, OTHER)], 0.5 / 2),
        ("missed", [(0, FIRST), (1, OTHER)], (1 - HALF) / 2),
    ],
)
def test_each_kind_of_error_on_its_own(kind, detections, lost):
    corners = np.array([FIRST, SECOND, OTHER, [0, 50, 50, 50]], float)
    corners[:, 2:] += corners[:, :2]
    labels, crowd = np.array([0, 0, 1, 0]), np.array([False, False, False, True])
    truth = Samples(["a"], [0], np.array([[100, 100]]), np.zeros(4, int), labels, corners, crowd, np.full(4, 100.0))
    classes, boxes = zip((0, [5, 55, 10, 10]), *detections)  # one in the crowd is no error
    found = Detections(
        np.zeros(len(boxes), int),
        np.array(classes),
        np.linspace(0.9, 0.5, len(boxes)),
        corners_of(np.array(boxes, float)),
    )
    scores = score(truth, found, 2)
    summary = Errors.of(truth, scores.matching).summary(0.1)
    assert summary.pop(kind) == {"map50_lost": pytest.approx(lost), "count": 1}
    assert scores.stats["map50"] == pytest.approx(1 - lost)
    assert all(other == {"map50_lost": 0, "count": 0} for other in summary.values())


def test_captions_hide_no_tiny_object():
    corners = np.array([[x, y, x + 8, y + 8] for x in range(100, 200, 20) for y in range(100, 180, 14)], float)
    bare, captioned = (
        draw_boxes(np.zeros((400, 400, 3), np.uint8), corners, np.zeros(len(corners)), captions)
        for captions in ([], ["person 0.90"] * len(corners))
    )
    assert (bare != captioned).any()
    assert all(
        (bare == captioned)[top + 2 : bottom - 1, left + 2 : right - 1].all()
        for left, top, right, bottom in corners.astype(int)
    )


def test_a_file_of_corners_or_for_half_of_the_images_is_said_to_be(scene, capsys):
    scored(scene)
    assert "no prediction for" not in capsys.readouterr().err
    scored([entry for entry in scene if entry["image_id"] < 6])
    assert "no prediction for 6 of the 12 labelled images" in capsys.readouterr().err
    for entry in scene:
        entry["bbox"][2:] = np.add(entry["bbox"][:2], entry["bbox"][2:]).clip(0, (80, 60)).tolist()
    with pytest.raises(UserError, match="look like two corners"):
        scored(scene)


@pytest.mark.parametrize("options", [{}, {"single_cls": True}, {"classes": "0,2"}], ids=str)
def test_our_file_for_a_hold_out_or_for_chosen_classes_scores_as_the_model_does(options, trained, train):
    data = trained[1] / "train"
    run = train(trained[0].best, data=data, epochs=1, **options)
    metrics = DETR(run.best).val(data, plots=False)
    again = detr_yaml.val(metrics.save_dir / "predictions.json", data, plots=False)
    assert (again["map"], again["images"]) == (metrics["map"], metrics["images"])
    assert metrics["images"] < 200 and metrics["map"] > 0.1
