"""A model that is wired rightly can learn a few images by heart.

python scripts/overfit.py cfg/detr-r50.yaml [key=value ...]
"""

import sys
import tempfile
from pathlib import Path

from detr_yaml import DETR
from detr_yaml.data.demo import NAMES, write_demo

if __name__ == "__main__":
    model, *extra = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        data = write_demo(Path(folder, "data"), train=4, val=1) / "data.yaml"
        data.write_text(f"train: train/images\nval: train/images\nnames: {list(NAMES)}\n")
        options = {
            "data": data,
            "project": folder,
            "pretrained": False,
            "imgsz": 128,
            "batch": 4,
            "epochs": 60,
            "plots": False,
        }
        options |= {"time": 1, "val_period": 1000}  # with a time budget, epochs that are not validated are not saved
        options |= dict.fromkeys(("fliplr", "zoom", "translate", "photometric"), 0)
        metrics = DETR(model, imgsz=128).train(**options | dict(pair.split("=", 1) for pair in extra)).metrics
    print(f"{model}: AP {metrics['map']:.3f}, AP50 {metrics['map50']:.3f} on its 4 training images")
    sys.exit(metrics["map50"] < 0.9)
