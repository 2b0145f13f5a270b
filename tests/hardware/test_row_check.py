"""Rows that are wrong in some precision or layout. Where a fault is a library's, a drop-in imitates it too."""

import sys

import pytest
import torch

from detr_yaml import DETR, UserError
from detr_yaml.graph.model import Form
from detr_yaml.hardware import row_check
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.row_check import check_rows
from detr_yaml.utils.torch_private import cpu_has_bf16
from tests.fake_cuda import CUDA, fake_cuda
from tests.hardware.sweep import SWEEP, assert_gradients_are_right
from tests.helpers import TINY, built, built_from, write

BF16 = Hardware(torch.device("cpu"), torch.bfloat16)
FAULTY = """
import os, signal, time, torch
from torch import nn
from torch.nn import functional as F

def is_fast(x):
    return x.dtype == torch.bfloat16 and not x.is_contiguous()

class Spoilt(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault if is_fast(x) else None
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        if ctx.fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        began = time.process_time()
        while ctx.fault == "hang" and time.process_time() < began + 2:
            pass
        return gradient * {"wrong": 1.3, "nan": torch.nan}.get(ctx.fault, 1), None

class Faulty(nn.Conv2d):
    def __init__(self, channels, fault=""):
        super().__init__(channels, channels, 1)
        self.fault, self.gate = fault, nn.Parameter(torch.zeros(1))
    def forward(self, x):
        return self.gate * Spoilt.apply(super().forward(x), self.fault)

class Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel):
        ctx.kernel = kernel
        return F.conv2d(x, kernel, padding=1, groups=len(kernel))
    @staticmethod
    def backward(ctx, gradient):
        return F.conv2d(gradient, ctx.kernel, padding=1, groups=len(ctx.kernel)), None

class OwnBackward(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("kernel", torch.full((channels, 1, 3, 3), 1 / 9))
    def forward(self, x):
        return Blur.apply(x, self.kernel)

class Cancelling(nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 1)
        self.scores = nn.Parameter(torch.randn_like(self.weight) / 8)
    def forward(self, x):
        return super().forward(x) * F.conv2d(x, self.scores).softmax(1).sum(1, keepdim=True)

class Broken(nn.Module):
    def forward(self, x):
        return x[99] if self.training else x
"""


def with_row(row):
    write("faulty.py", FAULTY)
    return write("model.yaml", "imports: [faulty.py]\n" + TINY.replace("[-1, 1, AIFI, [64, 4]]", row))


@pytest.fixture
def in_bf16(monkeypatch):
    monkeypatch.setattr("detr_yaml.hardware.device.cpu_has_bf16", lambda: True)
    if not cpu_has_bf16():  # torch emulates it, but oneDNN does not
        monkeypatch.setattr("detr_yaml.kernels.onednn.is_available", lambda: False)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("wrong", "is off by 30%"),
        ("nan", "is not finite"),
        ("hang", "it hangs"),
        pytest.param("crash", "it crashes", marks=pytest.mark.skipif(sys.platform != "linux", reason="needs fork")),
    ],
)
def test_a_row_that_fails_in_the_quickest_form_takes_the_next(fault, said, monkeypatch, capsys):
    if fault == "hang":
        monkeypatch.setattr(row_check, "_SECONDS_TO_HANG", 0.7)
    forms = check_rows(built(with_row(f"[-1, 1, Faulty, [{fault}]]")).train(), BF16)
    assert {position: form for position, form in forms.items() if form != Form()} == {4: Form(contiguous=True)}
    printed = capsys.readouterr().err
    assert "row 4 (Faulty) runs in bf16 and contiguous, since in bf16 and channels-last" in printed
    assert said in printed


def test_a_backward_of_its_own_trains_in_fp32_and_is_named(in_bf16, cli, shapes):
    model = with_row("[-1, 1, OwnBackward, []]")
    printed = cli("train", model, f"data={shapes}", "epochs=1", "plots=false").err
    assert "row 4 (OwnBackward) runs in fp32 and channels-last" in printed
    assert "skipped" not in printed


def test_a_row_that_fails_in_every_form_is_refused_before_any_folder_is_made(train, tmp_path):
    with pytest.raises(UserError, match=r"(?s)row 4 \(Broken\): in training, it raises IndexError.*faulty.py:\d+"):
        train(with_row("[-1, 1, Broken, []]"))
    assert not (tmp_path / "runs").exists()


def test_a_gradient_that_is_zero_but_for_rounding_is_no_fault():
    """DETR's first self-attention has one, since all its values are alike."""
    assert set(check_rows(built(with_row("[-1, 1, Cancelling, []]")).train(), BF16).values()) == {Form()}


def test_a_layer_that_is_made_for_one_size_is_checked_at_it():
    graph = built_from(TINY.replace("AIFI, [64, 4]", "nn.LayerNorm, [[64, 20, 20]]").replace("imgsz: 96", "imgsz: 320"))
    assert set(check_rows(graph.train(), Hardware(torch.device("cpu"))).values()) == {Form()}


def test_dropout_is_no_fault():
    graph = built_from(TINY.replace("AIFI, [64, 4]", "nn.Dropout, [0.5]")).train()
    assert set(check_rows(graph, BF16).values()) == {Form()}


@pytest.mark.skipif(not cpu_has_bf16(), reason="emulated bf16 takes other kernels")
@pytest.mark.parametrize("row", SWEEP)
def test_a_checked_rows_gradients_are_those_of_fp32(row):
    assert_gradients_are_right(row, BF16)


@pytest.mark.skipif(not cpu_has_bf16(), reason="the faults are in the kernels for bf16")
@pytest.mark.parametrize("row", ["4: [-1, 1, Conv, [80, 3, {d: 7, g: 32}]]", "1: [-1, 1, DWConv, [32, 31]]"])
def test_depthwise_rows_that_torch_gets_wrong_train(row, cli, shapes):
    model = write("model.yaml", f"extends: rtdetr-nano.yaml\ninsert_after: {{{row}}}")
    assert "skipped" not in cli("train", model, f"data={shapes}", "imgsz=128", "epochs=1", "plots=false").err
    assert all(tensor.isfinite().all() for tensor in DETR("runs/train/weights/last.pt").model.state_dict().values())


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_the_check_runs_on_cuda(tiny):
    graph = built(tiny).train()
    with fake_cuda():
        assert set(check_rows(graph.to(CUDA), Hardware(CUDA, torch.float16)).values()) == {Form()}
