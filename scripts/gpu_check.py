"""Everything that only a GPU can show, in one call. Each check runs whatever became of the others.

python scripts/gpu_check.py                          correctness, the demo, and our own speed and memory
python scripts/gpu_check.py --peers --data PATH      also the peers' speed, and AP on the fast and the plain path
python scripts/gpu_check.py --device cpu             a rehearsal, without the checks that need CUDA
"""

import argparse
import copy
import logging
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from detr_yaml import DETR
from detr_yaml.data.demo import write_demo
from detr_yaml.data.loader import Batch
from detr_yaml.hardware.capture import Captured
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.losses.matcher import assign
from detr_yaml.nn.deformable import point_levels, sample_by_grid
from detr_yaml.options import TrainOptions
from detr_yaml.training.acceleration import Accelerated
from detr_yaml.training.step import Step

FAST = {"kernels": True, "cuda_graph": True}
CPU = torch.device("cpu")


def batch_of(counts, slots=100, size=256):
    mask = torch.arange(slots) < torch.tensor(counts)[:, None]
    boxes = torch.rand(*mask.shape, 4) * torch.tensor([0.6, 0.6, 0.3, 0.3]) + torch.tensor([0.2, 0.2, 0.05, 0.05])
    pixels = torch.randint(256, (len(counts), size, size, 3), dtype=torch.uint8)
    return Batch(pixels, torch.randint(80, mask.shape), boxes, mask, mask.sum().float(), None)


def fresh_step(model, hardware):
    model = copy.deepcopy(model)
    model.head.denoising = 0  # its noise differs from device to device
    return Step(model, TrainOptions(optimizer="adamw", lr0=1e-5), hardware)


def matches_the_cpu(run):
    """fp32 losses and gradients, on the plain path and with kernels"""
    model, batch = DETR("rtdetr-r18", imgsz=256).model, batch_of([5, 0, 40])
    paths = [Hardware(CPU), Hardware(run.device), *([Hardware(run.device, kernels=True)] if run.cuda else [])]
    steps = [fresh_step(model, hardware) for hardware in paths]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for step in steps:
            step.accumulate(batch.to(step.hardware.device))
    errors = [
        ((step.gradient.cpu() - steps[0].gradient).norm() / steps[0].gradient.norm()).item() for step in steps[1:]
    ]
    for step in steps[1:]:
        torch.testing.assert_close(step.terms.cpu(), steps[0].terms, rtol=1e-3, atol=0)
    assert max(errors) < 0.02, errors
    return f"gradients differ by {max(errors):.1e}"


