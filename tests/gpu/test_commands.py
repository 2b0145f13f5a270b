"""The other commands on a real CUDA device, with weights that the CPU trained: `scripts/test --gpu`."""

import pytest

import detr_yaml
from detr_yaml import DETR
from tests.helpers import TINY, write

QUIET = {"plots": False, "save_json": False}


@pytest.mark.parametrize(
    "options",
    [{}, {"amp": False}, {"kernels": True}, {"cuda_graph": True}, {"kernels": True, "cuda_graph": True}],
    ids=str,
)
def test_val_gives_the_cpus_ap(options, trained, capsys):
    run, data = trained
    found = DETR(run.best).val(data, batch=4, **QUIET, **options)["map"]
    assert found == pytest.approx(run.metrics["map"], abs=0.02)
    assert "without a CUDA graph" not in capsys.readouterr().err


def test_tiles_give_the_cpus_ap(trained):
    run, data = trained
    on_gpu, on_cpu = (DETR(run.best).val(data, tile=128, device=device, **QUIET)["map"] for device in ("0", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.02) and on_cpu > 0.02


@pytest.mark.parametrize("half", [False, True])
def test_an_exported_program_runs_there(half, trained):
    run, data = trained
    path = DETR(run.best).export(format="torch", half=half)
    assert detr_yaml.val(path, data, device="0", **QUIET)["map"] == pytest.approx(run.metrics["map"], abs=0.02)


def test_an_edit_keeps_its_accuracy(trained, train):
    run, data = trained
    edited = write("edited.yaml", TINY.replace("RepC3, [64, 0.5]", "C2f, [64]"))
    warm, cold = (train(edited, data=data, pretrained=run.best, epochs=1, warm_start=on) for on in (True, False))
    assert warm.metrics["map"] > max(cold.metrics["map"], 0.7 * run.metrics["map"])


def test_a_pruned_model_keeps_its_accuracy(trained):
    run, data = trained
    assert DETR(DETR(run.best).prune(data, flops=0.7)).val(data, **QUIET)["map"] > 0.7 * run.metrics["map"]


def test_a_student_learns_from_its_teacher(trained, train):
    run, data = trained
    assert train(data=data, epochs=8, batch=8, teacher=run.best).metrics["map"] > 0.7 * run.metrics["map"]


def test_ablate_benchmark_and_explain(trained, tiny, shapes, cli):
    run, data = trained
    variant = write("variant.yaml", f"extends: {tiny}\nswap: {{RepC3: C2f}}")
    assert "variant" in cli("ablate", tiny, variant, f"data={shapes}", "epochs=1", "seeds=2").out
    assert "bf16" in cli("benchmark", run.best, "runtimes=pytorch").out
    assert all(path.is_file() for path in DETR(run.best).explain(next(data.rglob("*.jpg"))))
