import copy
import importlib.util
from dataclasses import replace

import pytest
import torch

from detr_yaml import DETR
from detr_yaml.data.loader import Batch
from detr_yaml.hardware.device import Hardware
from detr_yaml.options import TrainOptions
from detr_yaml.training import schedule
from detr_yaml.training.diagnosis import first_waiting_row
from detr_yaml.training.optimizer import orthogonalise
from detr_yaml.training.step import Step
from detr_yaml.weights.checkpoint import checkpoint_of, save_checkpoint
from tests.helpers import CONFIGS, TINY, built, built_from, identical, random_targets, write

CPU, FULL_RATE = Hardware(torch.device("cpu")), torch.tensor([1.0, 0.5])


def batch_of(counts, size=96):
    pixels = torch.randint(256, (len(counts), size, size, 3), dtype=torch.uint8)
    return Batch(pixels, *random_targets(counts), None)


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_model_takes_a_step_and_survives_a_checkpoint(path, tmp_path):
    graph = built(path, imgsz=128, nc=3)
    before, step = snapshot(graph.rows[-1]), Step(graph, TrainOptions(optimizer="adamw"), CPU)
    step.accumulate(batch_of([2, 1], 128))
    assert step.gradient[: 64 * 64].any()  # it reaches the backbone
    step.update(FULL_RATE)
    assert step.failures.tolist() == [0, 0]
    assert not identical(before, graph.rows[-1].state_dict())
    save_checkpoint(checkpoint_of(graph), tmp_path / "saved.pt")
    assert identical(DETR("saved.pt", imports=graph.spec.imports).model.state_dict(), graph.state_dict())
    (tmp_path / "saved.pt").unlink()


def test_adamw_equals_torchs_with_clipping_and_groups(tiny):
    options, ours = TrainOptions(optimizer="adamw", lr0=1e-3, backbone_lr=0.1, weight_decay=0.5), built(tiny)
    theirs, step = copy.deepcopy(ours), Step(ours, options, CPU)
    groups = [
        {"params": [p], "lr": options.lr0 * (0.1 if row < 4 else 1), "weight_decay": 0.5 * (p.dim() > 1)}
        for row, module in enumerate(theirs.rows)
        for p in module.parameters()
    ]
    optimizer, places = (
        torch.optim.AdamW(groups),
        dict(zip(step.flat.parameters, step.flat.like_parameters(step.gradient))),
    )
    for _ in range(3):
        for own, other in zip(ours.parameters(), theirs.parameters()):
            other.grad = places[own].copy_(torch.randn(own.shape)).clone().contiguous()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), options.clip)
        optimizer.step()
        step.update(FULL_RATE)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 576), (64, 64), (256, 32)])
@pytest.mark.parametrize("falloff", [0.99, 0.5])
def test_orthogonalising(shape, dtype, falloff):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = u * falloff ** torch.arange(min(shape)) @ v
    result = orthogonalise((matrix / matrix.norm()).to(dtype)[None])[0].float()
    assert torch.linalg.matrix_norm(result, 2) < 1.5
    assert (u.T @ result @ v.T).diagonal()[:6].min() > 0.55


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_that_is_not_finite_changes_nothing(tiny, optimizer):
    step = Step(built(tiny), TrainOptions(optimizer=optimizer), CPU)
    step.accumulate(batch_of([2, 1]))
    step.update(FULL_RATE)
    before = snapshot(step.graph), snapshot(step.averaged()), copy.deepcopy(step.optimizer.state())
    batch = batch_of([2, 1])
    step.accumulate(batch._replace(pixels=batch.pixels * torch.nan))
    step.update(FULL_RATE)
    assert step.failures.tolist() == [1, 1]
    assert identical(before[0], step.graph.state_dict())
    assert identical(before[1], step.averaged().state_dict())
    assert all(map(torch.equal, before[2], step.optimizer.state()))
    step.accumulate(batch_of([2, 1]))
    step.update(FULL_RATE)
    assert step.failures.tolist() == [1, 0]


