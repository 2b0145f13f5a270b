import copy
import importlib.util
from dataclasses import replace

import pytest
import torch

from detr_yaml import DETR
from detr_yaml.data.loader import Batch
from detr_yaml.hardware.device import Hardware
from detr_yaml.kernels import winograd
from detr_yaml.options.commands import TrainOptions
from detr_yaml.options.parsing import Choice
from detr_yaml.training import optim
from detr_yaml.training.step import Accelerated, Step
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.utils.torch_private import watch_operations
from detr_yaml.weights.checkpoint import checkpoint_of, save_checkpoint
from tests.helpers import CONFIGS, TINY, built, built_from, identical, random_targets, randomised

CPU, FULL_RATE = Hardware(torch.device("cpu")), torch.tensor([1.0, 0.5])


def batch_of(counts, size=96, channels=3):
    pixels = torch.randint(256, (len(counts), size, size, channels), dtype=torch.uint8)
    return Batch(pixels, *random_targets(counts), None)


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_model_takes_a_step_and_survives_a_checkpoint(path, tmp_path):
    size = 256 if path.stem == "dfine-n" else 128  # it has no level at stride 8
    graph = built(path, imgsz=size, nc=3)
    before, step = snapshot(graph.rows[-1]), Step(graph, TrainOptions(optimizer=Choice("adamw")), CPU)
    step.accumulate(batch_of([2, 1], size, graph.preprocessing.ch))
    assert step.gradients[next(iter(step.flat.kinds))].any()  # it reaches the backbone
    step.update(FULL_RATE)
    assert step.skipped.tolist() == [0, 0]
    assert not identical(before, graph.rows[-1].state_dict())
    save_checkpoint(checkpoint_of(graph), tmp_path / "saved.pt")
    assert identical(DETR("saved.pt", imports=graph.spec.imports).model.state_dict(), graph.state_dict())
    (tmp_path / "saved.pt").unlink()


def test_adamw_equals_torchs_with_clipping_and_groups(tiny):
    options, ours = TrainOptions(optimizer=Choice("adamw"), lr0=1e-3, backbone_lr=0.1, weight_decay=0.5), built(tiny)
    theirs, step = copy.deepcopy(ours), Step(ours, options, CPU)
    groups = [
        {"params": [p], "lr": options.lr0 * (0.1 if row < 4 else 1), "weight_decay": 0.5 * (p.dim() > 1)}
        for row, module in enumerate(theirs.rows)
        for p in module.parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    for _ in range(3):
        for name, other in theirs.named_parameters():
            other.grad = step.gradients[name].copy_(torch.randn(other.shape)).clone().contiguous()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), options.clip)
        optimizer.step()
        step.update(FULL_RATE)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("block", [0, 64])
