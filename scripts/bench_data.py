"""Start-up and scoring on a generated set of COCO's size, or a multiple of it.

python scripts/bench_data.py [coco|yolo] [TIMES]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from detr_yaml.utils.opencv import cv2

FIRST_STEP = """
import os, resource, sys
from detr_yaml import DETR, Callback

class Stop(Callback):
    def on_step_end(self, step):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, flush=True)
        os._exit(0)

DETR("rtdetr-nano").train(data=sys.argv[1], project=sys.argv[2], callbacks=[Stop()])
"""


def write_split(folder, kind, split, images, random):
    """The images are hard links to a few files, which spares the disk but none of the work."""
    (folder / split / "images").mkdir(parents=True)
    (folder / split / "labels").mkdir()
    owners = np.sort(random.integers(images, size=images * 43 // 6))  # 860,000 boxes to 120,000 images
    boxes = np.hstack(
        [
            random.integers(80, size=(len(owners), 1)),
            random.uniform(0.3, 0.5, (len(owners), 2)),
            random.uniform(0.02, 0.4, (len(owners), 2)),
        ]
    )
    for index, own in enumerate(np.split(boxes, np.searchsorted(owners, np.arange(1, images)))):
        path = f"{folder}/{split}/images/{index}.jpg"
        if index % 50_000 == 0:
            cv2.imwrite(
                original := path, cv2.resize(random.integers(256, size=(30, 40, 3), dtype=np.uint8), (640, 480))
            )
        else:
            os.link(original, path)
        if kind == "yolo":
            text = "".join(f"{c:.0f} {x:.5f} {y:.5f} {w:.5f} {h:.5f}\n" for c, x, y, w, h in own.tolist())
            Path(f"{folder}/{split}/labels/{index}.txt").write_text(text)
    if kind == "coco":
        with (folder / split / "annotations.json").open("w") as file:
            listed = [{"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i in range(images)]
            categories = [{"id": c, "name": f"class{c}"} for c in range(80)]
            file.write(json.dumps({"images": listed, "categories": categories})[:-1] + ', "annotations": [')
            for n, (owner, row) in enumerate(zip(owners, boxes * (1, 640, 480, 640, 480))):
                c, x, y, w, h = row.tolist()
                box = f"[{x:.2f},{y:.2f},{w:.2f},{h:.2f}]"
                file.write(f'{"," * bool(n)}{{"id":{n},"image_id":{owner},"category_id":{c:.0f},"bbox":{box}}}')
            file.write("]}")


def time_scoring(folder):
    """All that `val` does besides the forward passes, for 300 detections in each of 5,000 images."""
    from detr_yaml.config.preprocessing import Preprocessing
    from detr_yaml.data.dataset import load_dataset
    from detr_yaml.data.formats.discovery import discover
    from detr_yaml.evaluation.metrics import Detections, score
    from detr_yaml.evaluation.plots import draw_results
    from detr_yaml.evaluation.predictions import write_predictions
    from detr_yaml.utils.output_folder import OutputFolder

    dataset, random = load_dataset("benchmark", discover(folder / "set"), ["val"]), np.random.default_rng(0)
    split = dataset.splits["val"]
    truth = split.truth
    near = np.sort(random.integers(len(truth.labels), size=300 * len(truth)))  # every detection is near a true box
    corners = truth.boxes[near] + random.normal(0, 6, (len(near), 4))
    labels = np.where(random.random(len(near)) < 0.5, truth.labels[near], random.integers(80, size=len(near)))
    found = Detections(
        truth.owners[near],
        labels,
        random.random(len(near)) ** 8,
        np.sort(corners.reshape(-1, 2, 2), 1).reshape(-1, 4),
    )
    began = time.perf_counter()
    scores = score(truth, found, 80, predicted=found)
    scored = time.perf_counter()
    write_predictions(folder / "predictions.json", split, found)
    draw_results(OutputFolder(folder, "val"), split, scores, dataset.names, Preprocessing())
    total = time.perf_counter() - began
    print(f"{len(near):,} detections: scored in {scored - began:.1f} s; {total:.1f} s with files and plots")


def main(kind="coco", times="1"):
    with tempfile.TemporaryDirectory() as name:
        folder, random, images = Path(name), np.random.default_rng(0), round(120_000 * float(times))
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        for split, count in (("train", images), ("val", 5_000)):
            write_split(folder / "set", kind, split, count, random)
        if kind == "yolo":
            (folder / "set/data.yaml").write_text("train: train/images\nval: val/images\nnc: 80\n")
        for attempt in ("first", "second"):
            began = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-c", FIRST_STEP, folder / "set", folder], capture_output=True, text=True, check=True
            )
            figures = f"first step after {time.perf_counter() - began:.1f} s, peak memory {float(done.stdout):.2f} GB"
            print(f"{kind}, {images:,} images, {attempt} time: {figures}", flush=True)
        if times == "1":
            time_scoring(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
