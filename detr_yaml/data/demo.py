"""A generated data set of shapes, for trying the tool with no download."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from detr_yaml.utils.opencv import cv2, write_image
from detr_yaml.utils.output_folder import OUTPUT_MARK

NAMES = ("circle", "square", "triangle")
SIZE = 160  # of the files
IMGSZ, BATCH, EPOCHS = 128, 4, 2  # enough to learn them in a few minutes on any CPU


def write_demo(folder: Path, train: int = 288, val: int = 48) -> Path:
    """Write it in the YOLO layout, unless it is there already."""
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".demo-", dir=folder.parent))
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        (draft / split / "labels").mkdir(parents=True)
        for index in range(count):
            image, lines = _scene(random)
            write_image(draft / split / "images" / f"{index:04}.jpg", image)
            (draft / split / "labels" / f"{index:04}.txt").write_text("".join(lines))
    (draft / "data.yaml").write_text(f"train: train/images\nval: val/images\nnames: [{', '.join(NAMES)}]\n")
    (draft / OUTPUT_MARK).touch()
    draft.chmod(0o755)
    try:
        draft.rename(folder)
    except OSError:  # another process got there first
        shutil.rmtree(draft)
    return folder


def _scene(random: np.random.Generator) -> tuple[np.ndarray, list[str]]:
    image = cv2.resize(random.integers(0, 90, (4, 4, 3), dtype=np.uint8), (SIZE, SIZE))
    placed: list[tuple[int, int, int]] = []
    lines = []
    for _ in range(random.integers(2, 7)):
        label, radius = int(random.integers(len(NAMES))), int(random.integers(12, 30))
        x, y = random.integers(radius, SIZE - radius, 2).tolist()
        if any(max(abs(x - a), abs(y - b)) < radius + r for a, b, r in placed):
            continue
        placed.append((x, y, radius))
        colour = random.integers(110, 256, 3).tolist()
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
        if label == 0:
            cv2.circle(image, (x, y), radius, colour, -1, cv2.LINE_AA)
        else:
            upper = [(left, top), (right, top)] if label == 1 else [(x, top)]
            cv2.fillConvexPoly(image, np.array([*upper, (right, bottom), (left, bottom)]), colour, cv2.LINE_AA)
        side = (2 * radius + 1) / SIZE
        lines.append(f"{label} {(x + 0.5) / SIZE:.5f} {(y + 0.5) / SIZE:.5f} {side:.5f} {side:.5f}\n")
    return image, lines