def test_muon_equals_torchs_on_each_block(tiny, block):
    graph, options = built(tiny), TrainOptions(lr0=0.01, weight_decay=0.5, clip=1e9, muon_block=block)
    step = Step(graph, options, CPU)

    def blocks(tensor):
        return tensor.detach().flatten(1).split(block if block and len(tensor) % block == 0 else len(tensor))

    hidden = {name: graph.get_parameter(name) for name, kind in step.flat.kinds.items() if kind.shape != (0, 0)}
    starts = {name: [part.clone() for part in blocks(weight)] for name, weight in hidden.items()}
    theirs = {name: [part.clone().requires_grad_() for part in parts] for name, parts in starts.items()}
    # Its update is half the size of ours, and its decay goes by the rate too.
    optimizer = torch.optim.Muon(tensors_in(theirs), 0.02, 0.25, momentum=0.85, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for name, parts in theirs.items():
            for part, gradient in zip(parts, blocks(step.gradients[name].normal_())):
                part.grad = gradient.clone()
        optimizer.step()
        step.update(FULL_RATE)
    assert {(128, 64), (64, 128), (64, 576), (32, 288)} <= {tuple(w.flatten(1).shape) for w in hidden.values()}
    for name, weight in hidden.items():
        for ours, other, start in zip(blocks(weight), theirs[name], starts[name]):
            assert (ours - other).norm() < 0.04 * (other - start).norm(), name  # torch iterates in bf16


def test_muon_is_stable_on_gradients_of_low_rank_whatever_precision_the_program_allows(tiny):
    step = Step(built(tiny), TrainOptions(lr0=1.0, weight_decay=0), CPU)
    name = "rows.4.fc1.weight"
    before = step.flat.parameters[name].clone()
    step.gradients[name].copy_(torch.randn(64, 1) @ torch.randn(1, 64))
    torch.set_float32_matmul_precision("medium")
    try:
        step.update(FULL_RATE)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 0.6 < torch.linalg.matrix_norm(step.flat.parameters[name] - before, 2) / (0.4 * 8) < 1.3


@pytest.mark.parametrize("model", ["rtdetr-r18", "detr-r50"])
def test_the_update_dispatches_few_operations(model):
    graph, operations = built(model, imgsz=128), []
    graph.origins = {name: "detector" for name in graph.state_dict() if "score" not in name and "class" not in name}
    step = Step(graph, TrainOptions(), CPU)
    with watch_operations(lambda operator, *_: operations.append(operator)):
        step.update(FULL_RATE)
    assert 100 < len(operations) <= 300


def test_a_backward_pass_that_does_not_compile_falls_back_with_its_reason(tiny, monkeypatch, capsys):
    from torch._dynamo.backends.common import aot_autograd

    def refuse(graph, inputs):
        raise RuntimeError("no C++ compiler was found")

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=refuse)
    steps, batch = (
        [Step(built_from(TINY.replace("denoising: 20", "denoising: 0")), TrainOptions(), CPU)],
        batch_of([2, 1]),
    )
    steps.append(Step(copy.deepcopy(steps[0].ema_model()), TrainOptions(freeze_norm=False), CPU))
    steps[1].graph.rows[0].forward = torch.compile(steps[1].graph.rows[0].forward, backend=backend)
    eager = type(steps[1].graph.rows[0]).forward.__get__(steps[1].graph.rows[0])

    def compiled_loss(batch):
        terms = steps[1].loss_terms(batch)
        steps[1].graph.rows[0].forward = eager
        return terms

    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled_loss)
    for step, compiled in zip(steps, (False, True)):
        Accelerated(step, compiled).accumulate(batch)
    assert "without torch.compile, which failed: no C++ compiler was found" in capsys.readouterr().err
    torch.testing.assert_close(steps[1].gradients, steps[0].gradients)


def test_a_run_resumed_in_fp16_gets_a_fresh_loss_scale(tiny):
    before, after = (Step(built(tiny), TrainOptions(), replace(CPU, dtype=d)) for d in (torch.bfloat16, torch.float16))
    after.load_state_dict(before.state_dict())
    before.load_state_dict(after.state_dict())
    assert (before.loss_scale.item(), after.loss_scale.item()) == (1, 1024)


def test_the_decoder_survives_an_overflow_in_fp16(tiny):
    graph = built(tiny)
    graph.head.layers[0].linear2.bias.data[0] = 1e5
    with torch.autocast("cpu", torch.float16):
        assert graph(torch.rand(1, 3, 96, 96)).logits.isfinite().all()


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_that_is_not_finite_changes_nothing(tiny, optimizer):
    step = Step(built(tiny), TrainOptions(optimizer=Choice(optimizer)), CPU)
    step.accumulate(batch_of([2, 1]))
    step.update(FULL_RATE)
    before = snapshot(step.graph), snapshot(step.ema_model()), copy.deepcopy(tensors_in(step.optimizer.state_dict()))
    batch = batch_of([2, 1])
    step.accumulate(batch._replace(pixels=batch.pixels * torch.nan))
    step.update(FULL_RATE)
    assert step.skipped.tolist() == [1, 1]
    assert identical(before[0], step.graph.state_dict())
    assert identical(before[1], step.ema_model().state_dict())
    assert all(map(torch.equal, before[2], tensors_in(step.optimizer.state_dict())))
    step.accumulate(batch_of([2, 1]))
    step.update(FULL_RATE)
    assert step.skipped.tolist() == [1, 0]


