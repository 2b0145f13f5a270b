"""Each command's seconds from start to exit, on a small and a large input.

python scripts/bench_commands.py DATA [--only TEXT]      DATA is a YOLO set that holds train/images and train/labels

The small model is rtdetr-nano at 160, and the large one R18 at 320. The sets are 64 and 2,000 of DATA's photographs.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers

from detr_yaml.report.text import table

SMALL, LARGE = "runs/small/weights/best.pt", "runs/large/weights/best.pt"
PHOTOGRAPH = "few/val/images/0.jpg"
TRAINING = (  # the others need its checkpoints
    "train rtdetr-nano imgsz=160 data=few epochs=1 name=small",
    "train rtdetr-r18 imgsz=320 data=few epochs=1 name=large pretrained=false",
)
COMMANDS = [
    ("info rtdetr-nano", "info rtdetr-r101"),
    ("check data=few", "check data=many"),
    (f"check data=few model={SMALL}", f"check data=many model={SMALL}"),
    (f"val {SMALL} data=few", f"val {SMALL} data=many split=train"),
    (f"predict {SMALL} source={PHOTOGRAPH}", f"predict {SMALL} source=many/train/images"),
    (f"explain {SMALL} source={PHOTOGRAPH}", f"explain {LARGE} source=few/val/images"),
    (f"export {SMALL}", f"export {LARGE}"),
    (f"prune {SMALL} data=few", f"prune {LARGE} data=few imgsz=160"),
    (f"benchmark {SMALL}", f"benchmark {LARGE}"),
    ("compare runs/small runs/large",),
    ("ablate rtdetr-nano rtdetr-timm-resnet18 imgsz=160 data=few epochs=1 seeds=2 pretrained=false",),
    ("modules",),
    ("doctor",),
]


def seconds_of(command, folder):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "detr_yaml", *command.split()], cwd=folder, capture_output=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr.decode()}")
    seconds = f"{time.perf_counter() - began:.1f}"
    print(seconds, command, file=sys.stderr)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="")
    arguments, rows = parser.parse_args(), [["command", "small", "large"]]
    with tempfile.TemporaryDirectory() as folder:
        for name, images in (("few", 64), ("many", 2000)):
            peers.repeat_dataset(Path(folder, name), images, arguments.data)
        for commands in (TRAINING, *(each for each in COMMANDS if arguments.only in each[0])):
            small, *large = (seconds_of(command, folder) for command in commands)
            rows.append([commands[0].split()[0], small, "".join(large)])
    print(table(rows, "<>>"))


if __name__ == "__main__":
    main()
