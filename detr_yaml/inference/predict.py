"""Detection on a stream of frames, in constant memory."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from detr_yaml.data.frames import Frame, Frames
from detr_yaml.data.loader import prefetched
from detr_yaml.errors import UserError, counted, did_you_mean, listing
from detr_yaml.files import new_folder
from detr_yaml.inference import tiling
from detr_yaml.inference.outputs import Outputs
from detr_yaml.inference.results import Boxes, Result
from detr_yaml.inference.runner import Inputs, Runner
from detr_yaml.log import log
from detr_yaml.options import PredictOptions

Item = TypeVar("Item")


class _Loaded(NamedTuple):
    frames: list[Frame]
    images: list[np.ndarray]
    regions: list[list[tiling.Region]]  # for each image
    batches: Iterable[Inputs]  # of all the regions, in order
    seconds: float


def _groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


def _wanted_classes(chosen: tuple[str, ...], names: list[str]) -> np.ndarray:
    wanted = np.full(len(names), not chosen)
    for name in chosen:
        if name not in names and not (name.isdecimal() and int(name) < len(names)):
            raise UserError(f"the model has no class {name!r}{did_you_mean(name, names) or f'; it has {len(names)}'}")
        wanted[names.index(name) if name in names else int(name)] = True
    return wanted


class Prediction:
    """An iterator of results. An unreadable image does not stop the rest; all such are named at the end."""

    def __init__(self, runner: Runner, frames: Frames, options: PredictOptions) -> None:
        self.runner, self.frames, self.options = runner, frames, options
        self.names = dict(enumerate(runner.card.names))
        self.wanted = _wanted_classes(options.classes, runner.card.names)
        self.batch = options.batch or (
            1 if frames.is_live and not options.tile else runner.default_batch(on_cpu=1, on_gpu=16)
        )
        self.unreadable: list[str] = []
        if options.save_conf and not options.save_txt:
            raise UserError("save_conf=true adds to YOLO labels, so it needs save_txt=true")
        if "overlap" in options.given and not options.tile:
            raise UserError("overlap= applies to tiles, so it needs tile=PIXELS")
        saves = options.save or options.save_txt or options.save_json or options.save_crop
        if not saves and "name" in options.given:
            raise UserError("name= says where to save, but nothing is to be saved")
        self.folder = new_folder(options.project, options.name or "predict") if saves else None

    def __iter__(self) -> Iterator[Result]:
        frames = self.frames
        # Decoding overlaps the network; but a thread would only delay a lone image or a camera.
        alone = frames.is_live or (len(frames.items) == 1 and frames.count() == 1)
        workers = 0 if alone else max(min(self.runner.hardware.spare_cores(), 4), 1)
        loads = prefetched(self._load, _groups(frames, 1 if self.options.tile else self.batch), workers)
        outputs = self.folder and Outputs(self.folder, frames.paths(), self.runner.card.names, self.options)
        with closing(loads), closing(outputs) if outputs else nullcontext():
            for loaded in loads:
                for frame, result in zip(loaded.frames, self._detect(loaded)):
                    if outputs:
                        outputs.write(frame, result)
                    yield result
        if self.unreadable:
            several = f"{len(self.unreadable)} images could not be read:{listing(self.unreadable, 1000)}"
            saved = f"\nthe others' results are in {self.folder}" if self.folder else ""
            raise UserError(several + saved if len(frames.items) > 1 else self.unreadable[0])

    def _load(self, frames: list[Frame]) -> _Loaded:
        began, read, images = time.perf_counter(), [], []
        for frame in frames:
            try:
                images.append(frame.load())
                read.append(frame)
            except UserError as error:
                self.unreadable.append(str(error))
        regions = [
            tiling.regions(image.shape[1], image.shape[0], self.options.tile, self.options.overlap) for image in images
        ]
        crops = (
            image[top:bottom, left:right] for image, own in zip(images, regions) for left, top, right, bottom in own
        )
        batches = (self.runner.prepare(group, bgr=True) for group in _groups(crops, self.batch))
        # A huge image's tiles are resized only as they are needed.
        return _Loaded(
            read, images, regions, batches if self.options.tile else list(batches), time.perf_counter() - began
        )

    def _detect(self, loaded: _Loaded) -> Iterator[Result]:
        began, rows = time.perf_counter(), []
        for inputs in loaded.batches:
            corners, probabilities = self.runner(inputs)
            scores, labels = probabilities.max(2, keepdim=True)  # one label a query: one object, one box
            rows += list(torch.cat([corners.clamp(0, 1), scores, labels.float()], 2).cpu().numpy())
        seconds = {"preprocess": loaded.seconds, "inference": time.perf_counter() - began}
        speed = {key: 1000 * value / max(len(loaded.images), 1) for key, value in seconds.items()}
        remaining = iter(rows)
        for frame, image, regions in zip(loaded.frames, loaded.images, loaded.regions):
            found = [self._keep(own, region) for region, own in zip(regions, remaining)]
            data = (found[0] if len(found) == 1 else tiling.merge(found, regions))[: self.options.max_det]
            boxes = Boxes(torch.from_numpy(data), (image.shape[0], image.shape[1]))
            yield Result(boxes, self.names, image, frame.path, frame.number, speed)

    def _keep(self, rows: np.ndarray, region: tiling.Region) -> np.ndarray:
        """(Q, 6) in shares of a region -> those that pass the filters, in the image's pixels, most confident first."""
        rows = rows[(rows[:, 4] >= self.options.conf) & self.wanted[rows[:, 5].astype(int)]]
        left, top, right, bottom = region
        rows[:, :4] = rows[:, :4] * ((right - left, bottom - top) * 2) + (left, top) * 2
        return rows[np.argsort(-rows[:, 4], kind="stable")]


def predict_and_report(open_runner: Callable[[], Runner], options: PredictOptions) -> None:
    """As the command does it. The source is looked at first, so that a mistyped path fails before a model loads."""
    frames = Frames(options.source, options.vid_stride, options.project)
    total, began = frames.count(), time.perf_counter()
    prediction = Prediction(open_runner(), frames, replace(options, save=options.save is not False))
    counts: Counter[str] = Counter()
    images = 0
    with suppress(*[KeyboardInterrupt] * frames.is_live):  # Ctrl-C is how a camera's run ends
        for result in tqdm(prediction, "predicting", total, leave=False, unit="image", disable=None):
            found = Counter(result.names[label] for label in result.cls.int().tolist())
            counts, images = counts + found, images + 1
            if result.frame is None:
                tqdm.write(f"{result.path}: {_listed(found)}")
    saved = f"; saved to {prediction.folder}" if prediction.folder else ""
    log.info(f"{counted(images, 'image')} in {time.perf_counter() - began:.1f} s: {_listed(counts)}{saved}")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing found"
