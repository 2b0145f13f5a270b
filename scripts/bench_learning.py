"""How well the defaults learn: each start on each data set, beside plain AdamW in the same time.

python scripts/bench_learning.py DATA                    every table; DATA holds raccoon, bccd, aquarium and coco80
python scripts/bench_learning.py DATA --only raccoon     the cases whose names hold that text

Finished runs are kept in --project and are not repeated, so the script can be stopped, or started several times at
once. On a CPU each run has one thread and its time is that thread's, so that it does not depend on what else runs.
"""

import argparse
import csv
import json
import shutil
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from detr_yaml import DETR
from detr_yaml.hardware import children
from detr_yaml.report.text import table

ADAMW = {"optimizer": "adamw", "lr0": 1e-4, "backbone_lr": 0.1, "weight_decay": 1e-4}
MODELS = {
    # A half-width neck and a small decoder on ResNet-18, so that a CPU can train it for thousands of steps.
    "slim.yaml": """\
extends: rtdetr-timm-resnet18.yaml
imgsz: 224
depth_multiple: 0.33
width_multiple: 0.5
replace:
  6: [-1, 1, AIFI, [512, 4]]
  23: [[16, 19, 22], 1, RTDETRDecoder, [nc, {hidden: 128, queries: 100, heads: 4, layers: 2, ffn_width: 512}]]
""",
    "inserted.yaml": "extends: slim.yaml\ninsert_after:\n  11: [-1, 1, C2f, [256]]\n",
}
COCO = "coco80/annotations/instances_val2017.json"
LONG = {"epochs": 27, "batch": 4, "imgsz": 224, "val_period": 3}  # 3,024 steps of aquarium
LONG_RECIPES = {"defaults": {}, "paper": {"cfg": "recipes/rtdetr.yaml"}}


@dataclass(frozen=True)
class Case:
    start: str
    model: str
    data: str
    epochs: int
    from_long_run: bool = False

    @property
    def name(self):
        return f"{self.start}-{self.data}"


CASES = [
    Case("detr-r50", "detr-r50", "raccoon", 2),
    Case("detr-r50", "detr-r50", "bccd", 2),
    Case("imagenet", "slim.yaml", "raccoon", 5),
    Case("imagenet", "slim.yaml", "bccd", 3),
    Case("aquarium", "slim.yaml", "raccoon", 4, from_long_run=True),
    Case("aquarium", "slim.yaml", "bccd", 3, from_long_run=True),
    Case("aquarium-inserted", "inserted.yaml", "raccoon", 4, from_long_run=True),
    Case("aquarium-inserted", "inserted.yaml", "bccd", 3, from_long_run=True),
]


def train(model, options):
    """In a process of its own."""
    if options["device"] == "cpu":
        torch.set_num_threads(1)
        time.time = time.perf_counter = time.process_time
    detector, began = DETR(model), time.time()
    run = detector.train(**options)
    seconds = time.time() - began
    rows = csv.DictReader((run.folder / "results.csv").read_text().splitlines())
    curve = [float(ap) for row in rows if (ap := row["metrics/mAP50-95(B)"])]
    return {"last": curve[-1], "best": max(curve), "seconds": seconds, "steps": torch.load(run.last)["step"]}


class Bench:
    def __init__(self, arguments):
        self.arguments, self.project = arguments, arguments.project.absolute()
        self.project.mkdir(parents=True, exist_ok=True)
        for name, text in MODELS.items():
            (self.project / name).write_text(text)

    def run(self, name, model, data, **options):
        """The run's result; None if it is not asked for, or another copy of this script is at it."""
        kept, arguments = self.project / f"{name}.json", self.arguments
        if not kept.is_file() and arguments.only in name and not arguments.show:
            try:
                with FileLock(kept.with_suffix(".lock"), timeout=0):
                    shutil.rmtree(self.project / name, ignore_errors=True)
                    options |= {"data": str(arguments.data / data), "project": str(self.project), "name": name}
                    options |= {"device": arguments.device, "plots": False}
                    path = str(self.project / model) if model in MODELS else model
                    kept.write_text(json.dumps(children.call(train, path, options, seconds=10**6)))
            except Timeout:
                return None
        return json.loads(kept.read_text()) if kept.is_file() else None

    def kept(self, name, measure):
        """What `measure()` gives, as it was first measured; None if it is not asked for."""
        path = self.project / f"{name}.json"
        if not path.is_file() and self.arguments.only in name and not self.arguments.show:
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text()) if path.is_file() else None

    def long_runs(self):
        rows = [["recipe", "steps", "seconds", "last AP", "best AP"]]
        for recipe, options in LONG_RECIPES.items():
            if result := self.run(f"long-{recipe}", "slim.yaml", "aquarium", **LONG, **options):
                figures = (f"{result[key]:.3f}" for key in ("last", "best"))
                rows.append([recipe, result["steps"], f"{result['seconds']:.0f}", *figures])
        return table(rows, "<>>>>")

    def short_runs(self):
        rows = [["start", "data", "seconds", "steps", "defaults", "AdamW's steps", "AdamW", "below best"]]
        for case in CASES:
            options = {"imgsz": 224, "batch": 4}
            if case.from_long_run:
                if not (self.project / "long-defaults.json").is_file():
                    continue
                options["pretrained"] = str(self.project / "long-defaults/weights/best.pt")
            pairs = []
            for seed in range(self.arguments.seeds):
                name, same = (
                    f"{case.name}-seed{seed}",
                    {"model": case.model, "data": case.data, "seed": seed, **options},
                )
                ours = self.run(name, **same, epochs=case.epochs)
                if ours and (plain := self.run(f"{name}-adamw", **same, time=ours["seconds"] / 3600, **ADAMW)):
                    pairs.append((ours, plain))
            if pairs:
                ours, plain = zip(*pairs)
                fall = max(result["best"] - result["last"] for result in ours)
                figures = [
                    mean(ours, "seconds"),
                    mean(ours, "steps"),
                    scores(ours),
                    mean(plain, "steps"),
                    scores(plain),
                ]
                rows.append([case.start, case.data, *figures, f"{fall:.3f}"])
        return table(rows, "<<>>>>>>")

    def own_classes(self):
        """DETR-R50 on a part of what it was trained for, before (at a rate of 0) and after."""
        rows = [["imgsz", "AP of the 16 images held out", "after training on the other 64"]]
        for imgsz in (320, 800):
            name, same = f"coco80-{imgsz}", {"model": "detr-r50", "data": COCO, "imgsz": imgsz, "batch": 4}
            before = self.run(f"{name}-before", **same, epochs=1, lr0=0, fraction=0.05)
            after = [
                self.run(f"{name}-seed{seed}", **same, epochs=2, seed=seed) for seed in range(self.arguments.seeds)
            ]
            rows.append([imgsz, scores(filter(None, [before])), scores(filter(None, after))])
        return table(rows, ">>>")


def mean(results, key):
    return f"{statistics.fmean(result[key] for result in results):.0f}"


def scores(results):
    return ", ".join(f"{result['last']:.3f}" for result in results)


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", default="")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--device", default="0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--project", type=Path, default=Path("runs/learning"))
    parser.add_argument("--show", action="store_true", help="print the finished runs, and train nothing")
    return parser.parse_args()


def main():
    bench = Bench(parse_arguments(__doc__))
    print(bench.long_runs(), bench.short_runs(), bench.own_classes(), sep="\n\n")


if __name__ == "__main__":
    import bench_learning  # under its own name, by which the children find `train`

    bench_learning.main()
