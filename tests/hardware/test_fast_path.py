import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

from detr_yaml.data.frames import Frames
from detr_yaml.experiments import doctor
from detr_yaml.hardware import children
from detr_yaml.hardware.cuda import fast_path
from detr_yaml.hardware.cuda.fast_path import Measurement, Trial
from detr_yaml.hardware.device import Hardware, has_triton
from detr_yaml.inference import runtimes
from detr_yaml.inference import trial as prediction
from detr_yaml.training import job, run_length
from detr_yaml.training import trial as training
from tests.hardware import stand_ins
from tests.helpers import job_of

GPU, CPU = Hardware(torch.device("cuda", 0), torch.bfloat16), Hardware(torch.device("cpu"))


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "Stand-in 9000")
    monkeypatch.setattr(fast_path, "has_triton", lambda: True)
    monkeypatch.setattr(fast_path, "versions", lambda: {"torch": "2.14"})


def chosen(measure, kernels=None, cuda_graph=None):
    return fast_path.choose(Trial("training", measure, False), GPU, kernels, cuda_graph).path


@pytest.mark.parametrize(
    ("child", "path", "said"),
    [
        (stand_ins.right, "kernels and cuda_graph", None),
        (stand_ins.slower, "plain", None),
        (stand_ins.wrong_capture, "kernels", "kernels and cuda_graph gave wrong results"),
        (stand_ins.not_a_number, "plain", "kernels gave wrong results"),
        (stand_ins.crashing, "plain", "trial failed (it ended with status -11)"),
        (stand_ins.raising, "plain", "trial failed (RuntimeError: illegal memory access)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_part_is_used_only_if_it_agrees_and_is_quicker(gpu, capsys, child, path, said):
    assert chosen(child) == path
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert len(warnings) == (said is not None)
    assert all(said in line for line in warnings)
    with mock.patch.object(children, "call", side_effect=AssertionError("the verdict was not kept")):
        assert chosen(child) == path


def test_a_hang_costs_its_time_limit_and_one_line(gpu, capsys, monkeypatch):
    monkeypatch.setattr(fast_path, "TIME_LIMIT", 3)
    assert chosen(stand_ins.hanging) == "plain"
    assert "did not finish in 3 s" in capsys.readouterr().err


@pytest.fixture
def in_process(gpu, monkeypatch):
    calls = []
    monkeypatch.setattr(children, "call", lambda function, *given, seconds: calls.append(1) or function(*given))
    return calls


def test_options_override_the_verdict(in_process):
    assert [chosen(None, True, True), chosen(None, False), chosen(None, True, False)] == [
        "kernels and cuda_graph",
        "plain",
        "kernels",
    ]
    assert not in_process
    assert [chosen(stand_ins.slower, True), chosen(stand_ins.slower, None, False)] == ["kernels", "plain"]


def test_another_gpu_driver_or_version_is_tried_anew(in_process, monkeypatch):
    chosen(stand_ins.right)
    for target, value in (
        ("torch.cuda.get_device_name", "Another"),
        ("detr_yaml.hardware.cuda.problems.nvidia_cards", [fast_path.problems.Card("Another", "600.1")]),
        ("detr_yaml.hardware.cuda.fast_path.versions", {"torch": "2.15"}),
    ):
        monkeypatch.setattr(target, lambda *_, value=value: value)
        chosen(stand_ins.right), chosen(stand_ins.right)
    assert len(in_process) == 4


def test_a_busy_gpu_leaves_no_verdict(gpu):
    with mock.patch.object(children, "call", side_effect=children.ChildFailed("CUDA out of memory")) as call:
        chosen(None), chosen(None)
    assert call.call_count == 2


@pytest.mark.parametrize(
    ("settings", "obstacle", "path"),
    [
        ({"epochs": 2}, None, "plain"),
        ({"epochs": 1000}, None, "kernels and cuda_graph"),
        ({"time": 1.0}, None, "kernels and cuda_graph"),
        ({"epochs": 1000}, "row 4 (Mine) draws random numbers on the host", "kernels"),
        ({"epochs": 1000, "deterministic": True}, None, "plain"),
        ({"epochs": 2, "cuda_graph": True}, None, "kernels and cuda_graph"),
    ],
)
def test_a_long_run_switches_the_fast_path_on(in_process, tiny, shapes, monkeypatch, settings, obstacle, path):
    monkeypatch.setattr(job, "choose_hardware", lambda options, device: GPU)
    monkeypatch.setattr(run_length, "has_triton", lambda: True)
    monkeypatch.setattr(job, "check_rows", lambda graph, hardware: graph.forms)
    monkeypatch.setattr("torch.cuda.device", mock.MagicMock())
    monkeypatch.setattr(training, "TRIAL", replace(training.TRIAL, measure=stand_ins.right))
    monkeypatch.setattr(training, "step_capture_obstacle", lambda *_: obstacle)
    settled = job_of(tiny, data=shapes, batch=16, **settings)
    assert settled.hardware.path == path
    assert settled.record.arguments["kernels"] is None  # args.yaml must serve on other machines too


def test_only_a_long_source_is_worth_a_trial(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    image = torch.zeros(3, 8, 8)
    assert [runtimes.is_long(Frames(source)) for source in (image, [image] * 2000, 0)] == [False, True, True]


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_the_trials_pass_the_real_kernels_and_catch_a_wrong_one(tiny, monkeypatch):
    """In Triton's interpreter."""
    small = str(tiny.with_name("small.yaml"))
    tiny.with_name("small.yaml").write_text(
        tiny.read_text().replace("64, 20, 4, 4, 2, 128, {denoising: 20}", "16, 4, 2, 1, 1, 16, {denoising: 0}")
    )
    paths = [CPU, replace(CPU, kernels=True)]
    monkeypatch.setattr(training, "milliseconds_of", lambda *_: 1.0)

    def verdicts():
        trials = training.measure(paths, small, 64, 2), prediction.measure(paths, small, 64)
        return [measurements[1].agrees for measurements in trials]

    assert verdicts() == [True, True]
    from detr_yaml.kernels import sampling

    real = sampling.sample
    monkeypatch.setattr(sampling, "sample", lambda values, locations, *rest: real(values, locations.flip(-1), *rest))
    assert verdicts() == [False, False]


def test_doctor(cli, tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(children, "call", lambda function, *given, seconds: function(*given, str(tiny), 96))
    report = json.loads(cli("doctor", "--json").out)
    assert report["system"]["torch"] == torch.__version__
    assert [timing["task"] for timing in report["timings"] if timing["milliseconds"] > 0] == ["training", "prediction"]
    assert len(report["checks"]) >= 2
    assert not report["problems"]

    monkeypatch.setattr(doctor, "check_against_cpu", lambda *_: {"training": Measurement(0.5, 0.03)})
    monkeypatch.setattr(doctor.problems, "cuda_problem", lambda: "this torch was built without CUDA")
    text = cli("doctor", status=2).out
    assert all(part in text for part in ("FAILED", "training: off by 0.5", "built without CUDA"))
    assert str(tmp_path) not in text
