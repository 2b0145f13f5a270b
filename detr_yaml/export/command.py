"""The `export` command. No file is handed over until it has been run against the model, or scored beside it."""

import itertools
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.loader import Loader
from detr_yaml.data.pixels import to_network_input
from detr_yaml.data.table import Split
from detr_yaml.evaluation.detecting import detect_split
from detr_yaml.evaluation.metrics import score
from detr_yaml.evaluation.val import load_split_for
from detr_yaml.export.checking import BATCHES, check_export
from detr_yaml.export.quantising import quantise
from detr_yaml.export.script import SCRIPT_NAME, script_for
from detr_yaml.export.writing import card_for, write
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import CPU
from detr_yaml.inference.exported import ExportedRunner, import_runtime
from detr_yaml.inference.runner import Runner, TorchRunner
from detr_yaml.inference.timing import forward_call, time_in_turn
from detr_yaml.options.commands import AugmentOptions, ExportOptions, ValOptions
from detr_yaml.utils.errors import UserError, counted
from detr_yaml.utils.files import EXPORT_SUFFIXES, atomic_write
from detr_yaml.utils.log import log, verbosity
from detr_yaml.utils.output_folder import OUTPUT_MARK, OutputFolder, numbered_folders
from detr_yaml.weights.stored import weights_of

_CALIBRATION_IMAGES = 64
_DIGEST_FILE = f"{OUTPUT_MARK}.weights"  # says whose exports a folder holds
_UNCHANGED = AugmentOptions(fliplr=0, zoom=0, translate=0, photometric=0)


