"""Drop-ins, losses and transforms that would train without an error, and give a wrong model."""

import pytest

from tests.helpers import TINY, write

MISTAKES = """
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import box_convert
from detr_yaml.losses.boxes import iou_and_giou

class InAList(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.branches = [nn.Conv2d(channels, channels, 1)]
    def forward(self, x):
        return self.branches[0](x)

class MadeInForward(nn.Module):
    def forward(self, x):
        return x + nn.Conv2d(x.shape[1], x.shape[1], 1)(x)

class Unsaved(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gains = torch.rand(channels, 1, 1)
    def forward(self, x):
        return x * self.gains

class AlwaysDropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3)

class NormInForward(nn.Module):
    def forward(self, x):
        return nn.GroupNorm(4, x.shape[1])(x)

class Spare(nn.Identity):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)

class Sound(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.drop, self.gate = nn.Conv2d(channels, channels, 1), nn.Dropout(0.3), nn.Parameter(torch.zeros(1))
        self.order, self.fixed = [self.conv, self.drop], torch.ones(1)
    def forward(self, x):
        return x + self.gate * self.order[1](self.order[0](x)) * self.fixed

class Poisoned(nn.Module):
    def forward(self, x):
        return x * torch.nan if self.training else x

def similarity(predicted, target):
    return iou_and_giou(predicted, target)[0]

def as_fractions(image, boxes, labels, random):
    return image, boxes / len(image), labels

def as_xywh(image, boxes, labels, random):
    return image, box_convert(torch.tensor(boxes), "xyxy", "xywh").numpy(), labels
"""


@pytest.fixture
def train_with(cli, shapes):
    def run(module, *options, status):
        write("mistakes.py", MISTAKES)
        model = write("model.yaml", "imports: [mistakes.py]\n" + TINY.replace("AIFI, [64, 4]", f"{module}, []"))
        options += (f"data={shapes}", "epochs=1", "fraction=0.25", "plots=false")
        return cli("train", model, *options, status=status).err

    return run


@pytest.mark.parametrize(
    ("module", "status", "cause", "cure"),
    [
        ("InAList", 2, "`branches` is a plain list", "nn.ModuleList"),
        ("MadeInForward", 2, "makes a new layer or parameter in every call", "`__init__`"),
        ("Unsaved", 2, "random values that no checkpoint would hold", "register_buffer"),
        ("AlwaysDropping", 0, "is random in evaluation", "training=self.training"),
        ("NormInForward", 0, "a layer that is never trained or saved", "`__init__`"),
        ("Spare", 0, "never trains spare.weight and 1 more", "delete it"),
    ],
)
def test_a_mistake_in_a_row_is_named_with_its_cure(train_with, module, status, cause, cure):
    printed = train_with(module, status=status)
    assert all(part in printed for part in (f"row 4 ({module})", cause, cure))


def test_a_sound_row_gets_no_warning(train_with):
    assert "warning" not in train_with("Sound", status=0)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("box_loss=similarity", "return 1 minus that"),
        ("box_loss=[inner_giou, {ratio: -1}]", "ratio must be above 0"),
        ("box_loss=[nwd, {constant: -1}]", "would not prefer the right one"),
        ("transform=as_fractions", "gives fractions of the image"),
        ("transform=as_xywh", "a width and a height"),
    ],
)
def test_a_loss_or_a_transform_that_would_teach_wrong_boxes_is_refused(train_with, option, message):
    assert message in train_with("nn.Identity", option, status=2)


def test_a_run_with_no_finite_step_fails(train_with):
    assert "no step was finite; NaN or infinity first appears in the output of row 4" in train_with(
        "Poisoned", status=2
    )
