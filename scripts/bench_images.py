"""AP with tiles, rectangles, deep images and a fourth channel, for docs/benchmarks.md; and the speed of loading tiles.

python scripts/bench_images.py DATA [--only TEXT] [--seeds N]      DATA holds bccd and drone
python scripts/bench_images.py DATA --only loader

It keeps and times its runs as bench_learning.py does.
"""

import resource
import time

import numpy as np
import peers
import tifffile
import torch
from bench_learning import Bench, parse_arguments, scores
from filelock import FileLock

import detr_yaml
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.dataset import load_dataset
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.loader import Loader
from detr_yaml.data.pixels import read_image
from detr_yaml.options.commands import AugmentOptions
from detr_yaml.report.text import table
from detr_yaml.utils.opencv import cv2

NANO = {"imgsz": 224, "epochs": 5, "val_period": 5}


def rewritten(source, folder, change, together=1):
    """A copy of a set. `change` maps a list of RGB images to one image, in which they lie side by side."""
    with FileLock(folder.with_suffix(".lock")):
        if (folder / "data.yaml").is_file():
            return folder
        dataset = load_dataset(str(source), discover(source), ["train", "val"])
        for name, split in dataset.splits.items():
            samples = split.samples
            (folder / name).mkdir(parents=True, exist_ok=True)
            for first in range(0, len(samples) - together + 1, together):
                image, left, scale = change(
                    [read_image(path, Preprocessing()) for path in samples.paths[first : first + together]]
                )
                own = (samples.owners >= first) & (samples.owners < first + together)
                corners = samples.boxes[own] / np.tile(samples.sizes[first], 2)
                corners[:, ::2] = (corners[:, ::2] + (samples.owners[own] - first)[:, None]) * scale + left
                rows = np.column_stack(
                    [samples.labels[own], (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
                )
                tifffile.imwrite(folder / name / f"{first}.tif", image, photometric="minisblack", planarconfig="contig")
                np.savetxt(folder / name / f"{first}.txt", rows, "%d %.6f %.6f %.6f %.6f")
        (folder / "data.yaml").write_text(f"train: train\nval: val\nnames: {dataset.names}\n")
    return folder


def square(image):
    return cv2.resize(image, (480, 480), interpolation=cv2.INTER_AREA)


def in_a_fourth_channel(image):
    """The colours are noise."""
    noise = peers.photo(np.random.default_rng(int(image.sum())), *image.shape[1::-1])
    return np.dstack([noise, image[..., 1]])


# Each gives the image, the fraction of it at which the first original starts, and each original's share of it.
CHANGES = {
    "16-bit": lambda images: (30_000 + 2 * images[0].astype(np.uint16), 0, 1),
    "float": lambda images: (20 + images[0].astype(np.float32) / 25, 0, 1),
    "fourth": lambda images: (in_a_fourth_channel(images[0]), 0, 1),
    "three": lambda images: (np.hstack(list(map(square, images))), 0, 1 / 3),
    "padded": lambda images: (np.pad(square(images[0]), ((0, 0), (480, 480), (0, 0))), 1 / 3, 1 / 3),
}


def learning(bench):
    def copy(name):
        return rewritten(
            bench.arguments.data / "bccd", bench.project / f"bccd-{name}", CHANGES[name], 3 if name == "three" else 1
        )

    three = {"epochs": 10, "batch": 2, "val_period": 10}
    cases = {
        # 200 images, or 1,400 windows of them: 1,050 steps either way.
        "drone-224-whole": ("slim.yaml", "drone", {"imgsz": 224, "epochs": 21, "val_period": 21}),
        "drone-224-tiles": ("slim.yaml", "drone", {"imgsz": 224, "tile": 224, "epochs": 3, "val_period": 3}),
        "drone-128-whole": ("slim.yaml", "drone", {"imgsz": 128, "epochs": 21, "val_period": 21}),
        "drone-128-tiles": ("slim.yaml", "drone", {"imgsz": 128, "tile": 224, "epochs": 3, "val_period": 3}),
        "drone-nano-whole": ("rtdetr-nano", "drone", {"imgsz": 224, "epochs": 21, "val_period": 21}),
        "drone-nano-tiles": ("rtdetr-nano", "drone", {"imgsz": 224, "tile": 224, "epochs": 3, "val_period": 3}),
        "drone-long-whole": ("rtdetr-nano", "drone", {"imgsz": 224, "epochs": 49, "val_period": 49}),
        "drone-long-tiles": ("rtdetr-nano", "drone", {"imgsz": 224, "tile": 224, "epochs": 7, "val_period": 7}),
        "drone-nano-enlarged": ("rtdetr-nano", "drone", {"imgsz": 224, "tile": 128, "epochs": 1}),
        "drone-160-whole": ("rtdetr-nano", "drone", {"imgsz": 160, "epochs": 26, "val_period": 26}),
        "drone-160-tiles": ("rtdetr-nano", "drone", {"imgsz": 160, "tile": 160, "epochs": 2, "val_period": 2}),
        "three-square": ("rtdetr-nano", copy("three"), three | {"imgsz": 288}),
        "three-rect": ("rtdetr-nano", copy("three"), three | {"imgsz": 288, "rect": True}),
        "bccd-8-bit": ("rtdetr-nano", "bccd", NANO),
        "bccd-16-bit": ("rtdetr-nano", copy("16-bit"), NANO),
        "bccd-float": ("rtdetr-nano", copy("float"), NANO),
        "bccd-fourth": ("slim.yaml", copy("fourth"), {"imgsz": 224, "epochs": 3, "val_period": 3, "ch": 4}),
    }
    rows = [["case", "steps", "AP"]]
    for name, (model, data, options) in cases.items():
        runs = [
            bench.run(f"{name}-seed{seed}", model, data, seed=seed, **options) for seed in range(bench.arguments.seeds)
        ]
        if runs := list(filter(None, runs)):
            rows.append([name, runs[0]["steps"], scores(runs)])
    if bench.arguments.only in "padded":
        for best in sorted(bench.project.glob("bccd-8-bit-seed*/weights/best.pt")):
            padded = detr_yaml.val(best, copy("padded"), imgsz="224,672", plots=False, save_json=False, verbose=False)
            rows.append([f"{best.parents[1].name}, padded", "", f"{padded['map']:.3f}"])
    print(table(rows, "<>>"))


def loading(project):
    """On one thread, with the default augmentations, at 640. Every image is decoded within the time."""
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    if not (project / "ordinary").is_dir():
        peers.write_dataset(project / "ordinary", 640, 7)
        peers.write_dataset(project / "huge", 24, 1000)
        huge = np.tile(peers.photo(np.random.default_rng(0), 2000, 2000), (4, 4, 1))
        for file in (project / "huge/train/images").iterdir():
            cv2.imwrite(str(file), huge)
    cases = {"640 x 480": ("ordinary", None, 1), "tiles": ("huge", 640, 0.05), "tiles, large boxes": ("huge", 640, 1)}
    for name, (folder, tile, box_scale) in cases.items():
        samples = load_dataset(name, discover(project / folder), ["train"]).splits["train"].samples
        samples.boxes[:, 2:] = samples.boxes[:, :2] + box_scale * (samples.boxes[:, 2:] - samples.boxes[:, :2])
        loader, began = Loader(samples, AugmentOptions(), Preprocessing(imgsz=640, tile=tile), 16), time.perf_counter()
        for number in range(loader.batches_per_epoch):
            loader.make(number)
        rate = 16 * loader.batches_per_epoch / (time.perf_counter() - began)
        print(f"{name}: {rate:.0f} pictures/s, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
        del loader


if __name__ == "__main__":
    bench = Bench(parse_arguments(__doc__))
    loading(bench.project) if bench.arguments.only == "loader" else learning(bench)