@dataclass(frozen=True)
class ScoringData:
    """The data that exports are calibrated and scored on."""

    options: ValOptions
    names: list[str]
    val: Split
    calibration: Split
    preprocessing: Preprocessing

    @classmethod
    def of(cls, graph: Graph, options: ExportOptions) -> "ScoringData":
        assert options.data is not None
        card = card_for(graph, options)
        scoring = ValOptions(data=options.data, skip_bad=options.skip_bad, pixel_range=card.preprocessing.pixel_range)
        scoring, names, val = load_split_for(card, scoring)
        calibration = val
        if options.int8 and "train" in discover(options.data).readers:  # so that the score is on unseen images
            with verbosity(False):
                calibration = load_split_for(card, replace(scoring, split="train"))[2]
        return cls(scoring, names, val, calibration, card.preprocessing)

    def stats_of(self, runner: Runner) -> dict[str, float]:
        found = detect_split(runner, self.val.samples, self.names, self.options)
        return score(self.val.truth, found.for_ap, 1 if self.options.single_cls else len(self.names)).stats

    def ap_of(self, runner: Runner) -> float:
        return self.stats_of(runner)["map"]

    def pictures(self, split: Split, count: int, batch: int) -> list[Tensor]:
        """About `count` images, in batches, as the network takes them."""
        loader = Loader(split.samples, _UNCHANGED, self.preprocessing, batch)
        batches = range(min(-(-count // batch), loader.batches_per_epoch))
        return [to_network_input(loader.make(number).pixels).contiguous() for number in batches]


def export(graph: Graph, stem: str, options: ExportOptions) -> Path:
    _check_options(options)
    scoring_data = ScoringData.of(graph, options) if options.data else None
    kinds = {"fp16": options.half, "int8": options.int8, f"batch{options.batch}": options.batch}
    name = "_".join([stem, *(kind for kind, asked in kinds.items() if asked)]) + EXPORT_SUFFIXES[options.format]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as draft:
        verdict = write_checked(graph, Path(draft, name), options, scoring_data)
        if options.format == "onnx":
            Path(draft, SCRIPT_NAME).write_text(script_for(name), "utf-8")
        folder = _hand_over(sorted(Path(draft).iterdir()), weights_of(graph).digest(), options)
    log.info(f"exported {folder / name}; {verdict}")
    return folder / name


def _check_options(options: ExportOptions) -> None:
    if options.half and options.int8:
        raise UserError("half=true and int8=true are two kinds of export: ask for one at a time")
    if options.int8 and not options.data:
        raise UserError("int8=true needs data=PATH, to calibrate on and to measure what is lost")
    if "max_loss" in options.changed() and not (options.data and (options.int8 or options.half)):
        raise UserError("max_loss= applies to int8=true and half=true, with data=")
    if options.format == "torch" and (options.int8 or "opset" in options.changed()):
        raise UserError(f"{'int8' if options.int8 else 'opset'}= applies to format=onnx and format=openvino")
    for runtime in {options.format, *(["onnx"] if options.format == "openvino" else [])}:
        import_runtime(runtime)


def _hand_over(drafts: list[Path], digest: str, options: ExportOptions) -> Path:
    """Beside earlier exports of the weights with that digest. None is replaced until every new file is whole."""
    names = [draft.name for draft in drafts]
    folder = _folder_for([name for name in names if name != SCRIPT_NAME], digest, options)
    folder.check(names)
    stale = set() if _holds_exports_of(folder.path, digest) else folder.listed.difference(names)
    with ExitStack() as stack:
        for draft in drafts:
            target = stack.enter_context(atomic_write(folder.file(draft.name)))
            with draft.open("rb") as source:
                shutil.copyfileobj(source, target)
            target.flush()
    folder.remove(stale)
    (folder.path / _DIGEST_FILE).write_text(digest)
    return folder.path


def _holds_exports_of(folder: Path, digest: str) -> bool:
    return (folder / _DIGEST_FILE).is_file() and (folder / _DIGEST_FILE).read_text() == digest


def _folder_for(names: list[str], digest: str, options: ExportOptions) -> OutputFolder:
    if not options.exist_ok:
        for path in itertools.takewhile(Path.exists, numbered_folders(options.project, options.name or "export")):
            if _holds_exports_of(path, digest) and not any((path / name).exists() for name in names):
                return OutputFolder(path, "export")
    return options.output_folder("export")


def write_checked(graph: Graph, path: Path, options: ExportOptions, scoring_data: ScoringData | None = None) -> str:
    """Returns what the check found."""
    if options.int8:
        assert scoring_data is not None
        return _write_int8(graph, path, options, scoring_data)
    write(graph, path, options)
    pictures = None
    if scoring_data and not graph.preprocessing.varies_in_shape:
        pictures = scoring_data.pictures(scoring_data.val, BATCHES[-1], BATCHES[-1])[0]
    gap, detections = check_export(graph, path, options, pictures)
    batches = options.batch or "1, 2 and 5"
    verdict = f"at batch {batches} it matches PyTorch to {gap:.0e}, on pictures with {counted(detections, 'detection')}"
    if scoring_data and options.half:
        before = scoring_data.ap_of(TorchRunner(graph, CPU, options.layers, options.queries))
        after = scoring_data.ap_of(ExportedRunner(path, CPU))
        if before - after > options.max_loss:
            raise _too_lossy("fp16", before, after, options)
        verdict += f". AP {before:.4f} -> {after:.4f}"
    return verdict


def _write_int8(graph: Graph, path: Path, options: ExportOptions, scoring_data: ScoringData) -> str:
    pictures = scoring_data.pictures(scoring_data.calibration, _CALIBRATION_IMAGES, options.batch or 1)
    batches = [batch.numpy() for batch in pictures]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_checked(graph, in_fp32 := Path(folder, path.name), replace(options, int8=False), scoring_data)
        original = ExportedRunner(in_fp32, CPU)
        before = scoring_data.ap_of(original)
        for linears, what in ((True, "convolutions and hidden linear layers"), (False, "convolutions alone")):
            log.info(f"quantising the {what}, on {sum(map(len, batches))} {scoring_data.calibration.name} images")
            quantise(in_fp32, path, batches, linears)
            after = scoring_data.ap_of(quantised := ExportedRunner(path, CPU))
            if before - after <= options.max_loss:
                break
            log.info(f"that takes AP from {before:.4f} to {after:.4f}")
        else:
            raise _too_lossy("INT8", before, after, options)
    calls = [forward_call(runner, options.batch or 1) for runner in (original, quantised)]
    slow, fast = np.median(time_in_turn(calls, seconds=0.5), 1)
    speed = f"{slow:.1f} -> {fast:.1f} ms ({slow / fast:.2f}x)"
    return f"from fp32, AP {before:.4f} -> {after:.4f} ({after - before:+.4f}), and {speed} on this machine"


def _too_lossy(kind: str, before: float, after: float, options: ExportOptions) -> UserError:
    return UserError(
        f"{kind} takes AP from {before:.4f} to {after:.4f}, which loses more than "
        f"max_loss={options.max_loss}, so it was not kept"
    )
