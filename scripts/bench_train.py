"""Training speed beside Ultralytics and transformers: one network, data set and device, each in a fresh process.

python scripts/bench_train.py                      every case
python scripts/bench_train.py r18:640:4:sparse     model:imgsz:batch:labels
python scripts/bench_train.py dfine-s:640:4:sparse --only ...
python scripts/bench_train.py rfdetr-nano:384:4:sparse     beside the rfdetr package
python scripts/bench_train.py --data PATH          on a YOLO set's photographs, in place of generated images
python scripts/bench_train.py --loader             the loaders alone, on one core
"""

import argparse
import contextlib
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import peers
import torch

from detr_yaml.report.text import table
from detr_yaml.utils.torch_private import cpu_has_bf16

BOXES = {"sparse": 7, "crowded": 100}
CASES = {
    "cpu": ["r18:640:4:sparse", "r18:320:2:sparse", "r18:320:16:crowded", "r50:320:4:sparse"],
    "cuda": ["r18:640:8:sparse", "r18:640:32:sparse", "r18:320:64:crowded", "r50:640:16:sparse"],
}


class Enough(Exception):
    pass


class Clock:
    """Told of each step's end. Waits for the device only every `stride` steps, so as not to hold a fast loop back."""

    def __init__(self, job):
        self.job, self.steps, self.laps, self.lap_began = job, 0, [], job["began"]
        self.warm_up, self.stride = (24, 8) if job["device"] == "cuda" else (2, 1)

    def tick(self, *_):
        self.steps += 1
        if self.steps == 1 or (self.steps >= self.warm_up and self.steps % self.stride == 0):
            if self.job["device"] == "cuda":
                torch.cuda.synchronize()
            self.laps.append(time.time() - self.lap_began)
            if len(self.laps) == 2 + self.job["laps"]:
                raise Enough
            if self.job["device"] == "cpu":  # on a GPU, loaders in other processes would get ahead meanwhile
                signal.raise_signal(signal.SIGSTOP)
            self.lap_began = time.time()

    def result(self):
        start, _, *laps = self.laps
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {
            "speed": self.stride * self.job["batch"] / statistics.median(laps),
            "memory": torch.cuda.max_memory_reserved() if self.job["device"] == "cuda" else on_host,
            "start": start,
        }


def common(job):
    return {key: job[key] for key in ("data", "imgsz", "batch", "project", "device")} | {"plots": False, "epochs": 50}


def ours(job, clock, **settings):
    from detr_yaml import DETR, Callback

    class Timer(Callback):
        on_step_end = staticmethod(clock.tick)

    DETR(peers.our_name(job["size"]), imgsz=128).train(**common(job), pretrained=False, callbacks=[Timer()], **settings)


def ultralytics(job, clock, tuned=False, compile=False):
    model, threads, settings = peers.ultralytics_model(job["size"], job["project"]), torch.get_num_threads(), {}
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))  # it would leave a core idle
    if tuned:
        settings = {"deterministic": False, "cache": "ram", "mosaic": 0.0, "channels_last": True}
        settings |= {"compile": compile, "amp": "bf16", "workers": 16} if job["device"] == "cuda" else {}
    model.add_callback("on_train_batch_end", clock.tick)
    model.train(**common(job), val=False, **settings)


