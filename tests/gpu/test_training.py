"""Training on a real CUDA device: `scripts/test --gpu`."""

import csv
import gc

import pytest
import torch

from detr_yaml import DETR
from detr_yaml.graph.model import Form
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.row_check import check_rows
from tests.hardware.sweep import SWEEP, assert_gradients_are_right
from tests.helpers import CONFIGS, TINY, built, identical, stopped_and_resumed, tensors_of, write

CUDA = torch.device("cuda", 0)
CAPTURED, PLAIN = {"kernels": True, "cuda_graph": True}, {"kernels": False, "cuda_graph": False}
FAMILIES = ["rtdetr-nano", "rtdetr-l", "rtdetr-dla34-ida", "rtdetr-timm-resnet18", "rtdetr-r18-bifpn", "dfine-s"]
FAMILIES += ["rtdetr-dinov2-s", "rfdetr-nano"]


def losses(run):
    rows = csv.DictReader((run.folder / "results.csv").read_text().splitlines())
    return [
        sum(float(value) for key, value in row.items() if key.startswith("train/") and key.endswith("_loss"))
        for row in rows
    ]


def assert_stayed_captured(printed):
    assert "with kernels and cuda_graph" in printed
    assert not any(words in printed for words in ("without a CUDA graph", "without torch.compile", "skipped"))


@pytest.fixture
def in_fp16(monkeypatch):
    monkeypatch.setattr("detr_yaml.hardware.device._fast_dtype", lambda device: torch.float16)


@pytest.mark.parametrize("model", FAMILIES)
def test_a_captured_run_has_the_plain_runs_losses(model, train, capsys):
    captured = train(DETR(model, pretrained=False, imgsz=128), **CAPTURED)
    assert_stayed_captured(capsys.readouterr().err)
    plain = train(DETR(model, pretrained=False, imgsz=128), **PLAIN)
    assert losses(captured) == pytest.approx(losses(plain), rel=0.1)


def test_detr_trains_with_images_of_their_own_shapes(train):
    with_kernels, plain = (train(DETR("detr-r50", pretrained=False, imgsz=128), kernels=on) for on in (True, False))
    assert losses(with_kernels) == pytest.approx(losses(plain), rel=0.1)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224"])
def test_a_vit_with_rotary_positions_is_captured(name, train, capsys):
    rows = TINY.replace("[-1, 1, Conv, [16, 3, 2]]", f"[-1, 1, ViT, [{name}, [1]]]").replace("imgsz: 96", "imgsz: 256")
    train(write("vit.yaml", rows.replace("Conv, [32, 3, 2]", "Conv, [32]")), **CAPTURED)
    assert_stayed_captured(capsys.readouterr().err)


@pytest.mark.parametrize(
    "options",
    [{}, {"amp": False}, {"compile": True}, {"multi_scale": True}, {"batch": 4, "accumulate": 2}],
    ids=str,
)
def test_a_captured_run_learns_as_the_cpu_does(options, trained, train, capsys):
    on_cpu, data = trained
    capsys.readouterr()
    run = train(**{"data": data, "epochs": 8, "batch": 8} | CAPTURED | options)
    assert_stayed_captured(capsys.readouterr().err)
    assert run.metrics["map"] > 0.7 * on_cpu.metrics["map"] > 0.1


def test_fp16_learns_as_the_cpu_does(trained, in_fp16, train):
    on_cpu, data = trained
    assert train(data=data, epochs=8, batch=8, **CAPTURED).metrics["map"] > 0.7 * on_cpu.metrics["map"] > 0.1


def test_another_optimiser_follows_a_captured_backward_pass(train):
    captured, plain = (train(optimizer="SGD", epochs=4, **path) for path in (CAPTURED, PLAIN))
    assert losses(captured) == pytest.approx(losses(plain), rel=0.1)


def test_a_deterministic_run_resumes_exactly(train, tiny):
    whole, resumed = train(deterministic=True), stopped_and_resumed(train, tiny, deterministic=True)
    assert identical(tensors_of(whole.last), tensors_of(resumed.last))


def test_a_captured_run_resumes(train, tiny):
    whole, resumed = train(epochs=4, **CAPTURED), stopped_and_resumed(train, tiny, step=7, epochs=4, **CAPTURED)
    assert losses(resumed) == pytest.approx(losses(whole), rel=0.1)


def test_a_drop_in_that_waits_for_the_device_is_named_and_trains(train, capsys):
    write(
        "waits.py",
        "import torch\nclass Waits(torch.nn.Module):\n    def forward(self, x):\n        return x / x.abs().max().item()",
    )
    model = write("model.yaml", "imports: [waits.py]\n" + TINY.replace("AIFI, [64, 4]", "Waits, []"))
    assert train(model, **CAPTURED).finished
    assert "training without a CUDA graph: row 4 (Waits)" in capsys.readouterr().err


def test_runs_in_one_process_leave_no_memory_behind(train):
    held = []
    for _ in range(4):
        train(**CAPTURED)
        gc.collect()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[3] <= held[1] + 2**23


@pytest.mark.parametrize(
    ("model", "gigabytes", "path"), [("r18", 6, CAPTURED), ("r50", 6, PLAIN), ("r50", 12, CAPTURED)]
)
def test_the_default_batch_fits_a_small_card(model, gigabytes, path, train, monkeypatch, capsys):
    usable, total = (gigabytes - 0.5) * 2**30, torch.cuda.mem_get_info()[1]  # CUDA itself takes the rest
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (usable - torch.cuda.memory_reserved(), usable))
    torch.cuda.set_per_process_memory_fraction(usable / total)
    try:
        run = train(DETR(f"rtdetr-{model}", pretrained=False), batch=None, epochs=4, **path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    options, printed = torch.load(run.last)["options"], capsys.readouterr().err
    assert options["batch"] * options["accumulate"] == 16 > options["batch"] > 1
    assert "without a CUDA graph" not in printed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("row", SWEEP)
def test_a_checked_rows_gradients_are_those_of_fp32(row, dtype):
    assert_gradients_are_right(row, Hardware(CUDA, dtype))


@pytest.mark.parametrize("model", CONFIGS, ids=lambda path: path.stem)
def test_no_bundled_model_is_demoted(model, monkeypatch):
    for seed in range(5):
        torch.manual_seed(seed)
        monkeypatch.setattr("detr_yaml.hardware.row_check._found", {})
        forms = check_rows(built(model, imgsz=320).train(), Hardware(CUDA, torch.bfloat16))
        assert set(forms.values()) == {Form()}
