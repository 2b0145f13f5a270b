import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from detr_yaml import DETR, Callback
from detr_yaml.config import load_spec
from detr_yaml.graph import build
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.losses.structures import Targets
from detr_yaml.training.job import settle
from detr_yaml.training.request import merge_options
from detr_yaml.training.splits import load_data

ROOT = Path(__file__).parents[1]
CONFIGS = sorted([*ROOT.glob("cfg/*.yaml"), *ROOT.glob("models/*.yaml")])

TINY = """\
nc: 3
imgsz: 96
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Blocks, [32, BasicBlock, 1, 3]]
  - [-1, 1, Blocks, [64, BasicBlock, 1, 4]]
head:
  - [-1, 1, AIFI, [64, 4]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [-1, 1, RepC3, [64, 0.5]]
  - [[7, 4], 1, RTDETRDecoder, [nc, 64, 20, 4, 4, 2, 128, {denoising: 20}]]
"""


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def built(model, nc=None, **changes):
    return build(replace(spec := load_spec(model), nc=nc or spec.nc).with_preprocessing(**changes))


def built_from(text, **changes):
    return built(write("model.yaml", text), **changes)


def randomised(module):
    """Fresh models hide mistakes behind zeros and ones."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point() and not name.endswith(("input_std", "_points_scale")):
                tensor.add_(torch.randn_like(tensor) * (0.05 if tensor.dim() < 2 else 0.3 / tensor[0].numel() ** 0.5))
    return module


def distance(first, second):
    """The largest gap between a query on either side and its nearest on the other, for one image."""
    a, b = (torch.cat([torch.as_tensor(part).float() for part in pair], -1) for pair in (first, second))
    gaps = torch.cdist(a, b, p=torch.inf)
    return max(gaps.amin(0).max().item(), gaps.amin(1).max().item())


def padded(per_image, slots=8):
    """[(labels, boxes)] -> Targets."""
    labels = torch.zeros(len(per_image), slots, dtype=torch.long)
    boxes, mask = torch.full((len(per_image), slots, 4), 0.5), torch.zeros(len(per_image), slots, dtype=torch.bool)
    for image, (own_labels, own_boxes) in enumerate(per_image):
        count = len(own_labels)
        labels[image, :count], mask[image, :count] = torch.as_tensor(own_labels), True
        boxes[image, :count] = torch.as_tensor(own_boxes).reshape(-1, 4)
    return Targets(labels, boxes, mask, mask.sum().clamp(min=1).float())


def random_targets(counts, nc=3, slots=None):
    boxes = [torch.cat([torch.rand(n, 2) * 0.6 + 0.2, torch.rand(n, 2) * 0.3 + 0.05], 1) for n in counts]
    return padded([(torch.randint(nc, (len(b),)), b) for b in boxes], slots or max(*counts, 1))


def write_image(name, size=(80, 60), mode="RGB", **settings):
    """Noise, different for each path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(str(name).encode())).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(path, **settings)
    return path


def write_coco(name, images, annotations, categories):
    """images: (id, file name); annotations: (image id, category id, xywh, extras); categories: (id, name)."""
    document = {
        "images": [{"id": i, "file_name": file, "width": 80, "height": 60} for i, file in images],
        "annotations": [
            {"id": n + 1, "image_id": i, "category_id": c, "bbox": box, **(extras[0] if extras else {})}
            for n, (i, c, box, *extras) in enumerate(annotations)
        ],
        "categories": [{"id": i, "name": label} for i, label in categories],
    }
    return write(name, json.dumps(document))


def tensors_of(checkpoint):
    rows = torch.load(checkpoint, weights_only=True)["rows"]
    return {f"{row['index']}.{key}": value for row in rows for key, value in row["tensors"].items()}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def identical(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def write_blocks(folder, train=8, val=2):
    """A set of PNG files, whose pixels are the same under every release of every library."""
    random = np.random.RandomState(0)
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            pixels, lines = random.randint(0, 60, (64, 64, 3)).astype(np.uint8), []
            for _ in range(1 + index % 3):
                label, (x, y), (width, height) = random.randint(2), random.randint(0, 32, 2), random.randint(12, 32, 2)
                pixels[y : y + height, x : x + width, label] = 255
                lines.append(f"{label} {(x + width / 2) / 64} {(y + height / 2) / 64} {width / 64} {height / 64}\n")
            write(f"{folder}/{split}/labels/{index}.txt", "".join(lines))
            Path(folder, split, "images").mkdir(exist_ok=True)
            Image.fromarray(pixels).save(f"{folder}/{split}/images/{index}.png")
    write(f"{folder}/data.yaml", "train: train/images\nval: val/images\nnames: [red, green]\n")
    return Path(folder)


def job_of(model, neighbours=1, **values):
    """What `train` would run."""
    request = merge_options(model, values)
    return settle(request, load_data(request.options), torch.device("cpu"), Ranks(), neighbours)[0]


def write_still_model():
    """With `freeze_norm=true`, no image's loss depends on the others in its batch, or on noise."""
    write(
        "still.py",
        "import detr_yaml.nn\nclass Still(detr_yaml.nn.RTDETRDecoder):\n    def train(self, mode=True):\n        super().train(mode)\n        self.input_proj.eval()\n        return self",
    )
    rows = (
        TINY.replace("head:\n", "")
        .replace("  - [[7, 4]", "head:\n  - [[7, 4]")
        .replace("denoising: 20", "denoising: 0")
    )
    return write("model.yaml", "imports: [still.py]\n" + rows.replace("RTDETRDecoder", "Still"))


def stopped_and_resumed(train, model, resume=True, imports=(), step=2, **options):
    """`train` is the fixture. The run gets a Ctrl-C after that step."""

    class Stop(Callback):
        def on_step_end(self, taken):
            if taken == step:
                signal.raise_signal(signal.SIGINT)

    run = train(model, callbacks=[Stop()], **options)
    assert not run.finished
    return DETR(run.last, imports=imports).train(resume=True) if resume else run
