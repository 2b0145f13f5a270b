"""Machines that the tests do not run on, as far as they can be imitated; and the process that hosts the library."""

import io
import platform
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch

from detr_yaml import DETR, UserError, ablate
from detr_yaml.hardware.cuda import problems
from detr_yaml.hardware.device import CPU, Hardware, choose_hardware, parse_devices
from detr_yaml.hardware.memory import memory_bytes
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.inference.detection import choose_detections
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.options.commands import HardwareOptions, StepOptions
from detr_yaml.training import muon
from detr_yaml.training.batch_size import settle_batch
from detr_yaml.training.job import settle
from detr_yaml.training.splits import load_data
from detr_yaml.training.step import Step
from detr_yaml.training.trial import random_batch
from detr_yaml.utils import torch_private
from detr_yaml.utils.errors import shell_command
from detr_yaml.utils.log import progress_bar
from detr_yaml.weights.stored import batch_norms
from tests.helpers import built, job_of, stopped_and_resumed, write


@pytest.fixture
def machine(monkeypatch):
    def imitate(name, driver="590.1", cuda="13.0", capability=None, listed_as=6.1, newest="compute_120"):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(problems, "nvidia_cards", lambda: [problems.Card(name, driver, listed_as)])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(capability is not None))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", newest])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)

    return imitate


@pytest.mark.parametrize(
    ("settings", "cause", "cure"),
    [
        ({"cuda": None}, "built without CUDA", "whl/cu126"),
        ({"cuda": None, "listed_as": 8.9}, "built without CUDA", "whl/cu130"),
        ({"driver": "535.104.05"}, "535.104.05, is too old", "hint: pip install"),
        ({"driver": "572.16", "listed_as": 12.0}, "572.16, is too old", "hint: update the driver to 580 or later\n"),
        ({"capability": (6, 1)}, "is sm_61", "whl/cu126"),
        ({"capability": (12, 0), "cuda": "12.6", "newest": "sm_90"}, "is sm_120", "whl/cu130"),
    ],
)
def test_a_card_that_cannot_be_used_is_explained_at_the_start(machine, capsys, settings, cause, cure):
    machine("NVIDIA GeForce GTX 1080", **settings)
    assert parse_devices("cpu") == [torch.device("cpu")]
    assert not capsys.readouterr().err
    assert parse_devices(None) == [torch.device("cpu")]
    assert all(part in said for said in [capsys.readouterr().err] for part in (cause, cure))
    with pytest.raises(UserError, match=cause):
        parse_devices("0")


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), "fp32"),
        ("NVIDIA T1000 8GB", (7, 5), "fp32"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA GeForce RTX 3060", (8, 6), "bf16"),
    ],
)
def test_each_card_gets_a_precision_that_works_on_it(machine, name, capability, precision):
    machine(name, capability=capability)
    assert choose_hardware(HardwareOptions()).precision == precision


def test_batch_norms_get_contiguous_maps_on_mps(monkeypatch):
    assert not Hardware(torch.device("mps")).channels_last
    monkeypatch.setattr(Hardware, "channels_last", False)
    graph, contiguous = built("rtdetr-nano", imgsz=96, nc=3), []
    step = Step(graph, StepOptions(), Hardware(torch.device("cpu")))
    for norm in batch_norms(graph).values():
        norm.register_forward_hook(lambda module, inputs, output: contiguous.append(inputs[0].is_contiguous()))
    step.accumulate(random_batch(2, 96, 100, seed=0))
    assert len(contiguous) > 30
    assert all(contiguous)


def test_windows_gets_its_own_quoting_and_its_real_memory(monkeypatch):
    monkeypatch.delattr("os.sysconf")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: mock.Mock(total=1234))
    assert memory_bytes() == 1234
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_command("train", r"C:\My runs\last.pt", r"data=D:\set") == r'train "C:\My runs\last.pt" data=D:\set'


def test_a_notebook_gets_progress_bars_and_a_log_file_none(monkeypatch):
    streams = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})(), io.StringIO()
    for stream in streams:
        monkeypatch.setattr(sys, "stderr", stream)
        list(progress_bar(range(3), desc="epoch 1"))
    assert ["epoch 1" in stream.getvalue() for stream in streams] == [True, False]


def test_fp32_is_true_fp32_within_each_call(tiny):
    graph, seen = built(tiny), []
    graph.rows[0].register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    runner = TorchRunner(graph, Hardware(torch.device("cpu")))
    runner(runner.prepare([torch.zeros(9, 9, 3, dtype=torch.uint8).numpy()]))
    assert (seen, torch.backends.cudnn.allow_tf32) == ([False], True)