def kernels_match_their_oracles(run):
    """at full size, with ties, empty images and more boxes than queries"""
    from detr_yaml.kernels.sampling import sample

    mask = torch.arange(400, device=run.device) < torch.tensor([7, 0, 300, 400], device=run.device)[:, None]
    for cost in (
        torch.randn(4, 4, 400, 300, device=run.device),
        torch.randint(5, (4, 4, 400, 300), device=run.device).float(),
    ):
        chosen = [assign(cost, mask, triton=triton) for triton in (True, False)]
        torch.testing.assert_close(
            *((cost.gather(3, q.clamp(min=0)[..., None])[..., 0] * (q >= 0)).sum(2) for q in chosen)
        )
        assert torch.equal(*((queries >= 0).sum(2) for queries in chosen))
    shapes, points = ((80, 80), (40, 40), (20, 20)), (4, 4, 4)
    inputs = [torch.randn(2, 8400, 8, 32), torch.rand(2, 500, 8, 12, 2) * 1.2 - 0.1, torch.rand(2, 500, 8, 12)]
    inputs = [tensor.to(run.device).requires_grad_() for tensor in inputs]
    outputs = (
        sample(*inputs, point_levels(inputs[0], shapes, points)),
        sample_by_grid(inputs[0].flatten(2), *inputs[1:], shapes, points),
    )
    for found, expected in zip(*((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in outputs)):
        assert (found - expected).norm() < 0.01 * expected.norm()  # a point on a cell's border has two slopes


def capture_changes_nothing(run):
    """a replayed step against an eager one, across two shapes, a validation and empty_cache"""
    model = DETR("rtdetr-r18", imgsz=256).model
    steps = [fresh_step(model, Hardware(run.device, kernels=True, cuda_graph=captured)) for captured in (False, True)]
    batches = [batch_of([5, 0, 20], slots=100 * (1 + n % 2)) for n in range(12)]
    for step in steps:
        fast = Accelerated(step, compiles=False)
        for number, batch in enumerate(batches):
            fast.accumulate(batch)
            fast.update(1.0, 0.1)
            if number == 8:
                runner = TorchRunner(step.averaged(), Hardware(run.device))
                runner(runner.prepare([batch.pixels[0].numpy()]))
                del runner
                torch.cuda.empty_cache()
    assert isinstance(fast._accumulate, Captured) and len(fast._accumulate.graphs) == 2, "it was not captured"
    torch.testing.assert_close(steps[1].totals, steps[0].totals, rtol=0.02, atol=0)
    torch.testing.assert_close(steps[1].flat.counters, steps[0].flat.counters)


def compiling_changes_nothing(run):
    """a compiled and captured step against an eager one"""
    model, batch = DETR("rtdetr-nano", imgsz=256).model, batch_of([5, 0, 20])
    steps = [
        fresh_step(model, Hardware(run.device, kernels=run.cuda, cuda_graph=run.cuda and fast))
        for fast in (False, True)
    ]
    for step, compiles in zip(steps, (False, True)):
        fast = Accelerated(step, compiles)
        for _ in range(5):
            fast.accumulate(batch)
            fast.update(1.0, 0.1)
    assert not run.cuda or fast._accumulate.graphs, "it was not captured"
    torch.testing.assert_close(steps[1].totals, steps[0].totals, rtol=0.02, atol=0)


def deterministic(run):
    """the same weights twice"""
    data = write_demo(run.folder / "few", train=32, val=4)
    for settings in [{}, FAST] if run.cuda else [{}]:
        detectors = [DETR("rtdetr-nano"), DETR("rtdetr-nano")]
        for detector in detectors:
            detector.train(data=data, imgsz=160, batch=4, epochs=1, deterministic=True, **run.options, **settings)
        assert all(map(torch.equal, *(detector.model.state_dict().values() for detector in detectors))), settings


def the_demo_learns(run):
    """AP50 of at least 0.85 on each path, and the same AP under every way of predicting"""
    notes = []
    for settings in [{}, FAST] if run.cuda else [{}]:
        detector = DETR("rtdetr-r18" if run.cuda else "rtdetr-nano")
        notes.append(detector.train(**run.options, **settings).metrics["map50"])
        ways = [{"amp": False}, {}, settings | {"batch": 4}]
        scores = [detector.val(data=run.folder / "demo-data", **run.options, **way)["map"] for way in ways]
        assert notes[-1] >= 0.85 and max(scores) - min(scores) < 0.01, (notes, scores)
    return "AP50 " + ", ".join(f"{value:.3f}" for value in notes)


def _script(name, run, *arguments):
    subprocess.run(
        [sys.executable, Path(__file__).with_name(name), "--device", run.device.type, *arguments], check=True
    )


def training_speed(run):
    """images/s and peak memory, R18 at 640"""
    names = "detr-yaml,detr-yaml captured" + ",ultralytics best,transformers tuned" * run.peers
    _script("bench_train.py", run, "r18:640:8:sparse", "r18:640:32:sparse", "--only", names, "--laps", "4")


def prediction_speed(run):
    """batch-1 latency beside the peers"""
    _script("bench_predict.py", run)


def the_fast_path_learns_as_well(run):
    """AP after as many epochs"""
    options = {"data": run.data, "epochs": 12, "val_period": 12, "pretrained": run.pretrained, **run.options}
    plain, fast = (DETR("rtdetr-timm-resnet18").train(**options, **settings).metrics["map"] for settings in ({}, FAST))
    assert fast >= plain - 0.02, (plain, fast)  # about what two seeds differ by
    return f"plain {plain:.4f}, fast {fast:.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0", type=torch.device)
    parser.add_argument("--peers", action="store_true", help="needs ultralytics and transformers")
    parser.add_argument("--compile", action="store_true", help="also check torch.compile, which takes minutes")
    parser.add_argument("--data", help="a real data set")
    parser.add_argument(
        "--pretrained", default="true", help="timm/resnet18.a1_in1k as a file, where there is no network"
    )
    run = parser.parse_args()
    run.cuda = run.device.type == "cuda"
    if run.cuda and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device; --device cpu rehearses what can be")
    logging.getLogger("detr_yaml").setLevel(logging.WARNING)
    print(f"torch {torch.__version__} on {Hardware(run.device)}")
    checks = [matches_the_cpu, deterministic, the_demo_learns]
    if run.cuda:
        checks[1:1] = [kernels_match_their_oracles, capture_changes_nothing]
        checks += [the_fast_path_learns_as_well] * bool(run.data) + [prediction_speed] * run.peers + [training_speed]
    checks += [compiling_changes_nothing] * run.compile
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        run.folder, run.options = Path(folder), {"device": str(run.device), "project": folder, "plots": False}
        for check in checks:
            began = time.time()
            torch.manual_seed(0)
            try:
                verdict = f"ok    {check.__name__}: {check(run) or check.__doc__}"
            except Exception:
                failures, verdict = failures + 1, f"FAIL  {check.__name__}\n{traceback.format_exc(-4)}"
            print(f"{verdict} ({time.time() - began:.0f} s)", flush=True)
    print(f"{len(checks) - failures} passed, {failures} failed")
    sys.exit(failures)


if __name__ == "__main__":
    main()
