"""How well `check model=` finds planted label mistakes, with a model that was trained on them; beside cleanlab.

python scripts/bench_suspects.py DATA [--only TEXT]      DATA holds aquarium and bccd

A way's line leaves out the images that are spoiled in another way.
It keeps its runs as bench_learning.py does. cleanlab ranks the same model's detections, if it is installed.
"""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
from bench_learning import Bench, parse_arguments

import detr_yaml
from detr_yaml.options.commands import TrainingDataOptions
from detr_yaml.report.text import table
from detr_yaml.training.splits import load_data

EPOCHS = {"aquarium": 8, "bccd": 5}
WAYS = ("class", "missing", "misplaced")
SPOILED = 0.05  # of the boxes, in each way


def spoil(samples, class_count, random):
    """The boxes, their classes, which of them are left, and the images that each way has changed."""
    boxes, labels, count = samples.boxes.copy(), samples.labels.copy(), round(SPOILED * len(samples.labels))
    order, left = random.permutation(len(labels)), np.ones(len(labels), bool)
    spoiled = dict(zip(WAYS, order[: count * len(WAYS)].reshape(-1, count)))
    for way, chosen in spoiled.items():
        if way == "class":
            labels[chosen] = (labels[chosen] + random.integers(1, class_count, count)) % class_count
        elif way == "missing":
            left[chosen] = False
        else:  # by 30% to 50% of its size, in any direction
            angle, reach = random.uniform(0, 2 * np.pi, count), random.uniform(0.3, 0.5, (count, 1))
            shift = reach * np.stack([np.cos(angle), np.sin(angle)], 1) * (boxes[chosen, 2:] - boxes[chosen, :2])
            limits = np.tile(samples.sizes[samples.owners[chosen]], 2)
            boxes[chosen] = (boxes[chosen] + np.tile(shift, 2)).clip(0, limits)
    return boxes, labels, left, {way: samples.owners[chosen] for way, chosen in spoiled.items()}


def write_spoiled(source, folder):
    """As a YOLO set. For each image, by its new path: its labels, and the ways in which they are spoiled."""
    data, random, images = load_data(TrainingDataOptions(data=str(source))), np.random.default_rng(0), {}
    for split, samples in (("train", data.train.samples), ("val", data.val.samples)):
        boxes, labels, left, spoiled = spoil(samples, len(data.names), random)
        for part in ("images", "labels"):
            (folder / part / split).mkdir(parents=True, exist_ok=True)
        for index, original in enumerate(map(Path, samples.paths)):
            own, path = left & (samples.owners == index), shutil.copy(original, folder / "images" / split)
            start, end = np.split(boxes[own] / np.tile(samples.sizes[index], 2), 2, axis=1)
            rows = np.column_stack([labels[own], (start + end) / 2, end - start])
            np.savetxt(folder / "labels" / split / f"{original.stem}.txt", rows, "%d %f %f %f %f")
            ways = [way for way in WAYS if index in spoiled[way]]
            images[path] = {"boxes": boxes[own].tolist(), "labels": labels[own].tolist(), "ways": ways}
    (folder / "data.yaml").write_text(json.dumps({"train": "images/train", "val": "images/val", "names": data.names}))
    return images, len(data.names)


def measure(bench, name, data):
    folder, device = bench.project / f"{name}-data", bench.arguments.device
    images, class_count = write_spoiled(bench.arguments.data / data, folder)
    bench.run(f"{name}-model", "rtdetr-dinov2-s", folder, imgsz=224, batch=4, epochs=EPOCHS[data], val_period=1000)
    weights = str(bench.project / f"{name}-model/weights/best.pt")
    report = detr_yaml.check(folder, model=weights, device=device, project=bench.project, name=f"{name}-check")
    results = detr_yaml.DETR(weights).predict(list(images), conf=0.05, device=device)
    for image, result in zip(images.values(), results):
        image["detections"] = result.boxes.data.tolist()
    return {"images": images, "classes": class_count, "suspects": [each["image"] for each in report["suspects"]]}


def cleanlab_ranking(result):
    from cleanlab.object_detection.rank import get_label_quality_scores

    labels, predictions = [], []
    for image in result["images"].values():
        labels.append({"bboxes": np.reshape(image["boxes"], (-1, 4)), "labels": np.array(image["labels"], int)})
        rows = np.reshape(image["detections"], (-1, 6))
        predictions.append([rows[rows[:, 5] == label, :5] for label in range(result["classes"])])
    scores = get_label_quality_scores(labels, predictions, verbose=False)
    return np.array(list(result["images"]))[scores.argsort(kind="stable")].tolist()


def shares_found(result, ways, rankings):
    """The images, the spoiled ones, and for each ranking the share of those n among its first 2 n and its first n."""
    images = {path: image["ways"] for path, image in result["images"].items() if set(image["ways"]) <= set(ways)}
    count, shares = sum(map(bool, images.values())), []
    for ranking in rankings:
        is_spoiled = [bool(images[path]) for path in ranking if path in images]
        shares += [f"{sum(is_spoiled[: times * count]) / count:.0%}" for times in (2, 1)]
    return [len(images), count, *shares]


def main():
    bench, has_cleanlab = Bench(parse_arguments(__doc__)), importlib.util.find_spec("cleanlab")
    rows = [["data", "way", "images", "spoiled", "in the first 2n", "in the first n", "cleanlab, 2n", "cleanlab, n"]]
    for data in EPOCHS:
        name = f"spoiled-{data}"
        if result := bench.kept(name, lambda name=name, data=data: measure(bench, name, data)):
            rankings = [result["suspects"], cleanlab_ranking(result) if has_cleanlab else []]
            rows.append([data, "all three", *shares_found(result, WAYS, rankings)])
            rows += [[data, way, *shares_found(result, [way], rankings)] for way in WAYS]
    columns = 8 if has_cleanlab else 6
    print(table([row[:columns] for row in rows], "<<>>>>>>"[:columns]))


if __name__ == "__main__":
    main()
