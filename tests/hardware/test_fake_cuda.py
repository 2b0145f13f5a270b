from unittest import mock

import numpy as np
import pytest
import torch

from detr_yaml.data.loader import Batch
from detr_yaml.hardware.cuda.capture import capture_obstacle
from detr_yaml.hardware.device import Hardware, has_triton
from detr_yaml.inference.detection import choose_detections
from detr_yaml.inference.runner import Inputs, TorchRunner
from detr_yaml.options.commands import StepOptions
from detr_yaml.training.step import Step
from detr_yaml.training.warm_start import closed_form
from detr_yaml.training.warm_start.descent import Descent
from detr_yaml.training.warm_start.fit import Images
from detr_yaml.training.warm_start.original import rebuild_original
from detr_yaml.training.warm_start.plan import Edit
from detr_yaml.training.warm_start.usefulness import Usefulness
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.weights.checkpoint import checkpoint_of
from tests.fake_cuda import CUDA, answering_reads, fake_cuda
from tests.graph.test_modules import LIBRARY
from tests.helpers import TINY, built, built_from, job_of, random_targets, write

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer")
FAMILIES = ["rtdetr-nano", "rtdetr-l", "rtdetr-dla34-ida", "rtdetr-timm-resnet18", "rtdetr-r18-bifpn", "detr-r50"]
FAMILIES += ["dfine-s", "rtdetr-dinov2-s", "rfdetr-nano"]


def batch_for(graph):
    size = graph.preprocessing.imgsz
    padding = torch.zeros(2, size, size, dtype=torch.bool) if graph.preprocessing.varies_in_shape else None
    return Batch(
        torch.zeros(2, size, size, graph.preprocessing.ch, dtype=torch.uint8), *random_targets([2, 0]), padding
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("model", [*FAMILIES, "library"])
def test_a_step_a_validation_and_a_checkpoint(model, dtype, tiny):
    graph = built(write("m.yaml", f"extends: {tiny}{LIBRARY}") if model == "library" else model, imgsz=128, nc=3)
    batch, hardware = batch_for(graph), Hardware(CUDA, dtype, kernels=dtype == torch.bfloat16 and has_triton())
    convolved = []
    with fake_cuda():
        step = Step(graph, StepOptions.parse(graph.spec.train), hardware)
        first = next(
            each for each in graph.modules() if isinstance(each, torch.nn.Conv2d) and each.weight.requires_grad
        )
        first.register_forward_hook(lambda module, inputs, output: convolved.append(output))
        terms = torch.stack(list(step.loss_terms(batch.to(CUDA)).values()))
        terms.sum().backward()
        assert (convolved[0].dtype, terms.dtype, first.weight.grad.device) == (dtype, torch.float32, CUDA)
        step.accumulate(batch.to(CUDA))
        step.update(torch.ones(2, device=CUDA))

        outputs = TorchRunner(step.ema_model(), hardware)(Inputs(batch.pixels, batch.padding_mask))
        corners, scores, _ = choose_detections(*outputs, graph.head.one_class_per_query)
        queries = (128 // 16) ** 2 if model == "rfdetr-nano" else graph.head.queries
        assert (corners.shape, corners.device) == ((2, queries, 4), CUDA)
        assert corners.dtype == scores.dtype == torch.float32

        stored = tensors_in(checkpoint_of(step.ema_model()))
        kinds = {(tensor.device.type, tensor.dtype) for tensor in stored}
        assert kinds - {("cpu", torch.int64)} == {("cpu", torch.float32)}  # the first are batch norms' counts


def drop_in(body, start="pass"):
    write(
        "mine.py",
        f"import random, numpy, torch\nclass Mine(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n        {start}\n    def forward(self, x):\n        {body}",
    )
    return built_from("imports: [mine.py]\n" + TINY.replace("AIFI, [64, 4]", "Mine, []"))


def test_a_stray_cpu_tensor_is_caught():
    graph = drop_in("return x + torch.ones(x.shape[1:])")
    batch = batch_for(graph)
    with fake_cuda(), pytest.raises(RuntimeError, match="devices"):
        Step(graph, StepOptions(), Hardware(CUDA)).accumulate(batch.to(CUDA))


def obstacle_of(graph):
    """Real constants reach the device once and are kept. Fake ones would be copied there in every call."""
    batch = batch_for(graph)
    with fake_cuda(), mock.patch("torch.tensor", lambda data, **where: torch.empty(np.shape(data), **where)):
        step, batch = Step(graph, StepOptions(), Hardware(CUDA, torch.bfloat16, kernels=True)), batch.to(CUDA)
        return capture_obstacle(graph, lambda: step.accumulate(batch))


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
@pytest.mark.parametrize(
    ("body", "start", "obstacle"),
    [
        ("return torch.nn.functional.dropout(x, 0.1, self.training) * torch.rand_like(x)", "pass", None),
        ("return x if random.random() < 0.9999 else -x", "pass", "draws random numbers on the host"),
        ("return x if numpy.random.rand() < 0.9999 else -x", "pass", "draws random numbers on the host"),
        ("return x * torch.rand(())", "pass", "draws random numbers on the host"),
        ("return x if self.own.random() < 0.9999 else -x", "self.own = random.Random()", "has a random generator"),
        ("self.seen.append(0); return x * len(self.seen)", "self.seen = []", "does not repeat the same operations"),
        ("self.steps += 1; return x if self.steps < 1000 else -x", "self.steps = 0", "keeps a changing value"),
        ("return x + torch.ones(x.shape[1:]).to(x.device)", "pass", "calls _to_copy, which waits"),
    ],
)
def test_a_drop_in_is_captured_only_if_it_repeats_itself(body, start, obstacle):
    found = obstacle_of(drop_in(body, start))
    assert found is None if obstacle is None else found.startswith(f"row 4 (Mine) {obstacle}")


def test_a_row_that_reads_a_value_is_named():
    graph, images = drop_in("return x * x.mean().item()"), torch.rand(1, 3, 96, 96)
    assert capture_obstacle(graph, lambda: graph(images)).startswith("row 4 (Mine) calls _local_scalar_dense")


@pytest.mark.parametrize(
    ("before", "after", "dtype"),
    [
        ("RepC3", "C2f", torch.float16),
        ("[64, 0.5]", "[48, 0.5]", torch.bfloat16),
        ("[-1, 1, AIFI, [64, 4]]", "[-1, 1, Conv, [64, 3]]", torch.bfloat16),
        ("2, 128,", "3, 64,", torch.float16),
    ],
    ids=["swapped", "narrower", "replaced", "another head"],
)
def test_a_warm_start(before, after, dtype, trained):
    job = job_of(write("edited.yaml", TINY.replace(before, after)), data=trained[1], pretrained=trained[0].best)
    graph, report = job.source.build()
    edit, hardware = Edit(graph, report, *rebuild_original(job.source, graph, report)), Hardware(CUDA, dtype)
    with fake_cuda():
        hardware.prepare(edit.edited)
        hardware.prepare(edit.original)
        images = Images(torch.zeros(8, 3, 96, 96, device=CUDA), None)
        # The closed form compares a few values on the host. The steps, below, may not.
        with mock.patch("torch.equal", lambda *_: False), answering_reads():
            fit = closed_form.start(edit, images, lambda: Usefulness(edit.original, images, 4, hardware), hardware)
        assert {tensor.device for tensor in graph.state_dict().values()} == {CUDA}
        if fit.plan.meetings:
            descent = Descent(fit)
            descent.step(fit.example(images), 1.0)
            assert descent.flat.weights.device == CUDA