def test_library_calls_leave_the_process_as_they_found_it(tiny, shapes):
    code = f"""
import logging, os, psutil, signal, torch, cv2
from PIL import Image

def state():
    cudnn = torch.backends.cudnn
    return [Image.MAX_IMAGE_PIXELS, logging.root.manager.disable, cudnn.allow_tf32, cudnn.benchmark, cv2.getNumThreads(),
            cudnn.conv.fp32_precision, torch.get_float32_matmul_precision(), signal.getsignal(signal.SIGTERM),
            torch.are_deterministic_algorithms_enabled(), torch.initial_seed(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")]

torch.set_float32_matmul_precision("high")
logging.disable(logging.DEBUG)
before = state()
from detr_yaml import DETR
detector = DETR({str(tiny)!r})
detector.train(data={str(shapes)!r}, epochs=1, plots=False, amp=False, deterministic=True)
detector.predict(torch.rand(3, 50, 50))
detector.export(format="torch")
assert state() == before, (state(), before)
resident = psutil.Process().memory_info().rss
torch.ones(100_000_000)
assert psutil.Process().memory_info().rss < resident + 50e6, "freed memory is no longer returned"
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_everything_works_without_torchs_private_parts(tiny, train, monkeypatch):
    expected = train(amp=False, epochs=1, optimizer="adamw"), DETR(tiny).info()["gflops"]
    without = mock.Mock(
        spec=["cpu", "ops"], cpu=mock.Mock(spec=[], get_capabilities=dict), ops=mock.Mock(aten=object())
    )
    monkeypatch.setattr(torch_private, "torch", without)
    monkeypatch.setattr(torch_private, "_dispatch_mode", lambda: None)
    monkeypatch.setattr("detr_yaml.kernels.onednn._OPERATORS", ("_gone",))
    run = train(epochs=1, optimizer="adamw")
    losses = [
        float((each.folder / "results.csv").read_text().splitlines()[1].split(",")[2]) for each in (run, expected[0])
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert DETR(tiny).info()["gflops"] == pytest.approx(expected[1], rel=0.1)
    runner = TorchRunner(built(tiny), Hardware(torch.device("cpu"), torch.bfloat16))
    found = choose_detections(*runner(runner.prepare([torch.zeros(9, 9, 3, dtype=torch.uint8).numpy()])))
    assert found.scores.shape == (1, 20)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")
def test_training_runs_under_a_limit_on_address_space_and_leaves_malloc_as_it_was(tiny, shapes):
    code = f"""
import ctypes, resource, psutil
from detr_yaml import DETR

def is_mapped_on_its_own():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return bool(ctypes.c_size_t.from_address(libc.malloc(30 << 20) - 8).value & 2)  # glibc's IS_MMAPPED

detector = DETR({str(tiny)!r})
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (3 << 30)] * 2)
detector.train({str(shapes)!r}, epochs=1, batch=4, plots=False, device="cpu")
print([is_mapped_on_its_own() for _ in range(8)][-1])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


@pytest.fixture
def small_card(monkeypatch):
    """The CPU stands in for a card, on which this many of a model's images fit."""

    def imitate(fitting):
        def settle(graph, options, samples, hardware, *rest):
            return settle_batch(graph, options, samples, Hardware(torch.device("cuda", 0)), *rest)

        monkeypatch.setattr("detr_yaml.training.job.settle_batch", settle)
        monkeypatch.setattr("detr_yaml.training.batch_size._images_that_fit", lambda graph, *_: fitting(graph))

    return imitate


@pytest.mark.parametrize(("fitting", "batch", "accumulate"), [(100, 16, 1), (15, 8, 2), (7, 4, 4), (1, 1, 16)])
def test_the_default_batch_fits_the_card_and_adds_up_to_16(
    small_card, tiny, shapes, capsys, fitting, batch, accumulate
):
    small_card(lambda graph: fitting)
    job = job_of(tiny, data=shapes)
    assert (job.batch, job.step.accumulate, job.record.arguments["accumulate"]) == (batch, accumulate, accumulate)
    assert (f"using batch={batch} accumulate={accumulate}" in capsys.readouterr().err) == (accumulate > 1)
    assert job_of(tiny, data=shapes, batch=12).batch == 12


def test_a_run_resumes_with_its_own_batch_on_a_larger_card(small_card, train, tiny):
    small_card(lambda graph: 5)
    stopped = stopped_and_resumed(train, tiny, resume=False, step=1, batch=None, epochs=4)
    small_card(lambda graph: 100)
    assert torch.load(DETR(stopped.last).train(resume=True).last)["options"]["accumulate"] == 4


def test_ablate_gives_every_model_the_batch_that_fits_the_largest(small_card, tiny, shapes, monkeypatch):
    def train_all(runs, command, devices):
        requests = [run.variant.request(command) for run in runs]
        raise SystemExit({settle(each, load_data(each.options), CPU.device, Ranks())[0].batch for each in requests})

    small_card(lambda graph: 5 if graph.spec.name == "large" else 9)
    monkeypatch.setattr("detr_yaml.experiments.ablate._train_all", train_all)
    with pytest.raises(SystemExit, match=r"\{4\}"):
        ablate(tiny, write("large.yaml", f"extends: {tiny}\nswap: {{RepC3: C2f}}"), data=shapes, seeds=1)


def test_muon_trains_where_products_into_views_are_lost(monkeypatch):
    def stepped():
        torch.manual_seed(0)
        weights, directions = (torch.randn(3, 8, 16)[1:] for _ in range(2))
        muon.GramBatch([muon.Matrices(weights, directions, 0.1)]).step(torch.tensor(1.0))
        return weights

    expected, bmm = stepped(), torch.bmm
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.Tensor, "baddbmm_", lambda *_: None)
    monkeypatch.setattr(torch, "bmm", lambda first, second, out=None: bmm(first, second))
    torch.testing.assert_close(stepped(), expected)
