"""Detection on a stream of frames, in constant memory."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from detr_yaml.data.frames import Frame, Frames
from detr_yaml.data.loader import prefetched
from detr_yaml.data.pixels import resized
from detr_yaml.inference.outputs import Outputs
from detr_yaml.inference.results import Boxes, Result
from detr_yaml.inference.runner import Runner, batched
from detr_yaml.inference.runtimes import is_long, open_runner
from detr_yaml.inference.tiling import Region, Tiling, in_pixels
from detr_yaml.options.commands import PredictOptions
from detr_yaml.utils.classes import places_of
from detr_yaml.utils.errors import UserError, counted, listing
from detr_yaml.utils.log import log, progress_bar, warn_once

Item = TypeVar("Item")


_HELD_BYTES = 256_000_000  # of full-size images, which results carry, in one batch


class _Loaded(NamedTuple):
    frame: Frame
    image: np.ndarray
    regions: list[Region]
    crops: Iterable[np.ndarray]  # each region, resized
    seconds: float


def groups_of(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


class Prediction:
    """An iterator of results. An unreadable image does not stop the rest; all such are named at the end."""

    def __init__(self, runner: Runner, frames: Frames, options: PredictOptions) -> None:
        self.runner, self.frames, self.options = runner, frames, options
        self.names = dict(enumerate(runner.card.names))
        self.wanted = np.full(len(self.names), not options.classes)
        self.wanted[places_of(options.classes, runner.card.names, "the model")] = True
        self.tiling, self.preprocessing = (
            Tiling.of(runner.card.preprocessing.tile, options),
            runner.card.preprocessing.updated({"pixel_range": options.pixel_range}),
        )
        self.batch = options.batch or (
            1 if frames.is_live and not self.tiling.tile else runner.default_batch(on_cpu=1, on_gpu=16)
        )
        self.problems = frames.problems
        if options.save_conf and not options.save_txt:
            raise UserError("save_conf=true adds to YOLO labels, so it needs save_txt=true")
        saves = options.save or options.save_txt or options.save_json or options.save_crop
        if not saves and "name" in options.given:
            raise UserError("name= says where to save, but nothing is to be saved")
        self.folder = options.new_folder("predict") if saves else None

    def __iter__(self) -> Iterator[Result]:
        frames = self.frames
        # Decoding overlaps the network; but a thread would only delay a lone image or a camera.
        alone = frames.is_live or (len(frames.items) == 1 and frames.count() == 1)
        workers = self.options.workers
        if frames.is_live:  # whatever is read ahead would be stale
            workers = 0
        elif workers is None:
            workers = 0 if alone else max(min(self.runner.hardware.spare_cores(), 4), 1)
        loads = prefetched(self._load, frames, workers)
        outputs = self.folder and Outputs(self.folder, frames.paths(), self.runner.card.names, self.options)
        with closing(loads), closing(outputs) if outputs else nullcontext():
            for batch in self._batches(filter(None, loads)):
                for loaded, result in zip(batch, self._detect(batch)):
                    if outputs:
                        outputs.write(loaded.frame, result)
                    yield result
        if problems := self.problems + (outputs.problems if outputs else []):
            several = f"{counted(len(problems), 'file')} could not be read or written:{listing(problems, 1000)}"
            saved = f"\nthe other results are in {self.folder}" if self.folder else ""
            raise UserError(several + saved if len(frames.items) > 1 else problems[0])

    def _load(self, frame: Frame) -> _Loaded | None:
        began = time.perf_counter()
        try:
            image = frame.load(self.preprocessing)
        except UserError as error:
            self.problems.append(str(error))
            return None
        regions = self.tiling.regions(image.shape[1], image.shape[0])
        card = self.runner.card
        crops = (
            resized(image[top:bottom, left:right], card.preprocessing, bgr=True) for left, top, right, bottom in regions
        )
        # A huge image's tiles are resized only as they are needed.
        return _Loaded(frame, image, regions, crops if self.tiling.tile else list(crops), time.perf_counter() - began)

    def _batches(self, loads: Iterable[_Loaded]) -> Iterator[list[_Loaded]]:
        batch: list[_Loaded] = []
        for loaded in loads:
            batch.append(loaded)
            if len(batch) == self.batch or self.tiling.tile or sum(each.image.nbytes for each in batch) > _HELD_BYTES:
                yield batch
                batch = []
        if batch:
            yield batch

    def _detect(self, batch: list[_Loaded]) -> Iterator[Result]:
        began, rows = time.perf_counter(), []
        for crops in groups_of((crop for loaded in batch for crop in loaded.crops), self.batch):
            corners, scores, labels = self.runner.detect(batched(crops))
            rows += list(torch.cat([corners, scores[..., None], labels[..., None].float()], 2).numpy())
        milliseconds = 1000 * (time.perf_counter() - began) / len(batch)
        remaining = iter(rows)
        for frame, image, regions, _, seconds in batch:
            found = [self._keep(own, region) for region, own in zip(regions, remaining)]
            data, most = self.tiling.merge(found, regions), self.options.max_det
            if most and len(data) > most:
                warn_once(f"some images have more than max_det={most} boxes, and keep only the most confident")
            boxes = Boxes(torch.from_numpy(data[:most]), (image.shape[0], image.shape[1]))
            speed = {"preprocess": 1000 * seconds, "inference": milliseconds}
            yield Result(boxes, self.names, image, frame.path, frame.number, speed)

    def _keep(self, rows: np.ndarray, region: Region) -> np.ndarray:
        """(Q, 6) in shares of a region -> those that pass the filters, in the image's pixels."""
        return in_pixels(rows[(rows[:, 4] >= self.options.conf) & self.wanted[rows[:, 5].astype(int)]], region)


def predict_and_report(model: str, options: PredictOptions) -> None:
    """As the command does it. The source is looked at first, so that a mistyped path fails before a model loads."""
    frames = Frames(options.source, options.vid_stride, options.project)
    total, began = frames.count(), time.perf_counter()
    prediction = Prediction(
        open_runner(model, options, is_long(frames)), frames, replace(options, save=options.save is not False)
    )
    counts: Counter[str] = Counter()
    images = 0
    with suppress(KeyboardInterrupt) if frames.is_live else nullcontext():  # a signal is how a camera's run ends
        for result in progress_bar(prediction, desc="predicting", total=total, unit="image"):
            found = Counter(result.names[label] for label in result.cls.int().tolist())
            counts, images = counts + found, images + 1
            if result.frame is None and options.verbose:
                tqdm.write(f"{result.path}: {_listed(found)}")
    saved = f"; saved to {prediction.folder}" if prediction.folder else ""
    log.info(f"{counted(images, 'image')} in {time.perf_counter() - began:.1f} s: {_listed(counts)}{saved}")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing found"