def transformers(job, clock, tuned=False):
    """It has no detection loader; this one only resizes, which is in its favour."""
    import numpy as np

    class Images(torch.utils.data.Dataset):
        files = sorted(Path(job["data"]).parent.glob("train/images/*"))

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            file = self.files[index % len(self.files)]
            numbers = (file.parents[1] / "labels" / f"{file.stem}.txt").read_text().split()
            rows = torch.from_numpy(np.array(numbers, np.float32).reshape(-1, 5))
            return torch.from_numpy(cv2.resize(cv2.imread(str(file)), (job["imgsz"],) * 2)), rows

    device, layout = job["device"], torch.channels_last if tuned else torch.contiguous_format
    model = peers.transformers_model(job["size"]).to(device, memory_format=layout).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=tuned or None)
    torch.backends.cudnn.benchmark = tuned
    in_bf16 = tuned and (device == "cuda" or cpu_has_bf16())  # elsewhere it is emulated
    for samples in torch.utils.data.DataLoader(
        Images(), job["batch"], collate_fn=list, num_workers=8 * (device == "cuda")
    ):
        images = (
            torch.stack([image for image, _ in samples]).to(device).permute(0, 3, 1, 2).contiguous(memory_format=layout)
            / 255
        )
        labels = [
            {"class_labels": rows[:, 0].long().to(device), "boxes": rows[:, 1:].to(device)} for _, rows in samples
        ]
        with torch.autocast(device, torch.bfloat16, enabled=in_bf16):
            loss = model(images, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


def rfdetr(job, clock):
    """At one size, as ours is. Its default draws sizes that are larger on average."""
    from rfdetr import RFDETRNano

    model = RFDETRNano(pretrain_weights=None, resolution=job["imgsz"], device=job["device"])
    options = {"batch_size": job["batch"], "multi_scale": False, "num_workers": 8 * (job["device"] == "cuda")}
    peers.train_rfdetr(model, job["data"], Path(job["project"], "rfdetr"), clock.tick, **options)


CONTENDERS = {
    "detr-yaml": (ours, {}),
    "detr-yaml amp=false": (ours, {"amp": False}),
    "detr-yaml plain": (ours, {"kernels": False, "cuda_graph": False}),
    "detr-yaml compiled": (ours, {"kernels": True, "cuda_graph": True, "compile": True}),
    "ultralytics": (ultralytics, {}),
    "ultralytics tuned": (ultralytics, {"tuned": True}),
    "ultralytics compiled": (ultralytics, {"tuned": True, "compile": True}),
    "transformers": (transformers, {}),
    "transformers tuned": (transformers, {"tuned": True}),
    "rfdetr": (rfdetr, {}),
}


def take_turns(jobs, folder):
    """A CPU's speed drifts within a minute, so there each process stops after a step, until the others have had one."""

    def has_stopped(process):
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED

    processes, results = {}, {}
    for name, job in jobs.items():
        with Path(folder, f"{name}.log").open("w") as log:
            command = [sys.executable, __file__, "--job", json.dumps(job | {"began": time.time()})]
            processes[name] = subprocess.Popen(command, stdout=log, stderr=log)
        has_stopped(processes[name])
    waiting = list(processes.values())
    while waiting:
        process = waiting.pop(0)
        process.send_signal(signal.SIGCONT)
        if process.returncode is None and has_stopped(process):
            waiting.append(process)
    for name, process in processes.items():
        if process.wait():
            print(f"{name} failed:\n{Path(folder, f'{name}.log').read_text()[-1500:]}")
        else:
            results[name] = json.loads(Path(folder, f"{name}.json").read_text())
    return results


def run_case(case, names, device, laps, real_data):
    size, imgsz, batch, labels = case.split(":")
    with tempfile.TemporaryDirectory() as folder:
        steps = 32 + 8 * laps if device == "cuda" else 4 + laps  # all within one epoch
        data, images = Path(folder, "data"), int(batch) * steps
        data = (
            peers.repeat_dataset(data, images, real_data)
            if real_data
            else peers.write_dataset(data, images, BOXES[labels])
        )
        job = {"size": size, "imgsz": int(imgsz), "batch": int(batch), "laps": laps, "device": device}
        job |= {"data": str(data), "project": folder}
        results = take_turns({name: job | {"name": name} for name in names}, folder)
    fastest = max((result["speed"] for name, result in results.items() if name.startswith("detr-yaml")), default=0)
    rows = [[case, "images/s", "ours / it", "peak GB", "first step, s"]]
    rows += [
        [name, f"{r['speed']:.2f}", f"{fastest / r['speed']:.2f}", f"{r['memory'] / 1e9:.2f}", f"{r['start']:.1f}"]
        for name, r in results.items()
    ]
    print(table(rows, "<>>>>"), end="\n\n", flush=True)


def compare_loaders():
    """Default augmentation at 640, decoding every image, in one thread."""
    from ultralytics.cfg import get_cfg
    from ultralytics.models.rtdetr.val import RTDETRDataset

    from detr_yaml.config.preprocessing import Preprocessing
    from detr_yaml.data.dataset import load_dataset
    from detr_yaml.data.formats.discovery import discover
    from detr_yaml.data.loader import Loader
    from detr_yaml.options.commands import AugmentOptions

    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        data = peers.write_dataset(Path(folder, "data"), 640, BOXES["sparse"])
        dataset = load_dataset("benchmark", discover(data))
        loader, cached = (
            Loader(dataset.splits["train"].samples, AugmentOptions(), Preprocessing(imgsz=640), 16, cache=c)
            for c in (False, True)
        )
        mosaic = Loader(dataset.splits["train"].samples, AugmentOptions(mosaic=1.0), Preprocessing(imgsz=640), 16)
        described = {"names": dict(enumerate(dataset.names)), "channels": 3, "nc": 80}
        theirs = RTDETRDataset(
            img_path=str(data.parent / "train/images"), imgsz=640, augment=True, hyp=get_cfg(), data=described
        )
        makers = {
            "detr-yaml": loader.make,
            "detr-yaml, cached": lambda number: cached.make(0),
            "detr-yaml, mosaic=1": mosaic.make,
            "ultralytics": lambda number: theirs.collate_fn([theirs[16 * number + n] for n in range(16)]),
        }
        laps = {name: [] for name in makers}
        for number in range(30):
            for name, make in makers.items():
                began = time.perf_counter()
                make(number)
                laps[name].append(time.perf_counter() - began)
    speeds = {name: 16 / statistics.median(times) for name, times in laps.items()}
    print(
        table(
            [
                ["loader", "images/s", "ratio"],
                *([n, f"{s:.0f}", f"{s / speeds['ultralytics']:.1f}"] for n, s in speeds.items()),
            ],
            "<>>",
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=CASES)
    parser.add_argument("--only", type=lambda text: text.split(","), help=f"some of: {','.join(CONTENDERS)}")
    parser.add_argument("--laps", type=int, default=6, help="timed laps: a step on a CPU, 8 steps on a GPU")
    parser.add_argument("--data", type=Path, help="holds train/images and train/labels")
    parser.add_argument("--loader", action="store_true")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if job := arguments.job:
        (function, settings), clock = CONTENDERS[job["name"]], Clock(job)
        os.chdir(job["project"])
        with contextlib.suppress(Enough):
            function(job, clock, **settings)
        Path(f"{job['name']}.json").write_text(json.dumps(clock.result()))
    elif arguments.loader:
        compare_loaders()
    else:
        names = [
            name
            for name, (_, settings) in CONTENDERS.items()
            if arguments.device == "cuda" or not {"kernels", "compile"} & set(settings)
        ]
        for case in arguments.cases or CASES[arguments.device]:
            able = [name for name in names if name.startswith("detr-yaml") or (name == "rfdetr") == ("rfdetr" in case)]
            run_case(case, arguments.only or able, arguments.device, arguments.laps, arguments.data)


if __name__ == "__main__":
    main()