def test_fp16_scales_the_loss_and_backs_off(tiny):
    step = Step(built(tiny), TrainOptions(), replace(CPU, dtype=torch.float16))
    step.loss_scale.fill_(2.0**30)
    step.accumulate(batch_of([1], 64))
    step.update(FULL_RATE)
    assert (step.loss_scale.item(), step.failures[0].item()) == (2.0**29, 1)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
@pytest.mark.parametrize("model", ["rtdetr-nano", "detr-r50"])
def test_the_step_reads_nothing_back(model, monkeypatch):
    """Tensors on the meta device have no values, so any read, or any shape that depends on one, raises."""
    meta = torch.device("meta")
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *_, **__: None)  # torch's own kernel has no meta form
    step = Step(built(model, imgsz=96, nc=3), TrainOptions(), Hardware(meta, kernels=True))
    step.accumulate(batch_of([2, 0])._replace(padding_mask=torch.zeros(2, 96, 96, dtype=torch.bool)).to(meta))
    step.update(FULL_RATE.to(meta))
    assert step.totals.is_meta
    step.criterion = replace(step.criterion, triton=False)
    with pytest.raises(NotImplementedError, match="meta"):  # whereas scipy's round trip is caught
        step.accumulate(batch_of([2, 0]).to(meta))


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_the_loss_compiles_as_one_graph(tiny):
    from torch._dynamo.backends.common import aot_autograd

    def stop(graph, inputs):
        names = {str(node.target) for node in graph.graph.nodes}
        raise RuntimeError(f"traced {sorted(name for name in names if 'detr_yaml' in name)}")

    step = Step(built(tiny), TrainOptions(compile=True), replace(CPU, dtype=torch.bfloat16, kernels=True))
    with pytest.raises(RuntimeError, match=r"traced .*detr_yaml.assign.*detr_yaml.sample"):
        torch.compile(step.loss_terms, backend=aot_autograd(fw_compiler=stop), fullgraph=True)(batch_of([2, 0]))


def test_a_row_that_cannot_be_captured_is_named(tiny):
    write(
        "mine.py",
        "import torch\nclass Peek(torch.nn.Module):\n    def forward(self, x):\n        return x * x.mean().item()",
    )
    images, plain = torch.rand(1, 3, 96, 96), built(tiny)
    peeking = built_from("imports: [mine.py]\n" + TINY.replace("AIFI, [64, 4]", "Peek, []"))
    assert first_waiting_row(peeking, lambda: peeking(images)).startswith("row 4 (Peek)")
    assert first_waiting_row(plain, lambda: plain(images)) is None


@pytest.mark.parametrize(("freeze", "frozen"), [(2, [0, 1]), ("[1,4]", [1, 4]), ([3], [3]), ("backbone", [0, 1, 2, 3])])
def test_frozen_rows_stay_as_they_are(tiny, freeze, frozen):
    graph = built(tiny)
    before, step = list(map(snapshot, graph.rows)), Step(graph, TrainOptions.parse({"freeze": freeze}), CPU)
    step.accumulate(batch_of([2, 1]))
    step.update(FULL_RATE)
    assert [
        n for n, row in enumerate(step.averaged().rows) if before[n] and identical(before[n], row.state_dict())
    ] == frozen


def test_the_schedule_scales_with_the_run():
    options = TrainOptions(warmup=0.05, decay=0.5)
    rates = [schedule.rate(options, step, step / 200) for step in (5, 10, 100, 150, 200)]
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0])
    assert schedule.rate(options, 2000, 0.001) == 1
    assert [schedule.blend(options, step) for step in (1, 201, 10**7)] == pytest.approx([1, 1 / 21, 1e-4])
    assert schedule.blend(TrainOptions(ema_ramp=2000), 2000) == pytest.approx(1 - 0.9999 * (1 - 1 / torch.e))
