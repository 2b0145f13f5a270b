"""Detection on a stream of frames, in constant memory."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from detr_yaml.data.frames import Frame, Frames
from detr_yaml.inference.detection import Detected, Detector
from detr_yaml.inference.merging import at_operating_point, settled_point
from detr_yaml.inference.outputs import Outputs
from detr_yaml.inference.prelabels import REVIEW_FILE, Prelabels, doubt_of
from detr_yaml.inference.results import Boxes, Result
from detr_yaml.inference.runner import Runner
from detr_yaml.inference.runtimes import is_long, open_runner
from detr_yaml.options.commands import PredictOptions
from detr_yaml.report.text import operating_point_text
from detr_yaml.utils.classes import indices_of
from detr_yaml.utils.errors import UserError, counted, listing
from detr_yaml.utils.log import log, progress_bar, warn_once


class Prediction:
    """An iterator of results. A file that cannot be read or written does not stop the rest."""

    def __init__(self, runner: Runner, frames: Frames, options: PredictOptions) -> None:
        self.frames, self.options, self.names = frames, options, runner.card.names
        self.names_by_label = dict(enumerate(self.names))
        trained_on = runner.card.trained_on
        self.conf, self.iou = settled_point((trained_on.conf, trained_on.iou), options.conf, options.iou)
        self.wanted = np.full(len(self.names), not options.classes)
        self.wanted[indices_of(options.classes, self.names, "the model")] = True
        is_tiled = runner.card.preprocessing.updated({"tile": options.tile}).tile
        batch = 1 if frames.is_live and not is_tiled else runner.default_batch(on_cpu=1, on_gpu=16)
        self.detector = Detector(runner, options, options.batch or batch, _workers(runner, frames, options))
        self.unread, self.unwritten = frames.problems, list[str]()
        if options.save_conf and not options.save_txt:
            raise UserError("save_conf=true adds to YOLO labels, so it needs save_txt=true")
        saves = options.save or options.save_txt or options.save_json or options.save_crop
        if options.prelabel and (saves or options.exist_ok):
            raise UserError("prelabel= writes a new folder with only a data set in it: leave out save and exist_ok")
        if options.name and not (saves or options.prelabel):
            raise UserError("name= says where to save, but nothing is to be saved")
        self.folder = options.output_folder("predict", inputs=frames.paths()) if saves else None
        self.prelabels = options.prelabel and Prelabels(
            options.project, options.name or "prelabels", options.prelabel, frames.paths(), self.names
        )

    def __iter__(self) -> Iterator[Result]:
        """After the last result, an error names every file that failed."""
        yield from self._results()
        if self.unread or self.unwritten:
            raise UserError(self._problems_text())

    def to_list(self) -> list[Result]:
        """An error would lose the results, so files that could not be read are named in a warning."""
        results = list(self._results())
        if self.unwritten or (self.unread and not results):
            raise UserError(self._problems_text())
        if self.unread:
            log.warning(self._problems_text())
        return results

    def _problems_text(self) -> str:
        problems = self.unread + self.unwritten
        if len(self.frames.items) == 1:
            return problems[0]
        saved = f"\nthe other results are in {self.folder.path}" if self.folder else ""
        return f"{counted(len(problems), 'file')} could not be read or written:{listing(problems, 1000)}{saved}"

    def _results(self) -> Iterator[Result]:
        with ExitStack() as stack:
            outputs = None
            if self.folder:
                outputs = Outputs(self.folder, self.frames.paths(), self.names, self.options)
                stack.callback(outputs.close)
                self.unwritten = outputs.problems
            if self.prelabels:
                stack.callback(self.prelabels.close)
            detections = self.detector.detect(self.frames, self._read, bgr=True, keep_images=True)
            for detected in stack.enter_context(closing(detections)):
                result = self._result_of(detected)
                if outputs:
                    outputs.write(detected.item, result)
                if self.prelabels:
                    self.prelabels.write(detected.item, result, doubt_of(detected.boxes[0][:, 4], self.conf))
                yield result

    def _read(self, frame: Frame) -> np.ndarray | None:
        try:
            return frame.load(self.detector.preprocessing)
        except UserError as error:
            self.unread.append(str(error))
            return None

    def _result_of(self, detected: Detected) -> Result:
        frame, image, [rows], milliseconds = detected
        assert image is not None
        rows = at_operating_point(rows[self.wanted[rows[:, 5].astype(int)]], self.conf, self.iou)
        most = self.options.max_det
        if most and len(rows) > most:
            warn_once(f"some images have more than max_det={most} boxes, and keep only the most confident")
        boxes = Boxes(torch.from_numpy(rows[:most]).float(), (image.shape[0], image.shape[1]))
        return Result(boxes, self.names_by_label, image, frame.path, frame.number, milliseconds)


def _workers(runner: Runner, frames: Frames, options: PredictOptions) -> int:
    """Decoding overlaps the network. But a thread would only delay a lone image, and let a camera's go stale."""
    if frames.is_live:
        return 0
    if options.workers is not None:
        return options.workers
    if len(frames.items) == 1 and frames.count() == 1:
        return 0
    return max(min(runner.hardware.spare_cores(), 4), 1)


def predict_and_report(model: str, options: PredictOptions) -> None:
    """As the command does it. The source is looked at first, so that a mistyped path fails before a model loads."""
    frames = Frames(options.source, options.vid_stride, options.project)
    total, began = frames.count(), time.perf_counter()
    runner = open_runner(model, options, is_long(frames))
    save = not options.prelabel if options.save is None else options.save
    prediction = Prediction(runner, frames, replace(options, save=save))
    log.info(f"keeping boxes at {operating_point_text(prediction.conf, prediction.iou)}")
    counts: Counter[str] = Counter()
    images = 0
    with suppress(KeyboardInterrupt) if frames.is_live else nullcontext():  # a signal is how a camera's run ends
        for result in progress_bar(prediction, desc="predicting", total=total, unit="image"):
            found = Counter(result.names[label] for label in result.cls.int().tolist())
            counts, images = counts + found, images + 1
            if result.frame is None and options.verbose:
                tqdm.write(f"{result.path}: {_listed(found)}")
    saved = f"; saved to {prediction.folder.path}" if prediction.folder else ""
    log.info(f"{counted(images, 'image')} in {time.perf_counter() - began:.1f} s: {_listed(counts)}{saved}")
    if prelabels := prediction.prelabels:
        log.info(f"correct the labels in {prelabels.path}; its {REVIEW_FILE} has the least sure images first")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing found"
