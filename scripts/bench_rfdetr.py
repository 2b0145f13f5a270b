"""RF-DETR Nano from DINOv2, trained by us and by the rfdetr package for the same steps. `val` scores both.

python scripts/bench_rfdetr.py DATA [--only TEXT]      DATA holds raccoon and aquarium

It keeps its runs as bench_learning.py does. The package loads DINOv2 only with patches of 14 px, so each network gets
the image size that gives it a map of 20 x 20. Each keeps its own recipe.
"""

import json
import shutil
from pathlib import Path

import peers
from bench_learning import Bench, parse_arguments, scores

import detr_yaml
from detr_yaml.options.commands import TrainingDataOptions
from detr_yaml.report.text import table
from detr_yaml.training.splits import load_data

EPOCHS = {"raccoon": 20, "aquarium": 10}
BATCH, CELLS = 8, 20


def train_peer(bench, name, data, seed):
    from rfdetr import RFDETRNano

    source, folder = bench.arguments.data / data, bench.project / name
    splits = load_data(TrainingDataOptions(data=str(source)))
    for split, samples in (("train", splits.train.samples), ("valid", splits.val.samples)):
        images = Path(samples.paths[0]).parent
        shutil.copytree(images, folder / split / "images", dirs_exist_ok=True)
        labels = source.joinpath(*("labels" if part == "images" else part for part in images.relative_to(source).parts))
        shutil.copytree(labels, folder / split / "labels", dirs_exist_ok=True)
    (folder / "data.yaml").write_text(
        json.dumps({"train": "train/images", "val": "valid/images", "names": splits.names})
    )

    device = "cpu" if bench.arguments.device == "cpu" else "cuda"
    sizes = {"patch_size": 14, "positional_encoding_size": 37, "resolution": 14 * CELLS}
    model, steps = RFDETRNano(pretrain_weights=None, device=device, **sizes), []
    options = {"epochs": EPOCHS[data], "batch_size": BATCH, "seed": seed}
    peers.train_rfdetr(model, folder / "data.yaml", folder / "run", lambda *_: steps.append(1), **options)
    model = RFDETRNano.from_checkpoint(folder / "run/last_ema.pth", device=device, **sizes)
    found = [
        {
            "image_id": Path(path).stem,
            "category_id": int(label),
            "score": float(score),
            "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
        }
        for path in splits.val.samples.paths
        for box, _, score, label, *_ in model.predict(path, threshold=0.0)
        if label < len(splits.names)
    ]
    (folder / "predictions.json").write_text(json.dumps(found))
    scored = detr_yaml.val(folder / "predictions.json", source, plots=False, project=folder)
    return {"last": scored["map"], "steps": len(steps)}


def main():
    bench = Bench(parse_arguments(__doc__))
    rows = [["data", "our steps", "detr-yaml", "its steps", "rfdetr"]]
    for data, epochs in EPOCHS.items():
        ours, theirs = [], []
        for seed in range(bench.arguments.seeds):
            options = {"pretrained": "facebook/dinov2-small", "imgsz": 16 * CELLS, "batch": BATCH, "val_period": 1000}
            ours.append(bench.run(f"ours-{data}-seed{seed}", "rfdetr-nano", data, epochs=epochs, seed=seed, **options))
            name = f"peer-{data}-seed{seed}"
            theirs.append(bench.kept(name, lambda name=name, data=data, seed=seed: train_peer(bench, name, data, seed)))
        if all(ours + theirs):
            rows.append([data, ours[0]["steps"], scores(ours), theirs[0]["steps"], scores(theirs)])
    print(table(rows, "<>>>>"))


if __name__ == "__main__":
    main()
