"""What a training step spends outside the network: on the update, and on the interpreter in the loader.

python scripts/bench_step.py
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import peers
import torch

from detr_yaml import DETR
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.dataset import load_dataset
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.loader import Loader
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.memory import memory_bytes, workspace
from detr_yaml.options.commands import AugmentOptions, StepOptions
from detr_yaml.training.request import merge_options
from detr_yaml.training.step import Step
from detr_yaml.utils.torch_private import watch_operations


def seconds_of(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def time_the_update(samples):
    """RT-DETR-R18 at 320 and batch 4, in fp32 on the CPU."""
    step = Step(DETR("rtdetr-r18", imgsz=320, pretrained=False).model, StepOptions(), Hardware(torch.device("cpu")))
    loader, schedule = Loader(samples, AugmentOptions(), Preprocessing(imgsz=320), 4), torch.tensor([0.1, 0.1])
    optimiser_step, optimiser, update, whole = step.optimizer.step, [], [], []
    step.optimizer.step = lambda *arguments: optimiser.append(seconds_of(lambda: optimiser_step(*arguments)))
    with workspace(memory_bytes() // 2):
        for batch in map(loader.make, range(12)):
            network = seconds_of(lambda batch=batch: step.accumulate(batch))
            update.append(seconds_of(lambda: step.update(schedule)))
            whole.append(network + update[-1])
    for name, times in (("Muon and AdamW", optimiser), ("the whole update", update), ("the whole step", whole)):
        median = statistics.median(times)
        print(f"{name}: {1000 * median:.0f} ms, {median / statistics.median(whole):.1%}")
    operations = []
    with watch_operations(lambda operator, *_: operations.append(operator)):
        step.update(schedule)
    print(f"the update dispatches {len(operations)} operations")


def time_the_gil(samples):
    """Small cached images, with OpenCV's calls, which release the GIL, left out."""
    paper = merge_options("rtdetr-r18", {"cfg": "recipes/rtdetr.yaml"}).options.part(AugmentOptions)
    for name, options in (("default", AugmentOptions()), ("paper's", paper)):
        loader = Loader(samples, options, Preprocessing(imgsz=64), 16, cache=True)
        for number in range(loader.batches_per_epoch):
            loader.make(number)

        def skipped(image, size=None, dst=None):
            return image if dst is not None else image[: size[1], : size[0]]

        with mock.patch.multiple("cv2", resize=skipped, transform=skipped, flip=skipped):
            times = [seconds_of(lambda loader=loader, number=number: loader.make(number)) for number in range(300)]
        print(f"the {name} augmentations hold the GIL for {1e6 * statistics.median(times) / 16:.0f} µs an image")


def main():
    with tempfile.TemporaryDirectory() as folder:
        data = peers.write_dataset(Path(folder, "data"), images=160, boxes=7)
        samples = load_dataset("benchmark", discover(data)).splits["train"].samples
        time_the_update(samples)
        time_the_gil(samples)


if __name__ == "__main__":
    main()
