"""Ultralytics' own RT-DETR files, built here and given its state dict, must give its outputs. Needs `ultralytics`."""

import sys
import tempfile
from pathlib import Path

import peers  # noqa: F401  (keeps Ultralytics offline)
import torch
import ultralytics
from ultralytics.nn.tasks import RTDETRDetectionModel

from detr_yaml import DETR

# The modules that none of its RT-DETR files uses.
OTHERS = """
nc: 5
scales: {l: [0.5, 0.5, 1024]}
backbone:
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 4, C3, [128]]
  - [-1, 1, DWConv, [128, 3, 2]]
  - [-1, 2, C3k2, [256, False, 0.25]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 2, C3k2, [256, True]]
  - [-1, 2, C2PSA, [256]]
head:
  - [-1, 1, nn.ConvTranspose2d, [128, 2, 2]]
  - [[-1, 4], 1, Concat, [1]]
  - [[9, 7], 1, RTDETRDecoder, [nc]]
"""


@torch.no_grad()
def gap(file, folder):
    torch.manual_seed(0)
    theirs, images = RTDETRDetectionModel(str(file), verbose=False).eval(), torch.rand(1, 3, 320, 320)
    for name, tensor in theirs.state_dict().items():  # values that keep the cells apart, and hide nothing behind zeros
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() > 1:
            tensor.normal_(0, (1.5 if tensor.dim() == 4 else 1) ** 0.5 * tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point():
            tensor.add_(0.1 * torch.randn_like(tensor)).mul_(0.4 if "cv3.bn" in name else 1)
    torch.save(theirs.state_dict(), folder / "state_dict.pt")
    detector = DETR(file, imgsz=320, pretrained=folder / "state_dict.pt")
    boxes, logits = theirs(images)[1][:2]
    counts = [sum(parameter.numel() for parameter in model.parameters()) for model in (detector.model, theirs)]
    assert detector.report.complete and counts[0] == counts[1] + 256, counts  # our denoising embedding has a row more
    found, expected = torch.cat(detector.model(images), 2)[0], torch.cat([logits, boxes], 3)[-1, 0]
    return torch.cdist(found, expected, p=torch.inf).amin(1).max().item()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "others.yaml").write_text(OTHERS)
        files = [*sorted(Path(ultralytics.__file__).parent.glob("cfg/models/*/*rtdetr*.yaml")), folder / "others.yaml"]
        gaps = {file.name: gap(file, folder) for file in files}
    for name, value in gaps.items():
        print(f"{name:<24} {value:.1e}")
    sys.exit(max(gaps.values()) > 1e-4)


if __name__ == "__main__":
    main()