def test_fp16_scales_the_loss_and_backs_off(tiny):
    step = Step(built(tiny), TrainOptions(), replace(CPU, dtype=torch.float16))
    step.loss_scale.fill_(2.0**30)
    step.accumulate(batch_of([1], 64))
    step.update(FULL_RATE)
    assert (step.loss_scale.item(), step.skipped[0].item()) == (2.0**29, 1)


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
    step.criterion = replace(step.criterion, settings=replace(step.criterion.settings, triton=False))
    with pytest.raises(NotImplementedError, match="meta"):  # whereas scipy's round trip is caught
        step.accumulate(batch_of([2, 0]).to(meta))


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_the_loss_compiles_as_one_graph(tiny):
    from torch._dynamo.backends.common import aot_autograd

    def stop(graph, inputs):
        names = {str(node.target) for node in graph.graph.nodes}
        raise RuntimeError(f"traced {sorted(name for name in names if 'detr_yaml' in name)}")

    step = Step(built(tiny), TrainOptions(), replace(CPU, dtype=torch.bfloat16, kernels=True), compiled=True)
    with pytest.raises(RuntimeError, match=r"traced .*detr_yaml.assign.*detr_yaml.sample"):
        torch.compile(step.loss_terms, backend=aot_autograd(fw_compiler=stop), fullgraph=True)(batch_of([2, 0]))


@pytest.mark.parametrize(("freeze", "frozen"), [(2, [0, 1]), ("[1,4]", [1, 4]), ([3], [3]), ("backbone", [0, 1, 2, 3])])
def test_frozen_rows_stay_as_they_are(tiny, freeze, frozen):
    graph = built(tiny)
    before, step = list(map(snapshot, graph.rows)), Step(graph, TrainOptions.parse({"freeze": freeze}), CPU)
    step.accumulate(batch_of([2, 1]))
    step.update(FULL_RATE)
    assert [
        n for n, row in enumerate(step.ema_model().rows) if before[n] and identical(before[n], row.state_dict())
    ] == frozen


def test_the_schedule_scales_with_the_run():
    options = TrainOptions(warmup=0.05, decay=0.5)
    rates = [optim.lr_factor(options, step, step / 200) for step in (5, 10, 100, 150, 200)]
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0])
    assert optim.lr_factor(options, 2000, 0.001) == 1
    assert [optim.ema_weight(options, step) for step in (1, 201, 10**7)] == pytest.approx([1, 1 / 21, 1e-4])
    assert optim.ema_weight(TrainOptions(ema_ramp=2000), 2000) == pytest.approx(1 - 0.9999 * (1 - 1 / torch.e))


@pytest.mark.parametrize("freeze", [0, "backbone"])
def test_quick_rows_give_the_plain_models_gradients(freeze, monkeypatch):
    monkeypatch.setattr(winograd, "FEWEST_CHANNELS", 32)  # with AVX-512 it is more than this model has
    graph, batch = randomised(built("rtdetr-nano", imgsz=128)), batch_of([2, 1, 3], 128)
    quick, plain = (Step(copy.deepcopy(graph), TrainOptions.parse({"freeze": freeze}), CPU) for _ in range(2))
    plain.quick_graph = plain.graph
    for module in plain.graph.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.__class__ = torch.nn.Conv2d
    for step in (quick, plain):
        torch.manual_seed(0)
        step.accumulate(batch)
    assert (quick.quick_graph.rows[5] is not quick.graph.rows[5]) == bool(freeze)
    assert 0 < (quick.gradient - plain.gradient).norm() < 0.02 * plain.gradient.norm()
