import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detr_yaml.data.table import Samples
from detr_yaml.evaluation.loss import validation_loss
from detr_yaml.evaluation.metrics import Detections, confusion, score
from tests.helpers import write_coco, write_image


def corners_of(xywh):
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def truth_of(owners, labels, xywh, ids, crowd=None, areas=None):
    corners, count = corners_of(xywh), len(owners)
    crowd, areas = (
        np.zeros(count, bool) if crowd is None else crowd,
        xywh[:, 2] * xywh[:, 3] if areas is None else areas,
    )
    return Samples([""] * len(ids), ids, np.full((len(ids), 2), 999), owners, labels, corners, crowd, areas)


def pycocotools_stats(document, results):
    truth = COCO()
    truth.dataset = {"info": {}, **document}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats


@pytest.mark.parametrize("seed", range(8))
def test_the_twelve_figures_equal_pycocotools(seed, monkeypatch):
    """Coarse coordinates and scores make ties; there are crowds, empty images, and over 100 detections of a class."""
    if seed % 2:  # in blocks, as a crowded image is
        monkeypatch.setattr("detr_yaml.evaluation.metrics._MOST_PAIRS", 100)
    random = np.random.default_rng(seed)
    ids, owners = random.permutation(50)[:8].tolist(), np.sort(random.integers(7, size=90))
    xywh = np.hstack([random.integers(0, 6, (90, 2)) * 8, random.choice([16, 24, 32, 40, 96, 120], (90, 2))]).astype(
        float
    )
    areas = xywh[:, 2] * xywh[:, 3] * random.choice([1, 0.6], 90)
    truth = truth_of(owners, random.integers(3, size=90), xywh, ids, random.random(90) < 0.1, areas)
    copied = np.sort(random.integers(90, size=2500))
    labels = np.where(random.random(2500) < 0.8, truth.labels[copied], random.integers(4, size=2500))
    images = np.where(np.arange(2500) > 2480, 7, owners[copied])
    found = Detections(
        images, labels, random.random(2500).round(2), xywh[copied] + random.integers(-2, 3, (2500, 4)) * 4
    )

    annotations = [
        {
            "id": n + 1,
            "image_id": ids[owners[n]],
            "category_id": int(truth.labels[n]),
            "bbox": xywh[n].tolist(),
            "area": areas[n],
            "iscrowd": int(truth.crowd[n]),
        }
        for n in range(90)
    ]
    document = {
        "images": [{"id": i} for i in ids],
        "categories": [{"id": c} for c in range(4)],
        "annotations": annotations,
    }
    results = [
        {"image_id": ids[i], "category_id": c, "score": s, "bbox": box}
        for i, c, s, box in zip(*(part.tolist() for part in found))
    ]
    np.testing.assert_allclose(
        list(score(truth, found._replace(boxes=corners_of(found.boxes)), 4).stats.values()),
        pycocotools_stats(document, results),
        atol=1e-9,
    )


@pytest.mark.parametrize(("count", "cap"), [(100, 100), (250, 300)])
def test_perfect_boxes_score_one_however_many(count, cap):
    xywh, zeros = np.array([[12 * n, 0, 10, 10] for n in range(count)], float), np.zeros(count, int)
    scores = score(
        truth_of(zeros, zeros, xywh, [0]), Detections(zeros, zeros, np.full(count, 0.9), corners_of(xywh)), 1
    )
    assert (scores.stats["map"], scores.max_det) == (pytest.approx(1), cap)


def test_memory_does_not_grow_with_the_square_of_an_images_boxes():
    xywh = np.array([[12 * (n % 100), 12 * (n // 100), 10, 10] for n in range(6000)], float)
    zeros = np.zeros(len(xywh), int)
    tracemalloc.start()
    scores = score(truth_of(zeros, zeros, xywh, [0]), Detections(zeros, zeros, np.ones(6000), corners_of(xywh)), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores.stats["map"] == pytest.approx(1) and peak < 6000**2


def test_best_threshold_and_confusion():
    xywh = np.array([[20 * n, 0, 10, 10] for n in range(4)], float)
    truth = truth_of(np.zeros(3, int), np.array([0, 0, 1]), xywh[:3], [0])
    found = Detections(np.zeros(4, int), np.array([0, 0, 0, 0]), np.array([0.9, 0.8, 0.4, 0.3]), corners_of(xywh))
    summary = score(truth, found, 2).summary(["a", "b"])
    assert 0.4 < summary["best_conf"] <= 0.8
    assert [(entry["precision"], entry["recall"]) for entry in summary["classes"]] == [(1, 1), (0, 0)]
    assert confusion(truth, found, 2, 0.25).tolist() == [[2, 0, 0], [1, 0, 0], [1, 0, 0]]


def test_saved_predictions_carry_the_original_ids_and_score_the_same(cli, trained):
    run, data = trained
    images, annotations = [], []
    for n, image in enumerate(sorted((data / "val/images").iterdir())):
        images.append((1000 - 7 * n, str(image)))
        for line in (data / f"val/labels/{image.stem}.txt").read_text().splitlines():
            label, x, y, side, _ = (float(word) * 160 for word in line.split())
            extras = {"area": side * side, "iscrowd": int(len(annotations) % 9 == 0)}
            annotations.append(
                (images[-1][0], [90, 5, 1][round(label / 160)], [x - side / 2, y - side / 2, side, side], extras)
            )
    file = write_coco("set/val.json", images, annotations, [(90, "circle"), (5, "square"), (1, "triangle"), (3, "yak")])
    file.write_text(file.read_text().replace('"width": 80, "height": 60', '"width": 160, "height": 160'))
    printed = cli("val", run.best, f"data={file}", "--json")
    metrics = json.loads(printed.out)
    expected = pycocotools_stats(json.loads(file.read_text()), "runs/val/predictions.json")
    assert metrics["map50"] > 0.3
    assert "no class named yak" in printed.err
    np.testing.assert_allclose(list(metrics.values())[2:14], expected, atol=1e-6)
    assert {"PR_curve.png", "confusion_matrix.png", "val_predictions.jpg"} <= {
        path.name for path in Path("runs/val").iterdir()
    }


def test_classes_with_nothing_in_common_are_refused(cli, trained):
    write_image("set/a.jpg")
    write_coco("set/val.json", [(1, "a.jpg")], [(1, 1, [1, 1, 9, 9])], [(1, "yak")])
    assert "no name in common" in cli("val", trained[0].best, "data=set", status=2).err


def test_the_validation_loss_of_one_box_worked_by_hand():
    one = np.zeros(1, int)
    truth = Samples(
        ["a", "b"], [0, 1], np.array([[200, 100]] * 2), one, one, np.array([[0.0, 0, 100, 100]]), one > 0, one
    )
    found = Detections(np.arange(2), np.zeros(2, int), np.array([0.5, 0.5]), np.array([[0.0, 0, 50, 100]] * 2))
    matched, background = 0.5 * np.log(2), 0.75 * 0.5**2 * np.log(2)  # the IoU is 0.5, and so are both scores
    expected = {"giou": 2 * 0.5, "cls": matched + background, "l1": 5 * (0.125 + 0.25)}
    assert validation_loss(truth, found, 1) == pytest.approx(expected, rel=1e-4)


def test_the_validation_loss_falls_as_a_model_learns(trained):
    rows = csv.DictReader((trained[0].folder / "results.csv").read_text().splitlines())
    first, *_, last = (float(row["val/giou_loss"]) for row in rows if row["val/giou_loss"])
    assert last < 0.8 * first
